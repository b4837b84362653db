//! Where a run stands between two steps. None of it depends on the worker count.

use serde::{Deserialize, Serialize};

use super::loss_scale::LossScale;

/// The position in the data: the oldest row that has not been trained, or the end of the epoch's last batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) epoch: u64,
    pub(crate) window: u64,
    /// The rows of the epoch's earlier windows, as they left the shuffle.
    pub(crate) shuffled_before: u64,
    /// The rows of the epoch's earlier windows, as they reached `batch`.
    pub(crate) batched_before: u64,
    /// The rows of the epoch's batches so far.
    pub(crate) batched: u64,
    /// The number of those batches. Format 1 lacks it, and has batches of one size.
    #[serde(default)]
    pub(crate) batches: u64,
    pub(crate) ends_epoch: bool,
}

/// What the stages gave `batch` at one timestamp. A resume replays that, and compares.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SectionHash {
    /// The epoch's rows before it.
    pub(crate) position: u64,
    pub(crate) rows: u64,
    /// The sum of the hashes of the rows' ids.
    pub(crate) ids: u64,
    /// A hash of the first row's values.
    pub(crate) values: u64,
}

/// Where in the run a phase begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PhaseStart {
    pub(crate) phase: u64,
    pub(crate) epoch: u64,
    pub(crate) steps: u64,
    pub(crate) samples: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TrainState {
    /// The steps of the whole run.
    pub(crate) steps: u64,
    /// The samples of the whole run.
    pub(crate) samples: u64,
    /// The epochs of this phase, with the fraction of the current one.
    pub(crate) epochs: f64,
    /// The rows of the epoch's steps so far.
    pub(crate) position: u64,
    pub(crate) cursor: Cursor,
    #[serde(default)]
    pub(crate) loss_scale: LossScale,
}

impl PhaseStart {
    /// The state before the phase's first step.
    pub(crate) fn state(&self) -> TrainState {
        TrainState { steps: self.steps, samples: self.samples, ..TrainState::default() }
            .at_start_of(self.epoch, self)
    }
}

impl TrainState {
    pub(crate) fn at_start_of(self, epoch: u64, phase_start: &PhaseStart) -> Self {
        let cursor = Cursor { epoch, ..Cursor::default() };
        Self { epochs: (epoch - phase_start.epoch) as f64, position: 0, cursor, ..self }
    }

    /// The start of a new phase that begins here. The rest of a partly trained epoch is skipped.
    pub(crate) fn start_of_phase(&self, phase: u64) -> PhaseStart {
        let epoch = self.cursor.epoch + u64::from(self.cursor.batched > 0);
        PhaseStart { phase, epoch, steps: self.steps, samples: self.samples }
    }
}
