//! Work on another thread, so that the Timely thread keeps moving rows and gradients.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Sender, unbounded};
use timely::Container;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::{Stream, StreamVec};

use super::Time;
use crate::Result;
use crate::cluster::Process;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

thread_local! {
    /// This worker's helpers, by name. Each evaluation takes over the threads of the one before, since
    /// new ones would get other heaps from the allocator, and each heap keeps its peak.
    static HELPERS: RefCell<Vec<(String, Helper)>> = const { RefCell::new(Vec::new()) };
}

/// A thread that runs jobs in order. It ends with its worker, and a failed job ends the run.
///
/// Credit bounds the jobs that wait. A bound on the queue would block the Timely thread instead.
#[derive(Clone)]
pub(super) struct Helper(Arc<Sender<Job>>);

impl Helper {
    pub(super) fn spawn(process: &Arc<Process>, name: &str) -> Self {
        let is_free = |(known, helper): &&(String, Self)| known == name && Arc::strong_count(&helper.0) == 1;
        if let Some((_, helper)) = HELPERS.with_borrow(|helpers| helpers.iter().find(is_free).cloned()) {
            return helper;
        }
        let (jobs, queue) = unbounded::<Job>();
        let own = process.clone();
        process.spawn(name, move || queue.into_iter().try_for_each(|job| own.check().and_then(|()| job())));
        let helper = Self(Arc::new(jobs));
        HELPERS.with_borrow_mut(|helpers| helpers.push((name.to_owned(), helper.clone())));
        helper
    }

    pub(super) fn run(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        // The thread is gone only if the run has failed.
        let _ = self.0.send(Box::new(job));
    }
}

/// Maps each item to a container on `helper`, keeping its time open meanwhile. Keeps the order.
pub(super) fn offload<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    helper: Helper,
    work: impl FnMut(I) -> Result<C> + Send + 'static,
) -> Stream<'scope, Time, C> {
    let worker = stream.scope().worker();
    let process = Process::of(worker).expect("a flow has a process");
    let activity = process.activities.add(worker.index(), &format!("the operator {name:?}"));
    stream.unary::<CapacityContainerBuilder<C>, _, _, _>(Pipeline, name, |_, info| {
        let waker = Arc::new(worker.sync_activator_for(info.address.to_vec()));
        let work = Arc::new(Mutex::new(work));
        let ((finished, results), name) = (unbounded(), Arc::<str>::from(name));
        let mut open = VecDeque::new();
        move |input, output| {
            input.for_each(|message, items| {
                for item in items.drain(..) {
                    open.push_back(message.retain_stamp(0));
                    let (work, finished, waker, activity) =
                        (work.clone(), finished.clone(), waker.clone(), activity.clone());
                    let name = name.clone();
                    helper.run(move || {
                        let _span = crate::timeline::span(&name);
                        // Either fails only if the worker has ended.
                        let _ = finished.send(activity.during(|| work.lock().unwrap()(item))?);
                        let _ = waker.activate();
                        Ok(())
                    });
                }
            });
            for mut result in results.try_iter() {
                let time = open.pop_front().expect("a result has a job");
                output.session(&time).give_container(&mut result);
            }
        }
    })
}
