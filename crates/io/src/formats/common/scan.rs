//! Formats with no index are cut once into blocks of whole records, which are scanned in parallel.

use std::hash::Hasher;
use std::ops::Range;

use bytes::Bytes;
use rayon::prelude::*;
use twox_hash::XxHash3_64;

use crate::limits::RECORD_BYTES;
use crate::storage::Blob;
use crate::{Error, Result};

/// A block has the whole records within this many bytes, or else within the least power of two that holds
/// one. This shapes the sample order, so it must not change.
const BLOCK_BYTES: u64 = 2 << 20;

/// Cuts `blob` into blocks, scans them on all cores, and hands the results to `merge` in order.
///
/// `cut` gives the length of the whole records at the start of some bytes. Returns a hash of all the bytes.
pub(crate) fn scan<T: Send>(
    blob: &Blob,
    cut: impl Fn(&[u8]) -> usize,
    scan_block: impl Fn(Bytes) -> T + Sync,
    mut merge: impl FnMut(Range<u64>, T) -> Result<()>,
) -> Result<u64> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut start = 0;
    let mut hasher = XxHash3_64::new();
    while start < blob.len() {
        let mut blocks = Vec::new();
        let mut ahead = blob.read_up_to(start, 2 * cores as u64 * BLOCK_BYTES)?;
        while blocks.is_empty() || ahead.len() as u64 >= BLOCK_BYTES.min(blob.len() - start).max(1) {
            let block = next_block(blob, start, &mut ahead, &cut)?;
            hasher.write(&block);
            start += block.len() as u64;
            blocks.push((start - block.len() as u64..start, block));
        }
        let scanned: Vec<_> =
            blocks.into_par_iter().map(|(range, block)| (range, scan_block(block))).collect();
        scanned.into_iter().try_for_each(|(range, found)| merge(range, found))?;
    }
    Ok(hasher.finish())
}

/// Gives the same blocks one by one, on the calling thread. The caller must stop at an error.
pub(super) fn blocks(blob: &Blob, cut: impl Fn(&[u8]) -> usize) -> impl Iterator<Item = Result<Bytes>> {
    let mut start = 0;
    let mut ahead = Bytes::new();
    std::iter::from_fn(move || {
        (start < blob.len())
            .then(|| next_block(blob, start, &mut ahead, &cut).inspect(|block| start += block.len() as u64))
    })
}

/// Takes the next block off `ahead`, which holds the bytes from `start` on.
fn next_block(blob: &Blob, start: u64, ahead: &mut Bytes, cut: impl Fn(&[u8]) -> usize) -> Result<Bytes> {
    let mut window = BLOCK_BYTES;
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
