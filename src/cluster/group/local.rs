//! What the workers of one process share for their collectives, which need no socket between them.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use crate::Result;
use crate::panics::catch;

/// A group's channel, and the number of one of its collectives.
pub(super) type CallId = (u64, u64);

type SharedCell = Arc<OnceLock<Result<Box<dyn Any + Send + Sync>>>>;
/// The values that workers have brought to a barrier, each with its worker's rank.
type Arrivals = Vec<(usize, Box<dyn Any + Send>)>;

/// An entry lasts from the first worker's call to the last one's.
pub(super) struct LocalCalls {
    workers: usize,
    /// Each cell has the number of workers that have asked for it.
    cells: Mutex<BTreeMap<CallId, (SharedCell, usize)>>,
    barriers: Mutex<BTreeMap<CallId, Arrivals>>,
}

impl LocalCalls {
    pub(super) fn new(workers: usize) -> Self {
        Self { workers, cells: Mutex::default(), barriers: Mutex::default() }
    }

    /// The first worker to call this runs `make`, and all get a clone of its result.
    pub(super) fn once<T: Clone + Send + Sync + 'static>(
        &self,
        call: CallId,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let cell = {
            let mut cells = self.cells.lock().unwrap();
            let (cell, asked) = cells.entry(call).or_default();
            *asked += 1;
            let cell = cell.clone();
            if *asked == self.workers {
                cells.remove(&call);
            }
            cell
        };
        match cell.get_or_init(|| Ok(Box::new(catch(make)?))) {
            Ok(value) => Ok(value.downcast_ref::<T>().expect("all workers make the same call").clone()),
            Err(error) => Err(error.clone()),
        }
    }

    /// Adds a worker's value to a barrier. The last worker to arrive gets all values, in the order of the ranks.
    pub(super) fn arrive<T: Send + 'static>(&self, call: CallId, rank: usize, value: T) -> Option<Vec<T>> {
        let mut arrivals = {
            let mut barriers = self.barriers.lock().unwrap();
            let arrivals = barriers.entry(call).or_default();
            arrivals.push((rank, Box::new(value)));
            if arrivals.len() < self.workers {
                return None;
            }
            barriers.remove(&call)?
        };
        arrivals.sort_by_key(|(rank, _)| *rank);
        let values = arrivals.into_iter().map(|(_, value)| value.downcast());
        Some(values.map(|value| *value.expect("all workers make the same call")).collect())
    }
}
