//! Formats with no index are cut once into chunks of whole records, which are scanned in parallel.

use std::hash::Hasher;
use std::ops::Range;

use bytes::Bytes;
use rayon::prelude::*;
use twox_hash::XxHash3_64;

use crate::data::limits::RECORD_BYTES;
use crate::data::storage::Blob;
use crate::{Error, Result};

/// A chunk has the whole records within this many bytes, or else within the least power of two that
/// holds one. It is a block, so this shapes the sample order and must not change.
const CHUNK_BYTES: u64 = 2 << 20;

/// Cuts `blob` into chunks, has all cores `scan` them, and hands the results to `merge` in order.
/// `cut` gives the length of the whole records at the start of some bytes. Returns a hash of it all.
pub(super) fn index<T: Send>(
    blob: &Blob,
    cut: impl Fn(&[u8]) -> usize,
    scan: impl Fn(&[u8]) -> T + Sync,
    mut merge: impl FnMut(Range<u64>, T) -> Result<()>,
) -> Result<u64> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (mut start, mut hasher) = (0, XxHash3_64::new());
    while start < blob.len() {
        let (mut chunks, mut ahead) = (Vec::new(), blob.read_up_to(start, 2 * cores as u64 * CHUNK_BYTES)?);
        while chunks.is_empty() || ahead.len() as u64 >= CHUNK_BYTES.min(blob.len() - start).max(1) {
            let chunk = next_chunk(blob, start, &mut ahead, &cut)?;
            hasher.write(&chunk);
            start += chunk.len() as u64;
            chunks.push((start - chunk.len() as u64..start, chunk));
        }
        let scanned: Vec<_> = chunks.into_par_iter().map(|(range, chunk)| (range, scan(&chunk))).collect();
        scanned.into_iter().try_for_each(|(range, found)| merge(range, found))?;
    }
    Ok(hasher.finish())
}

/// Takes it off `ahead`, which are the bytes from `start` on.
fn next_chunk(blob: &Blob, start: u64, ahead: &mut Bytes, cut: impl Fn(&[u8]) -> usize) -> Result<Bytes> {
    let mut window = CHUNK_BYTES;
    loop {
        if (ahead.len() as u64) < window.min(blob.len() - start) {
            *ahead = blob.read_up_to(start, window)?;
        }
        match if start + window >= blob.len() { ahead.len() } else { cut(&ahead[..window as usize]) } {
            0 if window < RECORD_BYTES => window *= 2,
            0 => {
                return Err(Error::data(format!(
                    "no record ends within {} MiB of byte {start}; check the format, and look for an unclosed quote",
                    RECORD_BYTES >> 20
                )));
            }
            len => return Ok(ahead.split_to(len)),
        }
    }
}
