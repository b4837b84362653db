//! Dials and accepts the connections between this process and its peers.
//!
//! Each process dials those with lower indices, three times: for Timely, for the control link and for
//! the mesh. A connection that fails the [handshake](super::handshake) is dropped.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::arguments::Cluster;
use super::handshake::{self, CHANNELS, Hello, Incoming, Progress, Token};
use super::topology::Topology;
use crate::cluster::sockets::stop_pacing;
use crate::{Error, Result};

/// Raise this whenever the messages between processes change, so that builds of one version number refuse each other.
const PROTOCOL: u32 = 3;
const POLL: Duration = Duration::from_millis(2);
/// How long one attempt to connect may block before the deadline is looked at again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Past this many connections that have not finished the handshake, the oldest is dropped.
const MOST_PENDING: usize = 256;

/// The connections to one peer. Threads share the sockets, since a copy would take another descriptor.
pub(in crate::cluster) struct Connections {
    pub(in crate::cluster) data: Arc<TcpStream>,
    pub(in crate::cluster) control: Arc<TcpStream>,
    pub(in crate::cluster) mesh: Arc<TcpStream>,
    /// The port that the peer listens on.
    pub(super) port: u16,
}

/// The connections to each process. The entry is `None` for this process, and for any that has not joined.
pub(super) type PeerConnections = Vec<Option<Connections>>;

pub(super) struct Connector<'a> {
    cluster: &'a Cluster,
    token: Token,
    pub(super) own: Hello,
    listener: TcpListener,
    deadline: Instant,
    /// Set when one thread has failed, so that the others stop waiting.
    abandoned: AtomicBool,
    has_refused_token: AtomicBool,
}

pub(super) fn cannot_listen(process: usize, address: &str, cause: io::Error) -> Error {
    Error::cluster(format!(
        "process {process} cannot listen on {address:?}: {cause}; give it a free port of this host"
    ))
}

impl<'a> Connector<'a> {
    pub(super) fn new(
        cluster: &'a Cluster,
        topology: Topology,
        token: Token,
        listener: TcpListener,
    ) -> Result<Self> {
        let own = Hello {
            process: topology.process,
            processes: topology.processes,
            workers: topology.workers,
            channel: 0,
            port: listener.local_addr()?.port(),
            version: format!("{} (protocol {PROTOCOL})", env!("CARGO_PKG_VERSION")),
        };
        Ok(Self {
            cluster,
            token,
            own,
            listener,
            deadline: Instant::now() + cluster.peer_timeout(),
            abandoned: AtomicBool::new(false),
            has_refused_token: AtomicBool::new(false),
        })
    }

    /// Connects to the processes after those in `known`, with a new deadline.
    pub(super) fn connect_rest(
        mut self,
        mut known: PeerConnections,
        addresses: &[String],
    ) -> Result<PeerConnections> {
        if known.len() < self.own.processes {
            self.deadline = Instant::now() + self.cluster.peer_timeout();
            known.extend(self.connect_from(known.len(), addresses)?);
        }
        self.check_all_joined(&known, |peer| addresses.get(peer))?;
        Ok(known)
    }

    fn connect_from(&self, first: usize, addresses: &[String]) -> Result<PeerConnections> {
        thread::scope(|scope| {
            let dial = |peer: usize| scope.spawn(move || self.or_abandon(self.dial(peer, &addresses[peer])));
            let dialling: Vec<_> = (first..self.own.process).map(dial).collect();
            let higher = self.or_abandon(self.accept());
            let lower = dialling.into_iter().map(|thread| thread.join().expect("dialling does not panic"));
            let mut connections = lower.collect::<Result<PeerConnections>>()?;
            connections.push(None);
            connections.extend(higher?);
            Ok(connections)
        })
    }

