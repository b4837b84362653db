//! The launcher's loop: choose hosts, start the processes, and watch them.

use std::ffi::OsString;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use epochflow_core::open_files;

use super::arguments::Arguments;
use super::child::Child;
use super::hosts::{self, Slot};
use super::outcome::{Outcome, interruption};
use super::ssh::{LONGEST_LOGIN, Ssh};
use super::watch::{POLL, Watch};
use crate::cli::output::log_launch as log;
use crate::cluster::MOST_PROCESSES;
use crate::cluster::launched::{LAUNCH, Launch};
use crate::cluster::schedulers::{MEET, PROCESS, PROCESSES, TOKEN};
use crate::device::{CatchSignals, interrupted};
use crate::{Error, ErrorKind, Result, Rng};

const DEFAULT_WAIT_FOR_HOSTS: Duration = Duration::from_secs(60);
/// The pauses after errors with no checkpoint between them, which may come from an outage that takes its time.
const BACKOFF: [Duration; 3] = [Duration::ZERO, Duration::from_secs(4), Duration::from_secs(16)];
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A start that has lasted so long has not failed for the same cause as the one before.
const LONG_ATTEMPT: Duration = Duration::from_secs(300);
/// A hostfile is read once it has been left alone for this long.
const HOSTFILE_DEBOUNCE: Duration = Duration::from_millis(500);

struct Launcher {
    arguments: Arguments,
    ssh: Ssh,
    variables: Vec<String>,
    /// The directory, and then the program and its arguments.
    words: Vec<OsString>,
    /// When the hostfile had last changed, as of its last reading.
    modified: Option<SystemTime>,
    launch: Launch,
}

impl Arguments {
    pub(in crate::cli) fn run(self) -> Result<()> {
        let most = self.processes.unwrap_or(MOST_PROCESSES);
        if !(1..=MOST_PROCESSES).contains(&most) || !(1..=most).contains(&self.min_processes.unwrap_or(1)) {
            return Err(Error::settings(format!(
                "choose -n from 1 to {MOST_PROCESSES}, and --min-processes from 1 to that"
            )));
        }
        let ssh = Ssh::new(&self.ssh)?;
        let variables = self.env.iter().map(|given| variable(given)).collect::<Result<_>>()?;
        let words = [std::env::current_dir()?.into()].into_iter().chain(self.program.clone()).collect();
        let _signals = CatchSignals::install();
        Launcher { arguments: self, ssh, variables, words, modified: None, launch: Launch::default() }.run()
    }
}

