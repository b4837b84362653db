//! Gives an operator its keyed state: empty, or as the checkpoint or the dataflow before has left it.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::flow::Flow;
use crate::Result;
use crate::plan::Restore;
use crate::state::{Checkpointed, KeyedState, TimeUnit, cannot_resume};

impl Flow<'_> {
    /// Returns this worker's part of a state that checkpoints hold, and that a resume deals to any number of workers.
    ///
    /// Call it on every worker where the operator is wired, since that place decides which of its changes a resume
    /// makes again. `name` identifies it in checkpoints. It starts empty in each phase and in each evaluation.
    /// [`process_by_key`](super::ProcessByKey::process_by_key) has an example.
    #[doc(alias("keyed_state", "checkpoint"))]
    pub fn state<V: Clone + Serialize + DeserializeOwned + 'static>(&self, name: &str) -> KeyedState<V> {
        let own = self.or_abort(self.restore(name));
        self.or_abort(self.check_type(name, std::any::type_name::<V>()));
        let state = KeyedState::new(
            name,
            self.time_unit(),
            self.scope.index(),
            self.scope.peers(),
            self.spec.has_driver,
            own,
        );
        self.register(name, state.checkpointed());
        state
    }

    /// Refuses saved state of another type, whose bytes might decode to wrong values. A type with a module path gets
    /// only a warning, since it may just have been moved or renamed.
    fn check_type(&self, name: &str, now: &str) -> Result<()> {
        self.states.types.borrow_mut().insert(name.to_owned(), now.to_owned());
        let saved = self.spec.checkpoint().and_then(|checkpoint| checkpoint.state.operator_types.get(name));
        let Some(before) = saved.filter(|before| *before != now) else { return Ok(()) };
        let change = format!("the state {name:?} had values of the type {before}, and now has {now}");
        if !before.contains("::") && !now.contains("::") {
            return Err(cannot_resume(change));
        }
        self.warn(change);
        Ok(())
    }

    pub(super) fn register(&self, name: &str, state: Arc<dyn Checkpointed>) {
        if self.time_unit() == TimeUnit::Sections {
            self.gates.replays_whole_window.set(true);
        }
        self.or_abort(self.states.add(name, self.time_unit(), state));
    }

    /// Returns the saved entries that this worker takes over. All workers must call it.
    pub(super) fn restore<V: DeserializeOwned>(&self, name: &str) -> Result<Vec<(u64, V)>> {
        let group = &self.worker.group;
        let own = match &self.spec.restore {
            Some(Restore::Checkpoint(checkpoint))
                if checkpoint.state.operators.iter().any(|known| known == name) =>
            {
                let all = group.broadcast(|| checkpoint.operator_state(name))?;
                all.decode(|key| key % group.world_size() as u64 == group.rank as u64)
            }
            Some(Restore::Checkpoint(_)) => {
                self.warn(format!("the checkpoint has no state {name:?}, so that starts empty"));
                Ok(Vec::new())
            }
            Some(Restore::EarlierDataflow(_, shard)) => {
                shard.operators.get(name).map_or(Ok(Vec::new()), |own| own.decode(|_| true))
            }
            None => Ok(Vec::new()),
        };
        own.map_err(|_| cannot_resume(format!("the state {name:?} has values of another type")))
    }

    /// Warns of the checkpoint's states that no operator has taken. All operators must be wired.
    pub(super) fn warn_of_unused_states(&self) {
        let saved = self.spec.checkpoint().into_iter().flat_map(|checkpoint| &checkpoint.state.operators);
        for name in saved.filter(|name| !self.states.has(name)) {
            self.warn(format!("the run had the state {name:?}, and goes on without it"));
        }
    }
}
