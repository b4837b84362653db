//! The record of an epoch, and the running totals from which it is made.

use serde::{Deserialize, Deserializer, Serialize};

use super::step::Step;

/// An epoch whose audit has passed.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// The epoch's number, counted from 0 over the whole run.
    pub epoch: u64,
    /// Its [phase](crate::Trainer::then), counted from 0.
    pub phase: u64,
    /// The rows that were trained, over all workers.
    pub rows: u64,
    /// The targets in those rows if they are [packed](crate::Pipeline::pack), and otherwise 0.
    pub tokens: u64,
    /// The steps in this epoch, skipped ones included.
    pub steps: u64,
    /// The mean of the steps' losses, weighted by their rows, or by their tokens if those are packed. It is not a number if no step had a loss.
    pub loss: f64,
    /// The same mean for each head, over the steps in which it had terms.
    pub heads: Vec<(String, f64)>,
    /// The time from the end of the epoch before to this one's last step. It includes waits for data, but
    /// no evaluations.
    pub seconds: f64,
    /// Where each worker's time went. After a resume within the epoch, it covers the part since then.
    pub workers: Vec<Usage>,
    /// What became of the other rows.
    pub audit: Audit,
    /// The same balance for the tokens that reached `pack`, if there is one. What it cuts counts as dropped.
    pub token_audit: Option<Audit>,
    /// The balances of each source of a [`Mixture`](crate::data::Mixture).
    pub sources: Vec<SourceAudit>,
    /// Where some of the bad rows are.
    pub(crate) bad_places: String,
}

/// An epoch's balance: `planned + added − dropped − untrained` rows were trained, each once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Audit {
    /// The rows in the data, or those that a mixture has drawn.
    pub planned: u64,
    /// The rows that stages and operators declared as added. A `flat_map` or a `pack` adds all that it gives.
    pub added: u64,
    /// The rows that stages and operators declared as dropped. A `flat_map` or a `pack` drops all that it takes, and a
    /// skipped step drops its batch.
    pub dropped: u64,
    /// The dropped rows that were [bad](crate::Source::skip_bad_rows).
    pub bad: u64,
    /// The rows that were left when a step limit, a callback or a signal ended the epoch. A complete epoch has none.
    pub untrained: u64,
}

/// One source's part of an epoch's balance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SourceAudit {
    /// The source's name.
    pub name: String,
    /// Its rows. A sequence counts for the source of its first document.
    pub rows: Audit,
    /// Its tokens, if they are packed.
    pub tokens: Option<Audit>,
}

impl Audit {
    /// Returns what the balance leaves, which is what was trained.
    pub fn trained(&self) -> u64 {
        self.planned + self.added - self.dropped - self.untrained
    }
}

/// Where one worker's time went in an epoch, and what it sent. Each count is its process's, divided among
/// that process's workers.
#[doc(alias = "profile", alias = "timing")]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The seconds spent waiting for a batch.
    pub data: f64,
    /// The seconds spent in the model and the optimizer.
    pub compute: f64,
    /// The seconds spent waiting for the network or for a slower worker.
    pub communication: f64,
    /// The other seconds: building the model, callbacks, checkpoints, the audit, and the time from one step to the next.
    pub other: f64,
    /// The bytes sent to other processes, without those that went through NCCL.
    pub bytes_sent: u64,
    /// The part of those bytes that is gradients and weights.
    pub gradient_bytes_sent: u64,
    /// The number of writes to sockets.
    pub messages_sent: u64,
}

/// An epoch in a checkpoint. It is a type of its own so that this form is no part of the public API.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedEpoch(#[serde(with = "EpochFields")] pub(crate) Epoch);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Epoch")]
struct EpochFields {
    epoch: u64,
    phase: u64,
    rows: u64,
    #[serde(default)]
    tokens: u64,
    steps: u64,
    #[serde(deserialize_with = "nan_if_null")]
    loss: f64,
    heads: Vec<(String, f64)>,
    seconds: f64,
    workers: Vec<Usage>,
    audit: Audit,
    #[serde(default)]
    token_audit: Option<Audit>,
    #[serde(default)]
    sources: Vec<SourceAudit>,
    bad_places: String,
}

fn nan_if_null<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or(f64::NAN))
}

impl Epoch {
    pub(crate) fn warning(&self) -> Option<String> {
        (self.audit.bad > 0).then(|| bad_rows_warning("the training data", self.audit.bad, &self.bad_places))
    }
}

pub(super) fn bad_rows_warning(data: &str, count: u64, places: &str) -> String {
    match count {
        1 => format!("1 of the rows of {data} is bad and was left out: {places}"),
        _ => format!("{count} of the rows of {data} are bad and were left out, among them {places}"),
    }
}

impl Usage {
    /// The four times, by name.
    pub(crate) fn times(&self) -> [(&'static str, f64); 4] {
        [
            ("data", self.data),
            ("compute", self.compute),
            ("communication", self.communication),
            ("other", self.other),
        ]
    }
}

/// The sums over an epoch's steps so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct EpochTotals {
    rows: u64,
    #[serde(default)]
    tokens: u64,
    steps: u64,
    loss: Mean,
    heads: Vec<(String, Mean)>,
    seconds: f64,
    pub(crate) had_gradient: bool,
    /// The usage is not saved, since a resume may have other workers.
    #[serde(skip)]
    pub(crate) usage: Usage,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Mean {
    sum: f64,
    rows: f64,
}

impl Mean {
    fn add(&mut self, value: f64, rows: u64) {
        self.sum += value * rows as f64;
        self.rows += rows as f64;
    }

    fn value(&self) -> f64 {
        self.sum / self.rows
    }
}

impl EpochTotals {
    pub(crate) fn add(&mut self, step: &Step, seconds: f64) {
        self.steps += 1;
        self.seconds += seconds;
        if step.skipped {
            return;
        }
        self.rows += step.rows;
        self.tokens += step.tokens;
        let weight = if step.tokens > 0 { step.tokens } else { step.rows };
        if !step.heads.is_empty() {
            self.loss.add(step.loss, weight);
        }
        for (name, value) in &step.heads {
            let at = self.heads.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                self.heads.push((name.clone(), Mean::default()));
                self.heads.len() - 1
            });
            self.heads[at].1.add(*value, weight);
        }
    }

    /// Makes the epoch's record, with this worker's usage alone and no audit yet.
    pub(crate) fn into_epoch(self, epoch: u64, phase: u64) -> Epoch {
        Epoch {
            epoch,
            phase,
            rows: self.rows,
            tokens: self.tokens,
            steps: self.steps,
            loss: self.loss.value(),
            heads: self.heads.into_iter().map(|(name, mean)| (name, mean.value())).collect(),
            seconds: self.seconds,
            workers: vec![self.usage],
            ..Epoch::default()
        }
    }
}
