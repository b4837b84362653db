//! Checks on Arrow arrays, which both reading a block and making a tensor need.

mod checks;
mod flaws;
pub(super) mod vectors;

pub(super) use self::checks::{NULL, cast_numbers, checked_size, not_classes, wrong_width};
pub(crate) use self::flaws::Flaws;
pub(crate) use self::vectors::sum_of_numbers;
