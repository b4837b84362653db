//! `epochflow launch`: starts a program's processes, and starts them again when one fails or the hosts change.

mod child;
mod hosts;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use clap::{ArgAction, Args};

use self::child::Child;
use self::hosts::{Slot, Ssh};
use crate::cluster::MOST_PROCESSES;
use crate::cluster::launched::{LAUNCH, Launch};
use crate::cluster::schedulers::{MEET, PROCESS, PROCESSES, TOKEN};
use crate::device::{CatchSignals, interrupted};
use crate::{Error, ErrorKind, Result, Rng};

const POLL: Duration = Duration::from_millis(10);
/// How long the others have to end by themselves once one has failed: before a restart, and otherwise.
const GRACE: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(8)];
/// A hostfile is read once it has been left alone for this long.
const SETTLING: Duration = Duration::from_millis(500);

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(super) struct Arguments {
    /// The processes to start, or with --min-processes the most [default: all that the hostfile has]
    #[arg(short = 'n', long, value_name = "N", required_unless_present = "hostfile")]
    processes: Option<usize>,

    /// A line for each host, as [user@]host[:port] [slots=N]; by default all run here
    #[arg(short = 'h', long, value_name = "FILE")]
    hostfile: Option<PathBuf>,

    /// Start again from the last checkpoint after up to so many failures
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u64,

    /// Go on with as few as this, and follow the hostfile as it changes
    #[arg(long, value_name = "N")]
    min_processes: Option<usize>,

    /// How long to wait for enough hosts
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u32,

    /// A variable to pass on to the hosts, as NAME or NAME=VALUE. May be repeated
    #[arg(short = 'x', long, value_name = "NAME")]
    env: Vec<String>,

    /// What runs a command on a host, given the host and the command
    #[arg(long, value_name = "COMMAND", default_value_t = Ssh::usual())]
    ssh: String,

    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,

    /// The program and its arguments. Every host must have it and this directory at the same paths
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

struct Launcher {
    arguments: Arguments,
    ssh: Ssh,
    variables: Vec<String>,
    /// The directory, and then the program's words.
    words: Vec<OsString>,
    /// When the hostfile had last changed, as of its last reading.
    modified: Option<SystemTime>,
    launch: Launch,
}

enum Ending {
    Done,
    /// A process has stopped as it was asked to, for other hosts.
    Moving,
    Failed(Error),
}

fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "[launch] {}", crate::error::printable(&text.to_string()));
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        let most = self.processes.unwrap_or(MOST_PROCESSES);
        if !(1..=MOST_PROCESSES).contains(&most) || !(1..=most).contains(&self.min_processes.unwrap_or(1)) {
            return Err(Error::settings(format!(
                "choose -n from 1 to {MOST_PROCESSES}, and --min-processes from 1 to that"
            )));
        }
        let ssh = Some(Ssh(self.ssh.split_whitespace().map(str::to_owned).collect()))
            .filter(|ssh| !ssh.0.is_empty());
        let ssh = ssh.ok_or_else(|| Error::settings("--ssh is empty; give a command"))?;
        let variables = self.env.iter().map(|given| variable(given)).collect::<Result<_>>()?;
        let words = [std::env::current_dir()?.into()].into_iter().chain(self.program.clone()).collect();
        let _signals = CatchSignals::new();
        Launcher { arguments: self, ssh, variables, words, modified: None, launch: Launch::default() }.run()
    }
}

fn variable(given: &str) -> Result<String> {
    let name = given.split('=').next().unwrap_or_default();
    let line = if given.contains('=') {
        Some(given.to_owned())
    } else {
        std::env::var(name).ok().map(|value| format!("{name}={value}"))
    };
    let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|one| one.is_ascii_alphanumeric() || one == '_');
    line.filter(|line| is_name && !line.contains('\n')).ok_or_else(|| {
        Error::settings(format!(
            "--env {name:?} is not a variable with one line of text; set it, or give NAME=VALUE"
        ))
    })
}

