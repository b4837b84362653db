//! An image file as one row, which stays encoded until after the shuffle.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, BinaryArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use super::{Cursor, Decoded, Group, Stored};
use crate::Result;
use crate::data::storage::Blob;

pub(super) struct ImageFile(pub(super) Blob);

impl Stored for ImageFile {
    fn schema(&self) -> SchemaRef {
        static SCHEMA: LazyLock<SchemaRef> =
            LazyLock::new(|| Arc::new(Schema::new(vec![Field::new("image", DataType::Binary, true)])));
        SCHEMA.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.0.len()
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        vec![Group { rows: 1, bytes: self.0.len() * columns.len() as u64, divisible: false }]
    }

    fn read(&self, columns: &[usize], _: usize, _: Range<u64>, _: &mut Cursor) -> Result<Decoded> {
        let image =
            |_| Ok(Arc::new(BinaryArray::from_iter_values([self.0.read(0..self.0.len())?])) as ArrayRef);
        columns.iter().map(image).collect::<Result<Vec<_>>>().map(Decoded::from)
    }
}
