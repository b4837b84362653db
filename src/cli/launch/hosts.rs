//! The launcher's hostfile.

use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;

use super::ssh::Ssh;
use crate::cluster::schedulers::PORTS;
use crate::cluster::{MOST_PROCESSES, hostfile};
use crate::{Error, Result, Rng};

const LOCAL: &str = "localhost";

/// The place of one process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot {
    /// The `[user@]host`, as ssh takes it.
    pub(super) login: String,
    /// The port of the rendezvous, if this is process 0.
    port: Option<u16>,
}

impl Slot {
    pub(super) fn local() -> Self {
        Self { login: LOCAL.to_owned(), port: None }
    }

    pub(super) fn is_local(&self) -> bool {
        self.login == LOCAL
    }

    /// Returns this host with the hostfile's port, or else with one that nothing listens on.
    pub(super) fn rendezvous_address(&self, ssh: &Ssh, mut rng: Rng) -> String {
        let host = if self.is_local() { LOCAL.to_owned() } else { ssh.route(&self.login).host };
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let is_free = |port: &u16| match self.is_local() {
            true => TcpListener::bind(("127.0.0.1", *port)).is_ok(),
            false => {
                let mut addresses = format!("{host}:{port}").to_socket_addrs().into_iter().flatten();
                !addresses
                    .any(|address| TcpStream::connect_timeout(&address, Duration::from_millis(200)).is_ok())
            }
        };
        let mut candidates = (0..100).map(|_| PORTS.start + rng.below(PORTS.len() as u64) as u16);
        format!("{host}:{}", self.port.or_else(|| candidates.find(is_free)).unwrap_or(PORTS.start))
    }
}

/// Reads a hostfile. Each line is `[user@]host[:port] [slots=N]`, which covers Timely's hostfiles.
pub(super) fn read(path: &Path) -> Result<Vec<Slot>> {
    let mut slots = Vec::new();
    for (number, line) in hostfile::read_lines(path)? {
        let wrong = || {
            Error::settings(format!(
                "{path:?}: line {number} is {line:?}; write it as [user@]host[:port] [slots=N]"
            ))
        };
        let (slot, count) =
            parse(&line).filter(|(_, count)| *count <= MOST_PROCESSES - slots.len()).ok_or_else(wrong)?;
        slots.extend(vec![slot; count]);
    }
    if slots.iter().any(Slot::is_local) && !slots.iter().all(Slot::is_local) {
        return Err(Error::settings(format!(
            "{path:?} has localhost beside other hosts, which cannot reach it by that name; give its own"
        )));
    }
    Ok(slots)
}

fn parse(line: &str) -> Option<(Slot, usize)> {
    let mut words = line.split_whitespace();
    let place = words.next()?;
    let (login, port) =
        hostfile::split_address(place).map_or((place, None), |(login, port)| (login, Some(port)));
    let count = words.next().map_or(Some(1), |word| word.strip_prefix("slots=")?.parse().ok())?;
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "._-@".contains(character);
    let fits = login.chars().all(|one| is_plain(one) || (login.ends_with(']') && "[:]".contains(one)))
        && !login.starts_with('-');
    (fits && words.next().is_none()).then(|| (Slot { login: login.replace(['[', ']'], ""), port }, count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_a_login_a_port_and_slots_and_never_an_option_of_ssh() {
        let parsed = |line| parse(line).map(|(slot, count)| (slot.login, slot.port, count));
        assert_eq!(parsed("me@gpu-1.lab:2101  slots=4"), Some(("me@gpu-1.lab".to_owned(), Some(2101), 4)));
        assert_eq!(parsed("[fe80::1]"), Some(("fe80::1".to_owned(), None, 1)));
        assert!(
            ["-oProxyCommand=x", "a;b", "a:b", "a slots=x", "a slots=1 more"]
                .iter()
                .all(|line| parse(line).is_none())
        );
    }
}
