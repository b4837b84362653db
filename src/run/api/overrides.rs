//! How the flags that are given override a program's settings.

use super::flags::Flags;
use super::phase::Intervals;
use super::trainer::Trainer;
use crate::Source;
use crate::plan::Settings;
use crate::run::callbacks::{EarlyStopping, KeepBest};

impl Flags {
    pub(in crate::run) fn apply_to(&self, mut trainer: Trainer) -> Trainer {
        self.override_settings(trainer.settings_mut());
        trainer = self.override_data(trainer);

        let checkpoints = &mut trainer.checkpoints;
        checkpoints.resume |= self.resume;
        checkpoints.every_steps = self.checkpoint_every.or(checkpoints.every_steps);
        checkpoints.every_minutes = self.checkpoint_minutes.or(checkpoints.every_minutes);
        checkpoints.keep = self.keep_checkpoints.or(checkpoints.keep);
        trainer.checkpoint_store = self.checkpoint_store.clone().or(trainer.checkpoint_store);
        trainer.refit.extend_from_slice(&self.refit);
        trainer.out = self.out.clone().or(trainer.out);

        if let Some(mode) = self.batch_norm {
            for phase in &mut trainer.phases {
                phase.recipe = phase.recipe.clone().batch_norm("*", mode);
            }
        }
        for phase in &mut trainer.phases {
            phase.recipe.log_norms = self.log_norms.or(phase.recipe.log_norms);
        }
        if let Some(goal) = self.keep_best.clone() {
            trainer.last_callbacks().replace(KeepBest::new(goal));
        }
        if let Some(goal) = self.early_stop.clone() {
            trainer.last_callbacks().replace(EarlyStopping::new(goal, self.patience.unwrap_or(3)));
        }
        trainer
    }

    fn override_settings(&self, settings: &mut Settings) {
        settings.epochs = self.epochs.unwrap_or(settings.epochs);
        settings.steps = self.steps.or(settings.steps.filter(|_| self.epochs.is_none()));
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.batch_size = self.batch_size.unwrap_or(settings.batch_size);
        settings.batch_tokens.take_if(|_| self.batch_size.is_some());
        settings.max_steps = self.max_steps.or(settings.max_steps);
        settings.eval_batch_size = self.eval_batch_size.or(settings.eval_batch_size);
        settings.eval_batches = self.eval_batches.or(settings.eval_batches);
        settings.prefetch = self.prefetch.unwrap_or(settings.prefetch);
        settings.lr = self.lr.or(settings.lr);
        settings.shuffle_buffer = self.shuffle_buffer.or(settings.shuffle_buffer);
        settings.micro_batches = self.micro_batches.or(settings.micro_batches);
        settings.threads_per_worker = self.threads_per_worker.or(settings.threads_per_worker);
        settings.device = self.device.unwrap_or(settings.device);
        settings.precision = self.precision.unwrap_or(settings.precision);
        settings.wire = self.wire.or(settings.wire);
        settings.shard_tables |= self.shard_tables;
        settings.init_weights = self.init_weights.clone().or(settings.init_weights.take());
        settings.new_weights.extend_from_slice(&self.new_weights);
        settings.conversion.renames.extend_from_slice(&self.rename_weights);
        settings.conversion.transposed.extend_from_slice(&self.transpose_weights);
        settings.log_samples |= self.log_samples;
    }

    fn override_data(&self, mut trainer: Trainer) -> Trainer {
        let phase = trainer.last_mut();
        if !self.train.is_empty() {
            phase.pipeline.source = phase.pipeline.source.clone().with_paths(&self.train);
            phase.held_out = None;
            phase.sets.clear();
            phase.test = None;
        }
        if !self.trains() && self.test.is_empty() && !self.eval.is_empty() {
            phase.test = None;
        }
        if self.eval_every.is_some() || self.eval_every_epochs.is_some() {
            phase.intervals = Intervals { steps: self.eval_every, epochs: self.eval_every_epochs };
        }
        if !self.test.is_empty() {
            trainer = trainer.test_on(Source::files(&self.test));
        }
        for (name, _) in &self.eval_set {
            let paths = self.eval_set.iter().filter(|(other, _)| other == name).map(|(_, path)| path);
            trainer = trainer.eval_set(name, Source::files(paths));
        }
        if !self.eval.is_empty() {
            trainer = trainer.eval_on(Source::files(&self.eval));
        } else if let Some(fraction) = self.validation_split {
            trainer = trainer.validation_split(fraction);
            for split in trainer.phases.iter_mut().map(|phase| &mut phase.pipeline.settings.validation_split)
            {
                *split = split.and(Some(fraction)).filter(|&fraction| fraction != 0.0);
            }
        }
        let phase = trainer.last_mut();
        phase.pipeline.source.follows |= self.follow_files;
        for source in phase.sources_mut() {
            *source = self.reading.apply_to(source.clone());
        }
        trainer
    }
}
