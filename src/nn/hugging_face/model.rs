//! An imported model as a layer, from a micro-batch to logits.

use std::collections::HashMap;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use tch::{Kind, Tensor};

use super::folder::{Task, Text};
use super::pretrained::Pretrained;
use crate::device::upload;
use crate::nn::layers::{Exported, LoraConfig, Normalize};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::{DeclaredPretrained, Vars};
use crate::{Error, Result};

/// The network of a [`Pretrained`] model, whose page has an example.
#[derive(Debug)]
pub struct PretrainedModel {
    pretrained: Pretrained,
    exported: Exported,
    normalize: Option<Normalize>,
    /// The class of each label's name.
    classes: HashMap<String, i64>,
    /// Whether some label is a whole number, so that a number in the data is a name and not a class.
    has_numeric_labels: bool,
    /// The names of the training images' folders. An image's label is an index into them.
    folders: Vec<String>,
}

impl Pretrained {
    /// Declares its parameters under their names in transformers, and has the run save it for `from_pretrained`.
    ///
    /// `vars` must be the root, so that the names stay. To make it a part of a larger model, as one of two towers, give
    /// the folder to [`Exported::load`] instead.
    pub fn model(&self, vars: &Vars) -> Result<PretrainedModel> {
        let declared = DeclaredPretrained {
            weights_hash: self.folder.weights.clone(),
            labels: self.labels().to_vec(),
            head: self.folder.head.clone(),
            files: self.folder.files_with(self.labels()),
        };
        if !vars.name().is_empty() || vars.declared.borrow_mut().pretrained.replace(declared).is_some() {
            return Err(self.refuse(
                "must be built once, on the root of `vars`; use Exported::load for a part of a model",
            ));
        }
        let normalize = self.folder.image.as_ref().map(|image| {
            let [mean, std] = [&image.mean, &image.std]
                .map(|values| values.iter().map(|value| value / (255.0 * image.scale)).collect::<Vec<_>>());
            Normalize::new(vars, &mean, &std)
        });
        Ok(PretrainedModel {
            pretrained: self.clone(),
            exported: Exported::load(vars, &self.folder.path)?,
            normalize: normalize.transpose()?,
            classes: self.labels().iter().cloned().zip(0..).collect(),
            has_numeric_labels: self.labels().iter().any(|name| name.parse::<i64>().is_ok()),
            folders: vars.fitted().classes().to_vec(),
        })
    }
}

impl PretrainedModel {
    /// Works like [`Exported::lora`], but a classifier's head trains whole and gets no adapter. The fine-tuned copy has
    /// the adapters merged into its weights.
    pub fn lora(self, vars: &Vars, config: &LoraConfig) -> Result<Self> {
        let exported = self.exported.lora_except_head(vars, config, &self.pretrained.folder.head)?;
        Ok(Self { exported, ..self })
    }

