//! TFRecord files of `tf.train.Example`. Opening reads the whole file once, and checks every checksum.
//!
//! A feature is a plain column if no row has more than one value of it, and otherwise a list. In a
//! prebatched record each feature holds the values of all its rows, one row after another.

mod batching;
mod column;
mod example;
mod file;
mod framing;

pub(super) use self::file::TfRecordFile;
pub use self::framing::checksum;
pub(super) use self::framing::has_magic;
