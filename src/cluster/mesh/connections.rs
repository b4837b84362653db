//! The connections of the mesh, with their queues and threads.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;

use bytemuck::Zeroable;

use super::frame::{BufferPool, Header, Listener, Message, MessageKind, MessageReader, MessageWriter, Tag};
use super::inbox::{Inbox, Payload};
use super::traffic::{CountingStream, Sent, Traffic};
use crate::Result;
use crate::cluster::sockets::keep_send_queue_short;
use crate::device::flush_denormals;
use crate::timeline::{Track, span};

type SendJob = Box<dyn FnOnce(&mut MessageWriter) -> io::Result<()> + Send>;

pub(in crate::cluster) struct Mesh {
    pub(in crate::cluster) inbox: Inbox,
    traffic: Arc<Traffic>,
    /// The listeners, by channel and kind of message.
    listeners: Mutex<BTreeMap<(u64, u32), Weak<dyn Listener>>>,
    buffers: BufferPool,
    /// The connection to each other process.
    connections: BTreeMap<usize, Connection>,
}

struct Connection {
    writer: Mutex<MessageWriter>,
    /// The queue holds at most one step's messages. It is `None` once the mesh is closed.
    queue: Mutex<Option<VecDeque<SendJob>>>,
    queued: Condvar,
}

impl Mesh {
    /// Starts two threads for each peer. They end when the mesh is closed and the sockets are shut down.
    pub(in crate::cluster) fn start(
        sockets: &[(usize, &Arc<TcpStream>)],
        workers_on_host: usize,
        track: impl Fn(&str) -> Option<Track>,
    ) -> Result<Arc<Self>> {
        let traffic = Arc::<Traffic>::default();
        let connections = sockets.iter().map(|&(peer, socket)| (peer, Connection::new(socket, &traffic)));
        let mesh = Arc::new(Self {
            inbox: Inbox::new(workers_on_host),
            connections: connections.collect(),
            traffic,
            listeners: Mutex::default(),
            buffers: BufferPool::default(),
        });
        for &(peer, socket) in sockets {
            for (name, sends) in [(format!("send to {peer}"), true), (format!("receive from {peer}"), false)]
            {
                let guard = DisconnectOnDrop { mesh: mesh.clone(), peer, socket: socket.clone() };
                let track = track(&name);
                thread::Builder::new().name(name).spawn(move || {
                    if let Some(track) = track {
                        track.enter();
                    }
                    // Both threads add floats, and must get the bits that a compute thread would.
                    flush_denormals();
                    let DisconnectOnDrop { mesh, socket, .. } = &guard;
                    if sends { mesh.connections[&peer].send_all() } else { mesh.receive_all(peer, socket) }
                })?;
            }
        }
        Ok(mesh)
    }

    /// Queues `job` for the connection's thread.
    pub(in crate::cluster) fn send(&self, peer: usize, job: SendJob) {
        self.connections[&peer].enqueue(|queue| queue.push_back(job));
    }

    /// Puts `job` at the head of the queue.
    pub(in crate::cluster) fn send_first(&self, peer: usize, job: SendJob) {
        self.connections[&peer].enqueue(|queue| queue.push_front(job));
    }

    /// Runs `job` on this thread if the connection is idle, and otherwise puts it at the head of the queue.
    pub(in crate::cluster) fn send_now(&self, peer: usize, job: SendJob) {
        let Ok(mut writer) = self.connections[&peer].writer.try_lock() else {
            return self.send_first(peer, job);
        };
        if job(&mut writer).is_err() {
            let _ = writer.stream.socket.shutdown(Shutdown::Both);
        }
    }

    /// Tells the peers that our workers have returned, so that none waits for a collective that will not come.
    pub(in crate::cluster) fn send_end(&self) {
        let tag = Tag { kind: MessageKind::End as u32, ..Tag::zeroed() };
        for &peer in self.connections.keys() {
            self.send(peer, Box::new(move |writer| writer.send(tag, &(), &[])));
        }
    }

    pub(in crate::cluster) fn listen(&self, channel: u64, kind: MessageKind, listener: Weak<dyn Listener>) {
        let mut listeners = self.listeners.lock().unwrap();
        listeners.retain(|_, listener| listener.strong_count() > 0);
        listeners.insert((channel, kind as u32), listener);
    }

    /// Wraps one of Timely's sockets, so that its bytes are counted with the mesh's.
    pub(in crate::cluster) fn count_writes_to(&self, socket: &Arc<TcpStream>) -> CountingStream {
        CountingStream::new(socket, &self.traffic)
    }

    pub(in crate::cluster) fn sent(&self) -> Sent {
        self.traffic.sent()
    }

    pub(in crate::cluster) fn close(&self) {
        self.inbox.close();
        for connection in self.connections.values() {
            connection.queue.lock().unwrap().take();
            connection.queued.notify_one();
        }
    }

    fn receive_all(&self, peer: usize, socket: &TcpStream) -> io::Result<()> {
        let mut socket = BufReader::new(socket);
        let mut header = Header::zeroed();
        loop {
            socket.read_exact(bytemuck::bytes_of_mut(&mut header))?;
            if header.tag.kind == MessageKind::End as u32 {
                self.inbox.peer_finished(peer);
                continue;
            }
            let _span = span("receive");
            if !header.tag.is_for_listener() {
                let message = Message::read(&header, &mut socket, &self.buffers)?;
                self.inbox.deliver((header.tag, peer), Payload::Remote(message));
                continue;
            }
            let Tag { channel, kind, .. } = header.tag;
            let listener = self.listeners.lock().unwrap().get(&(channel, kind)).and_then(Weak::upgrade);
            // Rows that were asked for ahead may come when their run is over.
            MessageReader::lend(&header, &mut socket, &self.buffers, |message| {
                listener.map_or(Ok(()), |listener| listener.receive(peer, message))
            })?;
            self.inbox.wake_watchers();
        }
    }
}

impl Connection {
    fn new(socket: &Arc<TcpStream>, traffic: &Arc<Traffic>) -> Self {
        keep_send_queue_short(socket);
        let writer = MessageWriter::new(CountingStream::new(socket, traffic));
        Self { writer: Mutex::new(writer), queue: Mutex::new(Some(VecDeque::new())), queued: Condvar::new() }
    }

    fn enqueue(&self, add: impl FnOnce(&mut VecDeque<SendJob>)) {
        if let Some(queue) = &mut *self.queue.lock().unwrap() {
            add(queue);
        }
        self.queued.notify_one();
    }

    /// Waits for a job. Returns `None` once the mesh is closed.
    fn next_job(&self) -> Option<SendJob> {
        let is_idle = |queue: &mut Option<VecDeque<SendJob>>| queue.as_ref().is_some_and(VecDeque::is_empty);
        self.queued.wait_while(self.queue.lock().unwrap(), is_idle).unwrap().as_mut()?.pop_front()
    }

    fn send_all(&self) -> io::Result<()> {
        while let Some(job) = self.next_job() {
            let _span = span("send");
            job(&mut self.writer.lock().unwrap())?;
        }
        Ok(())
    }
}

/// However a connection's thread ends, both processes must stop waiting for that connection.
struct DisconnectOnDrop {
    mesh: Arc<Mesh>,
    peer: usize,
    socket: Arc<TcpStream>,
}

impl Drop for DisconnectOnDrop {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        self.mesh.inbox.peer_disconnected(self.peer);
    }
}
