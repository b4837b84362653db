//! A connection to each other process for what a step waits for: gradients, weights and global sums.
//!
//! Rows have Timely's connections, so they never queue ahead of these. Each connection has a thread
//! that sends and one that always reads, so no sender waits for anything but the network.

mod frame;
mod inbox;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;

use bytemuck::Zeroable;

use self::frame::{Header, Spares};
pub(crate) use self::frame::{Letter, Subject, Tag, Wire};
use self::inbox::Inbox;
pub(super) use self::inbox::Mail;
use super::traffic::{Counted, Traffic};
use crate::Result;
use crate::cluster::sockets::keep_send_queue_short;
use crate::device::{Flat, flush_denormals};
use crate::timeline::{Track, span};

type Job = Box<dyn FnOnce(&mut Wire) -> io::Result<()> + Send>;

pub(super) struct Mesh {
    pub(super) inbox: Inbox,
    pub(super) traffic: Arc<Traffic>,
    /// By channel.
    landings: Mutex<BTreeMap<u64, Weak<Flat>>>,
    spares: Spares,
    /// By process.
    links: BTreeMap<usize, Link>,
}

struct Link {
    wire: Mutex<Wire>,
    /// At most one step's messages. `None` once the mesh is closed.
    queue: Mutex<Option<VecDeque<Job>>>,
    queued: Condvar,
}

impl Mesh {
    /// The threads end when the mesh is closed and the sockets are shut down.
    pub(super) fn start(
        sockets: &[(usize, &TcpStream)],
        workers_on_host: usize,
        track: impl Fn(&str) -> Option<Track>,
    ) -> Result<Arc<Self>> {
        let (traffic, mut links) = (Arc::<Traffic>::default(), BTreeMap::new());
        for &(peer, socket) in sockets {
            keep_send_queue_short(socket);
            let wire = Mutex::new(Wire {
                socket: Counted(socket.try_clone()?, traffic.clone()),
                scratch: Vec::new(),
            });
            links.insert(
                peer,
                Link { wire, queue: Mutex::new(Some(VecDeque::new())), queued: Condvar::new() },
            );
        }
        let mesh = Arc::new(Self {
            inbox: Inbox::new(workers_on_host),
            traffic,
            landings: Mutex::default(),
            spares: Spares::default(),
            links,
        });
        for &(peer, socket) in sockets {
            for (name, sends) in [(format!("send to {peer}"), true), (format!("receive from {peer}"), false)]
            {
                let (own, socket, track) = (mesh.clone(), socket.try_clone()?, track(&name));
                thread::Builder::new().name(name).spawn(move || {
                    track.into_iter().for_each(Track::enter);
                    let _ended = Ending(&own, peer, &socket);
                    if sends { own.links[&peer].send_all() } else { own.receive_all(peer, &socket) }
                })?;
            }
        }
        Ok(mesh)
    }

    /// Has `job` run on the connection's thread, after those before it.
    pub(super) fn send(&self, peer: usize, job: Job) {
        self.links[&peer].enqueue(|queue| queue.push_back(job));
    }

    /// The same ahead of all that wait, and at once on this thread if the connection is idle.
    pub(super) fn send_now(&self, peer: usize, job: Job) {
        let link = &self.links[&peer];
        let Ok(mut wire) = link.wire.try_lock() else { return link.enqueue(|queue| queue.push_front(job)) };
        if job(&mut wire).is_err() {
            let _ = wire.socket.0.shutdown(Shutdown::Both);
        }
    }

    pub(super) fn land_in(&self, channel: u64, weights: &Arc<Flat>) {
        let mut landings = self.landings.lock().unwrap();
        landings.retain(|_, weights| weights.strong_count() > 0);
        landings.insert(channel, Arc::downgrade(weights));
    }

    pub(super) fn close(&self) {
        self.inbox.close();
        for link in self.links.values() {
            link.queue.lock().unwrap().take();
            link.queued.notify_one();
        }
    }

    fn receive_all(&self, peer: usize, socket: &TcpStream) -> io::Result<()> {
        let (mut socket, mut header) = (BufReader::new(socket), Header::zeroed());
        loop {
            socket.read_exact(bytemuck::bytes_of_mut(&mut header))?;
            let _span = span("receive");
            let letter = if header.tag.subject == Subject::Weights as u32 {
                self.land(&header, &mut socket).map(|()| Letter::default())
            } else {
                Letter::read(&header, &mut socket, &self.spares)
            };
            self.inbox.deliver((header.tag, peer), Mail::Letter(letter?));
        }
    }

    /// No peer sends weights before it has heard that all our backward passes are over.
    fn land(&self, header: &Header, socket: &mut impl Read) -> io::Result<()> {
        let (weights, piece) = (
            self.landings.lock().unwrap().get(&header.tag.channel).and_then(Weak::upgrade),
            header.tag.index as usize,
        );
        let fits = |weights: &Arc<Flat>| {
            piece < weights.pieces() && weights.range(piece).len() as u64 == header.floats
        };
        let weights = weights.filter(fits).ok_or(io::ErrorKind::InvalidData)?;
        weights.write(piece, |floats| socket.read_exact(bytemuck::cast_slice_mut(floats)))
    }
}

impl Link {
    fn enqueue(&self, add: impl FnOnce(&mut VecDeque<Job>)) {
        self.queue.lock().unwrap().as_mut().map(add);
        self.queued.notify_one();
    }

    fn send_all(&self) -> io::Result<()> {
        // Its sums must have the bits that a compute thread's would.
        flush_denormals();
        loop {
            let idle = |queue: &mut Option<VecDeque<Job>>| queue.as_ref().is_some_and(VecDeque::is_empty);
            let job = self
                .queued
                .wait_while(self.queue.lock().unwrap(), idle)
                .unwrap()
                .as_mut()
                .and_then(VecDeque::pop_front);
            let (Some(job), _span) = (job, span("send")) else { return Ok(()) };
            job(&mut self.wire.lock().unwrap())?;
        }
    }
}

/// However a connection's thread ends, both processes stop waiting for that connection.
struct Ending<'a>(&'a Mesh, usize, &'a TcpStream);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        let _ = self.2.shutdown(Shutdown::Both);
        self.0.inbox.lose(self.1);
    }
}
