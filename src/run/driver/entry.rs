//! Where a trainer starts to run.

use super::{inference, training};
use crate::nn::weights_file;
use crate::run::api::{Flags, Report, Trainer};
use crate::{Error, Result};

impl Trainer {
    /// Trains on a [`Cluster`](crate::Cluster), or as the command line's [`Flags`] say.
    ///
    /// Flags about data, length, optimizer and evaluation act on the last [phase](Self::then).
    pub fn run(self, flags: impl Into<Flags>) -> Result<Report> {
        run(self, flags.into())
    }
}

fn run(trainer: Trainer, mut flags: Flags) -> Result<Report> {
    if trainer.wiring.is_by_hand() && trainer.phases.len() > 1 {
        return Err(Error::settings(
            "a dataflow that is wired by hand has one phase; start another run with --init-weights",
        ));
    }
    let _watched = flags.cluster.watch_process()?;
    flags.cluster.quiet = trainer.quiet;
    let mut trainer = flags.apply_to(trainer);
    let init_weights = &mut trainer.settings_mut().init_weights;
    *init_weights = init_weights.as_deref().map(weights_file);
    let whole_run = trainer.settings().clone();
    let budget = trainer.last().pipeline.source.budget.clone();
    for phase in &mut trainer.phases {
        phase.pipeline.settings = phase.pipeline.settings.clone().with_run_settings(&whole_run);
        phase.sources_mut().for_each(|source| source.budget = budget.clone());
    }
    if flags.trains() { training::run(trainer, &flags.cluster) } else { inference::run(trainer, &flags) }
}
