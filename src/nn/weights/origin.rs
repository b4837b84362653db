//! What a weights file records about the model that it was trained in, and how that differs from this model.
//!
//! Tensors of the right shapes can still belong to another tokenizer, order of labels, LoRA scale or graph.

use std::collections::HashMap;
use std::io::{Read, Seek};

use super::handle::Weights;
use super::safetensors::Reader;
use crate::Result;
use crate::data::LABELS;

/// The entry of a file's metadata that has the hash of the weights that an imported model began with.
const IMPORTED: &str = "epochflow.imported";
/// The entry that has each different `alpha / rank` of the LoRA adapters, which their tensors do not show.
pub(super) const LORA: &str = "epochflow.lora";
/// The entry that has a hash of each exported graph.
const GRAPHS: &str = "epochflow.graphs";

impl Weights {
    /// Returns the metadata for a file of these weights. It is `None` if there is nothing to record.
    pub(super) fn metadata(&self) -> Result<Option<HashMap<String, String>>> {
        let mut metadata = self.fitted().metadata()?;
        let entries = [
            (IMPORTED, self.imported_hash().map(str::to_owned)),
            (LABELS, self.labels_json()),
            (LORA, self.lora_scales()),
            (GRAPHS, self.joined_graph_hashes()),
        ];
        for (key, value) in entries.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            metadata.get_or_insert_default().insert(key.to_owned(), value);
        }
        Ok(metadata)
    }

    /// Returns the same facts, each with a name for the error when processes or a resume disagree on it.
    pub(crate) fn fingerprints(&self) -> Vec<(String, String)> {
        let graphs = self.graph_hashes().enumerate().map(|(at, hash)| (format!("exported model {at}"), hash));
        let pretrained = self.declared().pretrained.iter().flat_map(|one| {
            [
                ("the imported model's hash".to_owned(), one.weights_hash.clone()),
                ("the model's labels".to_owned(), format!("{:?}", one.labels)),
            ]
        });
        let lora = self.lora_scales().map(|scales| ("LoRA's alpha / rank".to_owned(), scales));
        graphs.chain(pretrained).chain(lora).collect()
    }

    /// Refuses a file that is to be taken as this model's own, and was trained in another. Returns any warning about it.
    pub(super) fn check_origin(&self, file: &Reader<impl Read + Seek>) -> Result<Option<String>, String> {
        if self.is_from_another_model(file) {
            return Err("the weights were fine-tuned from another imported model".to_owned());
        }
        self.check_lora_scales(file)?;
        if let Some(difference) = self.other_labels(file) {
            return Err(format!("its head has {difference}"));
        }
        let graphs = file.metadata(GRAPHS).zip(self.joined_graph_hashes());
        Ok(graphs
            .is_some_and(|(saved, own)| saved != own)
            .then(|| "an exported module has another graph than these weights were trained in".to_owned()))
    }

    /// Refuses to load a file's adapters at another scale than they were trained with.
    pub(super) fn check_lora_scales(&self, file: &Reader<impl Read + Seek>) -> Result<(), String> {
        match file.metadata(LORA).zip(self.lora_scales()) {
            Some((saved, own)) if saved != own => {
                Err(format!("it has LoRA adapters whose alpha / rank is {saved}, and the model's have {own}"))
            }
            _ => Ok(()),
        }
    }

    /// Says how the file's labels differ from the model's, if both have some.
    pub(super) fn other_labels(&self, file: &Reader<impl Read + Seek>) -> Option<String> {
        self.difference_from_labels(file.metadata(LABELS)?)
    }

    /// Does the same for the labels that were read with the initial weights, which may be those of a `config.json`.
    /// transformers gives a head that has no names `LABEL_0` and so on.
    pub(super) fn other_trained_labels(&self) -> Option<String> {
        let trained = &self.fitted().labels;
        if trained.iter().all(|name| name.starts_with("LABEL_")) {
            return None;
        }
        self.difference_from_labels(&serde_json::Value::from(&trained[..]).to_string())
    }

    fn difference_from_labels(&self, saved: &str) -> Option<String> {
        let own = self.labels_json()?;
        (saved != own).then(|| format!("the labels {saved}, where the model has {own}"))
    }

    pub(super) fn is_from_another_model(&self, file: &Reader<impl Read + Seek>) -> bool {
        file.metadata(IMPORTED).zip(self.imported_hash()).is_some_and(|(saved, own)| saved != own)
    }

    fn imported_hash(&self) -> Option<&str> {
        Some(&self.declared().pretrained.as_ref()?.weights_hash)
    }

    fn labels_json(&self) -> Option<String> {
        let labels = &self.declared().pretrained.as_ref()?.labels;
        (!labels.is_empty()).then(|| serde_json::Value::from(&labels[..]).to_string())
    }

    fn lora_scales(&self) -> Option<String> {
        let mut scales: Vec<_> = self.declared().lora.iter().map(|adapter| adapter.scale).collect();
        scales.dedup();
        (!scales.is_empty()).then(|| serde_json::Value::from(scales).to_string())
    }

    fn graph_hashes(&self) -> impl Iterator<Item = String> {
        self.declared().files.iter().map(|file| format!("{:016x}", file.fingerprint))
    }

    fn joined_graph_hashes(&self) -> Option<String> {
        let hashes: Vec<_> = self.graph_hashes().collect();
        (!hashes.is_empty()).then(|| hashes.join(" "))
    }
}
