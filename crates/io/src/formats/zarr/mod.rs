//! Zarr stores of version 2 and 3, through the zarrs crate. An array is a column.

mod conventions;
mod store;
mod table;
mod variable;

pub(super) use self::table::ZarrTable;
