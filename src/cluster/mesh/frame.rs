//! A message on the wire: a [`Header`], a note in bincode, and floats.
//!
//! Floats go from where they lie into the socket, and from the socket into a buffer that is used
//! again, or straight into the weights.

use std::io::{self, IoSlice, Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cluster::traffic::Counted;
use crate::{Error, Result};

/// Tells a message from all others that one process sends another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tag {
    /// The group's.
    pub(in crate::cluster) channel: u64,
    pub(in crate::cluster) turn: u64,
    pub(in crate::cluster) subject: u32,
    pub(in crate::cluster) index: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    /// What [`all_gather`](crate::cluster::Group::all_gather) exchanges.
    Values,
    /// The outcome of a meeting, which never leaves its process.
    Met,
    Gradient,
    /// A piece of the group's [landing place](crate::cluster::Group::land_weights_in).
    Weights,
    TableGradient,
    TableWeights,
    Sum,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) tag: Tag,
    note_bytes: u64,
    pub(super) floats: u64,
}

/// The sending end of a connection.
pub(crate) struct Wire {
    pub(super) socket: Counted,
    /// For sums that are made only to be sent.
    pub(crate) scratch: Vec<f32>,
}

impl Wire {
    /// The runs arrive as one.
    pub(crate) fn send(&mut self, tag: Tag, note: &impl Serialize, runs: &[&[f32]]) -> io::Result<()> {
        let note = bincode::serialize(note).map_err(io::Error::other)?;
        let floats = runs.iter().map(|run| run.len() as u64).sum();
        let header = Header { tag, note_bytes: note.len() as u64, floats };
        let runs = runs.iter().map(|run| bytemuck::cast_slice(run));
        let mut pieces: Vec<_> =
            [bytemuck::bytes_of(&header), &note].into_iter().chain(runs).map(IoSlice::new).collect();

        let mut rest = &mut pieces[..];
        while !rest.is_empty() {
            match self.socket.write_vectored(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        self.socket.1.float_bytes.fetch_add(4 * floats, Relaxed);
        Ok(())
    }
}

/// Buffers that letters have left. There are never more than were in use at once.
pub(super) type Spares = Arc<Mutex<Vec<Vec<f32>>>>;

#[derive(Default)]
pub(crate) struct Letter {
    note: Vec<u8>,
    /// It may be longer than `floats`, since growing it again would cost a pass to zero it.
    buffer: Option<(Vec<f32>, Spares)>,
    floats: usize,
}

impl Letter {
    pub(super) fn read(header: &Header, socket: &mut impl Read, spares: &Spares) -> io::Result<Self> {
        let (mut note, floats) = (vec![0; header.note_bytes as usize], header.floats as usize);
        socket.read_exact(&mut note)?;
        if floats == 0 {
            return Ok(Self { note, buffer: None, floats });
        }
        let mut buffer = spares.lock().unwrap().pop().unwrap_or_default();
        buffer.resize(floats.max(buffer.len()), 0.0);
        socket.read_exact(bytemuck::cast_slice_mut(&mut buffer[..floats]))?;
        Ok(Self { note, buffer: Some((buffer, spares.clone())), floats })
    }

    pub(crate) fn note<T: DeserializeOwned>(&self) -> Result<T> {
        bincode::deserialize(&self.note).map_err(Error::cluster)
    }

    pub(crate) fn floats(&self) -> &[f32] {
        self.buffer.as_ref().map_or(&[], |(buffer, _)| &buffer[..self.floats])
    }
}

impl Drop for Letter {
    fn drop(&mut self) {
        if let Some((buffer, spares)) = self.buffer.take() {
            spares.lock().unwrap().push(buffer);
        }
    }
}
