//! The logic of the `ForwardBackward` operator: it starts each step when it may, and records its end.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};
use timely::dataflow::operators::Capability;
use timely::scheduling::SyncActivator;

use super::control::Control;
use super::credit::{Credit, Gates};
use super::feedback_loop::ReportLog;
use super::flow::Flow;
use super::row_counts::{Chunk, RowCounts};
use super::stream::Time;
use crate::audit::{EpochTracker, Ledger};
use crate::optim::schedule::Progress;
use crate::state::{Cursor, OperatorStates, PhaseStart, TrainState};
use crate::step::{Engine, LocalMicroBatch, Prefetcher, StepContext, StepInfo, StepInput, StepOutput};
use crate::{Precision, Result};

pub(super) struct Stepper {
    waiting: VecDeque<WaitingBatch>,
    /// The capability is held until the step's end is recorded, so that no epoch closes before a stop in it is known.
    running: Option<Capability<Time>>,
    /// The capabilities of the steps that have ended in this burst. Dropping the first sends all workers a message.
    ended: Vec<Capability<Time>>,
    burst: usize,
    done: Sender<StepOutput>,
    outputs: Receiver<StepOutput>,
    waker: Arc<SyncActivator>,
    engine: Engine,
    prefetcher: Option<Prefetcher>,
    phase_start: PhaseStart,
    batch_size: u64,
    scales_loss: bool,
    credit: Rc<Credit>,
    gates: Rc<Gates>,
    control: Rc<Control>,
    tracker: Rc<RefCell<EpochTracker>>,
    ledger: Ledger,
    states: Rc<OperatorStates>,
    report_logs: Vec<Arc<ReportLog>>,
}

struct WaitingBatch {
    time: Capability<Time>,
    rows: u64,
    ranks: Vec<usize>,
    micro_batches: Vec<LocalMicroBatch>,
}

impl Stepper {
    /// `address` is the operator's.
    pub(super) fn new(flow: &Flow, context: StepContext, address: Rc<[usize]>) -> Result<Self> {
        let waker = Arc::new(flow.scope.worker().sync_activator_for(address.to_vec()));
        flow.control.activate_on_command(flow.scope.activator_for(address));
        flow.control.stop_at_limit();
        let settings = &flow.spec.plan.settings;
        let updater = flow.updater.get().cloned();
        let (done, outputs) = bounded(1);
        let prefetcher = Prefetcher::new(&context)?;
        let scales_loss = updater.is_some() && settings.precision == Precision::F16;
        let report_logs: Vec<_> = flow.loops.borrow().iter().map(|open| open.log.clone()).collect();
        let wanted_reports = report_logs.iter().map(|log| log.name.clone()).collect();
        let engine = Engine::new(context, &flow.spec, flow.ledger.clone(), updater, wanted_reports)?;
        let _ = flow.engine.set(engine.clone());
        Ok(Self {
            waiting: VecDeque::new(),
            running: None,
            ended: Vec::new(),
            burst: flow.burst(),
            done,
            outputs,
            waker,
            scales_loss,
            prefetcher,
            engine,
            phase_start: flow.spec.phase_start,
            batch_size: settings.batch_size,
            credit: flow.gates.upstream(),
            gates: flow.gates.clone(),
            control: flow.control.clone(),
            tracker: flow.tracker.clone(),
            ledger: flow.ledger.clone(),
            states: flow.states.clone(),
            report_logs,
        })
    }

    pub(super) fn push(&mut self, RowCounts { rows, ranks, own, .. }: RowCounts, time: Capability<Time>) {
        let micro_batches = own.into_iter().map(|Chunk { index, ranges, samples }| LocalMicroBatch {
            index,
            offset: ranges[0].start,
            samples,
        });
        self.waiting.push_back(WaitingBatch { time, rows, ranks, micro_batches: micro_batches.collect() });
    }

