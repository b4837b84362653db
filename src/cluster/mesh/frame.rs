//! A message on the wire: a [`Header`], metadata in bincode, and floats.
//!
//! Floats go from their tensors straight into the socket. They come out of it into a buffer that is
//! used again, or straight into the weights. Only to another host do they go [without their zeros](zeros).

use std::borrow::Cow;
use std::io::{self, IoSlice, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::traffic::CountingStream;
use super::zeros;
use crate::cluster::sockets::is_on_this_host;
use crate::{Error, Result};

/// The channel of the default process group.
pub(in crate::cluster) const WORLD_CHANNEL: u64 = 0;

/// Fewer floats than this fit in a packet or two anyway.
const LEAST_COMPACTED: u64 = 512;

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
    TableGradient,
    TableWeights,
    /// A shard's new weights. This and the next two kinds go to a [`Listener`].
    Weights,
    /// A request to the process that holds some rows of a sharded table.
    TableRequest,
    TableReply,
    /// The sender's workers have returned, so they make no more calls in the default group.
    End,
}

impl Tag {
    pub(super) fn is_for_listener(&self) -> bool {
        [MessageKind::Weights, MessageKind::TableRequest, MessageKind::TableReply]
            .iter()
            .any(|&kind| self.kind == kind as u32)
    }
}

/// Takes messages as they arrive, on their connection's thread. So it must never wait for a peer.
pub(crate) trait Listener: Send + Sync {
    fn receive(self: Arc<Self>, process: usize, message: &mut MessageReader) -> io::Result<()>;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) tag: Tag,
    metadata_bytes: u64,
    floats: u64,
    /// The words that stand for the floats. They are fewer if the zeros are left out.
    words: u64,
}

/// The sending end of a connection.
pub(crate) struct MessageWriter {
    pub(super) stream: CountingStream,
    /// A buffer for sums that are made only to be sent.
    pub(crate) scratch: Vec<f32>,
    /// A buffer for floats without their zeros, if the peer is on another host.
    compact: Option<Vec<u32>>,
}

impl MessageWriter {
    pub(super) fn new(stream: CountingStream) -> Self {
        let compact = (!is_on_this_host(&stream.socket)).then(Vec::new);
        Self { stream, scratch: Vec::new(), compact }
    }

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
        let mut words = floats;
        let mut payload: Vec<&[u8]> = slices.iter().map(|slice| bytemuck::cast_slice(slice)).collect();
        if let Some(compact) = self
            .compact
            .as_mut()
            .filter(|_| floats >= LEAST_COMPACTED && zeros::are_worth_leaving_out(slices))
        {
            let joined = if let [only] = slices { Cow::Borrowed(*only) } else { Cow::Owned(slices.concat()) };
            zeros::leave_out(&joined, compact);
            words = compact.len() as u64;
            payload = vec![bytemuck::cast_slice(compact)];
        }
        let header = Header { tag, metadata_bytes: metadata.len() as u64, floats, words };
        let mut parts: Vec<_> =
            [bytemuck::bytes_of(&header), metadata].into_iter().chain(payload).map(IoSlice::new).collect();

        let mut rest = &mut parts[..];
        while !rest.is_empty() {
            match self.stream.write_vectored(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        self.stream.traffic.float_bytes.fetch_add(4 * words, Relaxed);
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
        if header.words == header.floats {
            read_growing(socket, &mut buffer, floats)?;
        } else {
            let mut compact = Vec::new();
            read_growing(socket, &mut compact, header.words as usize)?;
            buffer.resize(buffer.len().max(floats.min(compact.len() * zeros::GROUP)), 0.0);
            let whole = buffer.get_mut(..floats).and_then(|floats| zeros::put_back(&compact, floats));
            whole.ok_or(io::ErrorKind::InvalidData)?;
        }
        Ok(Self { metadata, buffer: Some((buffer, pool.clone())), floats })
    }

    pub(crate) fn metadata<T: DeserializeOwned>(&self) -> Result<T> {
        bincode::deserialize(&self.metadata).map_err(Error::cluster)
    }

    pub(crate) fn floats(&self) -> &[f32] {
        self.buffer.as_ref().map_or(&[], |(buffer, _)| &buffer[..self.floats])
    }
}

/// A message whose floats may still be in the socket.
pub(crate) struct MessageReader<'a> {
    metadata: &'a [u8],
    floats: io::Take<&'a mut dyn Read>,
}

impl MessageReader<'_> {
    /// Lends the next message to `take`, and passes over what that leaves of it.
    pub(super) fn lend(
        header: &Header,
        socket: &mut impl Read,
        pool: &BufferPool,
        take: impl FnOnce(&mut MessageReader) -> io::Result<()>,
    ) -> io::Result<()> {
        let lend = |metadata: &[u8], floats: &mut dyn Read| {
            let floats = (floats as &mut dyn Read).take(header.floats.saturating_mul(4));
            let mut message = MessageReader { metadata, floats };
            take(&mut message)?;
            io::copy(&mut message.floats, &mut io::sink()).map(drop)
        };
        if header.words != header.floats {
            let message = Message::read(header, socket, pool)?;
            return lend(&message.metadata, &mut bytemuck::cast_slice::<_, u8>(message.floats()));
        }
        let mut metadata = Vec::new();
        read_growing(socket, &mut metadata, header.metadata_bytes as usize)?;
        lend(&metadata, socket)
    }

    pub(crate) fn metadata<T: DeserializeOwned>(&self) -> io::Result<T> {
        bincode::deserialize(self.metadata).map_err(io::Error::other)
    }

    /// Reads the next floats.
    pub(crate) fn read(&mut self, floats: &mut [f32]) -> io::Result<()> {
        self.floats.read_exact(bytemuck::cast_slice_mut(floats))
    }

    pub(crate) fn read_rest(&mut self) -> io::Result<Vec<f32>> {
        let mut rest = Vec::new();
        let len = self.floats.limit() as usize / 4;
        read_growing(&mut self.floats, &mut rest, len).map(|()| rest)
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
        let mut compact = Vec::new();
        zeros::leave_out(&[0.0, 0.0, 1.0, 0.0, 0.0], &mut compact);
        for (floats, words) in [(3, &[0; 3][..]), (5, &compact)] {
            let metadata_bytes = metadata.len() as u64;
            let header = Header { tag: Tag::zeroed(), metadata_bytes, floats, words: words.len() as u64 };
            let whole = [bytemuck::bytes_of(&header), &metadata, bytemuck::cast_slice(words)].concat();
            fuzz("a mesh message", &whole, is_readable);
        }
    }

    fn is_readable(bytes: &[u8]) -> bool {
        let Some((header, mut rest)) = bytes.split_at_checked(size_of::<Header>()) else { return false };
        let header: Header = bytemuck::pod_read_unaligned(header);
        let Ok(message) = Message::read(&header, &mut rest, &BufferPool::default()) else { return false };
        assert_eq!(message.floats().len() as u64, header.floats);
        message.metadata::<(Vec<String>, Option<Error>)>().is_ok()
    }
}
