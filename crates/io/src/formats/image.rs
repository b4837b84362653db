//! An image file as one row, which stays encoded until after the shuffle.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, BinaryArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use crate::Result;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::storage::Blob;

pub(super) struct ImageFile(pub(super) Blob);

impl Fragment for ImageFile {
    fn schema(&self) -> SchemaRef {
        static SCHEMA: LazyLock<SchemaRef> =
            LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("image", DataType::Binary, true)])));
        SCHEMA.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.0.len()
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        vec![RowGroup { rows: 1, bytes: self.0.len() * columns.len() as u64, divisible: false }]
    }

    fn read(&self, columns: &[usize], _: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let image =
            |_| Ok(Arc::new(BinaryArray::from_iter_values([self.0.read(0..self.0.len())?])) as ArrayRef);
        columns.iter().map(image).collect::<Result<Vec<_>>>().map(Decoded::from)
    }

    /// The system caches a local file, and a cached block would take several times a small image's size.
    fn is_worth_caching(&self) -> bool {
        self.0.is_remote()
    }
}
