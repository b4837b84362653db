//! The file formats. Each has one file or folder here, and `common` holds what several of them share.
//!
//! To add a format:
//!
//! 1. Add a module here, with a type that implements [`Fragment`](crate::fragment::Fragment) and an `open`
//!    that takes the file's bytes as a `Blob`. `image.rs` is the smallest example. A format with no index
//!    finds its blocks with `common::scan`, and a text format goes through `common::Text`.
//! 2. Add a variant to [`Format`](crate::options::Format). Its name and aliases are the values of `--format`,
//!    and the extensions of its files.
//! 3. Add its magic bytes to `by_magic` in `detect.rs`, and an arm to `open_as` in `dispatch.rs`.
//! 4. Describe it in `docs/formats.md`, and add a fixture to `tests/suite/formats.rs`.

#[cfg(feature = "avro")]
mod avro;
mod common;
mod csv;
#[cfg(feature = "delta")]
mod delta;
mod detect;
mod dispatch;
#[cfg(test)]
mod fuzz;
mod idx;
mod image;
mod ipc;
mod json;
mod npy;
mod parquet;
mod plain_text;
mod tfrecord;
mod tokens;
mod webdataset;
#[cfg(feature = "zarr")]
mod zarr;

pub use self::dispatch::{OpenedFragment, open};
pub use self::npy::NpyCells;
pub use self::tfrecord::checksum as record_checksum;
