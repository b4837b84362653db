//! Gives each label of the data one of the head's classes.

use std::collections::HashMap;

use epochflow::arrow::array::{Array, ArrayRef, AsArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::DataType;
use epochflow::data::Fitted;
use epochflow::prelude::*;

use crate::imported::Imported;

/// The copy of the label column whose words the fit pass counts.
pub const COUNTED: &str = "the labels";

pub struct Labels {
    /// The name of each class.
    names: Vec<String>,
    /// The class of each value of the label column.
    classes: HashMap<String, i64>,
}

impl Labels {
    /// Labels keep the model's classes if they are all its names, or all its numbers. Others are sorted.
    pub fn new(imported: &Imported, fitted: &Fitted) -> Result<Self> {
        let folders = fitted.classes();
        let words = if folders.is_empty() { fitted.vocabulary(COUNTED)?.words() } else { folders };
        let count = imported.labels.len();
        let numbers: Vec<_> = (0..count).map(|class| class.to_string()).collect();
        let covers = |known: &[String]| words.iter().all(|word| known.contains(word));
        let (names, values) = if covers(&imported.labels) {
            (imported.labels.clone(), imported.labels.clone())
        } else if covers(&numbers) {
            (imported.labels.clone(), numbers)
        } else if words.len() <= count {
            let mut sorted = words.to_vec();
            sorted.sort_by_key(|word| (word.parse::<i64>().ok(), word.clone()));
            let spare = (sorted.len()..count).map(|class| format!("LABEL_{class}"));
            (sorted.iter().cloned().chain(spare).collect(), sorted)
        } else {
            return Err(Error::user(format!(
                "the training data has {0} labels, such as {1:?}, and the model {count}; check --label, or import \
                 it with --labels {0}",
                words.len(),
                &words[..words.len().min(3)]
            )));
        };
        let mut classes: HashMap<_, _> = values.into_iter().zip(0..).collect();
        // The label of an image in a folder is the number of that folder.
        if !folders.is_empty() {
            classes =
                folders.iter().enumerate().map(|(at, folder)| (at.to_string(), classes[folder])).collect();
        }
        Ok(Self { names, classes })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Returns the class of each value. `row_of` gives a value's row, for an error.
    pub fn classes(
        &self,
        values: &ArrayRef,
        samples: &Samples,
        row_of: impl Fn(usize) -> usize,
    ) -> Result<Vec<i64>> {
        let words = cast(values, &DataType::Utf8)?;
        let words = words.as_string::<i32>();
        let class = |at| match words.is_valid(at).then(|| words.value(at)) {
            Some(word) => self.classes.get(word).copied().ok_or_else(|| {
                samples.error(
                    row_of(at),
                    format!("no training row has the label {word:?}; mend the row, or leave it out"),
                )
            }),
            None => Err(samples.error(row_of(at), "a label is missing; mend the row, or give --nulls skip")),
        };
        (0..words.len()).map(class).collect()
    }
}