    /// Returns the logits of the texts that the pipeline has tokenized, and for a language model also packed.
    ///
    /// They are `[rows, classes]` for text classification, and otherwise `[rows, length, classes]`.
    pub fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
        let Some(text) = &self.pretrained.folder.text else {
            return Err(self.pretrained.refuse("takes images; use `image_logits`"));
        };
        if batch.column("input_ids").is_err() {
            return Err(self
                .pretrained
                .refuse("takes tokens; put `tokenize(&pretrained.tokenizer()?, …)` in the pipeline"));
        }
        if self.pretrained.task() != Task::CausalLm {
            return self.classify(text, batch);
        }
        if !batch.is_packed() {
            return Err(self.pretrained.refuse(
                "is a language model; put `pack(pretrained.packing(…)?)` in the pipeline, or give `logits_from_inputs` your own inputs",
            ));
        }
        let packed = batch.packed()?;
        if !text.separates_documents {
            batch.warn(
                "the model cannot keep the texts of a packed sequence apart, so each sees those before it",
            );
        }
        // The padding comes last, so no real token sees it.
        let mask = packed.input_ids.f_ones_like()?;
        self.logits_from_inputs(
            &[
                ("input_ids", &packed.input_ids),
                ("position_ids", &packed.position_ids),
                ("attention_mask", &mask),
            ],
            batch,
        )
    }

    /// Normalises images of `[rows, channels, height, width]` from 0 to 255, and returns their logits.
    pub fn image_logits(&self, pixels: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let normalize =
            self.normalize.as_ref().ok_or_else(|| self.pretrained.refuse("takes text; use `logits`"))?;
        self.exported.forward(&normalize.forward(pixels)?, batch)
    }

    /// Returns the logits for inputs of your own making. The model's graph may lack `attention_mask`, `position_ids`
    /// or `token_type_ids`, and such an input is then left out.
    pub fn logits_from_inputs(&self, inputs: &[(&str, &Tensor)], batch: &MicroBatch) -> Result<Tensor> {
        const OPTIONAL: [&str; 3] = ["attention_mask", "position_ids", "token_type_ids"];
        let taken = self.exported.inputs();
        let mut inputs = inputs.to_vec();
        inputs.retain(|(name, _)| taken.contains(name) || !OPTIONAL.contains(name));
        let logits = self.exported.call(&inputs, batch)?.remove("logits");
        logits.ok_or_else(|| self.pretrained.refuse("returns no logits; import it again"))
    }

    /// Returns each row's class, from a column of words that are among the [labels](Pretrained::labels), or of class
    /// numbers. If any label is itself a number, as in "1" to "5", a number is a label. An image in a class
    /// folder has that folder's name as its `label`.
    #[doc(alias = "label2id")]
    pub fn classes(&self, batch: &MicroBatch, column: &str) -> Result<Tensor> {
        let labels = self.pretrained.labels();
        let values = batch.column(column)?;
        let in_folders = column == "label" && !self.folders.is_empty();
        let is_numeric = values.data_type().is_numeric();
        if is_numeric && !in_folders && !self.has_numeric_labels {
            return batch.classes(column, labels.len() as i64);
        }
        let words = cast(values, &DataType::Utf8).map_err(|_| {
            Error::user(format!(
                "column {column:?} has {}; give one word or number for each row",
                values.data_type()
            ))
        })?;
        let class = |(row, word): (usize, Option<&str>)| {
            let word = word.ok_or_else(|| {
                batch.error(row, "its label is missing; mend the row, or give --nulls skip")
            })?;
            // pandas writes whole numbers as floats once one is missing.
            let word = word.strip_suffix(".0").filter(|_| is_numeric).unwrap_or(word);
            let folder = word.parse().ok().filter(|_| in_folders).and_then(|at: usize| self.folders.get(at));
            let word = folder.map_or(word, String::as_str);
            self.classes.get(word).copied().ok_or_else(|| {
                let some = &labels[..labels.len().min(6)];
                let advice = "mend the row, or name the classes with Pretrained::with_labels";
                batch.error(
                    row,
                    format!("the label {word:?} is none of the model's, such as {some:?}; {advice}"),
                )
            })
        };
        let classes = words.as_string::<i32>().iter().enumerate().map(class).collect::<Result<Vec<_>>>()?;
        upload(Tensor::f_from_slice(&classes)?, batch.device())
    }

    fn classify(&self, text: &Text, batch: &MicroBatch) -> Result<Tensor> {
        let ([ids, types], mask) = batch.padded(["input_ids", "token_type_ids"])?;
        let (rows, length) = ids.size2()?;
        // Rows and padding that only fill the graph's smallest shape have their logits dropped.
        let copies = if rows < text.min_rows { text.min_rows } else { 1 };
        let missing = (text.min_length - length).max(0);
        let filled = |tensor: Tensor| match (copies, missing) {
            (1, 0) => Ok(tensor),
            _ => tensor.f_constant_pad_nd([0, missing])?.f_repeat([copies, 1]),
        };
        let mask = filled(mask)?;
        let ids =
            filled(ids)?.f_to_kind(Kind::Int64)?.f_masked_fill(&mask.f_logical_not()?, text.pad_token_id)?;
        let inputs = [("input_ids", &ids), ("attention_mask", &mask), ("token_type_ids", &filled(types)?)];
        let logits = self.logits_from_inputs(&inputs, batch)?.f_narrow(0, 0, rows)?;
        Ok(if logits.dim() == 3 { logits.f_narrow(1, 0, length)? } else { logits })
    }
}
