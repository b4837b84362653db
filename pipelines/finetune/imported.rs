//! The folder that `epochflow import` makes, and the one that `from_pretrained` loads.

use std::fs;
use std::path::{Path, PathBuf};

use epochflow::data::Pixels;
use epochflow::nn::{Normalize, Weights};
use epochflow::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

const FORMAT: u64 = 1;
const SETTINGS: &str = "epochflow.json";
const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
/// The folder of the result, within the run directory.
pub const PRETRAINED: &str = "pretrained";
/// This empty file marks a result, which a later one may replace.
const MARK: &str = ".finetune";

#[derive(Deserialize)]
pub struct Imported {
    pub task: Task,
    /// A hash of the initial weights.
    pub weights: String,
    /// The names of the head's classes.
    pub labels: Vec<String>,
    /// The parameters that LoRA trains whole.
    pub head: Vec<String>,
    pub text: Option<Text>,
    pub image: Option<Image>,
    #[serde(skip)]
    pub folder: PathBuf,
    /// The configuration and the other small files are read before training, so that no result is lost for them.
    #[serde(skip)]
    config: serde_json::Map<String, Value>,
    #[serde(skip)]
    files: Vec<(PathBuf, Vec<u8>)>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    TextClassification,
    TokenClassification,
    CausalLm,
    ImageClassification,
}

#[derive(Deserialize)]
pub struct Text {
    pub max_length: usize,
    /// The graphs of some classifiers hold only from so many tokens and rows on.
    #[serde(default = "length_that_any_classifier_takes")]
    pub min_length: i64,
    #[serde(default)]
    pub min_rows: i64,
    pub pad_token_id: i64,
    /// A language model has these as the input before a text, and as the label after it.
    start_token_id: Option<u32>,
    eos_token_id: Option<u32>,
    /// Whether the graphs keep the documents of a sequence apart, by their positions.
    #[serde(default)]
    pub separates_documents: bool,
}

fn length_that_any_classifier_takes() -> i64 {
    3
}

#[derive(Deserialize)]
pub struct Image {
    channels: u32,
    height: u32,
    width: u32,
    resize: Resize,
    bicubic: bool,
    /// A pixel becomes `(pixel · scale − mean) / std`.
    scale: f64,
    mean: Vec<f64>,
    std: Vec<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Resize {
    Exact(u32, u32),
    ShorterSide(u32),
}

impl Image {
    pub fn normalize(&self, vars: &Vars) -> Result<Normalize> {
        let [mean, std] = [&self.mean, &self.std]
            .map(|values| values.iter().map(|value| value / (255.0 * self.scale)).collect::<Vec<_>>());
        Normalize::new(vars, &mean, &std)
    }

    pub fn pixels(&self) -> Pixels {
        let pixels = if self.channels == 1 { Pixels::grey } else { Pixels::rgb }(self.height, self.width);
        let pixels = match self.resize {
            Resize::Exact(height, width) => pixels.resize(height, width),
            Resize::ShorterSide(side) => pixels.resize_shorter_side(side),
        };
        if self.bicubic { pixels.bicubic() } else { pixels }
    }
}

impl Imported {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(SETTINGS);
        if !path.is_file() {
            return Err(Error::user(format!(
                "{folder:?} has no {SETTINGS}; give --model a folder from `epochflow import NAME --task TASK --out DIR`"
            )));
        }
        let settings: Value = read_json(&path)?;
        if settings["format"] != FORMAT {
            return Err(damaged(&path, format!("its format is {}, not {FORMAT}", settings["format"])));
        }
        let imported = Self::deserialize(settings).map_err(|cause| damaged(&path, cause))?;
        let takes_images = imported.task == Task::ImageClassification;
        if imported.image.is_some() != takes_images || imported.text.is_some() == takes_images {
            return Err(damaged(&path, "its settings are not those of its task"));
        }
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).map_err(|cause| damaged(folder, cause))? {
            let name = entry?.file_name();
            let path = folder.join(&name);
            let is_ours =
                [SETTINGS, CONFIG, WEIGHTS, "train.pt2", "eval.pt2"].iter().any(|ours| name == **ours);
            if path.is_file() && !is_ours {
                files.push((name.into(), fs::read(&path).map_err(|cause| damaged(&path, cause))?));
            }
        }
        Ok(Self { folder: folder.to_owned(), config: read_json(&folder.join(CONFIG))?, files, ..imported })
    }

    /// Returns a language model's start token and its end token.
    pub fn start_and_end(&self) -> Result<[u32; 2]> {
        let tokens = self.text.as_ref().and_then(|text| Some([text.start_token_id?, text.eos_token_id?]));
        tokens.ok_or_else(|| damaged(&self.folder.join(SETTINGS), "it names no start or end token"))
    }

    /// Takes the classes of a saved model, if there is one in `folder` with as many. Its head is the one in use.
    pub fn take_labels_of(&mut self, folder: &Path) {
        let config: Value = read_json(&folder.join(CONFIG)).unwrap_or_default();
        let name = |class: usize| {
            config["id2label"][class.to_string()].as_str().or(config["label_names"][class].as_str())
        };
        let names: Vec<_> = (0..).map_while(name).map(str::to_owned).collect();
        if names.len() == self.labels.len() {
            self.labels = names;
        }
    }

    /// Writes the folder `out`, which appears whole and takes the place of an earlier one.
    pub fn save_pretrained(&self, weights: &Weights, labels: Option<&[String]>, out: &Path) -> Result<()> {
        let cannot_write = |cause: std::io::Error| {
            let advice = "make room, and give the same command with --resume";
            Error::from(std::io::Error::new(cause.kind(), format!("cannot write {out:?}: {cause}; {advice}")))
        };
        let unfinished = out.with_file_name(".pretrained");
        let remove = |folder: &Path| if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) };
        remove(&unfinished).and_then(|()| fs::create_dir(&unfinished)).map_err(cannot_write)?;
        fs::write(unfinished.join(MARK), "").map_err(cannot_write)?;
        weights.save_merged(unfinished.join(WEIGHTS))?;
        let config = format!("{:#}\n", Value::Object(self.config_with(labels)));
        fs::write(unfinished.join(CONFIG), config).map_err(cannot_write)?;
        self.files
            .iter()
            .try_for_each(|(name, bytes)| fs::write(unfinished.join(name), bytes))
            .map_err(cannot_write)?;
        check_replaceable(out)?;
        remove(out).and_then(|()| fs::rename(&unfinished, out)).map_err(cannot_write)
    }

    fn config_with(&self, labels: Option<&[String]>) -> serde_json::Map<String, Value> {
        let mut config = self.config.clone();
        let Some(labels) = labels else { return config };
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

/// Refuses to write a result where something else is.
pub fn check_replaceable(out: &Path) -> Result<()> {
    if out.exists() && !out.join(MARK).exists() {
        return Err(Error::user(format!(
            "{out:?} is in the way of the result, and finetune did not write it; move it, or choose another --out"
        )));
    }
    Ok(())
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path).map_err(|cause| damaged(path, cause))?)
        .map_err(|cause| damaged(path, cause))
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::user(format!("{path:?} cannot be read ({cause}); import the model again"))
}
