//! Serializes samples for Timely's exchanges between processes.

use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use tch::Device;

use super::chunk::{Samples, SortKey};
use super::lineage::Lineage;
use crate::order::Key;

/// The form in which samples cross between processes. The columns are an Arrow IPC stream.
#[derive(Serialize, Deserialize)]
struct Wire {
    records: bytes::Bytes,
    ids: Vec<u64>,
    origins: Option<Vec<u64>>,
    sort_key: SortKey,
    batch: Option<u64>,
    training: bool,
    lineage: Lineage,
    epoch: u64,
    key: Key,
}

impl Serialize for Samples {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = || {
            let mut writer = StreamWriter::try_new(Vec::new(), self.records.schema_ref())?;
            writer.write(&self.records)?;
            writer.into_inner()
        };
        let Self { sort_key, batch, training, lineage, epoch, key, .. } = *self;
        let records = encode().map_err(ser::Error::custom)?.into();
        let origins = self.origins.as_ref().map(|origins| origins.to_vec());
        Wire { records, ids: self.ids.to_vec(), origins, sort_key, batch, training, lineage, epoch, key }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Samples {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Wire { records, ids, origins, sort_key, batch, training, lineage, epoch, key } =
            Wire::deserialize(deserializer)?;
        let mut reader = StreamReader::try_new(&records[..], None).map_err(de::Error::custom)?;
        let records = reader.next().ok_or_else(|| de::Error::missing_field("records"))?;
        let records = records.map_err(de::Error::custom)?;
        Ok(Self {
            records,
            ids: ids.into(),
            origins: origins.map(Into::into),
            sort_key,
            batch,
            training,
            lineage,
            epoch,
            key,
            device: Device::Cpu,
            device_batch: None,
        })
    }
}
