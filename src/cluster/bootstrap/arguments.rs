//! Timely's cluster arguments, and ours beside them.

use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind::{DisplayHelp, DisplayVersion};
use clap::{ArgAction, Args, Command, value_parser};
use timely::worker::ProgressMode;

use super::flag_clashes::resolve_flag_clashes;
use super::handshake::Token;
use super::launched::{LAUNCH, Launch};
use super::schedulers::{self, Scheduled, TOKEN};
use crate::{Error, Result};

const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;

/// Where a run's workers are: Timely's own arguments, with Timely's meaning.
///
/// It can be flattened into a clap parser. Since `-h` is the hostfile, help is `--help`. A parsed `Cluster`
/// takes what `-n` and `-p` leave open from `epochflow launch`, torchrun, Open MPI, Slurm or Kubernetes.
///
/// ```
/// use epochflow::Cluster;
///
/// assert_eq!(Cluster::workers(3).execute(|worker| Ok(worker.index()))?, [0, 1, 2]);
/// let second_of_two = Cluster::workers(4).process(1, ["first:2101", "second:2101"]);
/// assert_eq!(second_of_two.process_index(), 1);
/// # Ok::<(), epochflow::Error>(())
/// ```
#[derive(Args, Clone, Debug)]
#[command(disable_help_flag = true, about = None, long_about = None, next_help_heading = "Cluster")]
#[command(defer(resolve_flag_clashes))]
pub struct Cluster {
    /// Workers in each process
    #[arg(short = 'w', long = "threads", visible_alias = "workers", value_name = "N", default_value_t = 1)]
    pub(in crate::cluster) workers: usize,

    /// Processes in all [default: the launcher's, or 1]
    #[arg(short = 'n', long, value_name = "N")]
    pub(super) processes: Option<usize>,

    /// This process's index, from 0 [default: the launcher's, or 0]
    #[arg(short = 'p', long, value_name = "INDEX")]
    pub(super) process: Option<usize>,

    /// A host:port for each process, one a line [default: localhost:2101 and up]
    #[arg(short = 'h', long, value_name = "FILE")]
    pub(super) hostfile: Option<PathBuf>,

    /// Instead of a hostfile: where process 0 listens. The others take free ports
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "hostfile")]
    pub(super) meet: Option<String>,

    /// A secret that all processes must prove [default: the variable EPOCHFLOW_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Report connections as they are made
    #[arg(short = 'r', long)]
    pub(super) report: bool,

    /// Serialise between the workers of a process too
    #[arg(short = 'z', long)]
    pub(in crate::cluster) zerocopy: bool,

    /// When Timely sends progress: eager or demand
    #[arg(long, value_name = "MODE", hide = true, value_parser = value_parser!(ProgressMode))]
    progress_mode: Option<ProgressMode>,

    /// How long an idle worker polls before it sleeps
    #[arg(long, value_name = "MICROSECONDS", hide = true, default_value_t = 0)]
    idle_spin: u64,

    /// The longest wait for a peer to join or to show life
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_TIMEOUT_SECONDS)]
    pub(super) timeout: f64,

    /// Write a Chrome trace of every worker and operator
    #[arg(long, value_name = "FILE")]
    pub(in crate::cluster) timeline: Option<PathBuf>,

    /// Print help
    #[arg(long, action = ArgAction::Help, help_heading = None::<&str>)]
    help: Option<bool>,

    #[arg(skip)]
    pub(super) addresses: Option<Vec<String>>,
    #[arg(skip)]
    token: Option<Token>,
    #[arg(skip = true)]
    reads_environment: bool,
    #[arg(skip)]
    pub(crate) quiet: bool,
}

impl Cluster {
    /// Makes a cluster of one process with this many workers, whatever the environment says.
    pub fn workers(workers: usize) -> Self {
        Self {
            workers,
            processes: None,
            process: None,
            meet: None,
            token_file: None,
            token: None,
            reads_environment: false,
            quiet: false,
            hostfile: None,
            report: false,
            zerocopy: false,
            progress_mode: None,
            idle_spin: 0,
            timeout: DEFAULT_TIMEOUT_SECONDS,
            timeline: None,
            help: None,
            addresses: None,
        }
    }

