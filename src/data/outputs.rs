//! Tensors back to columns, for predictions.

use std::sync::Arc;

use arrow::array::{ArrayRef, FixedSizeListArray, Float32Array, Int64Array, RecordBatch, UInt64Array};
use arrow::datatypes::Field;
use tch::{Device, Kind, Tensor};

use super::{Samples, columns};
use crate::{Error, Result};

impl Samples {
    /// These samples with the columns `sample_id`, `keys` and `outputs`.
    pub(crate) fn with_outputs(&self, keys: &[String], outputs: Vec<(String, ArrayRef)>) -> Result<Self> {
        let (schema, ids) = (self.records().schema_ref(), UInt64Array::from(self.ids().to_vec()));
        let mut named: Vec<(String, ArrayRef)> = vec![("sample_id".to_owned(), Arc::new(ids))];
        for key in keys {
            let chosen = columns::select(schema, key)?.into_iter();
            named.extend(
                chosen.map(|at| (schema.field(at).name().clone(), self.records().column(at).clone())),
            );
        }
        for (name, values) in outputs {
            if values.len() != self.len() || named.iter().any(|(taken, _)| *taken == name) {
                return Err(Error::user(format!(
                    "the prediction {name:?} has {} rows for {} samples; it needs a row for each, and a name of its own",
                    values.len(),
                    self.len()
                )));
            }
            named.push((name, values));
        }
        let nullable = named.into_iter().map(|(name, values)| (name, values, true));
        Ok(self.replace_records(RecordBatch::try_from_iter_with_nullable(nullable)?)?.delivered(None))
    }
}

pub(crate) fn column(tensor: &Tensor) -> Result<ArrayRef> {
    let flat = tensor.f_to_device(Device::Cpu)?.f_reshape([-1])?;
    let values: ArrayRef = if tensor.f_is_floating_point()? {
        Arc::new(Float32Array::from(Vec::<f32>::try_from(flat.f_to_kind(Kind::Float)?)?))
    } else {
        Arc::new(Int64Array::from(Vec::<i64>::try_from(flat.f_to_kind(Kind::Int64)?)?))
    };
    nested(values, &tensor.size()[1..])
}

/// In lists, so that each row has this shape.
pub(super) fn nested(mut values: ArrayRef, shape: &[i64]) -> Result<ArrayRef> {
    for &len in shape.iter().rev() {
        let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        values = Arc::new(FixedSizeListArray::try_new(item, len as i32, values, None)?);
    }
    Ok(values)
}
