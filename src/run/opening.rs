//! Opens all phases' data once the processes have joined, since indexing may take any time.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, bounded};
use serde::{Deserialize, Serialize};

use super::phase::Plans;
use super::store::Saved;
use super::terms::Terms;
use super::{Trainer, checks, directory};
use crate::Result;
use crate::cluster::Process;
use crate::data::{Fitted, Manifest};
use crate::operators::{Checkpoint, refusal};

/// What process 0 has found on its disk, for all.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Start {
    resumed: Option<(Terms, Arc<Checkpoint>)>,
    fitted: Arc<Fitted>,
    /// In the order that the model has been trained on, if it has.
    columns: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Opened {
    pub(super) plans: Vec<Plans>,
    /// The one to begin in.
    pub(super) phase: usize,
    pub(super) warnings: Vec<String>,
    pub(super) seconds: f64,
}

impl Start {
    pub(super) fn new(trainer: &Trainer, saved: Option<&Saved>) -> Result<Self> {
        let (mut fitted, columns) = match (saved, &trainer.settings().init_weights) {
            (Some(saved), _) => (Fitted::read(&saved.checkpoint.weights[..])?, saved.terms.columns.clone()),
            (None, Some(path)) => (
                Fitted::load(path)?,
                directory::run_of(path).map(|(_, about)| directory::columns_in(&about)).unwrap_or_default(),
            ),
            (None, None) => Default::default(),
        };
        if saved.is_none() {
            // A new run may have other classes, under a new head.
            fitted.classes.clear();
            fitted.forget(&trainer.refit, !trainer.settings().new_weights.is_empty())?;
        }
        Ok(Self {
            resumed: saved.map(|saved| (saved.terms.clone(), Arc::new(saved.checkpoint.clone()))),
            fitted: Arc::new(fitted),
            columns,
        })
    }

    /// How many phases an earlier start has begun.
    pub(super) fn phases_begun(&self) -> usize {
        self.resumed.as_ref().map_or(0, |(_, checkpoint)| checkpoint.state.origin.phase as usize + 1)
    }

    pub(super) fn into_fitted(self) -> Arc<Fitted> {
        self.fitted
    }

    /// One thread of each process must call it.
    pub(super) fn open(&self, trainer: &Trainer, process: &Process) -> Result<Opened> {
        process.agree("phases", &[("the number of phases".to_owned(), trainer.phases.len().to_string())])?;
        let started = Instant::now();
        let (plans, phase, mut warnings) = patiently(trainer, process, || self.plans(trainer))?;
        for (at, plans) in plans.iter().enumerate().skip(phase) {
            let mut terms = plans.training.terms();
            terms.extend(
                plans.held_out.iter().map(|plan| ("the evaluation data".to_owned(), plan.describe_data())),
            );
            terms.extend(plans.test.iter().map(|plan| ("the test data".to_owned(), plan.describe_data())));
            process.agree(&format!("phase {at}"), &terms).map_err(|error| trainer.in_phase(at, error))?;
            warnings.extend(plans.training.warnings());
            warnings.extend(
                plans
                    .held_out
                    .iter()
                    .chain(&plans.test)
                    .flat_map(|plan| plan.warnings())
                    .filter(|warning| !warnings.contains(warning))
                    .collect::<Vec<_>>(),
            );
        }
        warnings.extend(checks::leaks(&plans));
        Ok(Opened { plans, phase, warnings, seconds: started.elapsed().as_secs_f64() })
    }

    fn plans(&self, trainer: &Trainer) -> Result<(Vec<Plans>, usize, Vec<String>)> {
        let first = self.resumed.as_ref().map_or(0, |(_, checkpoint)| checkpoint.state.origin.phase as usize);
        if first >= trainer.phases.len() {
            return Err(refusal(format!(
                "the checkpoint is in phase {first}, counted from 0, which the program lacks"
            )));
        }
        let mut columns = self.columns.clone();
        let opened = trainer.phases.iter().enumerate().map(|(at, phase)| {
            let (mut source, terms) = (
                phase.pipeline.source.clone(),
                self.resumed.as_ref().map(|(terms, _)| terms).filter(|_| at == first),
            );
            source.lineage.columns = columns.clone();
            source.follows |= terms.is_some_and(|terms| terms.follows);
            let manifest = match terms.filter(|_| source.follows) {
                Some(terms) => {
                    source.lineage.classes = self.fitted.classes.get(&at).cloned();
                    Manifest::replay(&source, None, &terms.files, terms.next_id)
                }
                None => Manifest::open(&source),
            };
            manifest.iter().filter(|_| at >= first).for_each(|manifest| columns = manifest.column_names());
            manifest.and_then(|manifest| phase.open(manifest)).map_err(|error| trainer.in_phase(at, error))
        });
        let (mut plans, mut warnings) = (opened.collect::<Result<Vec<_>>>()?, Vec::new());
        if let Some((terms, checkpoint)) = &self.resumed {
            terms.adopt(&mut plans, first);
            (plans[first].training.origin, plans[first].training.resume) =
                (checkpoint.state.origin, Some(checkpoint.clone()));
            warnings = terms.check(&Terms::of(&plans[first].training, &plans, trainer))?;
            if let Some(path) = plans[first].training.lacks() {
                return Err(refusal(format!(
                    "{path:?} was removed or rewritten, and the epoch that was begun still needs it"
                )));
            }
        }
        Ok((plans, first, warnings))
    }
}

/// Runs `open`, and says so if it takes long. Its error names any process but the first.
pub(super) fn patiently<T>(
    trainer: &Trainer,
    process: &Process,
    open: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (index, speaks, (working, done)) = (process.topology.process, !trainer.quiet, bounded::<()>(0));
    std::thread::spawn(move || {
        if done.recv_timeout(Duration::from_secs(10)) == Err(RecvTimeoutError::Timeout)
            && speaks
            && index == 0
        {
            let _ = writeln!(
                std::io::stderr(),
                "opening the data; text, TFRecords and compressed files are read through once"
            );
        }
    });
    let opened = open();
    drop(working);
    opened.map_err(|error| if index > 0 { error.within(format!("process {index}")) } else { error })
}
