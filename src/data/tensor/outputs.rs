//! Tensors back to columns, for predictions.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, Int64Array, RecordBatch, UInt64Array};
use epochflow_io::columns;
use epochflow_io::nesting::nest;
use tch::{Device, Kind, Tensor};

use crate::data::samples::Samples;
use crate::{Error, Result};

impl Samples {
    /// Returns these samples with the columns `sample_id`, `keys` and `outputs`.
    pub(crate) fn with_outputs(&self, keys: &[String], outputs: Vec<(String, ArrayRef)>) -> Result<Self> {
        let schema = self.records().schema_ref();
        let ids = UInt64Array::from(self.ids().to_vec());
        let mut named: Vec<(String, ArrayRef)> = vec![("sample_id".to_owned(), Arc::new(ids))];
        for key in keys {
            let chosen = columns::select(schema, key)?.into_iter();
            named.extend(
                chosen.map(|at| (schema.field(at).name().clone(), self.records().column(at).clone())),
            );
        }
        for (name, values) in outputs {
            if named.iter().any(|(taken, _)| *taken == name) {
                return Err(Error::user(format!(
                    "two columns of the predictions are called {name:?}; leave it out of --keys, or give it a name of its own"
                )));
            }
            if values.len() != self.len() {
                return Err(Error::user(format!(
                    "the prediction {name:?} has {} rows for {} samples; it needs a row for each",
                    values.len(),
                    self.len()
                )));
            }
            named.push((name, values));
        }
        let nullable = named.into_iter().map(|(name, values)| (name, values, true));
        Ok(self.replace_records(RecordBatch::try_from_iter_with_nullable(nullable)?)?.with_device_batch(None))
    }
}

pub(crate) fn column_of(tensor: &Tensor) -> Result<ArrayRef> {
    let flat = tensor.f_to_device(Device::Cpu)?.f_reshape([-1])?;
    let values: ArrayRef = if tensor.f_is_floating_point()? {
        Arc::new(Float32Array::from(Vec::<f32>::try_from(flat.f_to_kind(Kind::Float)?)?))
    } else {
        Arc::new(Int64Array::from(Vec::<i64>::try_from(flat.f_to_kind(Kind::Int64)?)?))
    };
    nest(values, &tensor.size()[1..])
}
