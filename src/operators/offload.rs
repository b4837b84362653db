//! Work on another thread, so that the Timely thread keeps moving rows and starting steps.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Sender, unbounded};
use rayon::prelude::*;
use timely::Container;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::{Stream, StreamVec};
use timely::scheduling::SyncActivator;

use super::stream::Time;
use crate::Result;
use crate::cluster::{Activity, WorkerContext};
use crate::timeline::span;

/// Takes some items from the front of the queue, and returns a container for each.
type Work<I, C> = Box<dyn FnMut(&Mutex<VecDeque<I>>) -> Result<Vec<C>> + Send>;

/// What the operator shares with its thread.
struct Shared<I, C> {
    name: String,
    queue: Mutex<VecDeque<I>>,
    work: Mutex<Work<I, C>>,
    finished: Sender<C>,
    waker: SyncActivator,
    activity: Arc<Activity>,
}

/// Maps each item to a container on a thread called `thread`, and keeps its time open meanwhile. Keeps the order.
pub(super) fn offload<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    mut work: impl FnMut(I) -> Result<C> + Send + 'static,
) -> Stream<'scope, Time, C> {
    let one = move |queue: &Mutex<VecDeque<I>>| {
        let item = queue.lock().unwrap().pop_front();
        item.into_iter().map(&mut work).collect()
    };
    offload_boxed(stream, name, thread, Box::new(one))
}

/// Like [`offload`], but the items that are waiting are mapped on all cores.
pub(super) fn offload_in_parallel<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    work: impl Fn(I) -> Result<C> + Send + Sync + 'static,
) -> Stream<'scope, Time, C> {
    let several = move |queue: &Mutex<VecDeque<I>>| {
        let items: Vec<_> = {
            let mut queue = queue.lock().unwrap();
            let count = queue.len().min(rayon::current_num_threads());
            queue.drain(..count).collect()
        };
        // Collecting twice reports the first item's error, whichever came first.
        items.into_par_iter().map(&work).collect::<Vec<_>>().into_iter().collect()
    };
    offload_boxed(stream, name, thread, Box::new(several))
}

/// The function is boxed so that all stages share one compiled operator.
fn offload_boxed<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    work: Work<I, C>,
) -> Stream<'scope, Time, C> {
    let worker = stream.scope().worker();
    let context = WorkerContext::of(worker);
    let executor = context.executor(thread);
    stream.unary::<CapacityContainerBuilder<C>, _, _, _>(Pipeline, name, |_, info| {
        let (finished, results) = unbounded();
        let shared = Arc::new(Shared {
            name: name.to_owned(),
            queue: Mutex::default(),
            work: Mutex::new(work),
            finished,
            waker: worker.sync_activator_for(info.address.to_vec()),
            activity: context.activity(&format!("the operator {name:?}")),
        });
        let mut open = VecDeque::new();
        move |input, output| {
            input.for_each(|message, items| {
                for item in items.drain(..) {
                    open.push_back(message.retain_stamp(0));
                    shared.queue.lock().unwrap().push_back(item);
                    let shared = shared.clone();
                    executor.submit(move || {
                        let _span = span(&shared.name);
                        let results =
                            shared.activity.during(|| shared.work.lock().unwrap()(&shared.queue))?;
                        // Either fails only if the worker has ended.
                        results.into_iter().for_each(|result| drop(shared.finished.send(result)));
                        let _ = shared.waker.activate();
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
