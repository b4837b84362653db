//! Connects every pair of processes, within a deadline.
//!
//! Each process dials those with lower indices, three times: for Timely, for the control link and for
//! the mesh. Whatever does not [greet](super::greeting) as a peer is dropped.

use std::collections::VecDeque;
use std::io;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::greeting::{CHANNELS, Caller, Heard, Hello, Token, greet};
use super::membership::Peers;
use super::{Cluster, Topology, meeting};
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(2);
/// How long one attempt to connect may block before the deadline is looked at again.
const ATTEMPT: Duration = Duration::from_secs(2);
/// Past this many connections that have yet to say hello, the oldest is dropped.
const MOST_SILENT: usize = 256;

/// The connections to one peer.
pub(super) struct Link {
    pub(super) data: TcpStream,
    pub(super) control: TcpStream,
    pub(super) mesh: TcpStream,
    /// Where the peer listens.
    pub(super) port: u16,
}

/// For each process; `None` for this one, and for any that has not joined.
pub(super) type Links = Vec<Option<Link>>;

pub(super) struct Joining<'a> {
    cluster: &'a Cluster,
    token: Token,
    pub(super) own: Hello,
    listener: TcpListener,
    pub(super) deadline: Instant,
    abandoned: AtomicBool,
    has_refused: AtomicBool,
}

