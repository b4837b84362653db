//! A range of bytes on any backend, and a stream over it.

use std::cell::Cell;
use std::hash::Hasher;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use twox_hash::XxHash3_64;

use crate::{Error, Result};

/// A file of up to this size is fetched in one request while it is opened, and fingerprinted whole.
const SMALL_BYTES: u64 = 1 << 20;

/// Where a blob's bytes are: a local file, an object, or the spill file.
pub(super) trait Backend: Send + Sync {
    /// Reads some ranges. They lie within the backend, and none is empty.
    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    /// Whether a read costs a request.
    fn is_remote(&self) -> bool {
        false
    }

    /// Serves later reads from a copy of all its bytes, or drops that copy.
    fn hold(&self, _: Option<Bytes>) {}
}

/// A file, or a part of one. If the file changes, reading it is an error.
#[derive(Clone)]
pub(crate) struct Blob {
    backend: Arc<dyn Backend>,
    range: Range<u64>,
}

impl Blob {
    pub(super) fn new(backend: impl Backend + 'static, len: u64) -> Self {
        Self { backend: Arc::new(backend), range: 0..len }
    }

    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.backend.is_remote()
    }

    pub(crate) fn slice(&self, range: Range<u64>) -> Result<Self> {
        Ok(Self { backend: self.backend.clone(), range: self.absolute(&range)? })
    }

    pub(crate) fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_many(&[range])?.remove(0))
    }

    /// Reads `len` bytes from `start`, or as many as there are.
    pub(crate) fn read_up_to(&self, start: u64, len: u64) -> Result<Bytes> {
        self.read(start..start.saturating_add(len).min(self.len()).max(start))
    }

    pub(crate) fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut absolute_ranges =
            ranges.iter().map(|range| self.absolute(range)).collect::<Result<Vec<_>>>()?;
        absolute_ranges.retain(|range| !range.is_empty());
        let mut found = self.backend.read(&absolute_ranges)?.into_iter();
        Ok(ranges
            .iter()
            .map(|range| if range.is_empty() { Bytes::new() } else { found.next().unwrap_or_default() })
            .collect())
    }

    pub(crate) fn stream(&self) -> Stream {
        Stream {
            blob: self.clone(),
            buffer: Bytes::new(),
            position: 0,
            next_read: Stream::FIRST_READ,
            consumed: Rc::default(),
        }
    }

    /// Calls `open`, which makes several small reads. A small remote file is fetched once for all of them.
    pub(crate) fn with_prefetch<T>(&self, open: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_remote() && self.len() <= SMALL_BYTES {
            self.backend.hold(Some(self.read(0..self.len())?));
        }
        let opened = open();
        self.backend.hold(None);
        opened
    }

    /// Hashes a small file whole. Of a large one it hashes the size, the last 64 KiB and 4 KiB from each
    /// quarter.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        let len = self.len();
        let mut hasher = XxHash3_64::with_seed(self.len());
        let quarters = (0..4).map(|at| len / 4 * at..len / 4 * at + 4096);
        let parts = match len {
            ..=SMALL_BYTES => vec![self.read(0..len)?],
            _ => self.read_many(&quarters.chain(Some(len - (64 << 10)..len)).collect::<Vec<_>>())?,
        };
        parts.iter().for_each(|part| hasher.write(part));
        Ok(hasher.finish())
    }

    /// Checks a range, and converts it to the backend's offsets. No length from a file reaches an allocation
    /// without coming through here.
    fn absolute(&self, range: &Range<u64>) -> Result<Range<u64>> {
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

/// Reads a blob in order. Its reads grow until it seeks.
pub(crate) struct Stream {
    blob: Blob,
    buffer: Bytes,
    position: u64,
    next_read: u64,
    /// The bytes read so far. It is shared, so that it can be seen after a decoder has taken the stream.
    pub(super) consumed: Rc<Cell<u64>>,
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
        self.consumed.set(self.position);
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
            None => {
                // Small steps through a remote file would otherwise each cost a request.
                let is_near = target.checked_sub(self.position).is_some_and(|gap| gap < Self::LARGEST_READ);
                if !(is_near && self.blob.is_remote() && matches!(to, SeekFrom::Current(_))) {
                    self.next_read = Self::FIRST_READ;
                }
                self.buffer = Bytes::new();
                self.position = target;
            }
        }
        Ok(target)
    }
}

pub(super) fn changed() -> Error {
    Error::data("the file changed during the run; train on files that nothing is writing")
}
