//! Builds the user's model, the same every time.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use tch::{Device, nn};

use super::model::Model;
use super::vars::{Declared, Meter, Vars};
use crate::data::Fitted;
use crate::device::{GpuGeneratorLock, seed_device};
use crate::order::Key;
use crate::{Error, Result};

type Build = dyn Fn(&Vars) -> Result<Box<dyn Model>> + Send + Sync;

/// Logs give metrics beside these fields, so no metric may have one of their names.
const RESERVED_NAMES: [&str; 7] = ["rows", "bad_rows", "unscored_rows", "loss", "heads", "steps", "phase"];

/// A thread holds this lock while it builds a model, which may draw from libtorch's global generator.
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
    /// same seed. Every build but a process's first gets what that one has declared.
    pub(super) fn build(
        &self,
        device: Device,
        first: Option<&Declared>,
    ) -> Result<(Box<dyn Model>, nn::VarStore, Declared)> {
        let _generator = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);
        let _gpu_generator = GpuGeneratorLock::new(device);

        let store = nn::VarStore::new(device);
        let declared = RefCell::default();
        seed_device(device, self.key.named("libtorch weights").bits() >> 1)?;
        let model = (self.build)(&Vars::new(&store, self.key, &declared, first, &self.fitted));

        let declared: Declared = declared.into_inner();
        let mut names = BTreeSet::from(RESERVED_NAMES);
        if let Some(Meter { name, .. }) = declared.meters.iter().find(|meter| !names.insert(&meter.name)) {
            return Err(Error::user(format!("the name {name:?} is taken; give the metric another")));
        }
        Ok((model?, store, declared))
    }

    /// Returns the key of the random numbers that libtorch's operators draw in the model's passes.
    pub(super) fn libtorch_key(&self) -> Key {
        self.key.named("libtorch")
    }
}
