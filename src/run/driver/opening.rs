//! Opens all phases' data. That happens once the processes have joined, since indexing may take any time.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, bounded};
use serde::{Deserialize, Serialize};

use super::checks;
use super::plans::{PhasePlans, resume_config};
use crate::Result;
use crate::cluster::ProcessGroup;
use crate::data::{FileRecord, Fitted, Manifest, TrainingSchema};
use crate::plan::{DataflowSpec, Purpose, Restore};
use crate::run::api::Trainer;
use crate::run::checkpoint::{Listing, ResumeConfig, Saved};
use crate::run::directory;
use crate::state::{Checkpoint, cannot_resume};

/// Opening that takes longer than this gets a line on standard error.
const SLOW: Duration = Duration::from_secs(10);

/// What process 0 has found on its disk, and broadcasts.
#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    resumed: Option<(ResumeConfig, Arc<Checkpoint>)>,
    /// The checkpoint's files, if the run follows them. Where their list is lost, it takes those that are there.
    followed: Option<Vec<FileRecord>>,
    /// Only process 0 compares the data with the checkpoint's. The others compare theirs with process 0's.
    #[serde(skip)]
    listing: Option<Listing>,
    pub(super) fitted: Arc<Fitted>,
    /// The columns in the order in which the model has been trained on them, if it has.
    columns: Vec<String>,
    /// The class folders that the initial weights have learnt.
    classes: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Opened {
    pub(super) plans: Vec<PhasePlans>,
    pub(super) warnings: Vec<String>,
    pub(super) seconds: f64,
}

impl Start {
    pub(super) fn resumed(trainer: &Trainer, saved: Saved) -> Result<Self> {
        let Saved { config, listing, checkpoint, .. } = saved;
        let phase = trainer.phases.get(checkpoint.state.phase_start.phase as usize);
        let follows = config.follows || phase.is_some_and(|phase| phase.pipeline.source.follows);
        Ok(Self {
            fitted: Arc::new(Fitted::read(&checkpoint.files().weights_header()?[..])?),
            columns: config.columns.clone(),
            classes: Vec::new(),
            followed: if follows { listing.read() } else { None },
            listing: Some(listing),
            resumed: Some((config, Arc::new(checkpoint))),
        })
    }

    pub(super) fn fresh(trainer: &Trainer) -> Result<Self> {
        let init_weights = trainer.settings().init_weights.as_deref();
        let mut fitted = init_weights.map(Fitted::load).transpose()?.unwrap_or_default();
        // New weights are most likely a new head, for other classes.
        let has_new_weights = !trainer.settings().new_weights.is_empty();
        let run = init_weights.and_then(directory::run_of);
        let classes = match fitted.classes() {
            _ if has_new_weights => Vec::new(),
            [] if run.is_some() => fitted.sorted_labels(),
            folders => folders.to_vec(),
        };
        fitted.classes.clear();
        fitted.new_weights = trainer.settings().new_weights.clone();
        fitted.forget(&trainer.refit, has_new_weights)?;
        let fits = trainer.phases.iter().flat_map(|phase| phase.pipeline.fits());
        fits.filter(|(_, fit)| fit.always_refits).for_each(|(_, fit)| fitted.forget_columns_of(fit));
        let columns = run.map(|(_, run_json)| directory::training_schema_in(&run_json).columns);
        Ok(Self {
            resumed: None,
            followed: None,
            listing: None,
            fitted: Arc::new(fitted),
            columns: columns.unwrap_or_default(),
            classes,
        })
    }

    /// Returns how many phases an earlier start has begun.
    pub(super) fn phases_begun(&self) -> usize {
        self.first_phase() + usize::from(self.resumed.is_some())
    }

    pub(super) fn first_dataflow(&self, plans: &[PhasePlans], fitted: Arc<Fitted>) -> DataflowSpec {
        let mut spec = DataflowSpec::new(plans[self.first_phase()].training.clone(), Purpose::Train, fitted);
        if let Some((_, checkpoint)) = &self.resumed {
            spec.phase_start = checkpoint.state.phase_start;
            spec.restore = Some(Restore::Checkpoint(checkpoint.clone()));
        }
        spec
    }

    /// Opens the data once in each process, and checks that all have the same. All workers must call it.
    pub(super) fn open(&self, trainer: &Trainer, group: &ProcessGroup) -> Result<Opened> {
        group.check_equal(|| vec![("the number of phases".to_owned(), trainer.phases.len().to_string())])?;
        let started = Instant::now();
        let mut opened = open_once_per_process(trainer, group, || self.open_here(trainer))?;
        for (at, plans) in opened.plans.iter().enumerate().skip(self.first_phase()) {
            group.check_equal(|| plans.facts()).map_err(|error| trainer.in_phase(at, error))?;
        }
        opened.seconds = started.elapsed().as_secs_f64();
        Ok(opened)
    }

