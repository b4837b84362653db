//! A supervised thread that runs jobs in order.

use std::cell::RefCell;
use std::sync::Arc;

use crossbeam_channel::{Sender, unbounded};

use super::supervisor::Supervisor;
use crate::Result;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

thread_local! {
    /// This worker's executors, by name. Each evaluation takes over the threads of the one before, since
    /// new ones would get other heaps from the allocator, and each heap keeps its peak.
    static POOL: RefCell<Vec<(String, Executor)>> = const { RefCell::new(Vec::new()) };
}

/// A handle to a thread that ends with its worker. A failed job ends the run.
///
/// Credit bounds the jobs that wait. A bound on the queue would block the Timely thread instead.
#[derive(Clone)]
pub(crate) struct Executor(Arc<Sender<Job>>);

impl Executor {
    /// Takes an executor of this name that nothing else uses, or starts one.
    pub(crate) fn acquire(supervisor: &Arc<Supervisor>, name: &str) -> Self {
        let is_free =
            |(known, executor): &&(String, Self)| known == name && Arc::strong_count(&executor.0) == 1;
        if let Some((_, executor)) = POOL.with_borrow(|pool| pool.iter().find(is_free).cloned()) {
            return executor;
        }
        let (jobs, queue) = unbounded::<Job>();
        let own = supervisor.clone();
        supervisor
            .spawn(name, move || queue.into_iter().try_for_each(|job| own.check().and_then(|()| job())));
        let executor = Self(Arc::new(jobs));
        POOL.with_borrow_mut(|pool| pool.push((name.to_owned(), executor.clone())));
        executor
    }

    pub(crate) fn submit(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        // The thread is gone only if the run has failed.
        let _ = self.0.send(Box::new(job));
    }
}