impl Launcher {
    fn run(mut self) -> Result<()> {
        let (mut slots, mut failures) = (self.wait_for_hosts(None)?, 0);
        loop {
            let may_restart = failures < self.arguments.max_restarts;
            match self.attempt(&slots, may_restart)? {
                Ending::Done => return Ok(()),
                Ending::Failed(error) if !may_restart || error.kind() != ErrorKind::Cluster => {
                    return Err(error);
                }
                Ending::Failed(error) => {
                    failures += 1;
                    say(format!("{error}; restart {failures} of {}", self.arguments.max_restarts));
                }
                Ending::Moving => {}
            }
            let before = slots[0].login.clone();
            slots = self.wait_for_hosts(Some(&before))?;
            self.launch.has_moved |= slots[0].login != before;
        }
    }

    /// The places that can be used now. Process 0 stays on `leader` if it can, since the run directory is there.
    /// The hosts of `running` are not tried.
    fn choose(&mut self, leader: Option<&str>, running: &[Slot]) -> Result<Vec<Slot>> {
        self.modified = self.last_change();
        let Arguments { processes, hostfile, min_processes, .. } = &self.arguments;
        let Some(path) = hostfile else { return Ok(vec![Slot::local(); processes.unwrap_or(1)]) };
        let mut slots = hosts::read(path)?;
        let least = min_processes.or(*processes).unwrap_or(slots.len()).max(1);
        if slots.len() < least {
            return Err(Error::settings(format!(
                "{path:?} has too few places for processes, {} of the {least} needed; add hosts or slots=N",
                slots.len()
            )));
        }
        let is_tried = |slot: &&Slot| {
            (leader.is_some() || min_processes.is_some()) && !slot.is_local() && !running.contains(slot)
        };
        let lost = self.ssh.unreachable(slots.iter().filter(is_tried).map(|slot| &slot.login).collect())?;
        if leader.is_none() {
            self.launch.is_displaced = lost.contains_key(&slots[0].login);
        }
        slots.retain(|slot| !lost.contains_key(&slot.login));
        let lost: Vec<_> = lost.iter().map(|(login, why)| format!("{login} ({why})")).collect();
        if slots.len() < least {
            return Err(Error::cluster(format!(
                "ssh does not reach {}, which leaves too few places for processes, {} of the {least} needed; mend that or add hosts",
                lost.join(" or "),
                slots.len()
            )));
        }
        lost.iter().for_each(|host| say(format!("ssh does not reach {host}, so it is left out")));
        slots.sort_by_key(|slot| Some(&slot.login[..]) != leader);
        slots.truncate(processes.unwrap_or(usize::MAX));
        Ok(slots)
    }

    /// Only the first start takes a wrong hostfile for final.
    fn wait_for_hosts(&mut self, leader: Option<&str>) -> Result<Vec<Slot>> {
        let deadline = Instant::now() + Duration::from_secs(self.arguments.timeout.into());
        let mut is_told = false;
        loop {
            let chosen = self.choose(leader, &[]);
            if interrupted() {
                return Err(interruption());
            }
            match chosen {
                Err(error)
                    if Instant::now() < deadline
                        && (leader.is_some() || error.kind() == ErrorKind::Cluster) =>
                {
                    if !std::mem::replace(&mut is_told, true) {
                        say(format!("waiting: {error}"));
                    }
                    sleep(SETTLING);
                }
                chosen => return chosen,
            }
        }
    }

    fn last_change(&self) -> Option<SystemTime> {
        self.arguments.hostfile.as_ref()?.metadata().and_then(|about| about.modified()).ok()
    }

    /// Whether the hostfile has changed, and now gives other places than `slots`.
    fn has_other_hosts(&mut self, slots: &[Slot]) -> bool {
        let now = self.last_change();
        if self.arguments.min_processes.is_none()
            || now == self.modified
            || now.is_some_and(|time| time.elapsed().is_ok_and(|age| age < SETTLING))
        {
            return false;
        }
        let sorted = |mut slots: Vec<Slot>| {
            slots.sort();
            slots
        };
        let chosen = self
            .choose(Some(&slots[0].login), slots)
            .inspect_err(|error| say(format!("going on as before: {error}")));
        chosen.is_ok_and(|chosen| sorted(chosen) != sorted(slots.to_vec()))
    }

