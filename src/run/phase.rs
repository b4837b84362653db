//! One stretch of a run, with its own data, optimizer and length.

use super::Pipeline;
use crate::data::{Lineage, Manifest};
use crate::operators::{Agenda, Origin, Plan, Purpose, Settings, Standing};
use crate::optim::{Recipe, check_positive};
use crate::{Error, Result, Source};

/// Keeps 0.3 / 0.1 from counting as less than 3.
const MARGIN: f64 = 1e-9;

pub(super) struct Phase {
    pub(super) pipeline: Pipeline,
    pub(super) recipe: Recipe,
    pub(super) held_out: Option<Source>,
    /// For the final model alone.
    pub(super) test: Option<Source>,
    pub(super) intervals: Intervals,
}

/// Between evaluations, counted from the start of the phase.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Intervals {
    pub(super) steps: Option<u64>,
    pub(super) epochs: Option<f64>,
}

/// A phase's opened data.
#[derive(Clone)]
pub(super) struct Plans {
    pub(super) training: Plan,
    pub(super) held_out: Option<Plan>,
    pub(super) test: Option<Plan>,
    pub(super) intervals: Intervals,
}

impl Phase {
    pub(super) fn new(pipeline: Pipeline, recipe: Recipe) -> Self {
        Self {
            pipeline: pipeline.batched(),
            recipe,
            held_out: None,
            test: None,
            intervals: Intervals::default(),
        }
    }

    /// What can be checked without opening a file.
    pub(super) fn check(&self) -> Result<()> {
        [&self.pipeline.source]
            .into_iter()
            .chain(&self.held_out)
            .chain(&self.test)
            .try_for_each(Source::check)?;
        self.recipe.check()?;
        self.pipeline.settings.device.device(0)?;
        if self.pipeline.settings.lr.is_some() && !self.recipe.uses_base_rate() {
            return Err(Error::settings("the schedule gives its rates outright; leave out --lr"));
        }
        self.intervals.steps.map_or(Ok(()), |steps| check_positive("--eval-every", steps as f64))?;
        self.intervals.epochs.map_or(Ok(()), |epochs| check_positive("--eval-every-epochs", epochs))
    }

    /// `manifest` is that of the training data.
    pub(super) fn open(&self, manifest: Manifest) -> Result<Plans> {
        let training =
            Plan { settings: self.pipeline.settings.clone(), driven: true, ..Plan::over(manifest) };
        training.check()?;
        if training.rows() == 0 {
            let why =
                training.manifest.warnings.iter().map(|warning| format!(" ({warning})")).collect::<String>();
            return Err(Error::data(format!("the training data has no rows{why}; check the path")));
        }
        let open = |source| {
            self.open_held_out(Some(source), Purpose::Evaluate, training.manifest.next_source().lineage)
        };
        let held_out = match self.pipeline.settings.validation_split {
            Some(_) => Some(one_pass(&training, &training.settings, Purpose::Evaluate)),
            None => self.held_out.as_ref().map(open).transpose()?,
        };
        let test = self.test.as_ref().map(open).transpose()?;
        let intervals = match (&held_out, self.intervals == Intervals::default()) {
            (Some(_), true) => Intervals { steps: None, epochs: Some(1.0) },
            (None, false) => {
                return Err(Error::settings(
                    "there is nothing to evaluate on; give --eval or --validation-split",
                ));
            }
            _ => self.intervals,
        };
        Ok(Plans { training, held_out, test, intervals })
    }

    /// `None` is the validation split of the training data.
    pub(super) fn open_held_out(
        &self,
        given: Option<&Source>,
        purpose: Purpose,
        lineage: Lineage,
    ) -> Result<Plan> {
        let (mut source, mut settings) =
            (given.unwrap_or(&self.pipeline.source).clone(), self.pipeline.settings.clone());
        settings.validation_split.take_if(|_| given.is_some());
        (source.held_out, source.lineage, source.follows) = (given.is_some(), lineage, false);
        source.may_lack_columns = matches!(purpose, Purpose::Predict { .. });
        let keys = if let Purpose::Predict { keys } = &purpose { &keys[..] } else { &[] };
        let data = Plan::new(source.widened(keys))?;
        if data.rows() == 0 {
            return Err(Error::data("the evaluation data has no rows; check the path"));
        }
        Plan { settings: settings.clone(), ..data.clone() }.check()?;
        Ok(one_pass(&data, &settings, purpose))
    }
}

/// Over the files of `data`, in their order.
pub(super) fn one_pass(data: &Plan, settings: &Settings, purpose: Purpose) -> Plan {
    let scores = purpose != Purpose::Fit;
    let settings = Settings {
        batch_size: settings.eval_batch_size.filter(|_| scores).unwrap_or(settings.batch_size),
        max_steps: settings.eval_batches.filter(|_| scores),
        validation_split: settings.validation_split,
        shuffle_buffer: Some(0),
        ..Settings::default().computing_as(settings)
    };
    Plan {
        settings,
        purpose,
        driven: false,
        resume: None,
        carried: None,
        origin: Origin::default(),
        ..data.clone()
    }
}

impl Intervals {
    /// When the first evaluation after `now` is due, in a phase that began after `first_step` steps.
    pub(super) fn next(&self, now: &Standing, first_step: u64) -> Agenda {
        Agenda {
            steps: self
                .steps
                .map(|every| first_step.saturating_add(next_multiple(now.steps - first_step, every))),
            epochs: self
                .epochs
                .map(|every| ((now.epochs / every + MARGIN).floor() + 1.0 - MARGIN / 2.0) * every),
            time: None,
        }
    }
}

pub(super) fn next_multiple(after: u64, of: u64) -> u64 {
    (after / of + 1).saturating_mul(of)
}
