//! From the paths that the user gives to a sorted list of distinct files.

mod companions;
#[cfg(feature = "delta")]
mod delta;
mod file;
mod folder_records;
mod list;
mod local;
mod names;
#[cfg(feature = "object-stores")]
mod remote;
mod strays;
#[cfg(feature = "delta")]
mod table_file;

pub use self::companions::FileGroup;
pub(crate) use self::companions::{GroupKind, npy_column};
pub use self::file::{FoundBy, ListedFile};
pub use self::list::{Listing, check_paths};
pub(crate) use self::names::{COMPRESSED, is_image};
#[cfg(feature = "delta")]
pub(crate) use self::table_file::{TableColumn, TableFile};
