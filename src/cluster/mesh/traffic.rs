//! Counts what a process sends to the others.

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use timely::communication::allocator::zero_copy::stream::Stream;

/// What a process has sent so far.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    pub(crate) bytes: u64,
    /// The part of the bytes that is gradients and weights.
    pub(crate) float_bytes: u64,
    /// The number of writes to sockets.
    pub(crate) writes: u64,
}

#[derive(Default)]
pub(super) struct Traffic {
    bytes: AtomicU64,
    pub(super) float_bytes: AtomicU64,
    writes: AtomicU64,
}

impl Traffic {
    pub(super) fn sent(&self) -> Sent {
        Sent {
            bytes: self.bytes.load(Relaxed),
            float_bytes: self.float_bytes.load(Relaxed),
            writes: self.writes.load(Relaxed),
        }
    }
}

/// A socket whose writes are added to its process's traffic.
pub(in crate::cluster) struct CountingStream {
    pub(super) socket: Arc<TcpStream>,
    pub(super) traffic: Arc<Traffic>,
}

impl CountingStream {
    pub(super) fn new(socket: &Arc<TcpStream>, traffic: &Arc<Traffic>) -> Self {
        Self { socket: socket.clone(), traffic: traffic.clone() }
    }
}

impl Write for CountingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let written = (&*self.socket).write_vectored(slices)?;
        self.traffic.bytes.fetch_add(written as u64, Relaxed);
        self.traffic.writes.fetch_add(1, Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self.socket).flush()
    }
}

impl Read for CountingStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        (&*self.socket).read(bytes)
    }
}

impl Stream for CountingStream {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self::new(&self.socket, &self.traffic))
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.socket.set_nonblocking(nonblocking)
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.socket.shutdown(how)
    }
}
