//! Builds the user's model, the same every time.

use std::sync::{Arc, Mutex, PoisonError};

use tch::{Device, nn};

use super::{Model, Vars};
use crate::Result;
use crate::plan::Key;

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
    pub(super) fn build(&self) -> Result<(Box<dyn Model>, nn::VarStore)> {
        static BUILDS: Mutex<u64> = Mutex::new(0);
        let mut builds = BUILDS.lock().unwrap_or_else(PoisonError::into_inner);
        *builds += 1;
        let seed = |key: Key| tch::manual_seed((key.bits() >> 1) as i64);
        let store = nn::VarStore::new(Device::Cpu);
        seed(self.key.named("libtorch weights"));
        let model = (self.build)(&Vars::new(&store, self.key));
        seed(self.key.named("libtorch").with(self.process as u64).with(*builds));
        Ok((model?, store))
    }
}
