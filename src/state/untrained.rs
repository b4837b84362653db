//! Why a phase has not changed the weights yet.

use serde::{Deserialize, Serialize};

use super::epoch::Epoch;
use super::step::Step;
use crate::wording::counted;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Untrained {
    skipped_steps: u64,
    steps_without_loss: u64,
    /// These three are of the last epoch.
    planned_rows: u64,
    bad_rows: u64,
    bad_places: String,
}

impl Untrained {
    /// Returns `None` if the step has trained the model.
    pub(super) fn after_step(mut self, step: &Step) -> Option<Self> {
        self.skipped_steps += u64::from(step.skipped);
        self.steps_without_loss += u64::from(!step.skipped);
        (step.skipped || step.heads.is_empty()).then_some(self)
    }

    pub(crate) fn add_epoch(&mut self, epoch: &Epoch) {
        self.planned_rows = epoch.audit.planned.saturating_sub(epoch.audit.untrained);
        self.bad_rows = epoch.audit.bad;
        self.bad_places.clone_from(&epoch.bad_places);
    }

    /// Fails unless the phase was not to train anything.
    pub(crate) fn check(&self) -> Result<()> {
        let Self { skipped_steps, steps_without_loss, planned_rows, bad_rows, bad_places } = self;
        let (kind, cause) = if *skipped_steps > 0 {
            let steps = counted(*skipped_steps, "step");
            let advice = "check the data, or lower the learning rate";
            (
                ErrorKind::NonFinite,
                format!("the loss or gradient was not finite in {steps}, which were skipped; {advice}"),
            )
        } else if *steps_without_loss > 0 {
            (ErrorKind::Data, "no step had a term in its loss; check the labels and the masks".to_owned())
        } else if *planned_rows == 0 {
            return Ok(());
        } else if bad_rows >= planned_rows {
            (ErrorKind::Data, format!("every row is bad, among them {bad_places}; mend the data"))
        } else {
            let bad = if *bad_rows > 0 { format!(", {bad_rows} as bad") } else { String::new() };
            (ErrorKind::Data, format!("every row was dropped{bad}; check --nulls, the filters and the joins"))
        };
        Err(Error::new(kind, format!("nothing was trained, since {cause}")))
    }
}
