//! Connects every pair of processes, within a deadline.
//!
//! Each process dials those with lower indices, twice: once for Timely and once for the control
//! link. Both ends of a connection open with a [`Hello`]. Whatever else connects is dropped.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::Cluster;
use crate::{Error, Result};

/// Ends with the version of the protocol.
const MAGIC: [u8; 16] = *b"epochflow link 1";
const HELLO_BYTES: usize = MAGIC.len() + 4 * 4;
const POLL: Duration = Duration::from_millis(5);
/// How long one attempt to connect may block before the deadline is looked at again.
const ATTEMPT: Duration = Duration::from_secs(2);
/// Past this many connections that have yet to say hello, the oldest is dropped.
const MOST_SILENT: usize = 256;

/// The two connections to one peer.
pub(super) struct Link {
    pub(super) data: TcpStream,
    pub(super) control: TcpStream,
}

#[derive(Clone, Copy)]
struct Hello {
    process: usize,
    processes: usize,
    workers: usize,
    /// 0 for data, 1 for control.
    channel: usize,
}

impl Hello {
    fn encode(&self) -> Vec<u8> {
        let words = [self.process, self.processes, self.workers, self.channel];
        MAGIC.into_iter().chain(words.into_iter().flat_map(|word| (word as u32).to_le_bytes())).collect()
    }

    fn decode(bytes: &[u8; HELLO_BYTES]) -> Option<Self> {
        let (words, _) = bytes.strip_prefix(&MAGIC)?.as_chunks();
        let word = |at: usize| u32::from_le_bytes(words[at]) as usize;
        let hello = Self { process: word(0), processes: word(1), workers: word(2), channel: word(3) };
        (hello.channel < 2 && hello.process < hello.processes).then_some(hello)
    }
}

struct Joining<'a> {
    cluster: &'a Cluster,
    addresses: &'a [String],
    deadline: Instant,
    abandoned: AtomicBool,
}

/// A link for each process, and `None` for this one.
pub(super) fn join(cluster: &Cluster, addresses: &[String]) -> Result<Vec<Option<Link>>> {
    let address = &addresses[cluster.process];
    let listener = TcpListener::bind(address).map_err(|cause| {
        Error::cluster(format!(
            "process {} cannot listen on {address:?}: {cause}; give it a free port of this host in the hostfile",
            cluster.process
        ))
    })?;
    let is_remote = |address: &&String| {
        address.to_socket_addrs().is_ok_and(|mut all| all.all(|one| !one.ip().is_loopback()))
    };
    if let (true, Some(remote)) =
        (listener.local_addr()?.ip().is_loopback(), addresses[cluster.process + 1..].iter().find(is_remote))
    {
        return Err(Error::settings(format!(
            "{address:?} is a loopback address on its own host, which {remote:?} cannot reach; put this host's IP address in the hostfile"
        )));
    }
    let deadline = Instant::now() + cluster.patience();
    let joining = &Joining { cluster, addresses, deadline, abandoned: AtomicBool::new(false) };
    let (lower, higher) = thread::scope(|scope| {
        let dial = |peer| scope.spawn(move || joining.or_abandon(joining.dial(peer)));
        let dialling: Vec<_> = (0..cluster.process).map(dial).collect();
        let higher = joining.or_abandon(joining.accept(&listener));
        let lower = dialling.into_iter().map(|thread| thread.join().expect("dialling does not panic"));
        (lower.collect::<Vec<_>>(), higher)
    });
    let mut links = lower.into_iter().collect::<Result<Vec<_>>>()?;
    links.push(None);
    links.extend(higher?);

    let missing = (0..links.len()).filter(|&peer| peer != cluster.process && links[peer].is_none());
    let missing: Vec<_> = missing.map(|peer| format!("process {peer} ({:?})", addresses[peer])).collect();
    if !missing.is_empty() {
        return Err(Error::cluster(format!(
            "{} did not join within {:?}; check that it started and can be reached, or raise --timeout",
            missing.join(" and "),
            cluster.patience()
        )));
    }
    Ok(links)
}