    fn start(&self, slots: &[Slot]) -> Result<Vec<Child>> {
        let mut secret = [0; 5];
        getrandom::fill(bytemuck::cast_slice_mut::<u64, _>(&mut secret)).map_err(std::io::Error::from)?;
        let token: String = secret[1..].iter().map(|word| format!("{word:016x}")).collect();
        let meeting = slots[0].meeting_place(Rng::keyed(&secret[..1]));
        let start = |(index, slot): (usize, &Slot)| {
            let own = [
                (PROCESS, &index.to_string()[..]),
                (PROCESSES, &slots.len().to_string()),
                (MEET, &meeting),
                (TOKEN, &token),
                (LAUNCH, &serde_json::json!(self.launch).to_string()),
            ]
            .map(|(name, value)| format!("{name}={value}"));
            let child =
                Child::start(index, slot, &self.ssh, &[&self.variables[..], &own].concat(), &self.words)?;
            say(format!(
                "process {index} of {} is {}",
                slots.len(),
                if slot.is_local() { format!("pid {}", child.id()) } else { format!("on {}", slot.login) }
            ));
            Ok(child)
        };
        slots.iter().enumerate().map(start).collect()
    }

    fn attempt(&mut self, slots: &[Slot], may_restart: bool) -> Result<Ending> {
        let mut children = self.start(slots)?;
        let (ended, is_moving) = self.watch(&mut children, slots, may_restart);
        children.iter_mut().for_each(Child::let_go);
        let deadline = Instant::now() + Duration::from_secs(3);
        while !children.iter_mut().all(Child::is_over) && Instant::now() < deadline {
            sleep(POLL);
        }
        self.launch.saved = children[0].saved().or(self.launch.saved);
        Ok(Ending::of(&ended, slots, is_moving))
    }

    /// Waits until all have ended, or have had their time after a failure. Gives those that have ended, in
    /// that order, and whether they were asked to for other hosts.
    fn watch(
        &mut self,
        children: &mut [Child],
        slots: &[Slot],
        may_restart: bool,
    ) -> (Vec<(usize, ExitStatus)>, bool) {
        // `failed` is when the first one did.
        let (mut ended, mut failed) = (Vec::<(usize, ExitStatus)>::new(), None);
        let (mut is_stopping, mut is_moving) = (false, false);
        while ended.len() < children.len() {
            for (index, child) in children.iter_mut().enumerate() {
                let status = child.status().filter(|_| ended.iter().all(|(known, _)| *known != index));
                ended.extend(status.map(|status| (index, status)));
            }
            failed = failed.or(ended.iter().any(|(_, status)| !status.success()).then(Instant::now));
            let restarts = (may_restart || is_moving)
                && !interrupted()
                && !ended.iter().any(|(_, status)| is_final(*status));
            if failed.is_some_and(|failed| failed.elapsed() > GRACE[usize::from(!restarts)]) {
                break;
            }
            if !is_stopping && ended.is_empty() && !interrupted() && self.has_other_hosts(slots) {
                say("the hosts have changed, so the run stops after its step and goes on with those");
                is_moving = true;
            }
            if (is_moving || interrupted()) && !std::mem::replace(&mut is_stopping, true) {
                if !is_moving {
                    say("stopping after this step; a second signal ends all at once");
                }
                children.iter_mut().for_each(Child::terminate);
            }
            sleep(POLL);
        }
        (ended, is_moving)
    }
}

impl Ending {
    fn of(ended: &[(usize, ExitStatus)], slots: &[Slot], is_moving: bool) -> Self {
        // Status 1 is also that of the survivors, so any other tells more.
        let failures = ended.iter().filter(|(_, status)| !status.success());
        let Some((index, status)) =
            failures.min_by_key(|(_, status)| (!is_final(*status), status.code() == Some(1)))
        else {
            return Self::Done;
        };
        let what = format!("process {index} on {} ended with {status}", slots[*index].login);
        match (is_final(*status), interrupted()) {
            (true, _) => Self::Failed(Error::user(format!(
                "{what}, which a restart would not cure; see its message above"
            ))),
            (_, true) => Self::Failed(interruption()),
            // One that was still starting has died of the request.
            _ if is_moving && (status.code() == Some(1) || status.signal() == Some(libc::SIGTERM)) => {
                Self::Moving
            }
            _ => Self::Failed(Error::cluster(what)),
        }
    }
}

fn interruption() -> Error {
    Error::new(ErrorKind::Interrupted, "stopped by a signal")
}

/// epochflow's status for a user's error, and the shell's for a program that cannot be run.
fn is_final(status: ExitStatus) -> bool {
    matches!(status.code(), Some(2 | 126 | 127))
}
