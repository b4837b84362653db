//! What an earlier reading has fixed for a source.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

/// What the training data has fixed for all that is read after it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TrainingSchema {
    /// The image folders in the order of their labels.
    pub(crate) classes: Option<Vec<String>>,
    /// The folders that the model has learnt before. They keep their labels unless the data has others too.
    pub(crate) earlier_classes: Vec<String>,
    /// The names of the columns, in order.
    pub(crate) columns: Vec<String>,
    /// Those among them that hold a text in each row, and those that hold a number.
    pub(crate) texts: Vec<String>,
    pub(crate) numbers: Vec<String>,
    /// The names of the classes, by column, where the files give them.
    pub(crate) class_names: BTreeMap<String, Vec<String>>,
}

impl TrainingSchema {
    pub(crate) fn set_columns(&mut self, columns: impl Iterator<Item = (String, DataType)> + Clone) {
        let names = |is_wanted: fn(&DataType) -> bool| {
            columns.clone().filter(|(_, own)| is_wanted(own)).map(|(name, _)| name).collect()
        };
        self.columns = names(|_| true);
        self.texts = names(|own| *own == DataType::Utf8);
        self.numbers = names(DataType::is_numeric);
    }
}

/// What decides a source's rows, besides its files and its settings. The default is that of the first release.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Pinned {
    /// 0 for the rules of the first release, and 1 for those that correct what it misread.
    pub(crate) rules: u32,
    /// The version of each Delta table, by the table's id.
    pub(crate) table_versions: BTreeMap<String, u64>,
}
