//! Turns a phase's sources into plans.

use crate::data::{Manifest, Pinned, TrainingSchema};
use crate::plan::{Plan, Purpose, Selection, Settings};
use crate::run::api::{Intervals, Phase, Trainer};
use crate::run::checkpoint::ResumeConfig;
use crate::{Error, Result, Source};

/// A phase's opened data.
#[derive(Clone)]
pub(super) struct PhasePlans {
    pub(super) training: Plan,
    pub(super) held_out: Option<Plan>,
    pub(super) sets: Vec<(String, Plan)>,
    pub(super) test: Option<Plan>,
    pub(super) intervals: Intervals,
}

impl PhasePlans {
    /// Opens the phase's held-out data. `manifest` is that of its training data.
    pub(super) fn open(phase: &Phase, manifest: Manifest) -> Result<Self> {
        let training = Plan { settings: phase.pipeline.settings.clone(), ..Plan::over(manifest) };
        training.check()?;
        if training.rows() == 0 {
            let why =
                training.manifest.warnings.iter().map(|warning| format!(" ({warning})")).collect::<String>();
            return Err(Error::data(format!("the training data has no rows{why}; check the path")));
        }
        let open = |source| {
            open_held_out(
                phase,
                Rows::Of(source),
                &Purpose::Evaluate,
                training.manifest.next_source().training_schema,
            )
        };
        let held_out = match training.settings.validation_split {
            Some(_) => Some(one_pass(&training, &Purpose::Evaluate)),
            None => phase.held_out.as_ref().map(open).transpose()?,
        };
        let sets = open_sets(phase, &training.manifest.next_source().training_schema)?;
        let held_out = held_out.or_else(|| sets.first().map(|(_, plan)| plan.clone()));
        let test = phase.test.as_ref().map(open).transpose()?;
        let intervals = match (&held_out, phase.intervals == Intervals::default()) {
            (Some(_), true) => Intervals { steps: None, epochs: Some(1.0) },
            (None, false) => {
                return Err(Error::settings(
                    "there is nothing to evaluate on; give --eval or --validation-split",
                ));
            }
            _ => phase.intervals,
        };
        Ok(Self { training, held_out, sets, test, intervals })
    }

    /// Returns the named values that all processes must have in common.
    pub(super) fn facts(&self) -> Vec<(String, String)> {
        let mut facts = self.training.facts(&Purpose::Train);
        facts.extend(
            self.held_out.iter().map(|plan| ("the evaluation data".to_owned(), plan.describe_data())),
        );
        facts
            .extend(self.sets.iter().map(|(name, plan)| (format!("the set {name:?}"), plan.describe_data())));
        facts.extend(self.test.iter().map(|plan| ("the test data".to_owned(), plan.describe_data())));
        facts
    }
}

/// Where held-out rows come from.
pub(super) enum Rows<'a> {
    Of(&'a Source),
    /// The validation split of the training data, which is read as the run has read it.
    Split(Option<Pinned>),
}

pub(super) fn open_held_out(
    phase: &Phase,
    rows: Rows,
    purpose: &Purpose,
    training_schema: TrainingSchema,
) -> Result<Plan> {
    let is_split = matches!(rows, Rows::Split(_));
    let (source, pinned) = match rows {
        Rows::Of(source) => (source, None),
        Rows::Split(pinned) => (&phase.pipeline.source, pinned),
    };
    let mut source = source.clone();
    source.pinned = pinned;
    source.held_out = !is_split;
    source.training_schema = training_schema;
    source.follows = false;
    source.may_lack_columns = matches!(purpose, Purpose::Predict { .. });
    let keys = if let Purpose::Predict { keys } = purpose { &keys[..] } else { &[] };
    let mut plan = Plan::new(source.with_extra_columns(keys))?;
    if plan.rows() == 0 {
        return Err(Error::data("the evaluation data has no rows; check the path"));
    }
    plan.settings = phase.pipeline.settings.clone();
    if !is_split {
        plan.settings.validation_split = None;
    }
    plan.selection = Selection::All;
    plan.check()?;
    Ok(one_pass(&plan, purpose))
}

/// Opens the phase's named sets.
pub(super) fn open_sets(phase: &Phase, training_schema: &TrainingSchema) -> Result<Vec<(String, Plan)>> {
    let open = |(name, source): &(String, Source)| {
        let plan = open_held_out(phase, Rows::Of(source), &Purpose::Evaluate, training_schema.clone());
        Ok((name.clone(), plan.map_err(|error| error.within(format!("the set {name:?}")))?))
    };
    phase.sets.iter().map(open).collect()
}

/// Returns a plan for one pass over the same files, in their order.
pub(super) fn one_pass(Plan { manifest, settings, .. }: &Plan, purpose: &Purpose) -> Plan {
    let mut pass = Settings {
        batch_size: settings.batch_size,
        validation_split: settings.validation_split,
        shuffle_buffer: Some(0),
        packing: settings.packing.clone(),
        batch_tokens: settings.batch_tokens.clone().filter(|_| settings.eval_batch_size.is_none()),
        micro_batches_by_length: settings.micro_batches_by_length.clone(),
        ..Settings::default().with_compute_settings(settings)
    };
    if *purpose != Purpose::Fit {
        pass.batch_size = settings.eval_batch_size.unwrap_or(settings.batch_size);
        pass.max_steps = settings.eval_batches;
    }
    Plan { manifest: manifest.clone(), settings: pass, selection: Selection::All, block_tokens: None }
}

/// Describes a run that is training `plan` in `phase`.
pub(super) fn resume_config(
    plan: &Plan,
    phase: usize,
    all: &[PhasePlans],
    trainer: &Trainer,
) -> ResumeConfig {
    let later = all[phase + 1..].iter().map(|plans| &plans.training.settings);
    ResumeConfig::new(plan, &trainer.phases[phase].recipe, later, trainer.checkpoints.keep)
}
