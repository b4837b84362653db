//! Builds the user's model, the same every time.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use tch::{Device, nn};

use super::{Meter, Model, Vars};
use crate::plan::Key;
use crate::{Error, Result};

type Build = dyn Fn(&Vars) -> Result<Box<dyn Model>> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Factory {
    build: Arc<Build>,
    key: Key,
    process: usize,
}

impl Factory {
    pub(crate) fn new<M: Model>(
        build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static,
        key: Key,
        process: usize,
    ) -> Self {
        Self { build: Arc::new(move |vars| Ok(Box::new(build(vars)?))), key, process }
    }

    /// Plain tch code draws from libtorch's one generator. So builds take turns, each from the
    /// same seed. Afterwards the processes part ways, lest they all drop the same units.
    pub(super) fn build(&self) -> Result<(Box<dyn Model>, nn::VarStore, Vec<Meter>)> {
        static BUILDS: Mutex<u64> = Mutex::new(0);
        let mut builds = BUILDS.lock().unwrap_or_else(PoisonError::into_inner);
        *builds += 1;
        let seed = |key: Key| tch::manual_seed((key.bits() >> 1) as i64);
        let (store, meters) = (nn::VarStore::new(Device::Cpu), RefCell::default());
        seed(self.key.named("libtorch weights"));
        let model = (self.build)(&Vars::new(&store, self.key, &meters));
        seed(self.key.named("libtorch").with(self.process as u64).with(*builds));
        let (meters, mut names) =
            (meters.into_inner(), BTreeSet::from(["rows", "loss", "heads", "steps", "phase"]));
        if let Some(Meter { name, .. }) = meters.iter().find(|meter| !names.insert(&meter.name)) {
            return Err(Error::user(format!("the name {name:?} is taken; give the metric another")));
        }
        Ok((model?, store, meters))
    }
}