/// The links, and each process's address.
pub(super) fn join(cluster: &Cluster, topology: Topology, peers: Peers) -> Result<(Links, Vec<String>)> {
    let Topology { process, processes, workers, .. } = topology;
    let (token, listener) = match &peers {
        Peers::None => return Ok((vec![None], Vec::new())),
        Peers::Listed(addresses) => (cluster.find_token()?, listen(process, addresses)?),
        Peers::Meeting(address) => (cluster.find_token()?, meeting::listen(process, address)?),
    };
    let local = listener.local_addr()?;
    if token.0.is_empty() && !local.ip().is_loopback() && !cluster.quiet {
        crate::error::print_warning(&format!(
            "process {process} listens on {local} with no job token, so whoever can reach it can join; set EPOCHFLOW_TOKEN"
        ));
    }
    let own = Hello {
        process,
        processes,
        workers,
        channel: 0,
        port: local.port(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    let (deadline, [abandoned, has_refused]) = (Instant::now() + cluster.peer_timeout(), Default::default());
    let mut joining = Joining { cluster, token, own, listener, deadline, abandoned, has_refused };
    let (mut links, addresses) = match peers {
        Peers::Meeting(address) => meeting::meet(&joining, &address)?,
        Peers::Listed(addresses) => (Links::new(), addresses),
        Peers::None => unreachable!("a lone process has returned"),
    };
    if links.len() < processes {
        joining.deadline = Instant::now() + cluster.peer_timeout();
        links.extend(joining.connect(&addresses, links.len())?);
    }
    joining.check_whole(&links, |peer| addresses.get(peer)).map(|()| (links, addresses))
}

pub(super) fn cannot_listen(process: usize, address: &str, cause: io::Error) -> Error {
    Error::cluster(format!(
        "process {process} cannot listen on {address:?}: {cause}; give it a free port of this host"
    ))
}

fn listen(process: usize, addresses: &[String]) -> Result<TcpListener> {
    let address = &addresses[process];
    let listener = TcpListener::bind(address).map_err(|cause| cannot_listen(process, address, cause))?;
    let is_remote = |address: &&String| {
        address.to_socket_addrs().is_ok_and(|mut all| all.all(|one| !one.ip().is_loopback()))
    };
    if let (true, Some(remote)) =
        (listener.local_addr()?.ip().is_loopback(), addresses[process + 1..].iter().find(is_remote))
    {
        return Err(Error::settings(format!(
            "{address:?} is a loopback address on its own host, which {remote:?} cannot reach; put this host's IP address in the hostfile"
        )));
    }
    Ok(listener)
}

impl Joining<'_> {
    /// The links to the processes from `first` on.
    fn connect(&self, addresses: &[String], first: usize) -> Result<Links> {
        let (lower, higher) = thread::scope(|scope| {
            let dial = |peer: usize| scope.spawn(move || self.or_abandon(self.dial(peer, &addresses[peer])));
            let dialling: Vec<_> = (first..self.own.process).map(dial).collect();
            let higher = self.or_abandon(self.accept());
            let lower = dialling.into_iter().map(|thread| thread.join().expect("dialling does not panic"));
            (lower.collect::<Vec<_>>(), higher)
        });
        Ok(lower.into_iter().collect::<Result<Links>>()?.into_iter().chain([None]).chain(higher?).collect())
    }

    pub(super) fn check_whole<'a>(
        &self,
        links: &Links,
        address: impl Fn(usize) -> Option<&'a String>,
    ) -> Result<()> {
        let missing = (0..links.len()).filter(|&peer| peer != self.own.process && links[peer].is_none());
        let name = |peer| {
            format!("process {peer}{}", address(peer).map(|at| format!(" ({at:?})")).unwrap_or_default())
        };
        let missing: Vec<_> = missing.map(name).collect();
        let advice = match self.has_refused.load(Relaxed) {
            true => "a process with another job token was turned away, so give all the same",
            false => "check that it started and can be reached, or raise --timeout",
        };
        match missing.is_empty() {
            true => Ok(()),
            false => Err(Error::cluster(format!(
                "{} did not join within {:?}; {advice}",
                missing.join(" and "),
                self.cluster.peer_timeout()
            ))),
        }
    }

    fn waiting(&self) -> bool {
        Instant::now() < self.deadline && !self.abandoned.load(Relaxed)
    }

    fn or_abandon<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.abandoned.store(true, Relaxed))
    }

    fn check(&self, peer: &Hello) -> Result<()> {
        let describe = [
            |hello: &Hello| format!("epochflow {}", hello.version),
            |hello: &Hello| format!("-n {} -w {}", hello.processes, hello.workers),
        ];
        match describe
            .map(|describe| [&self.own, peer].map(describe))
            .into_iter()
            .find(|[ours, theirs]| ours != theirs)
        {
            Some([ours, theirs]) => Err(Error::settings(format!(
                "process {} has {ours}, but process {} has {theirs}; start all with the same",
                self.own.process, peer.process
            ))),
            None => Ok(()),
        }
    }

    fn joined(&self, peer: &Hello, sockets: Vec<TcpStream>) -> Result<Link> {
        for socket in &sockets {
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(None)?;
            crate::device::stop_pacing(socket);
        }
        if self.cluster.report {
            eprintln!("process {}: connected to process {}", self.own.process, peer.process);
        }
        let [data, control, mesh] = sockets.try_into().expect("each channel has a socket");
        Ok(Link { data, control, mesh, port: peer.port })
    }

    pub(super) fn dial(&self, peer: usize, address: &str) -> Result<Option<Link>> {
        let mut sockets = Vec::new();
        while self.waiting() {
            let Ok((socket, hello)) = self.try_dial(address, sockets.len()) else {
                sockets.clear();
                thread::sleep(10 * POLL);
                continue;
            };
            let hello = hello.ok_or_else(|| {
                Error::settings(format!(
                    "process {peer} ({address:?}) has another job token than process {}; give all the same, or this job another port",
                    self.own.process
                ))
            })?;
            self.check(&hello)?;
            if hello.process != peer {
                return Err(Error::settings(format!(
                    "process {} answered at {address:?}, the address of process {peer}; give all the same hostfile",
                    hello.process
                )));
            }
            sockets.push(socket);
            if sockets.len() == CHANNELS {
                return self.joined(&hello, sockets).map(Some);
            }
        }
        Ok(None)
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now()).max(POLL)
    }

    fn try_dial(&self, address: &str, channel: usize) -> io::Result<(TcpStream, Option<Hello>)> {
        let connect = |address| TcpStream::connect_timeout(&address, self.time_left().min(ATTEMPT)).ok();
        let socket = address.to_socket_addrs()?.find_map(connect).ok_or(io::ErrorKind::ConnectionRefused)?;
        socket.set_read_timeout(Some(self.time_left())).and(socket.set_nodelay(true))?;
        let hello = greet(&socket, &self.token, &Hello { channel, ..self.own.clone() })?;
        Ok((socket, hello))
    }

    /// The links to the processes after this one.
    pub(super) fn accept(&self) -> Result<Links> {
        let first = self.own.process + 1;
        let mut sockets: Vec<_> = (first..self.own.processes).map(|_| [const { None }; CHANNELS]).collect();
        let mut silent = VecDeque::new();
        self.listener.set_nonblocking(true)?;
        while sockets.iter().flatten().any(Option::is_none) && self.waiting() {
            silent.extend(
                self.listener.incoming().map_while(Result::ok).take(MOST_SILENT / 2).flat_map(Caller::new),
            );
            silent.drain(..silent.len().saturating_sub(MOST_SILENT));
            for mut caller in std::mem::take(&mut silent) {
                match caller.listen(&self.token, &self.own) {
                    Ok(Heard::Nothing) => silent.push_back(caller),
                    Ok(Heard::WrongToken) => self.has_refused.store(true, Relaxed),
                    // Our answer has gone out, so the peer can name the cause of a refusal too.
                    Ok(Heard::Peer(hello)) => {
                        self.check(&hello)?;
                        if let Some(at) = hello.process.checked_sub(first) {
                            let channel = hello.channel;
                            sockets[at][channel] = Some((caller.socket, hello));
                        }
                    }
                    Err(_) => {}
                }
            }
            thread::sleep(POLL);
        }
        let link = |channels: [Option<(TcpStream, Hello)>; CHANNELS]| {
            let greeted: Option<(Vec<_>, Vec<_>)> = channels.into_iter().collect();
            greeted.map(|(sockets, hellos)| self.joined(&hellos[0], sockets)).transpose()
        };
        sockets.into_iter().map(link).collect()
    }
}