impl Joining<'_> {
    fn waiting(&self) -> bool {
        Instant::now() < self.deadline && !self.abandoned.load(Relaxed)
    }

    fn or_abandon<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.abandoned.store(true, Relaxed))
    }

    fn hello(&self, channel: usize) -> Vec<u8> {
        let Cluster { process, processes, workers, .. } = *self.cluster;
        Hello { process, processes, workers, channel }.encode()
    }

    fn check(&self, peer: &Hello) -> Result<()> {
        let Cluster { process, processes, workers, .. } = *self.cluster;
        if (peer.processes, peer.workers) != (processes, workers) {
            return Err(Error::settings(format!(
                "process {process} has -n {processes} -w {workers}, but process {} has -n {} -w {}; \
                 start all with the same",
                peer.process, peer.processes, peer.workers
            )));
        }
        Ok(())
    }

    fn joined(&self, peer: usize, data: TcpStream, control: TcpStream) -> Result<Link> {
        for socket in [&data, &control] {
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(None)?;
            socket.set_nodelay(true)?;
            crate::device::stop_pacing(socket);
        }
        if self.cluster.report {
            eprintln!("process {}: connected to process {peer}", self.cluster.process);
        }
        Ok(Link { data, control })
    }

    fn dial(&self, peer: usize) -> Result<Option<Link>> {
        let mut sockets = Vec::new();
        while sockets.len() < 2 && self.waiting() {
            match self.try_dial(peer, sockets.len()) {
                // Dialling a closed port on loopback can reach the dialling socket itself.
                Ok((socket, Some(hello))) if hello.process != self.cluster.process => {
                    self.check(&hello)?;
                    if hello.process != peer {
                        return Err(Error::settings(format!(
                            "process {} answered at {:?}, the address of process {peer}; give all the same hostfile",
                            hello.process, self.addresses[peer]
                        )));
                    }
                    sockets.push(socket);
                }
                _ => thread::sleep(4 * POLL),
            }
        }
        let Ok([data, control]) = <[_; 2]>::try_from(sockets) else { return Ok(None) };
        self.joined(peer, data, control).map(Some)
    }

    fn try_dial(&self, peer: usize, channel: usize) -> io::Result<(TcpStream, Option<Hello>)> {
        let left = || self.deadline.saturating_duration_since(Instant::now()).max(POLL);
        let mut resolved = self.addresses[peer].to_socket_addrs()?;
        let socket =
            resolved.find_map(|address| TcpStream::connect_timeout(&address, left().min(ATTEMPT)).ok());
        let mut socket = socket.ok_or(io::ErrorKind::ConnectionRefused)?;
        socket.set_read_timeout(Some(left()))?;
        socket.write_all(&self.hello(channel))?;
        let mut answer = [0; HELLO_BYTES];
        socket.read_exact(&mut answer)?;
        Ok((socket, Hello::decode(&answer)))
    }

    /// The links to the processes after this one.
    fn accept(&self, listener: &TcpListener) -> Result<Vec<Option<Link>>> {
        let first = self.cluster.process + 1;
        let mut sockets: Vec<_> = (first..self.cluster.processes).map(|_| [None, None]).collect();
        let mut silent = VecDeque::new();
        listener.set_nonblocking(true)?;
        while sockets.iter().flatten().any(Option::is_none) && self.waiting() {
            for socket in listener.incoming().map_while(Result::ok).take(MOST_SILENT / 2) {
                socket.set_nonblocking(true)?;
                silent.push_back(socket);
            }
            silent.drain(..silent.len().saturating_sub(MOST_SILENT));
            for mut socket in std::mem::take(&mut silent) {
                let mut bytes = [0; HELLO_BYTES];
                match socket.peek(&mut bytes) {
                    Ok(HELLO_BYTES) => {}
                    Ok(1..) => {
                        silent.push_back(socket);
                        continue;
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                        silent.push_back(socket);
                        continue;
                    }
                    Ok(0) | Err(_) => continue,
                }
                let Some(hello) = Hello::decode(&bytes) else { continue };
                // The answer goes out before any refusal, so that the peer can name the cause too.
                if socket.read_exact(&mut bytes).and(socket.write_all(&self.hello(hello.channel))).is_ok() {
                    self.check(&hello)?;
                    if let Some(at) = hello.process.checked_sub(first) {
                        sockets[at][hello.channel] = Some(socket);
                    }
                }
            }
            thread::sleep(POLL);
        }
        let link = |(at, [data, control]): (usize, [Option<TcpStream>; 2])| {
            data.zip(control).map(|(data, control)| self.joined(first + at, data, control)).transpose()
        };
        sockets.into_iter().enumerate().map(link).collect()
    }
}
