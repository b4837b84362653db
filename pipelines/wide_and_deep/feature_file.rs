//! The file that describes a data set, and the settings that both it and the command line can give.

use std::path::Path;

use clap::{ArgAction, Args, ValueEnum};
use epochflow::Reading;
use epochflow::features::{Features, Label};
use epochflow::prelude::*;
use serde::{Deserialize, Serialize};

const OUTBRAIN: &str = include_str!("outbrain.toml");
const ADULT: &str = include_str!("adult.toml");

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FeatureFile {
    pub label: Label,
    /// The column whose rows are ranked against each other, for MAP.
    pub group: Option<String>,
    /// A column that is 1 where a click is known from elsewhere.
    pub leak: Option<String>,
    #[serde(default)]
    pub reading: Reading,
    #[serde(default)]
    pub training: Training,
    pub features: Features,
    /// The checksum of the file's text.
    #[serde(skip)]
    pub checksum: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum ModelType {
    Wide,
    Deep,
    WideNDeep,
}

/// Each falls back on the feature file's `[training]`, and then on the default that is named here.
#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Model", rename_all = "snake_case")]
#[serde(deny_unknown_fields)]
pub struct Training {
    /// The parts of the model; by default both
    #[arg(long, value_name = "TYPE")]
    pub model_type: Option<ModelType>,

    /// The widths of the hidden layers; by default 256 128
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    pub deep_hidden_units: Option<Vec<u16>>,

    /// Adagrad's rate, for the hidden layers and the embeddings; by default 0.1
    #[arg(long, value_name = "X", conflicts_with = "lr")]
    pub deep_learning_rate: Option<f64>,

    /// The epochs over which that rate rises from 0
    #[arg(long, value_name = "EPOCHS")]
    pub deep_warmup_epochs: Option<f64>,

    /// Whether that rate then falls in a straight line, to 0 at the last epoch's end
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    pub deep_decay: Option<bool>,

    /// The share of each hidden layer's outputs that is dropped
    #[arg(long, value_name = "P")]
    pub deep_dropout: Option<f64>,

    /// FTRL's rate, for the wide part; by default 0.2
    #[arg(long, value_name = "X")]
    pub linear_learning_rate: Option<f64>,

    /// FTRL's L1
    #[arg(long, value_name = "X")]
    pub linear_l1_regularization: Option<f64>,

    /// FTRL's L2
    #[arg(long, value_name = "X")]
    pub linear_l2_regularization: Option<f64>,

    // On the command line, these are other names of shared flags.
    #[arg(skip)]
    pub global_batch_size: Option<u64>,
    #[arg(skip)]
    pub eval_batch_size: Option<u64>,
    #[arg(skip)]
    pub num_epochs: Option<u64>,
    #[arg(skip)]
    pub eval_epoch_interval: Option<f64>,
}

/// [`Training`] with every default filled in.
#[derive(Clone, Serialize)]
pub struct Settings {
    pub model_type: ModelType,
    pub deep_hidden_units: Vec<u16>,
    pub deep_learning_rate: f64,
    pub deep_warmup_epochs: f64,
    pub deep_decay: bool,
    pub deep_dropout: f64,
    pub linear_learning_rate: f64,
    pub linear_l1_regularization: f64,
    pub linear_l2_regularization: f64,
    pub global_batch_size: u64,
    pub eval_batch_size: u64,
    pub num_epochs: u64,
    pub eval_epoch_interval: f64,
}

impl FeatureFile {
    /// Opens the built-in file called `name`, or else the file at that path.
    pub fn open(name: &Path) -> Result<Self> {
        let text = match name.to_str() {
            Some("outbrain") => OUTBRAIN.to_owned(),
            Some("adult") => ADULT.to_owned(),
            _ => std::fs::read_to_string(name).map_err(|cause| {
                Error::user(format!(
                    "cannot read {name:?}: {cause}; give outbrain, adult or a TOML file in UTF-8"
                ))
            })?,
        };
        let file = toml::from_str(&text).map_err(|cause: toml::de::Error| {
            let line = cause.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            Error::user(format!("{name:?}, line {line}: {}", cause.message().trim_end()))
        })?;
        let file = Self { checksum: crc32c::crc32c(text.as_bytes()), ..file };
        match (&file.group, &file.leak) {
            (None, Some(_)) => {
                Err(Error::user(format!("{name:?} has a `leak`, which is for MAP; give a `group` too")))
            }
            _ if file.features.columns().iter().any(|column| column == file.label.column()) => {
                Err(Error::user(format!("{name:?} has the label among its features; leave it out")))
            }
            _ => Ok(file),
        }
    }

    /// Returns the columns to read. Predictions need only the features' columns.
    pub fn columns(&self, predicts: bool) -> Vec<String> {
        let mut columns = self.features.columns();
        if !predicts {
            columns.push(self.label.column().to_owned());
            columns.extend(self.group.clone());
            columns.extend(self.leak.clone());
        }
        columns
    }
}

impl Training {
    /// Takes each setting from the command line, or else from `file`, or else from its default.
    pub fn resolve(self, flags: &Flags, file: &Self) -> Result<Settings> {
        let global_batch_size = flags.batch_size.or(file.global_batch_size).unwrap_or(1024);
        let deep_hidden_units =
            self.deep_hidden_units.or(file.deep_hidden_units.clone()).unwrap_or(vec![256, 128]);
        if deep_hidden_units.contains(&0) {
            return Err(Error::user("--deep_hidden_units has a layer of 0; choose 1 or more"));
        }
        let model_type = self.model_type.or(file.model_type).unwrap_or(ModelType::WideNDeep);
        let (linear_lr, deep_lr) =
            if model_type == ModelType::Wide { (flags.lr, None) } else { (None, flags.lr) };
        Ok(Settings {
            model_type,
            deep_hidden_units,
            deep_learning_rate: deep_lr
                .or(self.deep_learning_rate)
                .or(file.deep_learning_rate)
                .unwrap_or(0.1),
            deep_warmup_epochs: self.deep_warmup_epochs.or(file.deep_warmup_epochs).unwrap_or(0.0),
            deep_decay: self.deep_decay.or(file.deep_decay).unwrap_or(false),
            deep_dropout: self.deep_dropout.or(file.deep_dropout).unwrap_or(0.0),
            linear_learning_rate: linear_lr
                .or(self.linear_learning_rate)
                .or(file.linear_learning_rate)
                .unwrap_or(0.2),
            linear_l1_regularization: self
                .linear_l1_regularization
                .or(file.linear_l1_regularization)
                .unwrap_or(0.0),
            linear_l2_regularization: self
                .linear_l2_regularization
                .or(file.linear_l2_regularization)
                .unwrap_or(0.0),
            global_batch_size,
            eval_batch_size: flags.eval_batch_size.or(file.eval_batch_size).unwrap_or(global_batch_size),
            num_epochs: flags.epochs.or(file.num_epochs).unwrap_or(1),
            eval_epoch_interval: flags.eval_every_epochs.or(file.eval_epoch_interval).unwrap_or(1.0),
        })
    }
}
