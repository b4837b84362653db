//! The way to the other hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const CONNECT_SECONDS: u64 = 10;
pub(super) const LONGEST_LOGIN: Duration = Duration::from_secs(CONNECT_SECONDS + 2);
/// By default, sshd drops connections at random once ten are waiting to log in.
const LOGINS_AT_ONCE: usize = 8;

pub(super) struct Ssh {
    /// The command that runs a line of shell on a host.
    words: Vec<String>,
    routes: Mutex<BTreeMap<String, Route>>,
}

/// Where a login leads, by the user's configuration.
#[derive(Clone)]
pub(super) struct Route {
    /// The real name, of which the login's may be an alias.
    pub(super) host: String,
    /// The jump host or proxy, or else the host itself.
    first_hop: String,
}

impl Ssh {
    pub(super) fn usual() -> String {
        format!("ssh -T -o BatchMode=yes -o ConnectTimeout={CONNECT_SECONDS} -o ServerAliveInterval=15")
    }

    pub(super) fn new(command: &str) -> Result<Self> {
        let words: Vec<_> = command.split_whitespace().map(str::to_owned).collect();
        if words.is_empty() {
            return Err(Error::settings("--ssh is empty; give a command"));
        }
        Ok(Self { words, routes: Mutex::default() })
    }

    pub(super) fn to(&self, login: &str) -> Command {
        let mut command = self.command();
        command.arg(login);
        command
    }

    pub(super) fn route(&self, login: &str) -> Route {
        let find = || {
            let config = self.config(login).unwrap_or_default();
            let value = |key| config.lines().find_map(|line| line.strip_prefix(key)).map(str::to_owned);
            let host =
                value("hostname ").unwrap_or_else(|| login.rsplit('@').next().unwrap_or(login).to_owned());
            Route { first_hop: value("proxyjump ").or(value("proxycommand ")).unwrap_or(host.clone()), host }
        };
        self.routes.lock().unwrap().entry(login.to_owned()).or_insert_with(find).clone()
    }

    /// Parts `items` into groups whose logins can all be under way at once.
    pub(super) fn waves<T>(&self, items: impl Iterator<Item = T>, login: impl Fn(&T) -> &str) -> Vec<Vec<T>> {
        let mut counts = BTreeMap::<_, usize>::new();
        let mut waves = BTreeMap::<_, Vec<_>>::new();
        for item in items {
            let count = counts.entry(self.route(login(&item)).first_hop).or_default();
            waves.entry(*count / LOGINS_AT_ONCE).or_default().push(item);
            *count += 1;
        }
        waves.into_values().collect()
    }

    /// Returns those of `logins` that do not answer, each with the last line of ssh's errors.
    pub(super) fn unreachable(&self, logins: BTreeSet<&String>) -> Result<BTreeMap<String, String>> {
        let start_check = |login: &String| {
            let stderr = tempfile::tempfile()?;
            let mut check = self.to(login);
            check.arg("true").stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
            Ok((
                login.clone(),
                check.spawn().map_err(|cause| cannot_run(check.get_program(), cause))?,
                stderr,
            ))
        };
        let mut lost = BTreeMap::new();
        for wave in self.waves(logins.into_iter(), |login| login) {
            let checks = wave.into_iter().map(start_check).collect::<Result<Vec<_>>>()?;
            let deadline = Instant::now() + LONGEST_LOGIN;
            for (login, check, stderr) in checks {
                if !succeeds_by(check, deadline) {
                    let text = read_back(stderr).unwrap_or_default();
                    lost.insert(login, text.lines().next_back().unwrap_or("no answer").to_owned());
                }
            }
        }
        Ok(lost)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        command
    }

    /// Returns what `ssh -G` prints. Another command might take that flag for a host.
    fn config(&self, login: &str) -> Option<String> {
        Path::new(&self.words[0]).file_name().filter(|name| *name == "ssh")?;
        let output = tempfile::tempfile().ok()?;
        let mut query = self.command();
        query.args(["-G", login]).stdin(Stdio::null()).stderr(Stdio::null()).stdout(output.try_clone().ok()?);
        succeeds_by(query.spawn().ok()?, Instant::now() + LONGEST_LOGIN).then(|| read_back(output))?
    }
}

fn succeeds_by(mut process: Child, deadline: Instant) -> bool {
    while matches!(process.try_wait(), Ok(None)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    let _ = process.kill();
    process.wait().is_ok_and(|status| status.success())
}

fn read_back(mut file: impl Read + Seek) -> Option<String> {
    file.rewind().and_then(|()| std::io::read_to_string(file.take(1 << 16))).ok()
}

pub(super) fn cannot_run(program: &OsStr, cause: std::io::Error) -> Error {
    Error::settings(format!("cannot run {program:?}: {cause}; check --ssh"))
}
