//! The plan of each epoch, which `partition` reads by and the audit checks against. With feedback it comes late.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use timely::scheduling::Activator;

use crate::data::RejectedRows;
use crate::order::DrawSlice;
use crate::plan::{EpochPlan, Plan};
use crate::{Result, Samples};

/// Gives the weights of a block's rows. It gets the block, all its rows, and those that are rejected.
pub(super) type RowWeights = dyn Fn(u32, &Samples, &RejectedRows) -> Result<Vec<f64>> + Send + Sync;

/// What a sampler draws an epoch by.
pub(super) struct Weighting {
    pub(super) draws: u64,
    /// The sum of each block's weights.
    pub(super) blocks: Vec<f64>,
    pub(super) rows: Box<RowWeights>,
    /// The worker that must read each block, if only that one knows its rows' weights.
    pub(super) readers: Option<Arc<[usize]>>,
}

/// A reader's part of a sampler's draws.
#[derive(Clone)]
pub(super) struct Sampled {
    pub(super) slice: DrawSlice,
    pub(super) weighting: Arc<Weighting>,
}

pub(super) struct EpochPlans {
    plan: Plan,
    /// The weighting of all epochs, if a sampler's weights never change.
    pub(super) fixed: OnceCell<Arc<Weighting>>,
    /// The weightings from feedback, until their epochs are audited.
    by_epoch: RefCell<BTreeMap<u64, Arc<Weighting>>>,
    /// The operator to activate when one has come.
    pub(super) partition: OnceCell<Activator>,
}

impl EpochPlans {
    pub(super) fn new(plan: Plan) -> Self {
        Self { plan, fixed: OnceCell::new(), by_epoch: RefCell::default(), partition: OnceCell::new() }
    }

    /// Returns `None` while the epoch's plan waits for feedback.
    pub(super) fn get(&self, epoch: u64) -> Option<EpochPlan> {
        if self.plan.settings.sampler.is_none() {
            return Some(self.plan.epoch(epoch));
        }
        let weighting = self.weighting(epoch)?;
        Some(self.plan.sampled_epoch(epoch, &weighting.blocks, weighting.draws))
    }

    pub(super) fn weighting(&self, epoch: u64) -> Option<Arc<Weighting>> {
        self.fixed.get().or(self.by_epoch.borrow().get(&epoch)).cloned()
    }

    pub(super) fn set(&self, epoch: u64, weighting: Weighting) {
        self.by_epoch.borrow_mut().insert(epoch, Arc::new(weighting));
        self.partition.get().into_iter().for_each(Activator::activate);
    }

    /// Forgets an epoch that is over, and returns the rows that it was to take of each block.
    pub(super) fn close(&self, epoch: u64) -> Vec<u64> {
        if self.plan.reads_all_blocks() {
            return self.plan.manifest.block_rows();
        }
        let rows = self.get(epoch).expect("an epoch that has begun has a plan").planned_rows();
        self.by_epoch.borrow_mut().remove(&epoch);
        rows
    }
}
