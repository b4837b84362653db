//! Gives each label of the data one of the head's classes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Once;

use epochflow::arrow::array::{Array, ArrayRef, AsArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::DataType;
use epochflow::data::Fitted;
use epochflow::nn::Task;
use epochflow::prelude::*;

use crate::job::Job;
use crate::label_column::{COUNTED, HeldOut};

/// PyTorch's cross-entropy leaves out a target of this value, and data sets give it to words that have no tag.
pub const IGNORED: i64 = -100;

pub struct Labels {
    /// The name of each class.
    names: Vec<String>,
    /// The class of each value of the label column.
    classes: HashMap<String, i64>,
}

impl Labels {
    /// Labels keep the head's classes if they are all its names, or all its numbers. Others are sorted, for training.
    pub fn new(job: &Job, fitted: &Fitted) -> Result<Self> {
        let words = words(job, fitted)?;
        let imported = job.pretrained.labels();
        let known = if fitted.labels().len() == imported.len() { fitted.labels() } else { imported };
        let numbers: Vec<_> = (0..known.len()).map(|class| class.to_string()).collect();
        let covers = |names: &[String]| words.iter().all(|word| names.contains(word));
        let (names, values) = if !covers(known) && covers(&numbers) {
            (known.to_vec(), numbers)
        } else if covers(known) || !job.trains {
            (known.to_vec(), known.to_vec())
        } else {
            let sorted = sorted(&words, known)?;
            let spare = (sorted.len()..known.len()).map(|class| format!("LABEL_{class}"));
            (sorted.iter().cloned().chain(spare).collect(), sorted)
        };
        if job.trains {
            warn_once(words.len(), known, &names);
        }
        let mut classes: HashMap<_, _> = values.into_iter().zip(0..).collect();
        if job.pretrained.task() == Task::TokenClassification {
            classes.insert(IGNORED.to_string(), IGNORED);
        }
        let folders = if job.reads_folder_names { &[] } else { fitted.classes() };
        job.held_out
            .iter()
            .try_for_each(|held_out| check(held_out, &classes, job.trains.then_some(folders)))?;
        // The label of an image in a folder is the number of that folder.
        if !folders.is_empty() && job.held_out.iter().all(|held_out| held_out.in_folders) {
            let numbered = folders.iter().enumerate();
            classes =
                numbered.filter_map(|(at, folder)| Some((at.to_string(), *classes.get(folder)?))).collect();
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
            Some(word) => {
                self.classes.get(word).copied().ok_or_else(|| samples.error(row_of(at), unknown(word)))
            }
            None => Err(samples.error(row_of(at), "a label is missing; mend the row, or give --nulls skip")),
        };
        (0..words.len()).map(class).collect()
    }
}

/// Returns the labels that the run has trained on. For a model that no run has saved, it returns the held-out ones.
fn words(job: &Job, fitted: &Fitted) -> Result<Vec<String>> {
    let mut words = match (fitted.classes(), fitted.vocabulary(COUNTED)) {
        ([], Ok(vocabulary)) => vocabulary.words().to_vec(),
        ([], Err(_)) => {
            let labels: BTreeSet<_> = job.held_out.iter().flat_map(|held_out| &held_out.labels).collect();
            labels.into_iter().cloned().collect()
        }
        (folders, _) => folders.to_vec(),
    };
    if let Some(at) = words.iter().position(|word| word.parse() == Ok(IGNORED)) {
        if job.pretrained.task() != Task::TokenClassification {
            return Err(Error::user(
                "some rows have the label -100, which marks no class; leave them out with --missing -100 --nulls skip",
            ));
        }
        words.remove(at);
    }
    Ok(words)
}

/// Refuses held-out data whose labels have no class. A run that trains gives the named folders of its images.
fn check(
    held_out: &HeldOut,
    classes: &HashMap<String, i64>,
    training_folders: Option<&[String]>,
) -> Result<()> {
    let HeldOut { paths, labels, in_folders } = held_out;
    // The name of a folder that is a number is its label, as in a column.
    let has_named_folders = labels.iter().any(|name| name.parse::<u32>().is_err());
    let differs =
        |folders: &[String]| if folders.is_empty() { *in_folders && has_named_folders } else { !in_folders };
    if training_folders.is_some_and(differs) {
        return Err(Error::user(format!(
            "of {paths:?} and the training data, one has class folders and the other a column of labels; give both in one form"
        )));
    }
    match labels.iter().find(|label| !classes.contains_key(*label)) {
        Some(label) => Err(Error::user(format!("{paths:?}: {}", unknown(label)))),
        None => Ok(()),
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
