//! Timely's cluster arguments, and the addresses that they stand for.

use std::fs;
use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind::{DisplayHelp, DisplayVersion};
use clap::{ArgAction, Args, Command, value_parser};
use timely::worker::ProgressMode;

use crate::{Error, Result};

const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;
const FIRST_PORT: usize = 2101;
/// Timely keeps a queue for every pair of workers in a process.
const MOST_WORKERS: usize = 1024;

/// Where a run's workers are: Timely's own arguments, with Timely's meaning.
///
/// It can be flattened into a clap parser. Since `-h` is the hostfile, help is `--help`.
#[derive(Args, Clone, Debug)]
#[command(disable_help_flag = true, about = None, long_about = None, next_help_heading = "Cluster")]
pub struct Cluster {
    /// Workers in each process
    #[arg(short = 'w', long = "threads", value_name = "N", default_value_t = 1)]
    pub(super) workers: usize,

    /// Processes in all
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    pub(super) processes: usize,

    /// This process's index, from 0
    #[arg(short = 'p', long, value_name = "INDEX", default_value_t = 0)]
    pub(super) process: usize,

    /// A host:port for each process, one a line [default: localhost:2101 and up]
    #[arg(short = 'h', long, value_name = "FILE")]
    hostfile: Option<PathBuf>,

    /// Report connections as they are made
    #[arg(short = 'r', long)]
    pub(super) report: bool,

    /// Serialise between the workers of a process too
    #[arg(short = 'z', long)]
    pub(super) zerocopy: bool,

    /// When Timely sends progress: eager or demand
    #[arg(long, value_name = "MODE", hide = true, value_parser = value_parser!(ProgressMode))]
    progress_mode: Option<ProgressMode>,

    /// How long an idle worker polls before it sleeps
    #[arg(long, value_name = "MICROSECONDS", hide = true, default_value_t = 0)]
    idle_spin: u64,

    /// The longest wait for a peer to join or to show life
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_TIMEOUT_SECONDS)]
    timeout: f64,

    /// Print help
    #[arg(long, action = ArgAction::Help, help_heading = None::<&str>)]
    help: Option<bool>,

    #[arg(skip)]
    addresses: Option<Vec<String>>,
}

/// How many workers there are, and which are here.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) process: usize,
    pub(crate) processes: usize,
    /// In each process.
    pub(crate) workers: usize,
    /// In all processes on this host.
    pub(crate) workers_on_host: usize,
    /// Timely ignores the hostfile of a lone process, but one that is not about it hints at a forgotten `-n`.
    pub(crate) unused_hostfile: bool,
}

impl Cluster {
    /// One process with this many workers.
    pub fn workers(workers: usize) -> Self {
        Self {
            workers,
            processes: 1,
            process: 0,
            hostfile: None,
            report: false,
            zerocopy: false,
            progress_mode: None,
            idle_spin: 0,
            timeout: DEFAULT_TIMEOUT_SECONDS,
            help: None,
            addresses: None,
        }
    }

    /// From the program's command line, which must hold nothing else. `--help` prints and exits.
    pub fn from_args() -> Result<Self> {
        parse_arguments()
    }

    /// Makes this process number `index` of several, which listen on `addresses` (`host:port`).
    pub fn process(self, index: usize, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let addresses: Vec<_> = addresses.into_iter().map(Into::into).collect();
        Self { process: index, processes: addresses.len(), addresses: Some(addresses), ..self }
    }

