//! An imported model, and what its data must look like.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::folder::{Folder, Resize, Task};
use crate::data::{Fitted, Packing, Pixels, Tokenizer, TooLong};
use crate::nn::vars::Vars;
use crate::nn::weights::matches_any;
use crate::wording::counted;
use crate::{Error, Result};

/// A Hugging Face model that `epochflow import` has prepared, with its tokenizer or its image settings. Clones share it.
///
/// A run whose model comes from [`model`](Self::model) leaves the folder `pretrained` in its run directory, which
/// transformers' `from_pretrained` loads.
///
/// ```
/// use epochflow::nn::Pretrained;
/// use epochflow::prelude::*;
/// # let scratch = tempfile::tempdir()?;
/// # let (folder, file, out) = ("tests/fixtures/imported-1", scratch.path().join("a.jsonl"), scratch.path().join("run"));
/// # std::fs::write(&file, r#"{"text": "good soup", "label": "good"}"#)?;
///
/// let bert = Pretrained::load(folder)?.with_labels(["bad", "fair", "good"])?;
/// let reviews = Pipeline::read(file).tokenize(&bert.tokenizer()?, ["text"]).batch(32);
/// let classifier = move |vars: &Vars| {
///     let model = bert.model(vars)?;
///     Ok(move |batch: &MicroBatch| Loss::cross_entropy(&model.logits(batch)?, &model.classes(batch, "label")?))
/// };
/// reviews.train(classifier, Adam::adamw(5e-5, 0.01)).micro_batches(4).out(out).run(Cluster::workers(2))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("from_pretrained", "save_pretrained", "AutoModel", "AutoConfig"))]
pub struct Pretrained {
    pub(super) folder: Arc<Folder>,
    labels: Arc<[String]>,
}

impl Pretrained {
    /// Reads the folder's settings. Every process must be able to read the folder.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = Folder::read(folder.as_ref())?;
        Ok(Self { labels: folder.labels.clone().into(), folder: Arc::new(folder) })
    }

    /// Returns the task that it was imported for.
    pub fn task(&self) -> Task {
        self.folder.task
    }

    /// Returns the name of each of the head's classes. A language model has none.
    #[doc(alias = "id2label")]
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// Gives the head's classes other names, which the fine-tuned copy has as its `id2label`. A resume refuses other
    /// names, or another order.
    pub fn with_labels(self, labels: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let labels: Arc<[String]> = labels.into_iter().map(Into::into).collect();
        if self.task() == Task::CausalLm {
            return Err(self.refuse(
                "is a language model, which has no labels; import it with --task text-classification",
            ));
        }
        if labels.len() != self.labels.len() {
            return Err(self.refuse(&format!(
                "has {} classes, and got {}; name each class, or import it with another --labels",
                self.labels.len(),
                counted(labels.len(), "name")
            )));
        }
        // Some published heads have a name twice.
        let mut seen = BTreeSet::new();
        match labels.iter().find(|name| labels != self.labels && !seen.insert(*name)) {
            Some(name) => Err(self.refuse(&format!("got the label {name:?} twice; give each class its own"))),
            None => Ok(Self { labels, ..self }),
        }
    }

    /// Takes the labels of the trained head that the run starts from, resumes or evaluates. They stay as they are if there
    /// is no such head, or if it is among the [new weights](crate::Trainer::new_weights).
    pub fn with_trained_labels(self, vars: &Vars) -> Self {
        let Fitted { labels, new_weights, .. } = &**vars.fitted();
        if labels.len() != self.labels.len() || matches_any(new_weights, &self.folder.head) {
            return self;
        }
        Self { labels: labels[..].into(), ..self }
    }

    /// Returns the most tokens that it takes in a row, if it takes text.
    pub fn max_length(&self) -> Option<usize> {
        Some(self.folder.text.as_ref()?.max_length)
    }

    /// Returns the token that a language model has as its input before a text.
    #[doc(alias = "bos_token_id")]
    pub fn start_token(&self) -> Option<u32> {
        self.folder.text.as_ref()?.start_token_id
    }

    /// Returns the token that a language model predicts after a text.
    #[doc(alias = "eos_token_id")]
    pub fn end_token(&self) -> Option<u32> {
        self.folder.text.as_ref()?.eos_token_id
    }

    /// Returns its tokenizer, for [`Pipeline::tokenize`](crate::Pipeline::tokenize).
    ///
    /// A classifier's tokenizer truncates a row to the model's limit, with a warning. A language model's has no limit
    /// and adds no special tokens, since [`packing`](Self::packing) sees to both.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let limit = self
            .max_length()
            .ok_or_else(|| self.refuse("takes images, and has no tokenizer; use `pixels`"))?;
        let tokenizer = Tokenizer::load(&self.folder.path)?;
        Ok(match self.task() {
            Task::CausalLm => tokenizer.without_special_tokens(),
            _ => tokenizer.max_length(limit, TooLong::Truncate),
        })
    }

    /// Returns whether it is a language model that keeps the texts of a [packed](Self::packing) sequence apart.
    pub fn supports_packing(&self) -> bool {
        self.task() == Task::CausalLm
            && self.folder.text.as_ref().is_some_and(|text| text.separates_documents)
    }

    /// Returns a language model's packing of `input_ids` into sequences of `length`, by best fit, for
    /// [`Pipeline::pack`](crate::Pipeline::pack). It is an error for a model that does not [support it](Self::supports_packing).
    pub fn packing(&self, length: u64) -> Result<Packing> {
        let (Task::CausalLm, Some(text), Some(start), Some(end)) =
            (self.task(), &self.folder.text, self.start_token(), self.end_token())
        else {
            return Err(self
                .refuse("is no language model, so it takes no packed sequences; import it as a causal-lm"));
        };
        if !self.supports_packing() {
            return Err(
                self.refuse("cannot keep the texts of a packed sequence apart; give it one text in each row")
            );
        }
        if length > text.max_length as u64 {
            return Err(self.refuse(&format!(
                "takes at most {} tokens, not {length}; pack shorter sequences",
                text.max_length
            )));
        }
        Ok(Packing::new("input_ids", length, end).start_token(start).best_fit())
    }

    /// Returns how its image processor scales and crops, for [`Pipeline::decode_images`](crate::Pipeline::decode_images).
    #[doc(alias = "AutoImageProcessor")]
    pub fn pixels(&self) -> Result<Pixels> {
        let image = self
            .folder
            .image
            .as_ref()
            .ok_or_else(|| self.refuse("takes text, not images; use `tokenizer`"))?;
        let pixels = if image.channels == 1 { Pixels::grey } else { Pixels::rgb }(image.height, image.width);
        let pixels = match image.resize {
            Resize::Exact(height, width) => pixels.resize(height, width),
            Resize::ShorterSide(side) => pixels.resize_shorter_side(side),
        };
        Ok(if image.bicubic { pixels.bicubic() } else { pixels })
    }

    pub(super) fn refuse(&self, problem: &str) -> Error {
        Error::settings(format!("the model in {:?} {problem}", self.folder.path))
    }
}

impl fmt::Debug for Pretrained {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Pretrained")
            .field("folder", &self.folder.path)
            .field("task", &self.task())
            .field("labels", &self.labels)
            .finish_non_exhaustive()
    }
}
