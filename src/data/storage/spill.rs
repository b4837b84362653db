//! One nameless file in `TMPDIR` for all that a source has to unpack. It goes when the process does.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::{Blob, Medium};
use crate::{Error, Result};

/// Several threads write at once, so each takes room in pieces of this size.
const PIECE_BYTES: u64 = 4 << 20;

/// The file, once there is one, and the room that has been taken.
#[derive(Default)]
pub(in crate::data) struct Spill(Mutex<(Option<Arc<File>>, u64)>);

struct Spilled {
    file: Arc<File>,
    /// Where each piece starts.
    pieces: Vec<u64>,
}

fn failed(cause: io::Error) -> Error {
    Error::file("unpack into", &std::env::temp_dir(), cause).within("TMPDIR is unusable")
}

impl Spill {
    /// All that `content` gives.
    pub(in crate::data) fn keep(&self, content: impl Read) -> Result<Blob> {
        let (blob, damage) = self.salvage(content)?;
        damage.map_or(Ok(blob), Err)
    }

    /// What `content` gives up to any damage in it, and that.
    pub(super) fn salvage(&self, mut content: impl Read) -> Result<(Blob, Option<Error>)> {
        let (mut pieces, mut len, mut piece) = (Vec::new(), 0, Vec::new());
        loop {
            piece.clear();
            let read = content.by_ref().take(PIECE_BYTES).read_to_end(&mut piece);
            let (file, start) = self.take_room(piece.len() as u64).map_err(failed)?;
            file.write_all_at(&piece, start).map_err(failed)?;
            pieces.push(start);
            len += piece.len() as u64;
            let damage = match read.map_err(io::Error::downcast::<Error>) {
                Ok(len) if len as u64 == PIECE_BYTES => continue,
                Ok(_) => None,
                Err(Ok(ours)) => return Err(ours),
                Err(Err(cause)) => Some(Error::data(format!(
                    "it cannot be unpacked past byte {len} of its content ({cause}); replace the file or leave it out"
                ))),
            };
            return Ok((Blob::new(Spilled { file, pieces }, len), damage));
        }
    }

    fn take_room(&self, len: u64) -> io::Result<(Arc<File>, u64)> {
        let (file, taken) = &mut *self.0.lock().unwrap();
        let file = match file {
            Some(file) => file,
            none => none.insert(Arc::new(tempfile::tempfile()?)),
        };
        Ok((file.clone(), std::mem::replace(taken, *taken + len)))
    }
}

impl Medium for Spilled {
    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = |range: &Range<u64>| {
            let (mut bytes, mut at) = (vec![0; (range.end - range.start) as usize], range.start);
            while at < range.end {
                let end = (at + 1).next_multiple_of(PIECE_BYTES).min(range.end);
                let target = &mut bytes[(at - range.start) as usize..(end - range.start) as usize];
                self.file
                    .read_exact_at(target, self.pieces[(at / PIECE_BYTES) as usize] + at % PIECE_BYTES)
                    .map_err(failed)?;
                at = end;
            }
            Ok(bytes.into())
        };
        ranges.iter().map(read).collect()
    }
}
