//! What a resumed run must have in common with the one that saved its checkpoint.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Trainer;
use super::phase::Plans;
use crate::data::FileRecord;
use crate::operators::{Plan, Settings, refusal};
use crate::{Precision, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    seed: u64,
    batch_size: u64,
    /// As it was asked for, or by default. It may be more than the rows.
    shuffle_buffer: u64,
    validation_split: Option<f64>,
    micro_batches: Option<u64>,
    threads_per_worker: Option<usize>,
    #[serde(default)]
    precision: Precision,
    lr: Option<f64>,
    optimizer: String,
    /// The `--lr` and `--shuffle-buffer` of each later phase.
    later: Vec<(Option<f64>, Option<u64>)>,
    pub(super) keep: Option<usize>,
    own: BTreeMap<String, String>,
    /// The manifest's fingerprint, which decides; the files only serve to say what changed.
    data: String,
    pub(super) files: Vec<FileRecord>,
    pub(super) columns: Vec<String>,
    pub(super) next_id: u64,
    pub(super) follows: bool,
    rules: String,
    /// All files of the last epoch are gone.
    #[serde(skip)]
    has_no_columns: bool,
}

impl Terms {
    pub(super) fn of(plan: &Plan, all: &[Plans], trainer: &Trainer) -> Self {
        let phase = plan.origin.phase as usize;
        let later = all[phase + 1..].iter().map(|plans| &plans.training.settings);
        let Settings { seed, batch_size, micro_batches, threads_per_worker, lr, .. } = plan.settings;

        Self {
            validation_split: plan.settings.validation_split,
            seed,
            batch_size,
            shuffle_buffer: plan.buffer_rows(),
            micro_batches,
            threads_per_worker: threads_per_worker.or(micro_batches.map(|_| 1)),
            precision: plan.settings.precision,
            lr,
            optimizer: trainer.phases[phase].recipe.describe(),
            later: later.map(|settings| (settings.lr, settings.shuffle_buffer)).collect(),
            keep: trainer.checkpoints.keep,
            own: plan.settings.own.clone(),
            data: format!("{:016x}", plan.manifest.fingerprint()),
            files: plan.manifest.records(),
            columns: plan.manifest.column_names(),
            has_no_columns: plan.manifest.schema.fields().is_empty(),
            next_id: plan.manifest.next_id,
            follows: plan.manifest.source.follows,
            rules: plan.manifest.source.describe_rules(),
        }
    }

    /// Fills in the settings that were left open, in the checkpoint's `phase` and in later ones.
    pub(super) fn adopt(&self, plans: &mut [Plans], phase: usize) {
        let open = [(self.lr, Some(self.shuffle_buffer))].into_iter().chain(self.later.iter().copied());
        for (plans, (lr, buffer)) in
            plans[phase..].iter_mut().zip(open.chain(std::iter::repeat((None, None))))
        {
            let settings = &mut plans.training.settings;
            (settings.lr, settings.shuffle_buffer) = (settings.lr.or(lr), settings.shuffle_buffer.or(buffer));
            settings.micro_batches = settings.micro_batches.or(self.micro_batches);
            settings.threads_per_worker = settings.threads_per_worker.or(self.threads_per_worker);
        }
    }

    /// Refuses a change that would break a guarantee, and warns of any other.
    pub(super) fn check(&self, now: &Self) -> Result<Vec<String>> {
        if self.data != now.data && !now.has_no_columns {
            // A program may cut its data by its own settings.
            let own = self.own.iter().filter_map(|(name, before)| {
                let after = now.own.get(name).filter(|after| *after != before)?;
                Some(format!(", and {name} was {before} and is now {after}"))
            });
            return Err(refusal(self.change_of_data(now) + &own.collect::<String>()));
        }
        same("--seed", self.seed, now.seed)?;
        same("--batch-size", self.batch_size, now.batch_size)?;
        same(
            "--validation-split",
            self.validation_split.unwrap_or(0.0),
            now.validation_split.unwrap_or(0.0),
        )?;
        let rows = self.files.iter().map(FileRecord::rows).sum();
        same("--shuffle-buffer", self.shuffle_buffer.min(rows), now.shuffle_buffer.min(rows))?;
        if let Some(micro_batches) = self.micro_batches {
            same("--micro-batches", micro_batches, now.micro_batches.unwrap_or(0))?;
            same(
                "--threads-per-worker",
                self.threads_per_worker.unwrap_or(1),
                now.threads_per_worker.unwrap_or(1),
            )?;
        }
        let describe = |terms: &Self| {
            terms.lr.map_or(terms.optimizer.clone(), |lr| format!("{} at --lr {lr}", terms.optimizer))
        };
        let (before, after) = (describe(self), describe(now));
        let precisions = [self, now].map(|terms| format!("{:?}", terms.precision).to_lowercase());
        let own = self.own.iter().filter_map(|(name, before)| Some((&name[..], before, now.own.get(name)?)));
        let changed = own
            .chain([
                ("the optimizer", &before, &after),
                ("--precision", &precisions[0], &precisions[1]),
                ("the way to read the data", &self.rules, &now.rules),
            ])
            .filter(|(_, before, after)| before != after);
        Ok(changed
            .map(|(name, before, after)| format!("{name} was {before}, and goes on as {after}"))
            .collect())
    }

    fn change_of_data(&self, now: &Self) -> String {
        let [before, after] = [self, now].map(Self::by_relative_path);
        let added =
            after.keys().filter(|name| !before.contains_key(*name)).map(|name| format!("{name:?} was added"));
        let others = before.iter().filter_map(|(name, old)| match after.get(name) {
            None => Some(format!("{name:?} was removed")),
            Some(new) => (new != old).then(|| format!("{name:?} was rewritten")),
        });
        let changes: Vec<_> = added.chain(others).collect();
        match changes.len() {
            0 => "the columns to read, or the way to read them, have changed".to_owned(),
            1..=3 => {
                format!("{} (--follow-files takes such changes in at the next epoch)", changes.join(" and "))
            }
            count => format!(
                "{}, and {} more files have changed (--follow-files takes such changes in)",
                changes[..2].join(", "),
                count - 2
            ),
        }
    }

    /// Below the directory that they have in common, since the mount point may differ.
    fn by_relative_path(&self) -> BTreeMap<&Path, &str> {
        let paths = || self.files.iter().map(|file| Path::new(&file.path));
        let mut above = paths().next().into_iter().flat_map(|first| first.ancestors().skip(1));
        let root = above.find(|root| paths().all(|path| path.starts_with(root))).unwrap_or(Path::new(""));
        let relative = paths().map(|path| path.strip_prefix(root).unwrap_or(path));
        relative.zip(self.files.iter().map(|file| file.fingerprint.as_str())).collect()
    }
}

fn same<T: PartialEq + Display>(flag: &str, before: T, now: T) -> Result<()> {
    if before == now { Ok(()) } else { Err(refusal(format!("{flag} was {before} and is now {now}"))) }
}
