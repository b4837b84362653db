//! What a Delta table's log says of one of its files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::FieldRef;

pub(crate) struct TableFile {
    pub(crate) version: u64,
    pub(crate) columns: Arc<[TableColumn]>,
    /// The values of the partition columns, by their physical names. A null has no entry.
    pub(crate) partition_values: HashMap<String, String>,
    /// The rows that its deletion vector removes, in ascending order.
    pub(crate) deleted: Vec<u64>,
    /// A hash of its partition values and its deleted rows.
    pub(crate) fingerprint: u64,
}

pub(crate) struct TableColumn {
    /// The column as the table's readers see it.
    pub(crate) logical: FieldRef,
    /// The column as files store it, under the name that it had when it was added.
    pub(crate) physical: FieldRef,
    pub(crate) is_partition: bool,
}
