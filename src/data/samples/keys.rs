//! Hashes of samples' values.

use epochflow_io::columns;

use super::chunk::Samples;
use crate::Result;
use crate::data::arrays::hash_rows;
use crate::order::Key;

impl Samples {
    /// Returns a 64-bit hash of each row's values in some columns, of any type, as a key for an operator's
    /// [state](crate::operators::Flow::state). `columns` names them as for [`floats`](Self::floats).
    ///
    /// The hash is the same in every release. Among `n` different rows, two share one with a chance of `n² / 2⁶⁵`.
    pub fn hashes(&self, columns: &str) -> Result<Vec<u64>> {
        let chosen = columns::select(self.records.schema_ref(), columns)?;
        let arrays: Vec<_> = chosen.into_iter().map(|at| self.records.column(at).clone()).collect();
        hash_rows(&arrays, 0..self.len())
    }

    /// Returns the sum of the hashes of the ids, and a hash of the first row's values. There must be a row.
    pub(crate) fn spot_check(&self) -> Result<[u64; 2]> {
        let key = Key::new(0);
        let ids = self.ids.iter().fold(0_u64, |sum, &id| sum.wrapping_add(key.with(id).bits()));
        Ok([ids, hash_rows(self.records.columns(), 0..1)?[0]])
    }
}
