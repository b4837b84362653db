//! What a model declares besides its tensors.

use std::any::Any;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::meter::Meter;
use super::table::Table;

#[derive(Debug, Default)]
pub(in crate::nn) struct Declared {
    pub(in crate::nn) meters: Vec<Meter>,
    pub(in crate::nn) aliases: Vec<Alias>,
    pub(in crate::nn) tables: Vec<Arc<Table>>,
    pub(in crate::nn) files: Vec<LoadedFile>,
    pub(in crate::nn) lora: Vec<LoraNames>,
    /// The parameters that LoRA freezes, unless the recipe names them.
    pub(in crate::nn) lora_bases: BTreeSet<String>,
    pub(in crate::nn) pretrained: Option<DeclaredPretrained>,
}

/// What a model that `epochflow import` has prepared adds to the run.
#[derive(Debug)]
pub(in crate::nn) struct DeclaredPretrained {
    /// All processes must agree on the imported weights and the labels, and so must a saved model that goes on.
    pub(in crate::nn) weights_hash: String,
    pub(in crate::nn) labels: Vec<String>,
    /// The names of the head's parameters.
    pub(in crate::nn) head: Vec<String>,
    /// These go beside the weights, for `from_pretrained`.
    pub(in crate::nn) files: Vec<(OsString, Bytes)>,
}

/// A second name of a tensor.
#[derive(Debug)]
pub(in crate::nn) struct Alias {
    pub(in crate::nn) name: String,
    pub(in crate::nn) original: String,
    /// Whether files hold a copy under this name.
    pub(in crate::nn) is_saved: bool,
}

/// What the first build has made of a file. Later builds share it, so a file that changes meanwhile does no harm.
#[derive(Debug)]
pub(in crate::nn) struct LoadedFile {
    pub(in crate::nn) path: PathBuf,
    pub(in crate::nn) content: Arc<dyn Any + Send + Sync>,
    /// A hash of the content, which all processes must agree on.
    pub(in crate::nn) fingerprint: u64,
}

/// The parameters of one LoRA adapter, which adds `scale · up · down` to `weight`.
#[derive(Debug)]
pub(in crate::nn) struct LoraNames {
    pub(in crate::nn) weight: String,
    pub(in crate::nn) down: String,
    pub(in crate::nn) up: String,
    pub(in crate::nn) scale: f64,
    /// Whether `weight` is `[inputs, outputs]`, as in GPT-2.
    pub(in crate::nn) is_transposed: bool,
}
