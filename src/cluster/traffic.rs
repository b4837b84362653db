//! Counts what a process sends to the others.

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use timely::communication::allocator::zero_copy::stream::Stream;

#[derive(Default)]
pub(crate) struct Traffic {
    bytes: AtomicU64,
    /// Those of the bytes that are gradients and weights.
    pub(super) float_bytes: AtomicU64,
    writes: AtomicU64,
}

impl Traffic {
    /// So far: all bytes, those of gradients and weights, and the writes to sockets.
    pub(crate) fn sent(&self) -> [u64; 3] {
        [&self.bytes, &self.float_bytes, &self.writes].map(|count| count.load(Relaxed))
    }
}

pub(super) struct Counted(pub(super) TcpStream, pub(super) Arc<Traffic>);

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        let written = self.0.write_vectored(pieces)?;
        self.1.bytes.fetch_add(written as u64, Relaxed);
        self.1.writes.fetch_add(1, Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Read for Counted {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Stream for Counted {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.try_clone()?, self.1.clone()))
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking)
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }
}