    pub(super) fn check_all_joined<'b>(
        &self,
        connections: &PeerConnections,
        address: impl Fn(usize) -> Option<&'b String>,
    ) -> Result<()> {
        let is_missing = |&peer: &usize| peer != self.own.process && connections[peer].is_none();
        let name = |peer| {
            format!("process {peer}{}", address(peer).map(|at| format!(" ({at:?})")).unwrap_or_default())
        };
        let missing: Vec<_> = (0..connections.len()).filter(is_missing).map(name).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let advice = if self.has_refused_token.load(Relaxed) {
            "a process with another job token was turned away, so give all the same"
        } else {
            "check that it started and can be reached, or raise --timeout"
        };
        Err(Error::cluster(format!(
            "{} did not join within {:?}; {advice}",
            missing.join(" and "),
            self.cluster.peer_timeout()
        )))
    }

    fn is_waiting(&self) -> bool {
        Instant::now() < self.deadline && !self.abandoned.load(Relaxed)
    }

    fn or_abandon<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.abandoned.store(true, Relaxed))
    }

    fn check_compatible(&self, peer: &Hello) -> Result<()> {
        let version = |hello: &Hello| format!("epochflow {}", hello.version);
        let size = |hello: &Hello| format!("-n {} -w {}", hello.processes, hello.workers);
        for describe in [version, size] {
            let ours = describe(&self.own);
            let theirs = describe(peer);
            if ours != theirs {
                return Err(Error::settings(format!(
                    "process {} has {ours}, but process {} has {theirs}; start all with the same",
                    self.own.process, peer.process
                )));
            }
        }
        Ok(())
    }

    fn finish_connections(&self, peer: &Hello, sockets: Vec<TcpStream>) -> Result<Connections> {
        for socket in &sockets {
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(None)?;
            stop_pacing(socket);
        }
        if self.cluster.report {
            let _ =
                writeln!(io::stderr(), "process {}: connected to process {}", self.own.process, peer.process);
        }
        let sockets: [_; CHANNELS] = sockets.try_into().expect("each channel has a socket");
        let [data, control, mesh] = sockets.map(Arc::new);
        Ok(Connections { data, control, mesh, port: peer.port })
    }

    /// Returns `None` if the peer has not answered by the deadline.
    pub(super) fn dial(&self, peer: usize, address: &str) -> Result<Option<Connections>> {
        let mut sockets = Vec::new();
        while self.is_waiting() {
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
            self.check_compatible(&hello)?;
            if hello.process != peer {
                return Err(Error::settings(format!(
                    "process {} answered at {address:?}, the address of process {peer}; give all the same hostfile",
                    hello.process
                )));
            }
            sockets.push(socket);
            if sockets.len() == CHANNELS {
                return self.finish_connections(&hello, sockets).map(Some);
            }
        }
        Ok(None)
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now()).max(POLL)
    }

    fn try_dial(&self, address: &str, channel: usize) -> io::Result<(TcpStream, Option<Hello>)> {
        let connect =
            |address| TcpStream::connect_timeout(&address, self.time_left().min(CONNECT_TIMEOUT)).ok();
        let socket = address.to_socket_addrs()?.find_map(connect).ok_or(io::ErrorKind::ConnectionRefused)?;
        socket.set_read_timeout(Some(self.time_left())).and(socket.set_nodelay(true))?;
        let hello = handshake::initiate(&socket, &self.token, &Hello { channel, ..self.own.clone() })?;
        Ok((socket, hello))
    }

    /// Accepts the connections of the processes after this one.
    pub(super) fn accept(&self) -> Result<PeerConnections> {
        let first = self.own.process + 1;
        let mut sockets: Vec<_> = (first..self.own.processes).map(|_| [const { None }; CHANNELS]).collect();
        let mut pending = VecDeque::new();
        self.listener.set_nonblocking(true)?;
        while sockets.iter().flatten().any(Option::is_none) && self.is_waiting() {
            pending.extend(
                self.listener.incoming().map_while(Result::ok).take(MOST_PENDING / 2).flat_map(Incoming::new),
            );
            pending.drain(..pending.len().saturating_sub(MOST_PENDING));
            for mut incoming in std::mem::take(&mut pending) {
                match incoming.advance(&self.token, &self.own) {
                    Ok(Progress::Pending) => pending.push_back(incoming),
                    Ok(Progress::WrongToken) => self.has_refused_token.store(true, Relaxed),
                    // Our answer has gone out, so the peer can name the cause of a refusal too.
                    Ok(Progress::Peer(hello)) => {
                        self.check_compatible(&hello)?;
                        if let Some(at) = hello.process.checked_sub(first) {
                            let channel = hello.channel;
                            sockets[at][channel] = Some((incoming.socket, hello));
                        }
                    }
                    Err(_) => {}
                }
            }
            thread::sleep(POLL);
        }
        let complete = |channels: [Option<(TcpStream, Hello)>; CHANNELS]| {
            let accepted: Option<(Vec<_>, Vec<_>)> = channels.into_iter().collect();
            accepted.map(|(sockets, hellos)| self.finish_connections(&hellos[0], sockets)).transpose()
        };
        sockets.into_iter().map(complete).collect()
    }
}
