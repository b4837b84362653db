//! Work on another thread, so that the Timely thread keeps moving rows and starting steps.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Sender, unbounded};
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

/// What the operator shares with its thread.
struct Shared<I, C> {
    name: String,
    work: Mutex<Box<dyn FnMut(I) -> Result<C> + Send>>,
    finished: Sender<C>,
    waker: SyncActivator,
    activity: Arc<Activity>,
}

/// Maps each item to a container on a thread called `thread`, and keeps its time open meanwhile. Keeps the order.
pub(super) fn offload<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    work: impl FnMut(I) -> Result<C> + Send + 'static,
) -> Stream<'scope, Time, C> {
    offload_boxed(stream, name, thread, Box::new(work))
}

/// The function is boxed so that all stages share one compiled operator.
fn offload_boxed<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    work: Box<dyn FnMut(I) -> Result<C> + Send>,
) -> Stream<'scope, Time, C> {
    let worker = stream.scope().worker();
    let context = WorkerContext::of(worker);
    let executor = context.executor(thread);
    stream.unary::<CapacityContainerBuilder<C>, _, _, _>(Pipeline, name, |_, info| {
        let (finished, results) = unbounded();
        let shared = Arc::new(Shared {
            name: name.to_owned(),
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
                    let shared = shared.clone();
                    executor.submit(move || {
                        let _span = span(&shared.name);
                        let result = shared.activity.during(|| shared.work.lock().unwrap()(item))?;
                        // Either fails only if the worker has ended.
                        let _ = shared.finished.send(result);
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
