//! What no real file comes near, so that a damaged one is refused before it fills the memory or the disk.

/// A line of text, a CSV record with its quoted line breaks, or a TFRecord.
pub(super) const RECORD_BYTES: u64 = 256 << 20;
/// Rows that can only be decoded together, once they are.
pub(super) const DECODED_BYTES: u64 = 2 << 30;
/// Levels of lists and structs.
pub(super) const NESTING: usize = 32;
/// In one file, with the fields of its structs.
pub(super) const COLUMNS: usize = 200_000;
/// About 250 TB of data, or as many image files.
pub(super) const BLOCKS: u64 = 1 << 24;
/// A compressed stream may give this much, and beyond it [`UNPACKED_RATIO`] times what has been read.
pub(super) const UNPACKED_BYTES: u64 = 256 << 20;
pub(super) const UNPACKED_RATIO: u64 = 500;
/// One decoded image.
pub(super) const IMAGE_BYTES: u64 = 1 << 30;
