//! From the paths that the user gives to a sorted list of distinct files.

mod companions;
mod file;
mod list;
mod local;
mod names;
#[cfg(feature = "object-stores")]
mod remote;

pub use self::companions::FileGroup;
pub(crate) use self::companions::npy_column;
pub use self::file::ListedFile;
pub use self::list::{Listing, check_paths};
