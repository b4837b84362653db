//! Separated text, as programs, spreadsheets and people write it.
//!
//! Opening finds the `layout` in the first lines, and then scans the whole file once (`summary`), to count its
//! rows and to infer each column's type (`inference`). Reading a block splits it into fields (`split`), and
//! parses them (`cells`, `dates`) into arrays (`column`).

mod cells;
mod column;
mod dates;
mod file;
mod inference;
mod layout;
mod split;
mod summary;

pub(super) use self::file::CsvFile;
