//! JSON objects, on a line each or in one array. Their keys are the columns.
//!
//! Opening reads the whole file once. As in CSV, a column has the type of most of its values.

mod arrays;
mod file;
mod inference;
mod keys;
mod records;
mod values;

pub(super) use self::file::JsonFile;
