//! Checks on Arrow arrays, which both reading a block and making a tensor need.

mod checks;
mod hashing;
mod rejected;
pub(super) mod vectors;

pub(super) use self::checks::{NULL, cast_numbers, checked_size, not_classes, wrong_width};
pub(super) use self::hashing::hash_rows;
pub(crate) use self::rejected::RejectedRows;
pub(crate) use self::vectors::sum_of_numbers;
