//! A worker's compute threads, each with its own replica of the model.
//!
//! A worker needs more than one only while a micro-batch waits for a global sum.

use std::sync::{Arc, Mutex};

use crate::Result;
use crate::cluster::Executor;
use crate::device::{prepare_compute_thread, use_device};
use crate::nn::Replica;
use crate::panics::catch;
use crate::step::context::StepContext;

pub(super) struct ComputeThreads {
    context: Arc<StepContext>,
    /// The threads that libtorch gets on each compute thread.
    intra_op_threads: usize,
    first: ComputeThread,
    spare: Mutex<Vec<ComputeThread>>,
}

#[derive(Clone)]
struct ComputeThread {
    executor: Executor,
    /// A spare thread builds its replica in its first job.
    replica: Arc<Mutex<Option<Replica>>>,
}

impl ComputeThreads {
    pub(super) fn new(context: Arc<StepContext>, intra_op_threads: usize) -> Result<Arc<Self>> {
        let first = ComputeThread::start(&context, intra_op_threads);
        *first.replica.lock().unwrap() = Some(build_replica(&context)?);
        Ok(Arc::new(Self { context, intra_op_threads, first, spare: Mutex::default() }))
    }

    /// Runs `work` and then `after` on the first thread.
    pub(super) fn run_on_first<T>(
        &self,
        work: impl FnOnce(&mut Replica) -> Result<T> + Send + 'static,
        after: impl FnOnce(T) + Send + 'static,
    ) {
        let replica = self.first.replica.clone();
        self.first.executor.submit(move || {
            let result =
                work(replica.lock().unwrap().as_mut().expect("the first thread starts with a replica"));
            // `after` may end the dataflow, whose threads must be free for the next one by then.
            drop(replica);
            result.map(after)
        });
    }

    /// Runs `work` and then `after` on a spare thread. That thread is spare again when `after` runs.
    pub(super) fn run_on_spare(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Replica) -> Result<()> + Send + 'static,
        after: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        let spare = self.spare.lock().unwrap().pop();
        let thread = spare.unwrap_or_else(|| ComputeThread::start(&self.context, self.intra_op_threads));
        let threads = self.clone();
        thread.executor.clone().submit(move || {
            {
                let mut replica = thread.replica.lock().unwrap();
                let built = replica.take().map_or_else(|| build_replica(&threads.context), Ok)?;
                work(replica.insert(built))?;
            }
            threads.spare.lock().unwrap().push(thread);
            after()
        });
    }
}

impl ComputeThread {
    fn start(context: &StepContext, intra_op_threads: usize) -> Self {
        let executor = context.worker.executor("compute");
        let device = context.placement.device;
        executor.submit(move || {
            prepare_compute_thread(intra_op_threads);
            use_device(device)
        });
        Self { executor, replica: Arc::default() }
    }
}

fn build_replica(context: &StepContext) -> Result<Replica> {
    catch(|| Replica::new(&context.factory, &context.weights, context.placement))
        .map_err(|error| error.within("building the model"))
}
