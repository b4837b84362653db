//! Embedding tables of which each process holds only its own workers' rows.
//!
//! A process asks for the other rows with its `client`, and the holder's `server` answers on the connection's
//! thread. These are no collectives, so a lone callback or the checkpoint's writer can ask too. A step keeps what it
//! has fetched in a `cache`.

mod cache;
mod client;
mod server;
mod tables;

pub(super) use cache::FetchedRows;
pub(super) use server::TableSlice;
pub(crate) use server::TableState;
pub(super) use tables::IdSource;
pub(crate) use tables::ShardedTables;
