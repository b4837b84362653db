//! Gives each label of the data one of the head's classes.

use std::collections::HashMap;
use std::sync::Once;

use epochflow::arrow::array::{Array, ArrayRef, AsArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::DataType;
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
    pub fn new(job: &Job, vars: &Vars) -> Result<Self> {
        let known = job.pretrained.clone().with_trained_labels(vars).labels().to_vec();
        let folders = vars.fitted().classes();
        let mut labels = if job.trains {
            let words = if folders.is_empty() { vars.fitted().vocabulary(COUNTED)?.words() } else { folders };
            Self::for_training(known, without_ignored(words, job.pretrained.task())?)?
        } else {
            Self::with_values(class_numbers(&known), known)
        };
        if job.pretrained.task() == Task::TokenClassification {
            labels.classes.insert(IGNORED.to_string(), IGNORED);
        }
        if !folders.is_empty() {
            let is_scored = !job.held_out.is_empty();
            if let Some(folder) =
                folders.iter().find(|folder| is_scored && !labels.classes.contains_key(*folder))
            {
                return Err(Error::user(labels.unknown(folder)));
            }
            // The label of an image in a folder is the number of that folder.
            let class = |(at, folder): (usize, &String)| Some((at.to_string(), *labels.classes.get(folder)?));
            labels.classes = folders.iter().enumerate().filter_map(class).collect();
            return Ok(labels);
        }
        for HeldOut { paths, labels: words } in &job.held_out {
            if let Some(word) = words.iter().find(|word| !labels.classes.contains_key(*word)) {
                return Err(Error::user(format!("{paths:?}: {}", labels.unknown(word))));
            }
        }
        Ok(labels)
    }

    /// The data's `words` keep the head's classes if they are all its names, or all its numbers. Others are sorted.
    fn for_training(known: Vec<String>, words: Vec<String>) -> Result<Self> {
        let numbers = class_numbers(&known);
        let covers = |names: &[String]| words.iter().all(|word| names.contains(word));
        let (names, values) = if covers(&known) {
            (known.clone(), known.clone())
        } else if covers(&numbers) {
            (known.clone(), numbers)
        } else {
            let sorted = sorted(&words, &known)?;
            let spare = (sorted.len()..known.len()).map(|class| format!("LABEL_{class}"));
            (sorted.iter().cloned().chain(spare).collect(), sorted)
        };
        warn_once(words.len(), &known, &names);
        Ok(Self::with_values(values, names))
    }

    /// A class is known by its value in the data, and also by its name.
    fn with_values(values: Vec<String>, names: Vec<String>) -> Self {
        let classes = values.into_iter().zip(0..).chain(names.iter().cloned().zip(0..)).collect();
        Self { names, classes }
    }

    fn unknown(&self, word: &str) -> String {
        let mut known: Vec<_> = self.classes.keys().collect();
        known.sort_unstable();
        known.truncate(6);
        format!(
            "the model has no class for the label {word:?}, only for such as {known:?}; mend the rows that have it, or leave them out"
        )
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
                self.classes.get(word).copied().ok_or_else(|| samples.error(row_of(at), self.unknown(word)))
            }
            None => Err(samples.error(row_of(at), "a label is missing; mend the row, or give --nulls skip")),
        };
        (0..words.len()).map(class).collect()
    }
}

/// Returns the numbers that may stand for a head's classes. There are none if some class has a number as its name.
fn class_numbers(names: &[String]) -> Vec<String> {
    let is_ambiguous = names.iter().any(|name| name.parse::<i64>().is_ok());
    (0..if is_ambiguous { 0 } else { names.len() }).map(|class| class.to_string()).collect()
}

fn without_ignored(words: &[String], task: Task) -> Result<Vec<String>> {
    let kept: Vec<_> = words.iter().filter(|word| word.parse() != Ok(IGNORED)).cloned().collect();
    if kept.len() < words.len() && task != Task::TokenClassification {
        return Err(Error::user(
            "some rows have the label -100, which marks no class; leave them out with --missing -100 --nulls skip",
        ));
    }
    Ok(kept)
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
