//! Reads the folder that `epochflow import` makes, all but its graphs and weights.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::nn::layers::EXPORTED_FILES;
use crate::{Error, Result};

const FORMAT: u64 = 1;
const SETTINGS: &str = "epochflow.json";
const CONFIG: &str = "config.json";

/// What a [`Pretrained`](crate::nn::Pretrained) model was imported for, as `--task` names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Task {
    /// One class for each text or pair of texts.
    TextClassification,
    /// One class for each token.
    TokenClassification,
    /// The next token.
    CausalLm,
    /// One class for each image.
    ImageClassification,
}

#[derive(Deserialize)]
pub(super) struct Folder {
    pub(super) task: Task,
    /// A hash of the initial weights.
    pub(super) weights: String,
    /// The names of the head's classes.
    pub(super) labels: Vec<String>,
    /// The names of the head's parameters.
    pub(super) head: Vec<String>,
    pub(super) text: Option<Text>,
    pub(super) image: Option<Image>,
    #[serde(skip)]
    pub(super) path: PathBuf,
    /// The configuration and the other small files are read before training, so that no result is lost for them.
    #[serde(skip)]
    config: Map<String, Value>,
    #[serde(skip)]
    files: Vec<(OsString, Bytes)>,
}

#[derive(Deserialize)]
pub(super) struct Text {
    pub(super) max_length: usize,
    /// The graphs of some classifiers hold only from so many tokens and rows on.
    #[serde(default = "length_that_any_classifier_takes")]
    pub(super) min_length: i64,
    #[serde(default)]
    pub(super) min_rows: i64,
    pub(super) pad_token_id: i64,
    /// A language model has these as the input before a text, and as the label after it.
    pub(super) start_token_id: Option<u32>,
    pub(super) eos_token_id: Option<u32>,
    /// Whether the graphs keep the documents of a sequence apart, by their positions.
    #[serde(default)]
    pub(super) separates_documents: bool,
}

fn length_that_any_classifier_takes() -> i64 {
    3
}

#[derive(Deserialize)]
pub(super) struct Image {
    pub(super) channels: u32,
    pub(super) height: u32,
    pub(super) width: u32,
    pub(super) resize: Resize,
    pub(super) bicubic: bool,
    /// A pixel becomes `(pixel · scale − mean) / std`.
    pub(super) scale: f64,
    pub(super) mean: Vec<f64>,
    pub(super) std: Vec<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resize {
    Exact(u32, u32),
    ShorterSide(u32),
}

impl Folder {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(SETTINGS);
        if !path.is_file() {
            return Err(Error::settings(format!(
                "{folder:?} has no {SETTINGS}; make such a folder with `epochflow import NAME --task TASK --out DIR`"
            )));
        }
        let settings: Value = read_json(&path)?;
        if settings["format"] != FORMAT {
            return Err(damaged(&path, format!("its format is {}, not {FORMAT}", settings["format"])));
        }
        let read = Self::deserialize(settings).map_err(|cause| damaged(&path, cause))?;
        let takes_images = read.task == Task::ImageClassification;
        let has_tokens =
            read.text.as_ref().is_some_and(|text| text.start_token_id.and(text.eos_token_id).is_some());
        if read.image.is_some() != takes_images
            || read.text.is_some() == takes_images
            || (read.task == Task::CausalLm && !has_tokens)
        {
            return Err(damaged(&path, "its settings are not those of its task"));
        }
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).map_err(|cause| damaged(folder, cause))? {
            let name = entry?.file_name();
            let path = folder.join(&name);
            if path.is_file() && ![SETTINGS, CONFIG].iter().chain(&EXPORTED_FILES).any(|ours| name == *ours) {
                files.push((name, fs::read(&path).map_err(|cause| damaged(&path, cause))?.into()));
            }
        }
        Ok(Self { path: folder.to_owned(), config: read_json(&folder.join(CONFIG))?, files, ..read })
    }

    /// Returns the files that go beside the weights of a fine-tuned copy whose classes are `labels`.
    pub(super) fn files_with(&self, labels: &[String]) -> Vec<(OsString, Bytes)> {
        let config = format!("{:#}\n", Value::Object(self.config_with(labels)));
        self.files.iter().cloned().chain([(CONFIG.into(), config.into())]).collect()
    }

    fn config_with(&self, labels: &[String]) -> Map<String, Value> {
        let mut config = self.config.clone();
        if self.task == Task::CausalLm {
            return config;
        }
        if config.contains_key("problem_type") {
            config.insert("problem_type".to_owned(), json!("single_label_classification"));
        }
        // A model of timm has its own key for them.
        if config.get("model_type") == Some(&json!("timm_wrapper")) {
            config.insert("label_names".to_owned(), json!(labels));
            return config;
        }
        let numbered = || labels.iter().enumerate();
        config.insert(
            "id2label".to_owned(),
            numbered().map(|(id, name)| (id.to_string(), json!(name))).collect(),
        );
        config
            .insert("label2id".to_owned(), numbered().map(|(id, name)| (name.clone(), json!(id))).collect());
        config
    }
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path).map_err(|cause| damaged(path, cause))?)
        .map_err(|cause| damaged(path, cause))
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::settings(format!("{path:?} cannot be read ({cause}); import the model again"))
}
