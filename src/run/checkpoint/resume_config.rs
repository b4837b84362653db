//! What a resumed run must have in common with the one that saved its checkpoint.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::listing::Listing;
use crate::data::{Manifest, Pinned};
use crate::optim::Recipe;
use crate::plan::{Plan, Settings};
use crate::state::cannot_resume;
use crate::{Precision, Result, WireFormat};

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::run) struct ResumeConfig {
    seed: u64,
    batch_size: u64,
    /// The packing, the token budget and the mixture, by name, where the run has them.
    #[serde(default)]
    order: BTreeMap<String, String>,
    /// The size that was asked for, or the default. It may be more than the rows.
    shuffle_buffer: u64,
    validation_split: Option<f64>,
    micro_batches: Option<u64>,
    threads_per_worker: Option<usize>,
    #[serde(default)]
    precision: Precision,
    #[serde(default)]
    wire: WireFormat,
    #[serde(default)]
    shard_tables: bool,
    lr: Option<f64>,
    optimizer: String,
    #[serde(default)]
    has_ema: bool,
    /// The `--lr` and `--shuffle-buffer` of each later phase.
    later: Vec<(Option<f64>, Option<u64>)>,
    pub(in crate::run) keep: Option<usize>,
    own: BTreeMap<String, String>,
    /// The manifest's fingerprint, which decides; the listing only serves to say what changed.
    data: String,
    rows: u64,
    pub(in crate::run) columns: Vec<String>,
    pub(in crate::run) next_id: u64,
    pub(in crate::run) follows: bool,
    pub(in crate::run) rules: String,
    #[serde(default)]
    pub(in crate::run) reading: Pinned,
    /// All files of the last epoch are gone.
    #[serde(skip)]
    has_no_columns: bool,
}

impl ResumeConfig {
    /// `later` has the settings of the phases after `plan`'s.
    pub(in crate::run) fn new<'a>(
        plan: &Plan,
        recipe: &Recipe,
        later: impl Iterator<Item = &'a Settings>,
        keep: Option<usize>,
    ) -> Self {
        let Settings { seed, batch_size, micro_batches, threads_per_worker, lr, .. } = plan.settings;

        Self {
            validation_split: plan.settings.validation_split,
            seed,
            batch_size,
            order: plan.order_settings(),
            shuffle_buffer: plan.buffer_rows(),
            micro_batches,
            threads_per_worker: threads_per_worker.or(micro_batches.map(|_| 1)),
            precision: plan.settings.precision,
            wire: plan.settings.wire.unwrap_or_default(),
            shard_tables: plan.settings.shard_tables,
            lr,
            optimizer: recipe.describe(),
            has_ema: recipe.ema.is_some(),
            later: later.map(|settings| (settings.lr, settings.shuffle_buffer)).collect(),
            keep,
            own: plan.settings.own.clone(),
            data: format!("{:016x}", plan.manifest.fingerprint()),
            rows: plan.size(),
            columns: plan.manifest.column_names(),
            has_no_columns: plan.manifest.schema.fields().is_empty(),
            next_id: plan.manifest.next_id,
            follows: plan.manifest.source.follows,
            rules: plan.manifest.source.describe_rules(),
            reading: plan.manifest.pinned(),
        }
    }

    /// Fills in the settings that were left open, in the checkpoint's phase and in those after it.
    pub(in crate::run) fn fill_in<'a>(&self, phases: impl Iterator<Item = &'a mut Settings>) {
        let saved = [(self.lr, Some(self.shuffle_buffer))].into_iter().chain(self.later.iter().copied());
        for (settings, (lr, buffer)) in phases.zip(saved.chain(std::iter::repeat((None, None)))) {
            settings.lr = settings.lr.or(lr);
            settings.shuffle_buffer = settings.shuffle_buffer.or(buffer);
            settings.wire = settings.wire.or(Some(self.wire));
            settings.shard_tables |= self.shard_tables;
            settings.micro_batches = settings.micro_batches.or(self.micro_batches);
            settings.threads_per_worker = settings.threads_per_worker.or(self.threads_per_worker);
        }
    }

    /// Refuses other files or columns than those of the checkpoint.
    pub(in crate::run) fn check_data(
        &self,
        listing: &Listing,
        now: &Self,
        manifest: &Manifest,
    ) -> Result<()> {
        if self.data != now.data && !now.has_no_columns {
            // A program may cut its data by its own settings.
            let own = self.own.iter().filter_map(|(name, before)| {
                let after = now.own.get(name).filter(|after| *after != before)?;
                Some(format!(", and {name} was {before} and is now {after}"))
            });
            return Err(cannot_resume(listing.describe_change(manifest) + &own.collect::<String>()));
        }
        Ok(())
    }

    /// Refuses a change of settings that would break a guarantee, and warns of any other.
    pub(in crate::run) fn check(&self, now: &Self) -> Result<Vec<String>> {
        same("--seed", self.seed, now.seed)?;
        same("--batch-size", self.batch_size, now.batch_size)?;
        for name in self.order.keys().chain(now.order.keys()) {
            let [before, after] =
                [self, now].map(|config| config.order.get(name).map_or("not set", String::as_str));
            same(name, before, after)?;
        }
        same(
            "--validation-split",
            self.validation_split.unwrap_or(0.0),
            now.validation_split.unwrap_or(0.0),
        )?;
        same("--shuffle-buffer", self.shuffle_buffer.min(self.rows), now.shuffle_buffer.min(self.rows))?;
        if let Some(micro_batches) = self.micro_batches {
            same("--micro-batches", micro_batches, now.micro_batches.unwrap_or(0))?;
            same(
                "--threads-per-worker",
                self.threads_per_worker.unwrap_or(1),
                now.threads_per_worker.unwrap_or(1),
            )?;
        }
        if self.has_ema && !now.has_ema {
            return Err(cannot_resume(
                "the run keeps a moving average of its weights, which would now be lost",
            ));
        }
        Ok(self.changes(now))
    }

    /// Describes the changes that a resume may make.
    fn changes(&self, now: &Self) -> Vec<String> {
        let describe = |config: &Self| {
            config.lr.map_or(config.optimizer.clone(), |lr| format!("{} at --lr {lr}", config.optimizer))
        };
        let before = describe(self);
        let after = describe(now);
        let precisions = [self, now].map(|config| format!("{:?}", config.precision).to_lowercase());
        let wires = [self, now].map(|config| format!("{:?}", config.wire).to_lowercase());
        let own = self.own.iter().filter_map(|(name, before)| Some((&name[..], before, now.own.get(name)?)));
        let changed = own
            .chain([
                ("the optimizer", &before, &after),
                ("--precision", &precisions[0], &precisions[1]),
                ("--wire", &wires[0], &wires[1]),
                ("the way to read the data", &self.rules, &now.rules),
            ])
            .filter(|(_, before, after)| before != after);
        changed.map(|(name, before, after)| format!("{name} was {before}, and goes on as {after}")).collect()
    }
}

fn same<T: PartialEq + Display>(flag: &str, before: T, now: T) -> Result<()> {
    if before == now { Ok(()) } else { Err(cannot_resume(format!("{flag} was {before} and is now {now}"))) }
}
