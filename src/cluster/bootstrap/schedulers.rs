//! What launchers and schedulers tell a process through its environment.

use crate::order::Key;
use crate::{Error, Result};

pub(crate) const PROCESS: &str = "EPOCHFLOW_PROCESS";
pub(crate) const PROCESSES: &str = "EPOCHFLOW_PROCESSES";
pub(crate) const MEET: &str = "EPOCHFLOW_MEET";
pub(crate) const TOKEN: &str = "EPOCHFLOW_TOKEN";
/// The ports to choose from, which lie below those that Linux hands to outgoing connections.
pub(crate) const PORTS: std::ops::Range<u16> = 20_000..30_000;

#[derive(Debug, PartialEq)]
pub(super) struct Scheduled {
    /// The name of the launcher or scheduler, for messages.
    pub(super) by: &'static str,
    pub(super) process: usize,
    pub(super) processes: Option<usize>,
    /// The address of the rendezvous, if the variables give one.
    pub(super) meet: Option<String>,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Finds the launcher or scheduler that has started this process.
///
/// A launcher may run inside a scheduler's job and pass its variables on, so the innermost comes first.
pub(super) fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Scheduled>> {
    let has = |names: &[&str]| names.iter().all(|name| variable(name).is_some());
    let read = |by, process, processes, meet| {
        let process = number(&variable, process)?.unwrap_or(0);
        Ok(Some(Scheduled { by, process, processes: number(&variable, processes)?, meet }))
    };
    if has(&[PROCESS]) {
        read(PROCESS, PROCESS, PROCESSES, None)
    } else if has(&["RANK", "WORLD_SIZE"]) && (has(&["MASTER_ADDR"]) || has(&[MEET])) {
        read("torchrun", "RANK", "WORLD_SIZE", torchrun_address(&variable)?)
    } else if has(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]) {
        let is_one_host = variable("OMPI_COMM_WORLD_LOCAL_SIZE") == variable("OMPI_COMM_WORLD_SIZE");
        let port = job_port(&variable, &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]);
        let meet = is_one_host.then(|| format!("localhost:{port}"));
        read("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", meet)
    } else if has(&["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"]) {
        // Only srun sets a step's variables. The batch script itself has the job's count of tasks, and runs once.
        let port = job_port(&variable, &["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        let meet = variable("SLURM_STEP_NODELIST").map(|nodes| format!("{}:{port}", first_node(&nodes)));
        read("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", meet)
    } else if has(&["JOB_COMPLETION_INDEX"]) {
        read("Kubernetes", "JOB_COMPLETION_INDEX", PROCESSES, None)
    } else {
        Ok(None)
    }
}

fn number(variable: Variables, name: &str) -> Result<Option<usize>> {
    let Some(text) = variable(name) else { return Ok(None) };
    let wrong = |_| Error::settings(format!("{name} is {text:?}; set it to a whole number, or unset it"));
    text.trim().parse().map(Some).map_err(wrong)
}

/// Derives a port from the variables that identify a job, so that all its processes agree on it.
fn job_port(variable: Variables, names: &[&str]) -> u16 {
    let key = names.iter().filter_map(|name| variable(name)).fold(Key::new(0), |key, text| key.named(&text));
    PORTS.start + key.rng().below(PORTS.len() as u64) as u16
}

fn torchrun_address(variable: Variables) -> Result<Option<String>> {
    // torchrun's own store listens on MASTER_PORT, so we take the next port.
    let next = number(variable, "MASTER_PORT")?.and_then(|port| u16::try_from(port + 1).ok());
    let port = next.filter(|&port| port < 1 << 15).unwrap_or_else(|| job_port(variable, &["MASTER_PORT"]));
    Ok(variable("MASTER_ADDR").map(|host| {
        if host.contains(':') && !host.starts_with('[') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        }
    }))
}

/// Returns the first node of a list such as `rack[2-3]-gpu[07,10-12],login1`.
fn first_node(list: &str) -> String {
    let mut name = String::new();
    let mut rest = list;
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name += plain;
        let Some((numbers, after)) = after.strip_prefix('[').and_then(|after| after.split_once(']')) else {
            return name;
        };
        name += numbers.split(['-', ',']).next().unwrap_or_default();
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detected(variables: &str) -> Option<Scheduled> {
        detect(|name| {
            variables.split(' ').find_map(|one| one.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
        })
        .unwrap()
    }

    #[test]
    fn the_first_of_slurms_nodes() {
        let lists = ["a", "a,b[1-2]", "gpu[007-010,3]", "rack[2,3]-n[4-5].x,b"];
        assert_eq!(lists.map(first_node), ["a", "a", "gpu007", "rack2-n4.x"]);
    }

    #[test]
    fn a_batch_script_runs_alone_and_the_innermost_launcher_counts() {
        assert_eq!(detected("SLURM_PROCID=0 SLURM_NTASKS=4 RANK=3"), None);
        let found = detected(
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=5 WORLD_SIZE=8 MASTER_ADDR=::1 MASTER_PORT=29500",
        );
        assert_eq!(
            found,
            Some(Scheduled {
                by: "torchrun",
                process: 5,
                processes: Some(8),
                meet: Some("[::1]:29501".to_owned())
            })
        );
    }
}
