//! What one dataflow is to do with a plan, and where it starts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::builder::Plan;
use crate::cluster::CommThread;
use crate::data::{Fitted, JoinTable};
use crate::nn::Weights;
use crate::state::{Checkpoint, PhaseStart, StateShard, TrainState};

/// A spec lives only while its dataflow is built, so that a checkpoint's tensors are freed once they are loaded.
pub(crate) struct DataflowSpec {
    pub(crate) plan: Plan,
    pub(crate) purpose: Purpose,
    /// Whether a driver controls the dataflow. Without one it never pauses.
    pub(crate) has_driver: bool,
    pub(crate) fitted: Arc<Fitted>,
    /// The weights of a paused run or of an earlier phase, to use instead of new ones.
    pub(crate) weights: Option<Weights>,
    /// The connection between the GPUs of the dataflow before. NCCL may hang if one ends while another starts.
    pub(crate) comm: Option<Arc<CommThread>>,
    pub(crate) join_tables: JoinTables,
    pub(crate) phase_start: PhaseStart,
    pub(crate) restore: Option<Restore>,
}

/// The tables that this worker has loaded in a phase, by each join's number and settings. Evaluations use them again.
pub(crate) type JoinTables = Arc<Mutex<BTreeMap<(usize, String), Arc<JoinTable>>>>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Purpose {
    Train,
    Fit,
    Evaluate,
    /// The predictions carry these columns of the data.
    Predict {
        keys: Vec<String>,
    },
}

/// What a dataflow takes over if it starts within its phase.
pub(crate) enum Restore {
    Checkpoint(Arc<Checkpoint>),
    /// The state of this worker's earlier dataflow, which ended because the files changed.
    EarlierDataflow(TrainState, StateShard),
}

impl DataflowSpec {
    /// Describes a dataflow that starts at the beginning, with new weights and no driver.
    pub(crate) fn new(plan: Plan, purpose: Purpose, fitted: Arc<Fitted>) -> Self {
        let phase_start = PhaseStart::default();
        Self {
            plan,
            purpose,
            has_driver: false,
            fitted,
            weights: None,
            comm: None,
            join_tables: Arc::default(),
            phase_start,
            restore: None,
        }
    }

    pub(crate) fn checkpoint(&self) -> Option<&Checkpoint> {
        if let Some(Restore::Checkpoint(checkpoint)) = &self.restore { Some(checkpoint) } else { None }
    }

    /// The state before the dataflow's first step.
    pub(crate) fn first_state(&self) -> TrainState {
        match &self.restore {
            Some(Restore::Checkpoint(checkpoint)) => checkpoint.state.train,
            Some(Restore::EarlierDataflow(state, _)) => *state,
            None => self.phase_start.state(),
        }
    }

    /// The first epoch that is not trained.
    pub(crate) fn end_epoch(&self) -> u64 {
        self.plan.settings.end_epoch(&self.phase_start)
    }
}
