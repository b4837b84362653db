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
        let mut allowed = self.most_bad_rows();
        let blocks = (0..manifest.block_count()).map(|block| reader.read_good_rows(block, &mut allowed));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        if blocks.iter().all(Samples::is_empty) {
            return Err(Error::data("the data has no rows; check the path"));
        }
        Ok((Samples::concat(&blocks.iter().collect::<Vec<_>>())?, manifest))
    }
}

impl Reader {
    /// Reads a block without its rejected rows. It takes the bad ones off `allowed`, and fails if there are more.
    pub(crate) fn read_good_rows(&mut self, block: u32, allowed: &mut u64) -> Result<Samples> {
        let rows = self.read(block)?;
        let first_id = self.manifest.ids(block).start;
        for (&row, problem) in &rows.rejected.bad {
            let refuse = || self.manifest.refuse_bad_row(first_id + row as u64, problem);
            *allowed = allowed.checked_sub(1).ok_or_else(refuse)?;
        }
        let samples = Samples::new(rows.records.clone(), first_id, SortKey::new(0), 0, Key::new(0));
        match rows.rejected.mask(samples.len()) {
            Some(stays) => Ok(samples.split(&stays)?.0),
            None => Ok(samples),
        }
    }
}
