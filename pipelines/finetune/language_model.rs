//! Predicts each token of a text from those before it, and then the token that ends it.

use std::sync::Arc;

use epochflow::metrics::Perplexity;
use epochflow::nn::{Meter, PretrainedModel};
use epochflow::prelude::*;
use epochflow::tch::{Kind, Reduction};

use crate::job::Job;
use crate::labels::IGNORED;

pub struct LanguageModel {
    network: PretrainedModel,
    job: Arc<Job>,
    perplexity: Meter,
}

impl LanguageModel {
    pub fn new(vars: &Vars, network: PretrainedModel, job: &Arc<Job>) -> Self {
        Self { network, job: job.clone(), perplexity: vars.metric("perplexity", Perplexity) }
    }

    fn logits_and_labels(&self, batch: &MicroBatch) -> Result<(Tensor, Tensor)> {
        if self.job.packs {
            return Ok((self.network.logits(batch)?, batch.packed()?.labels));
        }
        let [ids, positions, labels] = self.unpacked(batch)?;
        // The padding comes last, so no real token sees it.
        let inputs =
            [("input_ids", &ids), ("position_ids", &positions), ("attention_mask", &ids.ones_like())];
        Ok((self.network.logits_from_inputs(&inputs, batch)?, labels))
    }

    /// Returns the inputs, the positions and the labels that each row would have in a sequence of its own.
    fn unpacked(&self, batch: &MicroBatch) -> Result<[Tensor; 3]> {
        let pretrained = &self.job.pretrained;
        let (start, end) =
            pretrained.start_token().zip(pretrained.end_token()).expect("a language model has both");
        let ([ids, types], mask) = batch.padded(["input_ids", "token_type_ids"])?;
        let ids = ids.to_kind(Kind::Int64);
        let counts = if self.job.input.len() == 2 { mask.logical_and(&types) } else { mask.shallow_clone() };
        let labels = ids.masked_fill(&counts.logical_not(), IGNORED).pad([0, 1], "constant", IGNORED as f64);
        let labels = labels.scatter_value(1, &mask.sum_dim_intlist(1, true, None), i64::from(end));
        let inputs = ids.pad([1, 0], "constant", f64::from(start));
        let positions = inputs.ones_like().cumsum(1, Kind::Int64) - 1;
        // A text that fills the limit has no room for its end.
        Ok([inputs, positions, labels].map(|tensor| tensor.slice(1, 0, self.job.max_length as i64, 1)))
    }
}

impl Model for LanguageModel {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let (logits, labels) = self.logits_and_labels(batch)?;
        self.perplexity.update(&logits, &labels, batch)?;
        Loss::masked_cross_entropy(&logits, &labels, &labels.ne(IGNORED))
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let (logits, labels) = self.logits_and_labels(batch)?;
        let logits = logits.to_kind(Kind::Float).flatten(0, 1);
        let terms = logits.f_cross_entropy_loss::<Tensor>(
            &labels.flatten(0, 1),
            None,
            Reduction::None,
            IGNORED,
            0.0,
        )?;
        let by_row = |values: Tensor| values.reshape_as(&labels).sum_dim_intlist(1, false, None);
        Predictions::new()
            .tensor("log_likelihood", &-by_row(terms))?
            .tensor("tokens", &by_row(labels.ne(IGNORED)))
    }
}
