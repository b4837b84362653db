//! A message on the wire: a [`Header`], metadata in bincode, and floats.
//!
//! Floats go from their tensors straight into the socket. They come out of it into a buffer that is
//! used again, or straight into the weights.

use std::io::{self, IoSlice, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::traffic::CountingStream;
use crate::{Error, Result};

/// The channel of the default process group.
pub(in crate::cluster) const WORLD_CHANNEL: u64 = 0;

/// Tells a message from all others that one process sends to another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tag {
    /// Identifies the process group.
    pub(in crate::cluster) channel: u64,
    /// Counts the group's collectives, or the steps of a reducer.
    pub(in crate::cluster) sequence: u64,
    pub(in crate::cluster) kind: u32,
    pub(in crate::cluster) index: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum MessageKind {
    /// The serialized values of a broadcast, a gather or an all-gather.
    Values,
    /// A result for another worker of the same process. It never reaches a socket.
    Local,
    /// A part of the tensors of an allreduce.
    Sum,
    Gradient,
    /// A shard of the weights, which is received in place.
    Weights,
    /// The weights of a parameter that was updated whole.
    Parameter,
    TableGradient,
    TableWeights,
    /// The sender's workers have returned, so they make no more calls in the default group.
    End,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) tag: Tag,
    metadata_bytes: u64,
    pub(super) floats: u64,
}

/// The sending end of a connection.
pub(crate) struct MessageWriter {
    pub(super) stream: CountingStream,
    /// A buffer for sums that are made only to be sent.
    pub(crate) scratch: Vec<f32>,
}

impl MessageWriter {
    /// Sends one message. The receiver sees the slices joined into one.
    pub(crate) fn send(&mut self, tag: Tag, metadata: &impl Serialize, slices: &[&[f32]]) -> io::Result<()> {
        self.send_encoded(tag, &bincode::serialize(metadata).map_err(io::Error::other)?, slices)
    }

    /// Sends metadata that is in bincode already, so that one copy can serve all peers.
    pub(in crate::cluster) fn send_encoded(
        &mut self,
        tag: Tag,
        metadata: &[u8],
        slices: &[&[f32]],
    ) -> io::Result<()> {
        let floats = slices.iter().map(|slice| slice.len() as u64).sum();
        let header = Header { tag, metadata_bytes: metadata.len() as u64, floats };
        let slices = slices.iter().map(|slice| bytemuck::cast_slice(slice));
        let mut parts: Vec<_> =
            [bytemuck::bytes_of(&header), metadata].into_iter().chain(slices).map(IoSlice::new).collect();

        let mut rest = &mut parts[..];
        while !rest.is_empty() {
            match self.stream.write_vectored(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        self.stream.traffic.float_bytes.fetch_add(4 * floats, Relaxed);
        Ok(())
    }
}

/// The buffers of dropped messages. There are never more than were in use at once.
pub(super) type BufferPool = Arc<Mutex<Vec<Vec<f32>>>>;

/// A message that has been received.
#[derive(Default)]
pub(crate) struct Message {
    metadata: Vec<u8>,
    /// The buffer may be longer than `floats`, since growing it again would cost a pass to zero it.
    buffer: Option<(Vec<f32>, BufferPool)>,
    floats: usize,
}

impl Message {
    pub(super) fn read(header: &Header, socket: &mut impl Read, pool: &BufferPool) -> io::Result<Self> {
        let mut metadata = Vec::new();
        read_growing(socket, &mut metadata, header.metadata_bytes as usize)?;
        let floats = header.floats as usize;
        if floats == 0 {
            return Ok(Self { metadata, buffer: None, floats });
        }
        let mut buffer = pool.lock().unwrap().pop().unwrap_or_default();
        read_growing(socket, &mut buffer, floats)?;
        Ok(Self { metadata, buffer: Some((buffer, pool.clone())), floats })
    }

    pub(crate) fn metadata<T: DeserializeOwned>(&self) -> Result<T> {
        bincode::deserialize(&self.metadata).map_err(Error::cluster)
    }

    pub(crate) fn floats(&self) -> &[f32] {
        self.buffer.as_ref().map_or(&[], |(buffer, _)| &buffer[..self.floats])
    }
}

/// Fills the first `len` items of `buffer`. It grows only as they arrive, so a damaged length takes no memory.
fn read_growing<T: Pod>(socket: &mut impl Read, buffer: &mut Vec<T>, len: usize) -> io::Result<()> {
    const LEAST_GROWTH: usize = 1 << 20;
    let mut filled = 0;
    while filled < len {
        let end = len.min(buffer.len().max(filled + filled.max(LEAST_GROWTH)));
        buffer.reserve_exact(end.saturating_sub(buffer.len()));
        buffer.resize(end.max(buffer.len()), T::zeroed());
        socket.read_exact(bytemuck::cast_slice_mut(&mut buffer[filled..end]))?;
        filled = end;
    }
    Ok(())
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some((buffer, pool)) = self.buffer.take() {
            pool.lock().unwrap().push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use epochflow_core::fuzz::fuzz;

    #[test]
    fn fuzz_mesh_messages() {
        let metadata = bincode::serialize(&(vec!["a".to_owned()], Some(Error::user("b")))).unwrap();
        let header = Header { tag: Tag::zeroed(), metadata_bytes: metadata.len() as u64, floats: 3 };
        let whole = [bytemuck::bytes_of(&header), &metadata, &[0; 12]].concat();
        fuzz("a mesh message", &whole, |bytes| {
            let Some((header, mut rest)) = bytes.split_at_checked(size_of::<Header>()) else { return false };
            let header: Header = bytemuck::pod_read_unaligned(header);
            let Ok(message) = Message::read(&header, &mut rest, &BufferPool::default()) else { return false };
            assert_eq!(message.floats().len() as u64, header.floats);
            message.metadata::<(Vec<String>, Option<Error>)>().is_ok()
        });
    }
}
