//! What launchers and schedulers tell a process through its environment.

use crate::order::Key;
use crate::{Error, Result};

pub(crate) const PROCESS: &str = "EPOCHFLOW_PROCESS";
pub(crate) const PROCESSES: &str = "EPOCHFLOW_PROCESSES";
pub(crate) const MEET: &str = "EPOCHFLOW_MEET";
pub(crate) const TOKEN: &str = "EPOCHFLOW_TOKEN";
/// Below the ports that Linux hands to outgoing connections.
pub(crate) const PORTS: std::ops::Range<u16> = 20_000..30_000;

#[derive(Debug, PartialEq)]
pub(super) struct Scheduled {
    pub(super) by: &'static str,
    pub(super) process: usize,
    pub(super) processes: Option<usize>,
    pub(super) meet: Option<String>,
}

/// A launcher may run inside a scheduler's job and pass its variables on, so the innermost comes first.
pub(super) fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Scheduled>> {
    let number = |name: &str| {
        let parse = |text: String| {
            text.trim().parse().map_err(|_| {
                Error::settings(format!("{name} is {text:?}; set it to a whole number, or unset it"))
            })
        };
        variable(name).map(parse).transpose()
    };
    let has = |names: &[&str]| names.iter().all(|name| variable(name).is_some());
    let port = |names: &[&str]| {
        let key =
            names.iter().filter_map(|name| variable(name)).fold(Key::new(0), |key, text| key.named(&text));
        PORTS.start + key.rng().below(PORTS.len() as u64) as u16
    };
    let (by, process, processes, meet) = if has(&[PROCESS]) {
        (PROCESS, PROCESS, PROCESSES, None)
    } else if has(&["RANK", "WORLD_SIZE"]) && (has(&["MASTER_ADDR"]) || has(&[MEET])) {
        // torchrun's own store has that port.
        let next = number("MASTER_PORT")?
            .and_then(|port: usize| u16::try_from(port + 1).ok())
            .filter(|&port| port < 1 << 15);
        let host = variable("MASTER_ADDR").map(|host| {
            if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host }
        });
        (
            "torchrun",
            "RANK",
            "WORLD_SIZE",
            host.map(|host| format!("{host}:{}", next.unwrap_or(port(&["MASTER_PORT"])))),
        )
    } else if has(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]) {
        let is_one_host = variable("OMPI_COMM_WORLD_LOCAL_SIZE") == variable("OMPI_COMM_WORLD_SIZE");
        let meet = is_one_host
            .then(|| format!("localhost:{}", port(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"])));
        ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", meet)
    } else if has(&["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"]) {
        // Only srun sets a step's variables. The batch script itself has the job's count of tasks, and runs once.
        let meet = variable("SLURM_STEP_NODELIST")
            .map(|nodes| format!("{}:{}", first_node(&nodes), port(&["SLURM_JOB_ID", "SLURM_STEP_ID"])));
        ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", meet)
    } else if has(&["JOB_COMPLETION_INDEX"]) {
        ("Kubernetes", "JOB_COMPLETION_INDEX", PROCESSES, None)
    } else {
        return Ok(None);
    };
    Ok(Some(Scheduled { by, process: number(process)?.unwrap_or(0), processes: number(processes)?, meet }))
}

/// Of a list such as `rack[2-3]-gpu[07,10-12],login1`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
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
