//! Gives each label of the data one of the head's classes.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Once;

use epochflow::arrow::array::{Array, ArrayRef, AsArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::{DataType, Float64Type};
use epochflow::data::Fitted;
use epochflow::nn::{Pretrained, Task};
use epochflow::prelude::*;
use serde_json::Value;

/// The copy of the label column whose words the fit pass counts.
pub const COUNTED: &str = "the labels";
/// PyTorch's cross-entropy leaves out a target of this value, and data sets give it to words that have no tag.
pub const IGNORED: i64 = -100;

pub struct Labels {
    /// The name of each class.
    names: Vec<String>,
    /// The class of each value of the label column.
    classes: HashMap<String, i64>,
}

/// The labels of some held-out files, which are read before training so that a wrong one costs no work.
pub struct HeldOut {
    paths: Vec<PathBuf>,
    /// Images in class folders have none here, since the run checks those itself.
    labels: Option<ArrayRef>,
}

/// Returns the labels as words or whole numbers. pandas writes those as floats once one is missing.
pub fn discrete(samples: &Samples, column: &str) -> Result<ArrayRef> {
    let values = samples.column(column)?;
    if !values.data_type().is_floating() {
        return Ok(values.clone());
    }
    let floats = cast(values, &DataType::Float64)?;
    match floats.as_primitive::<Float64Type>().iter().position(|value| value.is_some_and(|value| value.fract() != 0.0)) {
        Some(row) => Err(samples.error(row, format!("column {column:?} has a fraction, and finetune does no regression; give --label a column of classes"))),
        None => Ok(cast(values, &DataType::Int64)?),
    }
}

/// Takes the classes of the model that is saved in `folder`, if there is one with as many. Its head is the one in use.
pub fn with_saved_labels(pretrained: Pretrained, folder: &Path) -> Pretrained {
    let config: Value =
        serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap_or_default()).unwrap_or_default();
    let name = |class: usize| {
        config["id2label"][class.to_string()].as_str().or(config["label_names"][class].as_str())
    };
    pretrained.clone().with_labels((0..).map_while(name)).unwrap_or(pretrained)
}

impl HeldOut {
    pub fn read(paths: &[PathBuf], column: &str, task: Task, flags: &Flags) -> Result<Self> {
        let load = |columns: &[&str]| {
            flags.reading.apply_to(Source::files(paths).columns(columns.iter().copied())).load()
        };
        let in_folders = task == Task::ImageClassification && load(&["class", "path"]).is_ok();
        let labels = if in_folders { None } else { Some(discrete(&load(&[column])?, column)?) };
        Ok(Self { paths: paths.to_vec(), labels })
    }
}

impl Labels {
    /// Labels keep the model's classes if they are all its names, or all its numbers. Others are sorted.
    pub fn new(pretrained: &Pretrained, fitted: &Fitted) -> Result<Self> {
        let folders = fitted.classes();
        let mut words =
            if folders.is_empty() { fitted.vocabulary(COUNTED)?.words() } else { folders }.to_vec();
        if let Some(at) = words.iter().position(|word| word.parse() == Ok(IGNORED)) {
            if pretrained.task() != Task::TokenClassification {
                return Err(Error::user(
                    "some rows have the label -100, which marks no class; leave them out with --missing -100 --nulls skip",
                ));
            }
            words.remove(at);
        }
        let known = pretrained.labels();
        let count = known.len();
        let numbers: Vec<_> = (0..count).map(|class| class.to_string()).collect();
        let covers = |names: &[String]| words.iter().all(|word| names.contains(word));
        let (names, values) = if covers(known) {
            (known.to_vec(), known.to_vec())
        } else if covers(&numbers) {
            (known.to_vec(), numbers)
        } else {
            let sorted = sorted(&words, known)?;
            let spare = (sorted.len()..count).map(|class| format!("LABEL_{class}"));
            (sorted.iter().cloned().chain(spare).collect(), sorted)
        };
        warn_once(words.len(), known, &names);
        let mut classes: HashMap<_, _> = values.into_iter().zip(0..).collect();
        // The label of an image in a folder is the number of that folder.
        if !folders.is_empty() {
            classes =
                folders.iter().enumerate().map(|(at, folder)| (at.to_string(), classes[folder])).collect();
        }
        if pretrained.task() == Task::TokenClassification {
            classes.insert(IGNORED.to_string(), IGNORED);
        }
        Ok(Self { names, classes })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Refuses held-out data whose labels the model has no class for.
    pub fn check(&self, HeldOut { paths, labels }: &HeldOut, fitted: &Fitted) -> Result<()> {
        if labels.is_none() == fitted.classes().is_empty() {
            return Err(Error::user(format!(
                "of {paths:?} and the training data, one has class folders and the other a column of labels; give both in one form"
            )));
        }
        let Some(labels) = labels else { return Ok(()) };
        let labels = labels.as_list_opt::<i32>().map_or(labels, |lists| lists.values());
        let words = cast(labels, &DataType::Utf8)?;
        match words.as_string::<i32>().iter().flatten().find(|word| !self.classes.contains_key(*word)) {
            Some(word) => Err(Error::user(format!("{paths:?}: {}", unknown(word)))),
            None => Ok(()),
        }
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
            Some(word) => {
                self.classes.get(word).copied().ok_or_else(|| samples.error(row_of(at), unknown(word)))
            }
            None => Err(samples.error(row_of(at), "a label is missing; mend the row, or give --nulls skip")),
        };
        (0..words.len()).map(class).collect()
    }
}

fn unknown(word: &str) -> String {
    format!("no training row has the label {word:?}; mend the rows that have it, or leave them out")
}

/// Sorts labels that are not the `known` ones, numbers by their value.
fn sorted(words: &[String], known: &[String]) -> Result<Vec<String>> {
    let mut sorted = words.to_vec();
    sorted.sort_by_key(|word| (word.parse::<i64>().ok(), word.clone()));
    if sorted.len() <= known.len() {
        return Ok(sorted);
    }
    let unlabelled = if sorted[0] == "-1" {
        "if -1 marks rows with no label, leave those out, and otherwise "
    } else {
        ""
    };
    Err(Error::user(format!(
        "the training data has {0} labels, such as {1:?}, and the model {2}; {unlabelled}check --label, or import it with --labels {0}",
        sorted.len(),
        &sorted[..3],
        known.len()
    )))
}

/// The model is built several times, with the same labels.
fn warn_once(found: usize, before: &[String], after: &[String]) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let [before_shown, after_shown] = [before, after].map(|names| &names[..names.len().min(4)]);
        if before != after && before.iter().any(|name| !name.starts_with("LABEL_")) {
            eprintln!("warning: the data has other labels than the head, so its classes {before_shown:?}… now stand for {after_shown:?}…");
        } else if found < after.len() {
            eprintln!("warning: the training data has only {found} of the head's {} classes", after.len());
        }
    });
}
