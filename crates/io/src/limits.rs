//! Limits that no real file comes near, so that a damaged one is refused before it fills the memory or the
//! disk.

/// The size of a line of text, a CSV record with its quoted line breaks, or a TFRecord.
pub const RECORD_BYTES: u64 = 256 << 20;
/// The decoded size of rows that can only be decoded together.
pub const DECODED_BYTES: u64 = 2 << 30;
/// The levels of lists and structs in one column.
pub const NESTING: usize = 32;
/// The columns in one file, counting the fields of its structs.
pub const COLUMNS: usize = 200_000;
/// The blocks in one source. That is about 250 TB of data, or as many image files as blocks.
pub const BLOCKS: u64 = 1 << 24;
/// A compressed stream may give this much, and beyond it [`UNPACKED_RATIO`] times what has been read.
pub const UNPACKED_BYTES: u64 = 256 << 20;
pub const UNPACKED_RATIO: u64 = 500;
/// The size of one decoded image.
pub const IMAGE_BYTES: u64 = 1 << 30;
