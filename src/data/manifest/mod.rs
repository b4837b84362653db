//! The manifest: a source's files in order, their rows, and the blocks that they are read in.
//!
//! `opening` lists and opens the files, `projection` finds their common columns, and `assembly` cuts them into
//! `blocks`. `reader` then decodes a block, applies the `rules` to it, and keeps it in the `cache`.

mod assembly;
mod blocks;
mod cache;
mod changes;
mod class_names;
mod documents;
mod loading;
mod opening;
mod path_columns;
mod projection;
mod reader;
mod record;
mod rules;
mod sources;
mod warnings;

pub(crate) use self::blocks::Manifest;
pub(super) use self::cache::Rows;
pub(crate) use self::reader::Reader;
pub(crate) use self::record::FileRecord;
