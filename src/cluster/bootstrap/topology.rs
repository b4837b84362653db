//! Which process this is and how it finds the others, from the arguments and the environment.

use std::net::ToSocketAddrs;

use super::arguments::Cluster;
use super::hostfile;
use super::schedulers::{self, MEET, Scheduled};
use crate::{Error, Result};

const FIRST_PORT: usize = 2101;
/// Timely keeps a queue for every pair of workers in a process.
const MOST_WORKERS: usize = 1024;
/// Each pair of processes has three connections and twelve threads.
pub(crate) const MOST_PROCESSES: usize = 4096;

/// How many workers there are, and which are here.
#[derive(Clone, Copy)]
pub(crate) struct Topology {
    pub(crate) process: usize,
    pub(crate) processes: usize,
    /// The workers in each process.
    pub(crate) workers: usize,
    /// The workers in all processes on this host, which is known once they have joined.
    pub(crate) workers_on_host: usize,
    /// How many of the workers on this host come before this process's.
    pub(crate) earlier_on_host: usize,
    /// True if a lone process got a hostfile that may list others. Timely ignores it, but it hints at a forgotten `-n`.
    pub(crate) unused_hostfile: bool,
}

/// How this process finds the others.
pub(in crate::cluster) enum Peers {
    None,
    /// Each process's address.
    Listed(Vec<String>),
    /// The address of process 0, which sends each process the addresses of the others.
    Rendezvous(String),
}

impl Topology {
    /// Counts the workers on this host, given all processes' addresses.
    pub(in crate::cluster) fn among(self, addresses: &[String]) -> Self {
        let host = |address: &String| {
            let resolved = address.to_socket_addrs().ok()?.next()?.ip();
            Some((!resolved.is_loopback()).then_some(resolved))
        };
        let hosts: Vec<_> = addresses.iter().map(host).collect();
        let here = hosts.iter().filter(|&host| *host == hosts[self.process]).count().max(1);
        let earlier = hosts.iter().take(self.process).filter(|&host| *host == hosts[self.process]).count();
        Self { workers_on_host: self.workers * here, earlier_on_host: self.workers * earlier, ..self }
    }
}

impl Cluster {
    /// Returns the topology, or an error if the arguments are wrong.
    pub(crate) fn topology(&self) -> Result<Topology> {
        self.membership().map(|(topology, _)| topology)
    }

    /// Returns the topology and how to find the peers, or an error if the arguments are wrong.
    pub(in crate::cluster) fn membership(&self) -> Result<(Topology, Peers)> {
        let Self { workers, timeout, .. } = *self;
        let scheduled = self.scheduled()?;
        let process = self.process.or(scheduled.as_ref().map(|one| one.process)).unwrap_or(0);
        let processes = self.processes.or(scheduled.as_ref().and_then(|one| one.processes)).unwrap_or(1);
        if !(1..=MOST_WORKERS).contains(&workers) {
            return Err(Error::settings(format!("-w is {workers}; choose from 1 to {MOST_WORKERS} workers")));
        }
        if process >= processes || processes > MOST_PROCESSES {
            return Err(Error::settings(format!(
                "-p is {process} and -n is {processes}; processes count from 0, so -p must be below -n, which is at most {MOST_PROCESSES}"
            )));
        }
        if !(0.1..=1e9).contains(&timeout) {
            return Err(Error::settings(format!(
                "--timeout is {timeout}; choose from 0.1 seconds to a few years"
            )));
        }
        let expects_others = self.meet.is_some()
            || [MEET, schedulers::PROCESS].iter().any(|name| self.variable(name).is_some());
        if expects_others && self.processes.is_none() && scheduled.is_none() {
            return Err(Error::settings(
                "there is an address to meet at or an index, but no count of processes; give -n, which may be 1",
            ));
        }
        let names_others = |path: &std::path::PathBuf| {
            hostfile::read_lines(path).map_or(true, |lines| hostfile::addresses(lines, 2).is_ok())
        };
        let unused_hostfile = processes == 1 && self.hostfile.as_ref().is_some_and(names_others);
        let peers = if processes == 1 { Peers::None } else { self.peers(processes, scheduled)? };
        Ok((
            Topology {
                process,
                processes,
                workers,
                workers_on_host: workers,
                earlier_on_host: 0,
                unused_hostfile,
            },
            peers,
        ))
    }

    fn peers(&self, processes: usize, scheduled: Option<Scheduled>) -> Result<Peers> {
        let meet = self.meet.clone().or(self.variable(MEET));
        let addresses = match (&self.addresses, &self.hostfile, meet, scheduled) {
            (Some(addresses), ..) => addresses.clone(),
            (_, Some(path), ..) => hostfile::addresses(hostfile::read_lines(path)?, processes)
                .map_err(|error| error.within(format!("{path:?}")))?,
            (_, _, Some(meet), _) | (.., Some(Scheduled { meet: Some(meet), .. })) => {
                if hostfile::split_address(&meet).is_none() {
                    return Err(Error::settings(format!(
                        "the address to meet at is {meet:?}; write it as host:port"
                    )));
                }
                return Ok(Peers::Rendezvous(meet));
            }
            (.., Some(Scheduled { by, .. })) => {
                return Err(Error::settings(format!(
                    "{by} does not say where process 0 is; give --meet HOST:PORT, or a hostfile"
                )));
            }
            _ => (0..processes).map(|at| format!("localhost:{}", FIRST_PORT + at)).collect(),
        };
        for (index, address) in addresses.iter().enumerate() {
            if let Some(other) = addresses[..index].iter().position(|other| other == address) {
                return Err(Error::settings(format!(
                    "processes {other} and {index} both have the address {address:?}; give each its own port"
                )));
            }
        }
        Ok(Peers::Listed(addresses))
    }
}