/// Turns a value of `--env` into `NAME=VALUE`.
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
        let mut slots = self.wait_for_hosts(None)?;
        let mut failures = 0;
        let mut backoff = BACKOFF.iter();
        loop {
            let may_restart = failures < self.arguments.max_restarts;
            let started = Instant::now();
            let saved = self.launch.saved.unwrap_or(0);
            let outcome = self.attempt(&slots, may_restart)?;
            if self.launch.saved.unwrap_or(0) != saved || started.elapsed() > LONG_ATTEMPT {
                backoff = BACKOFF.iter();
            }
            let failure = match outcome {
                Outcome::Done => return Ok(()),
                Outcome::Moving => None,
                Outcome::Lost(error) => Some((error, Duration::ZERO)),
                Outcome::Failed(error) => Some((error, *backoff.next().unwrap_or(&LONGEST_BACKOFF))),
            };
            if let Some((error, pause)) = failure {
                if !may_restart || error.kind() != ErrorKind::Cluster {
                    return Err(error);
                }
                failures += 1;
                let when = if pause.is_zero() { String::new() } else { format!(" in {pause:?}") };
                log(format!("{error}; restart {failures} of {}{when}", self.arguments.max_restarts));
                wait_until(pause, interrupted);
            }
            let before = slots[0].login.clone();
            slots = self.wait_for_hosts(Some(&before))?;
            self.launch.has_moved |= slots[0].login != before;
        }
    }

    /// Returns the slots that can be used now.
    ///
    /// Process 0 stays on `first_host` if it can, since the run directory is there.
    /// The hosts of `running` are not tried.
    fn choose(&mut self, first_host: Option<&str>, running: &[Slot]) -> Result<Vec<Slot>> {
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
        let needs_check = |slot: &&Slot| {
            (first_host.is_some() || min_processes.is_some()) && !slot.is_local() && !running.contains(slot)
        };
        let lost =
            self.ssh.unreachable(slots.iter().filter(needs_check).map(|slot| &slot.login).collect())?;
        if first_host.is_none() {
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
        lost.iter().for_each(|host| log(format!("ssh does not reach {host}, so it is left out")));
        slots.sort_by_key(|slot| Some(&slot.login[..]) != first_host);
        slots.truncate(processes.unwrap_or(usize::MAX));
        Ok(slots)
    }

    /// Retries until there are enough hosts. A wrong hostfile is final only at the first start.
    fn wait_for_hosts(&mut self, first_host: Option<&str>) -> Result<Vec<Slot>> {
        let deadline = Instant::now() + self.timeout().unwrap_or(DEFAULT_WAIT_FOR_HOSTS);
        let mut has_logged = false;
        loop {
            let chosen = self.choose(first_host, &[]);
            if interrupted() {
                return Err(interruption());
            }
            match chosen {
                Err(error)
                    if Instant::now() < deadline
                        && (first_host.is_some() || error.kind() == ErrorKind::Cluster) =>
                {
                    if !std::mem::replace(&mut has_logged, true) {
                        log(format!("waiting: {error}"));
                    }
                    sleep(HOSTFILE_DEBOUNCE);
                }
                chosen => return chosen,
            }
        }
    }

    fn timeout(&self) -> Option<Duration> {
        self.arguments.timeout.map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn last_change(&self) -> Option<SystemTime> {
        self.arguments.hostfile.as_ref()?.metadata().and_then(|about| about.modified()).ok()
    }

    /// Returns whether the hostfile has changed, and now gives other slots than `slots`.
    fn has_other_hosts(&mut self, slots: &[Slot]) -> bool {
        let now = self.last_change();
        if self.arguments.min_processes.is_none()
            || now == self.modified
            || now.is_some_and(|time| time.elapsed().is_ok_and(|age| age < HOSTFILE_DEBOUNCE))
        {
            return false;
        }
        let sorted = |mut slots: Vec<Slot>| {
            slots.sort();
            slots
        };
        let chosen = self
            .choose(Some(&slots[0].login), slots)
            .inspect_err(|error| log(format!("going on as before: {error}")));
        chosen.is_ok_and(|chosen| sorted(chosen) != sorted(slots.to_vec()))
    }

    fn start(&self, slots: &[Slot]) -> Result<Vec<Child>> {
        // Each process has a pipe for its input, its output and its errors.
        open_files::make_room_for(slots.len(), 3)?;
        let mut secret = [0; 5];
        getrandom::fill(bytemuck::cast_slice_mut::<u64, _>(&mut secret)).map_err(std::io::Error::from)?;
        let token: String = secret[1..].iter().map(|word| format!("{word:016x}")).collect();
        let rendezvous = slots[0].rendezvous_address(&self.ssh, Rng::keyed(&secret[..1]));
        let start = |(index, slot): (usize, &Slot)| {
            let own = [
                (PROCESS, &index.to_string()[..]),
                (PROCESSES, &slots.len().to_string()),
                (MEET, &rendezvous),
                (TOKEN, &token),
                (LAUNCH, &serde_json::json!(self.launch).to_string()),
            ]
            .map(|(name, value)| format!("{name}={value}"));
            let child =
                Child::start(index, slot, &self.ssh, &[&self.variables[..], &own].concat(), &self.words)?;
            log(format!(
                "process {index} of {} is {}",
                slots.len(),
                if slot.is_local() { format!("pid {}", child.id()) } else { format!("on {}", slot.login) }
            ));
            Ok((index, child))
        };
        let all = slots.iter().enumerate();
        let waves = if slots[0].is_local() {
            vec![all.collect()]
        } else {
            self.ssh.waves(all, |(_, slot)| &slot.login)
        };
        let mut children = Vec::<(usize, Child)>::new();
        for wave in waves {
            wait_until(LONGEST_LOGIN, || !children.iter_mut().any(|(_, child)| child.is_logging_in()));
            children.extend(wave.into_iter().map(start).collect::<Result<Vec<_>>>()?);
        }
        children.sort_by_key(|(index, _)| *index);
        Ok(children.into_iter().map(|(_, child)| child).collect())
    }

    fn attempt(&mut self, slots: &[Slot], may_restart: bool) -> Result<Outcome> {
        let mut children = self.start(slots)?;
        let watch = Watch { slots, may_restart, timeout: self.timeout() };
        let outcome = watch.run(&mut children, || self.has_other_hosts(slots));
        children.iter_mut().for_each(Child::kill);
        wait_until(Duration::from_secs(3), || children.iter_mut().all(Child::is_finished));
        self.launch.saved = children[0].saved().or(self.launch.saved);
        Ok(outcome)
    }
}

fn wait_until(longest: Duration, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + longest;
    while !is_done() && Instant::now() < deadline {
        sleep(POLL);
    }
}