    /// Does what has become possible, and returns the step that has ended, if one has. `open` is the
    /// earliest time that may still arrive.
    pub(super) fn advance(&mut self, open: Time) -> Option<(Capability<Time>, StepOutput)> {
        let ended = self.take_ended();
        if self.gates.stopped_after().is_some() {
            for micro_batch in self.waiting.drain(..).flat_map(|batch| batch.micro_batches) {
                self.ledger.untrained(&micro_batch.samples);
            }
        }
        if self.running.is_none()
            && self.waiting.front().is_some_and(|batch| self.control.allows(batch.time.0))
            && let Some(batch) = self.waiting.pop_front()
        {
            self.start(batch);
        }
        self.ended.extend(ended.as_ref().map(|(time, _)| time.clone()));
        // A pause, a new epoch or a wait for data ends the burst, since any of them may depend on the frontier.
        let goes_on =
            self.running.as_ref().zip(self.ended.first()).is_some_and(|(next, first)| next.0 == first.0);
        if !goes_on || self.ended.len() >= self.burst {
            self.ended.clear();
        }
        if let (Some(prefetcher), Some(next)) = (&mut self.prefetcher, self.waiting.front()) {
            prefetcher.prefetch(&next.micro_batches);
        }
        let unfinished = self.running.as_ref().or(self.waiting.front().map(|batch| &batch.time));
        self.tracker.borrow_mut().set_waits_for_data(unfinished.is_none() && !self.control.is_paused());
        self.credit.grant(unfinished.map_or(open, |time| **time));
        ended
    }

    fn take_ended(&mut self) -> Option<(Capability<Time>, StepOutput)> {
        let output = self.outputs.try_recv().ok()?;
        let StepOutput { outcome, compute, communication, reports, .. } = &output;
        let time = self.running.take().expect("only a running step has an output");
        self.tracker.borrow_mut().add(&outcome.step, outcome.has_gradient, *compute, *communication);
        self.ledger.settle(outcome.after.cursor, outcome.batch, outcome.step.skipped);
        // A skipped step's rows count as dropped.
        for log in self.report_logs.iter().filter(|_| !outcome.step.skipped) {
            reports.get(&log.name).into_iter().for_each(|reports| log.add(time.0, reports));
        }
        self.states.step_ended(outcome.after.cursor, self.credit.source_position(*time).first_section);
        self.control.step_ended(outcome);
        Some((time, output))
    }

    fn start(&mut self, WaitingBatch { time, rows, ranks, mut micro_batches }: WaitingBatch) {
        self.tracker.borrow_mut().set_waits_for_data(false);
        if let Some(prefetcher) = &mut self.prefetcher {
            prefetcher.attach(&mut micro_batches);
        }
        let info = self.describe(*time, rows);
        let next = self
            .waiting
            .front()
            .filter(|next| next.time.0 == time.0 && !self.control.is_at_limit(&info.after));
        let next = next.map(|next| next.micro_batches.iter().map(|one| one.samples.clone()).collect());
        let input = StepInput { info, micro_batches, ranks, next, vote: self.control.vote(info.after) };
        let done = self.done.clone();
        let waker = self.waker.clone();
        self.engine.start(input, move |output| {
            // Either fails only if the worker has ended.
            let _ = done.send(output);
            let _ = waker.activate();
        });
        self.running = Some(time);
    }

    /// Works out where the step at this time stands in the run.
    fn describe(&self, time @ (epoch, batch): Time, rows: u64) -> StepInfo {
        let source = self.credit.source_position(time);
        let [fraction_before, fraction_after] = if self.gates.rows_may_change() {
            [source.rows_before, source.rows_after].map(|used| used / source.epoch_rows as f64)
        } else {
            [batch, batch + 1]
                .map(|batches| batches as f64 / source.epoch_rows.div_ceil(self.batch_size) as f64)
        };
        let now = self.control.state();
        let whole_epochs = (epoch - self.phase_start.epoch) as f64;
        let progress = Progress {
            steps: now.steps - self.phase_start.steps,
            samples: now.samples - self.phase_start.samples,
            epochs: whole_epochs + fraction_before,
            epochs_after: whole_epochs + if source.cursor.ends_epoch { 1.0 } else { fraction_after },
            batch_size: self.batch_size,
        };
        let position = if now.cursor.epoch == epoch { now.position } else { 0 };
        let after = TrainState {
            steps: now.steps + 1,
            samples: now.samples + rows,
            epochs: progress.epochs_after,
            position: position + rows,
            cursor: Cursor { epoch, ..source.cursor },
            loss_scale: now.loss_scale,
        };
        StepInfo {
            phase: self.phase_start.phase,
            batch,
            rows,
            progress,
            rate_factor: self.control.rate_factor(),
            scales_loss: self.scales_loss,
            after,
        }
    }
}
