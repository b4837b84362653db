//! The built-in images.

use bytes::Bytes;
use epochflow::prelude::*;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

const FILE: &[u8] = include_bytes!("data/fashion-mnist.parquet");

/// Returns up to so many of the 6,000 rows, each with an `image` of 784 pixels and a `label`.
pub fn first(rows: usize) -> Result<Source> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(Bytes::from_static(FILE));
    let reader = builder.and_then(|builder| builder.with_batch_size(1000).with_limit(rows).build());
    Ok(Source::batches(reader.map_err(Error::user)?.collect::<Result<Vec<_>, _>>()?))
}
