//! Work on other threads, so that the Timely thread keeps moving rows and starting steps.
//!
//! The results leave in the order of their items, and each keeps its time open until then. Credit bounds the items that wait.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam_channel::{Sender, unbounded};
use timely::Container;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::{Stream, StreamVec};
use timely::scheduling::SyncActivator;

use super::stream::Time;
use crate::Result;
use crate::cluster::{Activity, Executor, Supervisor, WorkerContext};
use crate::timeline::span;

/// Another thread joins in for each so many microseconds of work that is waiting. Each has a heap of its own, so quick
/// work stays on one.
const BACKLOG_MICROS: u64 = 5000;

/// The function is boxed so that all stages share one compiled operator.
type Work<I, C> = Box<dyn Fn(I) -> Result<C> + Send + Sync>;

/// What the operator shares with its threads. Items and results have their numbers.
struct Shared<I, C> {
    name: String,
    queue: Mutex<VecDeque<(u64, I)>>,
    work: Work<I, C>,
    /// The time that the last item took.
    micros: AtomicU64,
    finished: Sender<(u64, C)>,
    waker: SyncActivator,
    supervisor: Arc<Supervisor>,
}

struct Thread {
    executor: Executor,
    activity: Arc<Activity>,
    /// Whether it has a job that it has not begun.
    is_called: Arc<AtomicBool>,
}

impl Thread {
    /// Has it work until the queue is empty.
    fn call<I: Send + 'static, C: Send + 'static>(&self, shared: &Arc<Shared<I, C>>) {
        if self.is_called.swap(true, SeqCst) {
            return;
        }
        let shared = shared.clone();
        let activity = self.activity.clone();
        let is_called = self.is_called.clone();
        self.executor.submit(move || {
            is_called.store(false, SeqCst);
            let next = || shared.queue.lock().unwrap().pop_front();
            while let Some((number, item)) = next() {
                shared.supervisor.check()?;
                let _span = span(&shared.name);
                let started = Instant::now();
                let result = activity.during(|| (shared.work)(item))?;
                shared.micros.store(started.elapsed().as_micros() as u64, Relaxed);
                // Either fails only if the worker has ended.
                let _ = shared.finished.send((number, result));
                let _ = shared.waker.activate();
            }
            Ok(())
        });
    }
}

/// Maps each item to a container on one thread, which is called `thread`.
pub(super) fn offload<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    work: impl FnMut(I) -> Result<C> + Send + 'static,
) -> Stream<'scope, Time, C> {
    let work = Mutex::new(work);
    offload_in_parallel(stream, name, thread, 1, Box::new(move |item| work.lock().unwrap()(item)))
}

/// Like [`offload`], but on as many threads as the waiting items need, up to `most_threads`.
pub(super) fn offload_in_parallel<'scope, I: Send + 'static, C: Container + Send>(
    stream: StreamVec<'scope, Time, I>,
    name: &str,
    thread: &str,
    most_threads: usize,
    work: Work<I, C>,
) -> Stream<'scope, Time, C> {
    let worker = stream.scope().worker();
    let context = WorkerContext::of(worker);
    let supervisor = context.supervisor.clone();
    let thread = thread.to_owned();
    let what = format!("the operator {name:?}");
    let start = move || Thread {
        executor: context.executor(&thread),
        activity: context.activity(&what),
        is_called: Arc::default(),
    };
    let mut threads = vec![start()];
    stream.unary::<CapacityContainerBuilder<C>, _, _, _>(Pipeline, name, |_, info| {
        let (finished, results) = unbounded();
        let waker = worker.sync_activator_for(info.address.to_vec());
        let shared = Arc::new(Shared {
            name: name.to_owned(),
            queue: Mutex::default(),
            work,
            micros: AtomicU64::new(0),
            finished,
            waker,
            supervisor,
        });
        let mut open = VecDeque::new();
        let mut sent = 0;
        let mut early = BTreeMap::new();
        move |input, output| {
            input.for_each(|message, items| {
                for item in items.drain(..) {
                    shared.queue.lock().unwrap().push_back((sent + open.len() as u64, item));
                    open.push_back(message.retain_stamp(0));
                }
            });
            let waiting = shared.queue.lock().unwrap().len();
            if waiting > 0 {
                let helpers = (waiting as u64 * shared.micros.load(Relaxed) / BACKLOG_MICROS) as usize;
                let wanted = most_threads.min(1 + helpers.min(waiting));
                threads.resize_with(threads.len().max(wanted), &start);
                threads[..wanted].iter().for_each(|thread| thread.call(&shared));
            }
            early.extend(results.try_iter());
            while let Some(mut result) = early.remove(&sent) {
                sent += 1;
                let time = open.pop_front().expect("a result has a job");
                output.session(&time).give_container(&mut result);
            }
        }
    })
}