    pub(super) fn first_phase(&self) -> usize {
        self.resumed.as_ref().map_or(0, |(_, checkpoint)| checkpoint.state.phase_start.phase as usize)
    }

    fn open_here(&self, trainer: &Trainer) -> Result<Opened> {
        let first = self.first_phase();
        if first >= trainer.phases.len() {
            return Err(cannot_resume(format!(
                "the checkpoint is in phase {first}, counted from 0, which the program lacks"
            )));
        }
        let mut schema = TrainingSchema {
            columns: self.columns.clone(),
            earlier_classes: self.classes.clone(),
            ..Default::default()
        };
        let mut plans = Vec::new();
        for (at, phase) in trainer.phases.iter().enumerate() {
            let in_phase = |error| trainer.in_phase(at, error);
            if let Some(saved) = self.fitted.classes.get(&at) {
                schema.earlier_classes = saved.clone();
            }
            let manifest = self.open_manifest(trainer, at, schema.clone()).map_err(in_phase)?;
            if at >= first {
                schema.columns = manifest.column_names();
            }
            schema.earlier_classes = manifest.classes().unwrap_or(schema.earlier_classes);
            // A phase loads its tables when it begins, which is too late to find a wrong path.
            for join in phase.pipeline.joins().filter(|_| at > first) {
                join.open().map_err(|error| in_phase(join.blame(error)))?;
            }
            plans.push(PhasePlans::open(phase, manifest).map_err(in_phase)?);
        }
        let mut warnings = self.check_resume(trainer, &mut plans)?;
        for PhasePlans { training, held_out, sets, test, .. } in &plans[first..] {
            let all =
                [training].into_iter().chain(held_out).chain(sets.iter().map(|(_, plan)| plan)).chain(test);
            warnings.extend(all.clone().flat_map(|plan| plan.warnings()));
            // A validation split has the training data's own manifest.
            let mut others = all.filter(|plan| !Arc::ptr_eq(&plan.manifest, &training.manifest));
            warnings.extend(others.find_map(|plan| training.manifest.overlap(&plan.manifest)));
        }
        warnings.extend(checks::leaks(&plans));
        Ok(Opened { plans, warnings, seconds: 0.0 })
    }

    /// A resumed phase that follows its files starts from those that the checkpoint lists.
    fn open_manifest(&self, trainer: &Trainer, phase: usize, schema: TrainingSchema) -> Result<Manifest> {
        let mut source = trainer.phases[phase].pipeline.source.clone();
        source.training_schema = schema;
        if let Some((config, _)) = &self.resumed
            && phase == self.first_phase()
        {
            source.keep_blocks_of(&config.rules);
            source.pinned = Some(config.reading.clone());
            source.follows |= config.follows;
            if source.follows {
                source.training_schema.classes = self.fitted.classes.get(&phase).cloned();
            }
            if let Some(files) = &self.followed {
                return Manifest::replay(&source, None, files, config.next_id);
            }
        }
        Manifest::open(&source)
    }

    /// Fills in the settings that a resume leaves open, and returns warnings about those that it changes.
    fn check_resume(&self, trainer: &Trainer, plans: &mut [PhasePlans]) -> Result<Vec<String>> {
        let Some((config, checkpoint)) = &self.resumed else { return Ok(Vec::new()) };
        let first = self.first_phase();
        config.fill_in(plans[first..].iter_mut().map(|plans| &mut plans.training.settings));
        let plan = &plans[first].training;
        let now = resume_config(plan, first, plans, trainer);
        self.listing.iter().try_for_each(|listing| config.check_data(listing, &now, &plan.manifest))?;
        let warnings = config.check(&now)?;
        match plan.missing_file(checkpoint.state.train.cursor) {
            Some(path) => Err(cannot_resume(format!(
                "{path:?} was removed or rewritten, and the epoch that was begun still needs it"
            ))),
            None => Ok(warnings),
        }
    }
}

/// Runs `open` once in each process, and says so if it takes long. An error names any process but the first.
pub(super) fn open_once_per_process<T: Clone + Send + Sync + 'static>(
    trainer: &Trainer,
    group: &ProcessGroup,
    open: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let process = group.topology.process;
    group.once_per_process(|| {
        let (_working, done) = bounded::<()>(0);
        if process == 0 && !trainer.quiet {
            std::thread::spawn(move || {
                if done.recv_timeout(SLOW) == Err(RecvTimeoutError::Timeout) {
                    let text = "opening the data; text, TFRecords and compressed files are read through once";
                    let _ = writeln!(std::io::stderr(), "{text}");
                }
            });
        }
        open().map_err(|error| if process > 0 { error.within(format!("process {process}")) } else { error })
    })
}
