//! Loads a whole source into memory, for what must be known before a pipeline can be written.

use std::sync::Arc;

use super::blocks::Manifest;
use super::reader::Reader;
use crate::data::samples::{Samples, SortKey};
use crate::data::source::Source;
use crate::order::Key;
use crate::{Error, Result};

impl Source {
    /// Reads all rows now, in file order: a small table, or an array of an npz. A bad row is an error
    /// unless it may be [skipped](Self::skip_bad_rows).
    pub fn load(&self) -> Result<Samples> {
        self.load_with_manifest().map(|(samples, _)| samples)
    }

    pub(in crate::data) fn load_with_manifest(&self) -> Result<(Samples, Arc<Manifest>)> {
        let manifest = Arc::new(Manifest::open(&self.clone().cache_bytes(0))?);
        let mut reader = Reader::new(manifest.clone());
        let mut blocks = Vec::new();
        let mut allowed = self.most_bad_rows();
        for block in 0..manifest.blocks.len() as u32 {
            let rows = reader.read(block)?;
            let first_id = manifest.ids(block).start;
            for (&row, problem) in &rows.rejected.bad {
                allowed = allowed
                    .checked_sub(1)
                    .ok_or_else(|| manifest.refuse_bad_row(first_id + row as u64, problem))?;
            }
            let samples = Samples::new(rows.records.clone(), first_id, SortKey::new(0), 0, Key::new(0));
            blocks.push(match rows.rejected.mask(samples.len()) {
                Some(stays) => samples.split(&stays)?.0,
                None => samples,
            });
        }
        if blocks.iter().all(Samples::is_empty) {
            return Err(Error::data("the data has no rows; check the path"));
        }
        Ok((Samples::concat(&blocks.iter().collect::<Vec<_>>())?, manifest))
    }
}
