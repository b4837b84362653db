//! JSON Lines: an object on each line, whose keys are the columns.
//!
//! Opening reads the whole file once. As in CSV, a column has the type of most of its values.

mod arrays;
mod file;
mod inference;
mod keys;
mod values;

pub(super) use self::file::JsonLinesFile;
