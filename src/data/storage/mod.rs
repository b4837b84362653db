//! Bytes that can be read in any order, wherever they are: on a disk, in an object store, or unpacked.

#[cfg_attr(not(feature = "object-stores"), path = "no_bucket.rs")]
mod bucket;
mod local;
#[cfg(feature = "object-stores")]
mod remote;
mod spill;
mod unpack;

use std::cell::Cell;
use std::hash::Hasher;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use twox_hash::XxHash3_64;

pub(crate) use self::bucket::Bucket;
pub(super) use self::local::open_local;
#[cfg(feature = "object-stores")]
pub(super) use self::remote::Stores;
pub(super) use self::spill::Spill;
pub(super) use self::unpack::{Unpacked, unpack};
use crate::{Error, Result};

/// A file of up to this size is fetched in one request while it is opened, and fingerprinted whole.
const SMALL_BYTES: u64 = 1 << 20;

trait Medium: Send + Sync {
    /// The ranges lie within it, and none is empty.
    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    /// Whether a read costs a request.
    fn is_remote(&self) -> bool {
        false
    }

    /// Serves reads from these, which are all of its bytes.
    fn hold(&self, _: Option<Bytes>) {}
}

/// A file, or a part of one. If the file changes, reading it is an error.
#[derive(Clone)]
pub(super) struct Blob {
    medium: Arc<dyn Medium>,
    range: Range<u64>,
}

impl Blob {
    fn new(medium: impl Medium + 'static, len: u64) -> Self {
        Self { medium: Arc::new(medium), range: 0..len }
    }

    pub(super) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub(super) fn is_remote(&self) -> bool {
        self.medium.is_remote()
    }

    pub(super) fn slice(&self, range: Range<u64>) -> Result<Self> {
        Ok(Self { medium: self.medium.clone(), range: self.place(&range)? })
    }

    pub(super) fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_many(&[range])?.remove(0))
    }

    /// From `start`, as much of `len` as there is.
    pub(super) fn read_up_to(&self, start: u64, len: u64) -> Result<Bytes> {
        self.read(start..start.saturating_add(len).min(self.len()).max(start))
    }

    pub(super) fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut placed = ranges.iter().map(|range| self.place(range)).collect::<Result<Vec<_>>>()?;
        placed.retain(|range| !range.is_empty());
        let mut found = self.medium.read(&placed)?.into_iter();
        Ok(ranges
            .iter()
            .map(|range| if range.is_empty() { Bytes::new() } else { found.next().unwrap_or_default() })
            .collect())
    }

    pub(super) fn stream(&self) -> Stream {
        Stream {
            blob: self.clone(),
            buffer: Bytes::new(),
            position: 0,
            next_read: Stream::FIRST_READ,
            taken: Rc::default(),
        }
    }

    /// Runs `open`, which makes several small reads.
    pub(super) fn opening<T>(&self, open: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_remote() && self.len() <= SMALL_BYTES {
            self.medium.hold(Some(self.read(0..self.len())?));
        }
        let opened = open();
        self.medium.hold(None);
        opened
    }

    /// A hash of a small file, or of a large one's size, its last 64 KiB and 4 KiB from each quarter.
    pub(super) fn fingerprint(&self) -> Result<u64> {
        let (len, mut hasher) = (self.len(), XxHash3_64::with_seed(self.len()));
        let quarters = (0..4).map(|at| len / 4 * at..len / 4 * at + 4096);
        let parts = match len {
            ..=SMALL_BYTES => vec![self.read(0..len)?],
            _ => self.read_many(&quarters.chain(Some(len - (64 << 10)..len)).collect::<Vec<_>>())?,
        };
        parts.iter().for_each(|part| hasher.write(part));
        Ok(hasher.finish())
    }

    /// No length from a file reaches an allocation without coming through here.
    fn place(&self, range: &Range<u64>) -> Result<Range<u64>> {
        if range.start > range.end || range.end > self.len() {
            return Err(Error::data(format!(
                "it has {} bytes but points to byte {}, so it is cut short or damaged; replace the file or leave it out",
                self.len(),
                range.end.max(range.start)
            )));
        }
        Ok(self.range.start + range.start..self.range.start + range.end)
    }
}

/// Reads a blob in order, in pieces that grow until it seeks.
pub(super) struct Stream {
    blob: Blob,
    buffer: Bytes,
    position: u64,
    next_read: u64,
    /// The bytes that have been taken, for whoever no longer holds the stream.
    taken: Rc<Cell<u64>>,
}

impl Stream {
    const FIRST_READ: u64 = 16 << 10;
    const LARGEST_READ: u64 = 8 << 20;
}

impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer.is_empty() && self.position < self.blob.len() {
            self.buffer = self.blob.read_up_to(self.position, self.next_read).map_err(io::Error::other)?;
            self.next_read = (4 * self.next_read).min(Self::LARGEST_READ);
        }
        Ok(&self.buffer)
    }

    fn consume(&mut self, len: usize) {
        self.buffer.advance(len);
        self.position += len as u64;
        self.taken.set(self.position);
    }
}

impl Read for Stream {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(target)?;
        self.consume(len);
        Ok(len)
    }
}

impl Seek for Stream {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let target = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.blob.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        let target = target.ok_or(io::ErrorKind::InvalidInput)?;
        match target.checked_sub(self.position).filter(|&gap| gap <= self.buffer.len() as u64) {
            Some(gap) => self.consume(gap as usize),
            None => (self.buffer, self.position, self.next_read) = (Bytes::new(), target, Self::FIRST_READ),
        }
        Ok(target)
    }
}

fn changed() -> Error {
    Error::data("the file changed during the run; train on files that nothing is writing")
}
