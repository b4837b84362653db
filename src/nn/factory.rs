//! Builds the user's model, the same every time.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use tch::{Device, nn};

use super::model::Model;
use super::vars::{Declared, Meter, Vars};
use crate::data::Fitted;
use crate::device::seed_device;
use crate::order::Key;
use crate::{Error, Result};

type Build = dyn Fn(&Vars) -> Result<Box<dyn Model>> + Send + Sync;

/// Logs give metrics beside these fields, so no metric may have one of their names.
const RESERVED_NAMES: [&str; 7] = ["rows", "bad_rows", "unscored_rows", "loss", "heads", "steps", "phase"];

/// A thread holds this lock while it seeds libtorch's generator, or builds a model that draws from it.
static GENERATOR: Mutex<()> = Mutex::new(());

/// The user's function that builds a model, with the seed and the fitted values that every build gets.
#[derive(Clone)]
pub(crate) struct Factory {
    build: Arc<Build>,
    key: Key,
    pub(super) fitted: Arc<Fitted>,
}

impl Factory {
    pub(crate) fn new<M: Model>(
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
        key: Key,
        fitted: Arc<Fitted>,
    ) -> Self {
        Self { build: Arc::new(move |vars| Ok(Box::new(build(vars)?))), key, fitted }
    }

    /// Plain tch code draws from libtorch's one generator. So builds take turns, each from the
    /// same seed.
    pub(super) fn build(&self, device: Device) -> Result<(Box<dyn Model>, nn::VarStore, Declared)> {
        let _generator = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);

        let store = nn::VarStore::new(device);
        let declared = RefCell::default();
        seed(device, self.key.named("libtorch weights"))?;
        let model = (self.build)(&Vars::new(&store, self.key, &declared, &self.fitted));

        let declared: Declared = declared.into_inner();
        let mut names = BTreeSet::from(RESERVED_NAMES);
        if let Some(Meter { name, .. }) = declared.meters.iter().find(|meter| !names.insert(&meter.name)) {
            return Err(Error::user(format!("the name {name:?} is taken; give the metric another")));
        }
        Ok((model?, store, declared))
    }

    /// Seeds libtorch's generator, so that its own dropout differs between steps and micro-batches, and is
    /// not changed by a resume.
    pub(crate) fn seed_libtorch(&self, device: Device, step: u64, micro_batch: usize) -> Result<()> {
        let _generator = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);
        seed(device, self.key.named("libtorch").with(step).with(micro_batch as u64))
    }
}

fn seed(device: Device, key: Key) -> Result<()> {
    seed_device(device, key.bits() >> 1)
}
