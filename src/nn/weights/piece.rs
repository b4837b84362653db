//! A part of a file that is yet to be written.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use crate::Result;
use crate::nn::sharded::{ShardedTables, TableSlice};

const FILE_PIECE_BYTES: usize = 4 << 20;

/// Only bytes are a copy. The other kinds are read as they are written, so a large table is never in memory.
#[derive(Clone)]
pub(crate) enum Piece {
    Bytes(Bytes),
    /// Training must stay paused until this is written.
    Table(Arc<ShardedTables>, TableSlice),
    File {
        file: Arc<File>,
        start: u64,
        len: usize,
    },
}

impl Piece {
    /// Returns the pieces of a sharded table's weights, or of an entry of its optimizer's state.
    pub(crate) fn of_table(tables: &Arc<ShardedTables>, table: usize, entry: Option<usize>) -> Vec<Self> {
        tables.slices(table, entry).map(|slice| Self::Table(tables.clone(), slice)).collect()
    }

    pub(super) fn of_file(file: &Arc<File>) -> Result<Vec<Self>> {
        let end = file.metadata()?.len();
        let piece = |start| Self::File {
            file: file.clone(),
            start,
            len: FILE_PIECE_BYTES.min((end - start) as usize),
        };
        Ok((0..end).step_by(FILE_PIECE_BYTES).map(piece).collect())
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Table(_, slice) => slice.floats.len() * size_of::<f32>(),
            Self::File { len, .. } => *len,
        }
    }

    pub(crate) fn read(&self) -> io::Result<Bytes> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.clone()),
            Self::Table(tables, slice) => {
                let floats = tables.read(slice.clone()).map_err(io::Error::other)?;
                Ok(Bytes::copy_from_slice(bytemuck::cast_slice(&floats)))
            }
            Self::File { file, start, len } => {
                let mut bytes = vec![0; *len];
                file.read_exact_at(&mut bytes, *start).map(|()| bytes.into())
            }
        }
    }

    pub(crate) fn write_all(pieces: &[Self], file: &mut dyn Write) -> io::Result<()> {
        pieces.iter().try_for_each(|piece| file.write_all(&piece.read()?))
    }

    pub(super) fn concat(pieces: &[Self]) -> Result<Bytes> {
        if let [only] = pieces {
            return Ok(only.read()?);
        }
        let mut joined = Vec::with_capacity(pieces.iter().map(Self::len).sum());
        Self::write_all(pieces, &mut joined)?;
        Ok(joined.into())
    }
}

impl From<Vec<u8>> for Piece {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes.into())
    }
}
