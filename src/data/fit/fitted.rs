//! What the fit pass has learnt, and its place in a safetensors file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use epochflow_io::columns::{NameSet, alike};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::spec::{Fit, plain_name};
use crate::{Error, Result};

/// The entry of a safetensors file's metadata.
const KEY: &str = "epochflow.fitted";
/// The entry that has the labels of an imported model, as JSON.
pub(crate) const LABELS: &str = "epochflow.labels";
/// The most that the safetensors format allows in a header, less room for the tensors' names.
const HEADER_BYTES: u64 = 90_000_000;

/// What has been learnt from the training data. It is saved with the model, as JSON in its metadata.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fitted {
    pub(super) statistics: BTreeMap<String, Vec<Statistics>>,
    pub(super) vocabularies: BTreeMap<String, Vocabulary>,
    /// The class folders of each phase that has image files.
    pub(crate) classes: BTreeMap<usize, Vec<String>>,
    pub(super) tasks: BTreeSet<String>,
    /// The labels of the head in the loaded weights, if they are an imported model's. They travel here because only
    /// process 0 reads that file, and every process needs them to build its model.
    #[serde(default)]
    pub(crate) labels: Vec<String>,
    /// The patterns of the tensors that the run does not take from the loaded weights.
    #[serde(default)]
    pub(crate) new_weights: Vec<String>,
}

/// The part of [`Fitted`] that a file has under [`KEY`].
#[derive(Serialize)]
struct Saved<'a> {
    statistics: &'a BTreeMap<String, Vec<Statistics>>,
    vocabularies: &'a BTreeMap<String, Vocabulary>,
    classes: &'a BTreeMap<usize, Vec<String>>,
    tasks: &'a BTreeSet<String>,
}

/// The statistics of one column, or of one position in its lists. With no values all are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The number of values that are neither null nor NaN.
    pub count: u64,
    /// Their mean.
    pub mean: f64,
    /// Their standard deviation: the root of their mean squared distance from the mean.
    #[doc(alias = "std")]
    pub deviation: f64,
    /// The least value.
    pub min: f64,
    /// The greatest value.
    pub max: f64,
}

/// Words by falling count, and then by their text. They have the indices from 1 on. Nulls and all other words have 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    words: Vec<String>,
    indices: HashMap<String, i64>,
}

impl Serialize for Vocabulary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.words.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Vocabulary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::new)
    }
}

impl Vocabulary {
    pub(super) fn new(words: Vec<String>) -> Self {
        Self { indices: words.iter().cloned().zip(1..).collect(), words }
    }

    /// Returns the number of indices, counting 0. An embedding table needs that many rows.
    pub fn size(&self) -> i64 {
        self.words.len() as i64 + 1
    }

    /// Returns the words. The one at `i` has the index `i + 1`.
    pub fn words(&self) -> &[String] {
        &self.words
    }

    /// Returns the index of `word`, or 0 if it is not among the words.
    pub fn index(&self, word: &str) -> i64 {
        self.indices.get(word).copied().unwrap_or(0)
    }
}

fn lookup<'a, T>(all: &'a BTreeMap<String, T>, column: &str, what: &str) -> Result<&'a T> {
    let found =
        all.get(column).or_else(|| all.iter().find(|(name, _)| alike(name, column)).map(|(_, one)| one));
    found.ok_or_else(|| {
        Error::settings(format!(
            "the model has no {what} of {column:?}; name it in Pipeline::fit, and train again"
        ))
    })
}

impl Fitted {
    /// Returns one entry for a plain column, and one for each position in a column of lists.
    pub fn statistics(&self, column: &str) -> Result<&[Statistics]> {
        lookup(&self.statistics, column, "statistics").map(Vec::as_slice)
    }

    /// Returns the vocabulary of a column that is [indexed](Fit::index).
    pub fn vocabulary(&self, column: &str) -> Result<&Vocabulary> {
        lookup(&self.vocabularies, column, "vocabulary")
    }

    /// Returns the folders of the training images, in the order of their labels. There are none if their
    /// names are their labels.
    pub fn classes(&self) -> &[String] {
        self.classes.values().next_back().map_or(&[], Vec::as_slice)
    }

    /// Returns the trained head's labels, in the order in which folders of those names are numbered.
    pub(crate) fn sorted_labels(&self) -> Vec<String> {
        BTreeSet::from_iter(&self.labels).into_iter().cloned().collect()
    }

    /// Whether a pass for `fit` would add nothing.
    pub(crate) fn has(&self, fit: &Fit) -> bool {
        fit.tasks().all(|task| self.tasks.contains(&task))
    }

