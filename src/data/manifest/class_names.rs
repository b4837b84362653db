//! The names that files give to class numbers, which must mean the same in all files of a run.

use std::collections::BTreeMap;

use arrow::datatypes::Field;
use epochflow_io::schema::class_names;

use super::opening::OpenFile;
use crate::data::source::Source;
use crate::{Error, Result};

/// Returns the names for each of `fields` that has some, with those that the training data has fixed.
pub(super) fn common(
    files: &[&OpenFile],
    fields: &[Field],
    source: &Source,
) -> Result<BTreeMap<String, Vec<String>>> {
    let mut common = source.training_schema.class_names.clone();
    for file in files.iter().filter(|_| !source.as_first_release()) {
        let own = class_names(&file.fragment.schema());
        for (column, names) in
            own.into_iter().filter(|(column, _)| fields.iter().any(|field| field.name() == column))
        {
            let known = common.entry(column.clone()).or_default();
            if let Some(class) = known.iter().zip(&names).position(|(known, own)| known != own) {
                return Err(Error::data(format!(
                    "{:?}: class {class} of column {column:?} is {:?}, but {:?} in the run's other data; give all the same \
                     ClassLabel, as align_labels_with_mapping does",
                    file.path, names[class], known[class]
                )));
            }
            known.extend(names.into_iter().skip(known.len()));
        }
    }
    Ok(common)
}
