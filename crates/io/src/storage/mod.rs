//! Bytes that can be read in any order, wherever they are: on a disk, in an object store, or unpacked.

mod archive;
mod blob;
#[cfg_attr(not(feature = "object-stores"), path = "no_bucket.rs")]
mod bucket;
#[cfg(feature = "object-stores")]
mod client;
#[cfg(feature = "object-stores")]
mod download;
mod local;
#[cfg(feature = "object-stores")]
mod remote;
mod spill;
mod unpack;

pub use self::archive::open_zip;
pub(crate) use self::archive::{Member, members};
pub(crate) use self::blob::Blob;
pub use self::bucket::Bucket;
pub(crate) use self::local::open_local;
#[cfg(feature = "object-stores")]
pub(crate) use self::remote::Stores;
pub use self::spill::Spill;
pub(crate) use self::unpack::{Unpacked, unpack};