    /// The longest wait for a peer to join or to show life. A slow step is no failure.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.as_secs_f64(), ..self }
    }

    /// This process's index. Process 0 writes the run directory.
    pub fn process_index(&self) -> usize {
        self.process
    }

    /// Checks the arguments too.
    pub(crate) fn layout(&self) -> Result<Layout> {
        let host = |address: &String| {
            let resolved = address.to_socket_addrs().ok()?.next()?.ip();
            Some((!resolved.is_loopback()).then_some(resolved))
        };
        let hosts: Vec<_> = self.addresses()?.iter().map(host).collect();
        let here = hosts.iter().filter(|&host| *host == hosts[self.process]).count().max(1);
        let Self { process, processes, workers, .. } = *self;
        let names_others = |path| fs::read(path).map_or(true, |bytes| parse_hostfile(&bytes, 2).is_ok());
        let unused_hostfile = processes == 1 && self.hostfile.as_ref().is_some_and(names_others);
        Ok(Layout { process, processes, workers, workers_on_host: workers * here, unused_hostfile })
    }

    pub(super) fn patience(&self) -> Duration {
        Duration::from_secs_f64(self.timeout)
    }

    pub(super) fn worker_config(&self) -> timely::WorkerConfig {
        timely::WorkerConfig::default()
            .progress_mode(self.progress_mode.unwrap_or_default())
            .idle_spin(Duration::from_micros(self.idle_spin))
    }

    /// Checks the arguments, and gives each process's address. A lone process has none.
    pub(super) fn addresses(&self) -> Result<Vec<String>> {
        let Self { workers, processes, process, timeout, .. } = *self;
        if !(1..=MOST_WORKERS).contains(&workers) {
            return Err(Error::settings(format!("-w is {workers}; choose from 1 to {MOST_WORKERS} workers")));
        }
        if process >= processes {
            return Err(Error::settings(format!(
                "-p is {process} and -n is {processes}; processes count from 0, so -p must be below -n"
            )));
        }
        if !(0.1..=1e9).contains(&timeout) {
            return Err(Error::settings(format!(
                "--timeout is {timeout}; choose from 0.1 seconds to a few years"
            )));
        }
        let addresses = match (&self.addresses, &self.hostfile) {
            _ if processes == 1 => return Ok(Vec::new()),
            (Some(addresses), _) => addresses.clone(),
            (None, Some(path)) => {
                let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
                parse_hostfile(&bytes, processes).map_err(|error| error.within(format!("{path:?}")))?
            }
            (None, None) if processes > usize::from(u16::MAX) - FIRST_PORT => {
                return Err(Error::settings(format!(
                    "-n is {processes}; one host has too few ports for that"
                )));
            }
            (None, None) => (0..processes).map(|at| format!("localhost:{}", FIRST_PORT + at)).collect(),
        };
        for (index, address) in addresses.iter().enumerate() {
            if let Some(other) = addresses[..index].iter().position(|other| other == address) {
                return Err(Error::settings(format!(
                    "processes {other} and {index} both have the address {address:?}; give each its own port"
                )));
            }
        }
        Ok(addresses)
    }
}

/// The first `processes` addresses. Blank lines and comments are passed over.
fn parse_hostfile(bytes: &[u8], processes: usize) -> Result<Vec<String>> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::settings("the hostfile is not UTF-8 text; save it as that"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    let mut addresses = Vec::new();
    for (index, line) in lines.enumerate().filter(|(_, line)| !line.is_empty()).take(processes) {
        let fits = |(host, port): (&str, &str)| {
            !host.is_empty()
                && !host.contains(char::is_whitespace)
                && port.parse::<u16>().is_ok_and(|port| port > 0)
        };
        if !line.rsplit_once(':').is_some_and(fits) {
            return Err(Error::settings(format!("line {} is {line:?}; write it as host:port", index + 1)));
        }
        addresses.push(line.to_owned());
    }
    if addresses.len() < processes {
        return Err(Error::settings(format!(
            "-n is {processes}, and the hostfile has addresses for {}; add a host:port line for each process",
            addresses.len()
        )));
    }
    Ok(addresses)
}

/// The command line as `A` alone.
pub(crate) fn parse_arguments<A: Args>() -> Result<A> {
    let matches = A::augment_args(Command::new("epochflow")).try_get_matches();
    matches.and_then(|matches| A::from_arg_matches(&matches)).map_err(|error| {
        if matches!(error.kind(), DisplayHelp | DisplayVersion) {
            error.exit();
        }
        Error::settings(error.to_string().trim_start_matches("error: "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostfile_may_come_from_any_editor() {
        for text in ["a:1\nb:2", "\u{feff}a:1\r\nb:2\r\n", "# hosts\r\r a:1 # first\rb:2\rspare"] {
            assert_eq!(parse_hostfile(text.as_bytes(), 2).unwrap(), ["a:1", "b:2"], "{text:?}");
        }
        let error = parse_hostfile(b"a:1\n\nb slots=4\n", 2).unwrap_err().to_string();
        assert_eq!(error, "line 3 is \"b slots=4\"; write it as host:port");
    }
}
