//! Serves the Parquet crate's many small reads from fewer large ones.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::data::storage::Blob;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Pieces(Arc<Shared>);

struct Shared {
    blob: Blob,
    /// The least that a read fetches.
    ahead: u64,
    /// Each with its start. The oldest gives way when there are more than `most`.
    held: Mutex<VecDeque<(u64, Bytes)>>,
    most: usize,
    /// The crate turns errors into text, and this one may say that a restart would help.
    failure: Mutex<Option<Error>>,
}

impl Pieces {
    /// For reading in `places` places at once, with `known` fetched now.
    pub(super) fn new(blob: &Blob, places: usize, known: &[Range<u64>]) -> Result<Self> {
        let held = known.iter().map(|range| range.start).zip(blob.read_many(known)?).collect();
        let ahead = if blob.is_remote() {
            ((32 << 20) / places.max(1) as u64).clamp(64 << 10, 2 << 20)
        } else {
            4 << 10
        };
        Ok(Self(Arc::new(Shared {
            blob: blob.clone(),
            ahead,
            held: Mutex::new(held),
            most: 2 * places + 2,
            failure: Mutex::default(),
        })))
    }

    /// The failed read behind an error, or else that the file is damaged.
    pub(super) fn explain(&self, cause: ParquetError) -> Error {
        self.0.failure.lock().unwrap().take().unwrap_or_else(|| super::damaged(cause))
    }

    /// At least `len` bytes from `start` on.
    fn at(&self, start: u64, len: u64) -> io::Result<Bytes> {
        let Shared { blob, ahead, held, most, failure } = &*self.0;
        let (mut held, end) = (held.lock().unwrap(), start.saturating_add(len));
        if let Some((from, bytes)) =
            held.iter().rfind(|(from, bytes)| *from <= start && end <= from + bytes.len() as u64)
        {
            return Ok(bytes.slice((start - from) as usize..));
        }
        let bytes =
            blob.read(start..end.max(start.saturating_add(*ahead).min(blob.len()))).map_err(|error| {
                *failure.lock().unwrap() = Some(error.clone());
                io::Error::other(error)
            })?;
        if held.len() >= *most {
            held.pop_front();
        }
        held.push_back((start, bytes.clone()));
        Ok(bytes)
    }
}

impl Length for Pieces {
    fn len(&self) -> u64 {
        self.0.blob.len()
    }
}

impl ChunkReader for Pieces {
    type T = Onward;

    fn get_read(&self, start: u64) -> Result<Onward, ParquetError> {
        Ok(Onward { pieces: self.clone(), next: start, piece: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        Ok(self.at(start, len as u64)?.slice(..len))
    }
}

pub(super) struct Onward {
    pieces: Pieces,
    next: u64,
    piece: Bytes,
}

impl Read for Onward {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() && self.next < self.pieces.len() {
            self.piece = self.pieces.at(self.next, 1)?;
            self.next += self.piece.len() as u64;
        }
        let len = self.piece.len().min(target.len());
        target[..len].copy_from_slice(&self.piece[..len]);
        bytes::Buf::advance(&mut self.piece, len);
        Ok(len)
    }
}
