//! Columns to tensors, and back. A null or a row of another width is an error, never a silent zero.

mod codes;
mod dense;
mod non_finite;
mod outputs;
mod padding;
mod prefetch;

pub(crate) use self::codes::{Code, Codes};
pub(crate) use self::non_finite::NonFiniteInput;
pub(crate) use self::outputs::column_of;
