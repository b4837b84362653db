//! Serves the Parquet crate's many small reads from fewer large ones.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::storage::Blob;
use crate::{Error, Result};

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    crate::errors::damaged("Parquet", cause)
}

#[derive(Clone)]
pub(super) struct ReadAhead(Arc<Shared>);

struct Shared {
    blob: Blob,
    /// The least that a read fetches.
    ahead: u64,
    /// The oldest of these is dropped when there are more than `most`.
    held: Mutex<Held>,
    most: usize,
    /// The last failed read. The crate turns errors into text, and this one may say that a restart would
    /// help.
    failure: Mutex<Option<Error>>,
}

/// The fetched bytes by their offsets, and those offsets from the oldest on.
struct Held {
    by_offset: BTreeMap<u64, Bytes>,
    order: VecDeque<u64>,
}

impl ReadAhead {
    /// Prepares to read `column_count` columns side by side, and fetches the `known` ranges now.
    pub(super) fn new(blob: &Blob, column_count: usize, known: &[Range<u64>]) -> Result<Self> {
        let by_offset: BTreeMap<_, _> =
            known.iter().map(|range| range.start).zip(blob.read_many(known)?).collect();
        let held = Held { order: by_offset.keys().copied().collect(), by_offset };
        let ahead = if blob.is_remote() {
            ((32 << 20) / column_count.max(1) as u64).clamp(64 << 10, 2 << 20)
        } else {
            4 << 10
        };
        Ok(Self(Arc::new(Shared {
            blob: blob.clone(),
            ahead,
            held: Mutex::new(held),
            most: 2 * column_count + 2,
            failure: Mutex::default(),
        })))
    }

    /// Returns the failed read behind an error, or else says that the file is damaged.
    pub(super) fn explain(&self, cause: ParquetError) -> Error {
        self.0.failure.lock().unwrap().take().unwrap_or_else(|| damaged(cause))
    }

    /// Returns at least `len` bytes from `start` on.
    fn at(&self, start: u64, len: u64) -> io::Result<Bytes> {
        let Shared { blob, ahead, held, most, failure } = &*self.0;
        let mut held = held.lock().unwrap();
        let end = start.saturating_add(len);
        if let Some((from, bytes)) = held
            .by_offset
            .range(..=start)
            .next_back()
            .filter(|(from, bytes)| end <= **from + bytes.len() as u64)
        {
            return Ok(bytes.slice((start - from) as usize..));
        }
        let bytes =
            blob.read(start..end.max(start.saturating_add(*ahead).min(blob.len()))).map_err(|error| {
                *failure.lock().unwrap() = Some(error.clone());
                io::Error::other(error)
            })?;
        if held.by_offset.insert(start, bytes.clone()).is_none() {
            held.order.push_back(start);
        }
        if held.order.len() > *most
            && let Some(oldest) = held.order.pop_front()
        {
            held.by_offset.remove(&oldest);
        }
        Ok(bytes)
    }
}

impl Length for ReadAhead {
    fn len(&self) -> u64 {
        self.0.blob.len()
    }
}

impl ChunkReader for ReadAhead {
    type T = Sequential;

    fn get_read(&self, start: u64) -> Result<Sequential, ParquetError> {
        Ok(Sequential { input: self.clone(), next: start, buffer: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        Ok(self.at(start, len as u64)?.slice(..len))
    }
}

pub(super) struct Sequential {
    input: ReadAhead,
    next: u64,
    buffer: Bytes,
}

impl Read for Sequential {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.buffer.is_empty() && self.next < self.input.len() {
            self.buffer = self.input.at(self.next, 1)?;
            self.next += self.buffer.len() as u64;
        }
        let len = self.buffer.len().min(target.len());
        target[..len].copy_from_slice(&self.buffer[..len]);
        bytes::Buf::advance(&mut self.buffer, len);
        Ok(len)
    }
}
