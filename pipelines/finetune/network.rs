//! The imported graphs, with any adapters, from a micro-batch to logits.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use epochflow::nn::{Exported, Normalize};
use epochflow::prelude::*;
use epochflow::tch::Kind;

use crate::job::Job;

#[derive(clap::Args, Clone)]
pub struct Lora {
    /// Train only the head and adapters of this rank, which are merged into RUN/pretrained
    #[arg(long = "lora", value_name = "RANK")]
    rank: Option<i64>,

    /// The adapters count alpha / rank times; by default twice the rank
    #[arg(long = "lora-alpha", value_name = "X", requires = "rank")]
    alpha: Option<f64>,

    /// The last parts of the adapted layers' names, such as q_proj; by default all linear layers
    #[arg(long = "lora-targets", value_name = "NAME", num_args = 1.., value_delimiter = ',', requires = "rank")]
    targets: Vec<String>,
}

impl Lora {
    pub fn is_on(&self) -> bool {
        self.rank.is_some()
    }

    fn rank_and_alpha(&self) -> Option<(i64, f64)> {
        self.rank.map(|rank| (rank, self.alpha.unwrap_or(2.0 * rank as f64)))
    }

    fn add_to(&self, exported: Exported, vars: &Vars, head: &[String]) -> Result<Exported> {
        let Some((rank, alpha)) = self.rank_and_alpha() else { return Ok(exported) };
        let is_named =
            |weight: &str, target: &String| format!(".{weight}").ends_with(&format!(".{target}.weight"));
        let unused = RefCell::new(self.targets.clone());
        let adapted = exported.lora(vars, rank, alpha, |weight| {
            let is_target =
                self.targets.is_empty() || self.targets.iter().any(|target| is_named(weight, target));
            unused.borrow_mut().retain(|target| !is_named(weight, target));
            is_target && !head.iter().any(|name| name == weight)
        })?;
        match unused.into_inner().first() {
            Some(target) => {
                Err(Error::user(format!("no linear layer's name ends in {target:?}; check --lora-targets")))
            }
            None => Ok(adapted),
        }
    }
}

impl fmt::Display for Lora {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank_and_alpha() {
            Some((rank, alpha)) => {
                write!(formatter, "rank {rank}, alpha {alpha}, targets {:?}", self.targets)
            }
            None => formatter.write_str("off"),
        }
    }
}

pub struct Network {
    exported: Exported,
    normalize: Option<Normalize>,
    pub job: Arc<Job>,
}

impl Network {
    pub fn new(vars: &Vars, job: &Arc<Job>) -> Result<Self> {
        let exported = Exported::load(vars, &job.imported.folder)?;
        let normalize = job.imported.image.as_ref().map(|image| image.normalize(vars)).transpose()?;
        Ok(Self {
            exported: job.lora.add_to(exported, vars, &job.imported.head)?,
            normalize,
            job: job.clone(),
        })
    }

    /// Returns the normalised images, if it takes images.
    pub fn images(&self, batch: &MicroBatch) -> Result<Option<Tensor>> {
        self.normalize
            .as_ref()
            .map(|normalize| normalize.forward(&batch.tensor(&self.job.input[0])?))
            .transpose()
    }

    pub fn logits_of(&self, images: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        self.exported.forward(images, batch)
    }

    pub fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
        if let Some(images) = self.images(batch)? {
            return self.logits_of(&images, batch);
        }
        let text = self.job.imported.text.as_ref().expect("a model takes images or texts");
        let ([ids, types], mask) = batch.padded(["input_ids", "token_type_ids"])?;
        let (rows, length) = ids.size2()?;
        // Rows and padding that only fill the graph's smallest shape have their logits dropped.
        let copies = if rows < text.min_rows { text.min_rows } else { 1 };
        let missing = (text.min_length - length).max(0);
        let [ids, types, mask] =
            [ids, types, mask].map(|tensor| tensor.constant_pad_nd([0, missing]).repeat([copies, 1]));
        let ids = ids.to_kind(Kind::Int64).masked_fill(&mask.logical_not(), text.pad_token_id);
        let logits =
            self.call(&[("input_ids", &ids), ("attention_mask", &mask), ("token_type_ids", &types)], batch)?;
        let logits = logits.narrow(0, 0, rows);
        Ok(if logits.dim() == 3 { logits.narrow(1, 0, length) } else { logits })
    }

    /// Returns the logits for those of the inputs that the graph takes.
    pub fn call(&self, inputs: &[(&str, &Tensor)], batch: &MicroBatch) -> Result<Tensor> {
        let mut inputs = inputs.to_vec();
        inputs.retain(|(name, _)| self.exported.inputs().contains(name));
        let logits = self.exported.call(&inputs, batch)?.remove("logits");
        logits.ok_or_else(|| Error::user("the graph returns no logits; import the model again"))
    }
}
