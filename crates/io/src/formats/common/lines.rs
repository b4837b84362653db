//! Lines of text, which may end with LF, CRLF or CR.

use memchr::{memchr_iter, memrchr2};

/// Counts the line ends.
pub(crate) fn count_lines(bytes: &[u8]) -> u64 {
    let alone = memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n'));
    (memchr_iter(b'\n', bytes).count() + alone.count()) as u64
}

/// Returns the length of the whole lines. A CR at the very end may have its LF still to come.
pub(crate) fn whole_lines(bytes: &[u8]) -> usize {
    memrchr2(b'\n', b'\r', bytes.strip_suffix(b"\r").unwrap_or(bytes)).map_or(0, |at| at + 1)
}
