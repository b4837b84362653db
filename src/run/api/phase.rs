//! One stretch of a run, with its own data, optimizer and length.

use super::pipeline::Pipeline;
use crate::optim::{EMA, Recipe, check_positive};
use crate::{Error, Result, Source};

pub(in crate::run) struct Phase {
    pub(in crate::run) pipeline: Pipeline,
    pub(in crate::run) recipe: Recipe,
    pub(in crate::run) held_out: Option<Source>,
    /// Further held-out data, by name.
    pub(in crate::run) sets: Vec<(String, Source)>,
    /// Only the final model is evaluated on this data.
    pub(in crate::run) test: Option<Source>,
    pub(in crate::run) intervals: Intervals,
}

/// The intervals between evaluations, counted from the start of the phase.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::run) struct Intervals {
    pub(in crate::run) steps: Option<u64>,
    pub(in crate::run) epochs: Option<f64>,
}

impl Phase {
    pub(in crate::run) fn new(pipeline: Pipeline, recipe: Recipe) -> Self {
        Self {
            pipeline: pipeline.batched(),
            recipe,
            held_out: None,
            sets: Vec::new(),
            test: None,
            intervals: Intervals::default(),
        }
    }

    /// Returns the training data, and all that is held out.
    pub(in crate::run) fn sources_mut(&mut self) -> impl Iterator<Item = &mut Source> {
        let sets = self.sets.iter_mut().map(|(_, source)| source);
        [&mut self.pipeline.source].into_iter().chain(&mut self.held_out).chain(sets).chain(&mut self.test)
    }

    pub(in crate::run) fn check_sets(&self) -> Result<()> {
        let is_unfit = |name: &str| name.is_empty() || name.contains('/') || [EMA, "loss"].contains(&name);
        if let Some((name, _)) = self.sets.iter().find(|(name, _)| is_unfit(name)) {
            return Err(Error::settings(format!(
                "a held-out set is called {name:?}; choose a name with no slash, other than ema and loss"
            )));
        }
        self.sets.iter().try_for_each(|(_, source)| source.check())
    }

    /// Checks what can be checked without opening a file.
    pub(in crate::run) fn check(&self) -> Result<()> {
        [&self.pipeline.source]
            .into_iter()
            .chain(&self.held_out)
            .chain(&self.test)
            .try_for_each(Source::check)?;
        self.check_sets()?;
        if self.pipeline.has_stage_before_sampler {
            return Err(Error::settings(
                "a sampler draws the source's rows, before any stage; put it right after `read`",
            ));
        }
        self.recipe.check()?;
        self.pipeline.settings.device.device(0)?;
        if self.pipeline.settings.lr.is_some() && !self.recipe.uses_base_rate() {
            return Err(Error::settings("the schedule gives its rates outright; leave out --lr"));
        }
        self.intervals.steps.map_or(Ok(()), |steps| check_positive("--eval-every", steps as f64))?;
        self.intervals.epochs.map_or(Ok(()), |epochs| check_positive("--eval-every-epochs", epochs))
    }
}