    /// Parses the program's command line, which must hold nothing else. `--help` prints and exits.
    pub fn from_args() -> Result<Self> {
        parse_arguments()
    }

    /// Makes this process number `index` of several, which listen on `addresses` (`host:port`).
    pub fn process(self, index: usize, addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let addresses: Vec<_> = addresses.into_iter().map(Into::into).collect();
        Self { process: Some(index), processes: Some(addresses.len()), addresses: Some(addresses), ..self }
    }

    /// Sets the longest wait for a peer to join or to show life. A slow step is no failure.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.as_secs_f64(), ..self }
    }

    /// Makes process 0 write a Chrome trace of every worker and operator. Give it to all processes.
    pub fn timeline(self, file: impl Into<PathBuf>) -> Self {
        Self { timeline: Some(file.into()), ..self }
    }

    /// Sets a secret of 16 bytes or more, which all processes must prove that they have. It is never sent.
    pub fn token(self, secret: impl Into<Vec<u8>>) -> Self {
        Self { token: Some(Token(secret.into())), ..self }
    }

    /// Returns this process's index. Process 0 writes the run directory.
    #[doc(alias = "rank", alias = "node_rank")]
    pub fn process_index(&self) -> usize {
        self.process.or_else(|| Some(self.scheduled().ok()??.process)).unwrap_or(0)
    }

    /// Returns what a scheduler has set, or `None` if the flags say otherwise, as they may inside a job of one task.
    pub(super) fn scheduled(&self) -> Result<Option<Scheduled>> {
        let Some(scheduled) = schedulers::detect(|name| self.variable(name))? else { return Ok(None) };
        if scheduled.by == schedulers::PROCESS && self.process.is_some_and(|given| given != scheduled.process)
        {
            return Err(Error::settings(format!("-p differs from {}; leave out -n and -p", scheduled.by)));
        }
        match (self.processes, scheduled.processes) {
            (Some(given), Some(started @ 2..))
                if given != started && (given > 1 || scheduled.by == schedulers::PROCESS) =>
            {
                Err(Error::settings(format!(
                    "-n is {given}, but {} says that {started} were started; leave out -n and -p",
                    scheduled.by
                )))
            }
            (Some(1), _) | (Some(_), Some(1)) | (None, None) => Ok(None),
            _ => Ok(Some(scheduled)),
        }
    }

    /// Returns the launcher's state, or `None` unless `epochflow launch` has started this process.
    pub(crate) fn launch(&self) -> Option<Launch> {
        serde_json::from_str(&self.variable(LAUNCH)?).ok()
    }

    /// Reads an environment variable. An empty one counts as unset.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        if !self.reads_environment {
            return None;
        }
        std::env::var(name).ok().filter(|text| !text.is_empty())
    }

    /// Returns the job token, which is empty if none was given.
    pub(super) fn find_token(&self) -> Result<Token> {
        let from_file = self
            .token_file
            .as_ref()
            .map(|path| std::fs::read(path).map_err(|cause| Error::file("read", path, cause)));
        let text = from_file.transpose()?.or(self.variable(TOKEN).map(String::into_bytes));
        match self.token.clone().or(text.map(|text| Token(text.trim_ascii().to_vec()))) {
            Some(token) if token.0.len() < 16 => Err(Error::settings(
                "the job token is so short that it can be guessed; make one with `openssl rand -hex 32`",
            )),
            token => Ok(token.unwrap_or(Token(Vec::new()))),
        }
    }

    pub(in crate::cluster) fn peer_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.timeout)
    }

    pub(in crate::cluster) fn worker_config(&self) -> timely::WorkerConfig {
        timely::WorkerConfig::default()
            .progress_mode(self.progress_mode.unwrap_or_default())
            .idle_spin(Duration::from_micros(self.idle_spin))
    }
}

/// Parses a command line that holds only the flags of `A`.
pub(crate) fn parse_arguments<A: Args>() -> Result<A> {
    let matches = A::augment_args(Command::new("epochflow")).try_get_matches();
    matches.and_then(|matches| A::from_arg_matches(&matches)).map_err(|error| {
        if matches!(error.kind(), DisplayHelp | DisplayVersion) {
            error.exit();
        }
        Error::settings(error.to_string().trim_start_matches("error: "))
    })
}
