//! Separated text, as programs, spreadsheets and people write it.
//!
//! Opening finds the `layout` in the first lines, and then scans the whole file once (`summary`), to count its
//! rows and to infer each column's type (`inference`). Reading a block splits it into fields (`split`), and
//! parses them (`cells`, `dates`) into arrays (`column`).

mod cells;
mod column;
mod dates;
mod dialect;
mod file;
mod inference;
mod layout;
mod scanned;
mod split;
mod summary;

pub(super) use self::file::CsvFile;

/// Parses a date or a time that begins with its year, to microseconds.
#[cfg(feature = "zarr")]
pub(super) fn iso_timestamp(text: &str) -> Option<i64> {
    dates::timestamp(text.as_bytes(), crate::options::DateOrder::DayFirst).map(|(micros, _)| micros)
}
