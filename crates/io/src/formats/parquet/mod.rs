//! Parquet files. Only the footer is read at the start, and only the wanted columns later.

mod file;
mod footer;
mod read_ahead;

pub(super) use self::file::ParquetFile;
