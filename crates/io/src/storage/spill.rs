//! One nameless file in `TMPDIR` for all that a source has to unpack. It goes when the process does.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::blob::{Backend, Blob};
use crate::{Error, Result};

/// Several threads write at once, so each allocates space in extents of this size.
const EXTENT_BYTES: u64 = 4 << 20;

/// The spill file, which is created on first use, and the number of bytes allocated in it.
#[derive(Default)]
pub struct Spill(Mutex<(Option<Arc<File>>, u64)>);

struct Spilled {
    file: Arc<File>,
    /// The offset of each extent in the file.
    extents: Vec<u64>,
}

fn failed(cause: io::Error) -> Error {
    Error::file("unpack into", &std::env::temp_dir(), cause).within("TMPDIR is unusable")
}

impl Spill {
    /// Stores all of `content`.
    pub(crate) fn keep(&self, content: impl Read) -> Result<Blob> {
        let (blob, damage) = self.salvage(content)?;
        damage.map_or(Ok(blob), Err)
    }

    /// Stores `content` up to any damage in it, and returns that damage too.
    pub(super) fn salvage(&self, mut content: impl Read) -> Result<(Blob, Option<Error>)> {
        let mut extents = Vec::new();
        let mut len = 0;
        let mut extent = Vec::new();
        loop {
            extent.clear();
            let read = content.by_ref().take(EXTENT_BYTES).read_to_end(&mut extent);
            let (file, start) = self.allocate(extent.len() as u64).map_err(failed)?;
            file.write_all_at(&extent, start).map_err(failed)?;
            extents.push(start);
            len += extent.len() as u64;
            let damage = match read.map_err(io::Error::downcast::<Error>) {
                Ok(len) if len as u64 == EXTENT_BYTES => continue,
                Ok(_) => None,
                Err(Ok(ours)) => return Err(ours),
                Err(Err(cause)) => Some(Error::data(format!(
                    "it cannot be unpacked past byte {len} of its content ({cause}); replace the file or leave it out"
                ))),
            };
            return Ok((Blob::new(Spilled { file, extents }, len), damage));
        }
    }

    fn allocate(&self, len: u64) -> io::Result<(Arc<File>, u64)> {
        let (file, taken) = &mut *self.0.lock().unwrap();
        let file = match file {
            Some(file) => file,
            none => none.insert(Arc::new(tempfile::tempfile()?)),
        };
        Ok((file.clone(), std::mem::replace(taken, *taken + len)))
    }
}

impl Backend for Spilled {
    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = |range: &Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let mut at = range.start;
            while at < range.end {
                let end = (at + 1).next_multiple_of(EXTENT_BYTES).min(range.end);
                let target = &mut bytes[(at - range.start) as usize..(end - range.start) as usize];
                self.file
                    .read_exact_at(target, self.extents[(at / EXTENT_BYTES) as usize] + at % EXTENT_BYTES)
                    .map_err(failed)?;
                at = end;
            }
            Ok(bytes.into())
        };
        ranges.iter().map(read).collect()
    }
}