    /// Forgets these columns or features, so that the next fit pass learns them afresh.
    pub(crate) fn forget(&mut self, wanted: &[String], has_new_weights: bool) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let known: Vec<_> =
            self.statistics.keys().chain(self.vocabularies.keys()).map(|name| plain_name(name)).collect();
        let is_known = |one: &&str| {
            let names = NameSet::new(&[(*one).to_owned()]);
            known.iter().any(|name| names.contains(name))
        };
        let mut parts =
            wanted.iter().filter(|one| !known.contains(&one.as_str())).flat_map(|one| one.split(','));
        if let Some(unknown) = parts.find(|one| !is_known(one)) {
            return Err(Error::settings(format!(
                "--refit {unknown:?} matches nothing that the initial weights were fitted on; they have {known:?}"
            )));
        }
        let wanted = NameSet::new(wanted);
        let is_wanted = |name: &str| wanted.contains(plain_name(name));
        if let Some(name) = self.vocabularies.keys().find(|name| is_wanted(name) && !has_new_weights) {
            return Err(Error::settings(format!(
                "--refit numbers the words of {:?} anew; name the tensors that have a row for each in --new-weights",
                plain_name(name)
            )));
        }
        self.remove_columns(is_wanted);
        self.tasks.clear();
        Ok(())
    }

    /// Forgets whatever `fit` would learn.
    pub(crate) fn forget_columns_of(&mut self, fit: &Fit) {
        let columns = NameSet::new(&fit.columns());
        self.remove_columns(|name| columns.contains(name));
        fit.tasks().for_each(|task| _ = self.tasks.remove(&task));
    }

    fn remove_columns(&mut self, is_removed: impl Fn(&str) -> bool) {
        self.statistics.retain(|name, _| !is_removed(name));
        self.vocabularies.retain(|name, _| !is_removed(name));
    }

    /// Returns the metadata for a safetensors file. It is `None` if nothing was learnt, so that such a
    /// model's file has only its tensors.
    pub(crate) fn metadata(&self) -> Result<Option<HashMap<String, String>>> {
        let Self { statistics, vocabularies, classes, tasks, .. } = self;
        if statistics.is_empty() && vocabularies.is_empty() && classes.is_empty() && tasks.is_empty() {
            return Ok(None);
        }
        let text = serde_json::to_string(&Saved { statistics, vocabularies, classes, tasks })
            .map_err(Error::user)?;
        // It is quoted once more in the header.
        if serde_json::to_string(&text).map_err(Error::user)?.len() as u64 > HEADER_BYTES {
            return Err(Error::settings(
                "the vocabularies are too large to save with the model; bound them with Fit::index_common",
            ));
        }
        Ok(Some([(KEY.to_owned(), text)].into()))
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        let mut fitted = Self::read(File::open(path).map_err(|cause| Error::file("read", path, cause))?)?;
        if fitted.labels.is_empty() {
            fitted.labels = labels_in_config(&path.with_file_name("config.json"));
        }
        Ok(fitted)
    }

    /// Reads what was fitted from the header of a safetensors file. Any other file gives nothing here, and is
    /// refused when its weights are loaded.
    pub(crate) fn read(mut file: impl Read) -> Result<Self> {
        let mut len = [0; 8];
        let mut header = Vec::new();
        let read = file
            .read_exact(&mut len)
            .and_then(|()| file.take(u64::from_le_bytes(len).min(2 * HEADER_BYTES)).read_to_end(&mut header));
        let header: serde_json::Value =
            read.ok().and_then(|_| serde_json::from_slice(&header).ok()).unwrap_or_default();
        let metadata = &header["__metadata__"];
        Ok(Self { labels: entry(metadata, LABELS)?, ..entry(metadata, KEY)? })
    }
}

fn entry<T: Default + DeserializeOwned>(metadata: &serde_json::Value, key: &str) -> Result<T> {
    metadata[key].as_str().map_or(Ok(T::default()), serde_json::from_str).map_err(|cause| {
        Error::data(format!("the model's {key} cannot be read ({cause}); use the file as it was saved"))
    })
}

/// Returns the labels that transformers or timm has saved beside its weights. Other weights have no such file, or one
/// that is not theirs.
fn labels_in_config(path: &Path) -> Vec<String> {
    let config: serde_json::Value =
        serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default();
    let name = |class: usize| {
        config["id2label"][class.to_string()].as_str().or(config["label_names"][class].as_str())
    };
    (0..).map_while(name).map(str::to_owned).collect()
}
