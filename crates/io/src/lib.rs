//! Files to Arrow arrays for epochflow, without libtorch or Timely.
//!
//! [`listing`] turns paths into files, [`storage`] gives their bytes, and [`formats`] opens each as a
//! [`Fragment`](fragment::Fragment), from which any block of rows can be read.
//!
//! This crate is internal. Only what `epochflow` re-exports and documents is stable.

#![forbid(unsafe_code)]

pub mod columns;
pub mod errors;
pub mod formats;
pub mod fragment;
pub mod limits;
pub mod listing;
pub mod nesting;
pub mod options;
pub mod schema;
pub mod storage;
pub mod table;
#[cfg(test)]
mod testing;

use epochflow_core::{Error, Result};
