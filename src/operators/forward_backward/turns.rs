//! One attempt at a step on one worker: which of its micro-batches runs next.
//!
//! One runs at a time, until it finishes or waits for a global sum. So a worker keeps to its
//! threads, and without global sums to the activations of one micro-batch. The last to stop running
//! holds a round with the other workers. The round in which all are done brings their summaries.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Sender, bounded};
use serde::{Deserialize, Serialize};

use super::Summary;
use super::engine::{Engine, Task};
use super::rounds::{Call, answer};
use crate::nn::{Counts, MicroBatch, Peers, Replica, SumTag};
use crate::operators::census::Run;
use crate::operators::{Agenda, Purpose};
use crate::panics::catch;
use crate::{Error, Result};

/// What a worker brings to a round.
#[derive(Serialize, Deserialize)]
pub(super) struct Word {
    /// By rank.
    calls: BTreeMap<usize, Call>,
    /// Once its micro-batches are done.
    summary: Option<Summary>,
}

impl Word {
    pub(super) fn summaries(words: &[Self]) -> Vec<&Summary> {
        words.iter().flat_map(|word| &word.summary).collect()
    }

    fn trimmed(&self) -> Option<Self> {
        let summary = self.summary.as_ref()?.trimmed()?;
        Some(Self { calls: self.calls.clone(), summary: Some(summary) })
    }
}

pub(super) struct Attempt {
    engine: Arc<Engine>,
    micro_batches: usize,
    /// The audit counts the rows of that one only.
    is_first: bool,
    agenda: Option<Agenda>,
    turns: Mutex<Turns>,
    over: Sender<Arc<Vec<Word>>>,
}

struct Turns {
    summary: Summary,
    unstarted: VecDeque<Run>,
    /// The latest of each micro-batch that has started.
    calls: BTreeMap<usize, Call>,
    asking: BTreeMap<usize, Sender<Call>>,
    answered: VecDeque<(usize, Call)>,
}

impl Attempt {
    /// Returns every worker's last word. The first micro-batch runs on this thread, with `replica`.
    pub(super) fn run(
        engine: &Arc<Engine>,
        task: &Task,
        is_first: bool,
        replica: &mut Replica,
    ) -> Result<Arc<Vec<Word>>> {
        let (over, words) = bounded(1);
        let turns = Turns {
            summary: task.summary.clone(),
            unstarted: task.own.iter().cloned().collect(),
            calls: BTreeMap::new(),
            asking: BTreeMap::new(),
            answered: VecDeque::new(),
        };
        let attempt = Arc::new(Self {
            engine: engine.clone(),
            micro_batches: task.holders.len(),
            is_first,
            agenda: task.agenda,
            turns: Mutex::new(turns),
            over,
        });
        attempt.work(replica)?;
        attempt.pass_on()?;
        engine.process.wait_for(&words)
    }

    /// Runs micro-batches until none is unstarted.
    fn work(self: &Arc<Self>, replica: &mut Replica) -> Result<()> {
        let next = || self.turns.lock().unwrap().unstarted.pop_front();
        while let Some(run) = next() {
            catch(|| self.run_one(replica, run)).map_err(|error| self.locate(error))?;
        }
        Ok(())
    }

    fn run_one(self: &Arc<Self>, replica: &mut Replica, Run { rank, samples, .. }: Run) -> Result<()> {
        let (engine, (control, rows, loss_scale)) = (&self.engine, {
            let summary = &self.turns.lock().unwrap().summary;
            (summary.control, summary.rows, summary.loss_scale())
        });
        engine.activity.begin();
        engine.factory.seed_libtorch(control.step(), rank);
        let batch = MicroBatch::new(samples, control.step(), rows, Arc::new(Others(self.clone(), rank)));
        let outcome = match (&engine.updater, &engine.purpose) {
            (Some(updater), _) => replica.train(&batch, loss_scale.unwrap_or(1.0), |parameter, gradient| {
                updater.lock().unwrap().add(rank, parameter, gradient)
            }),
            (None, Purpose::Predict { keys }) => replica.apply(&batch, Some(keys)),
            (None, _) => replica.apply(&batch, None),
        }?;
        if self.is_first {
            engine.ledger.trained(control.after.cursor.epoch, &batch);
        }
        let Turns { summary, calls, .. } = &mut *self.turns.lock().unwrap();
        if batch.is_training() {
            summary.suspects.extend(batch.suspect());
            summary
                .buffers
                .extend((rank == 0).then(|| replica.changed_buffers()).transpose()?.into_iter().flatten());
        }
        summary.heads.push((rank, outcome.heads));
        summary.observations.extend(outcome.observation.map(|one| (rank, one)));
        calls.insert(rank, Call::Done);
        engine.activity.end();
        Ok(())
    }

    fn locate(&self, error: Error) -> Error {
        let (control, worker) = (
            self.turns.lock().unwrap_or_else(std::sync::PoisonError::into_inner).summary.control,
            self.engine.placement.worker,
        );
        self.engine.manifest.locate(error).within(match self.engine.purpose {
            Purpose::Train => format!(
                "the model, step {} (epoch {}), worker {worker}",
                control.step(),
                control.after.cursor.epoch
            ),
            _ => format!("the model, held-out batch {}, worker {worker}", control.step()),
        })
    }

    /// The calling thread's micro-batch has stopped running, so another may.
    fn pass_on(self: &Arc<Self>) -> Result<()> {
        let mut turns = self.turns.lock().unwrap();
        if !turns.unstarted.is_empty() {
            let (own, after) = (self.clone(), self.clone());
            self.engine.on_spare_lane(move |replica| own.work(replica), move || after.pass_on());
            return Ok(());
        }
        while turns.answered.is_empty() {
            let words = self.engine.group.all_gather_with(self.word(&turns), Word::trimmed)?;
            let calls: BTreeMap<_, _> = words.iter().flat_map(|word| &word.calls).collect();
            // The model might hide the error of its call.
            let answer = answer(&calls.into_values().collect::<Vec<_>>()).inspect_err(|error| {
                self.engine
                    .process
                    .fail(error.clone().within(format!("the model, step {}", turns.summary.control.step())));
            });
            let Some((answer, ranks)) = answer? else {
                // The first thread is gone only if the run has failed.
                let _ = self.over.send(words);
                return Ok(());
            };
            if let (Call::Sum(SumTag { backward: true, .. }, _), Some(updater)) =
                (&answer, &self.engine.updater)
            {
                updater.lock().unwrap().note_backward_sum();
            }
            turns.answered = ranks
                .into_iter()
                .filter(|rank| turns.asking.contains_key(rank))
                .map(|rank| (rank, answer.clone()))
                .collect();
        }
        let (rank, answer) = turns.answered.pop_front().expect("there is an answer");
        let _ = turns.asking.remove(&rank).expect("an answer has a question").send(answer);
        Ok(())
    }

    /// A worker that is done cannot know which round is the last, so it brings a copy of its summary to each.
    fn word(&self, turns: &Turns) -> Word {
        let summary = turns.asking.is_empty().then(|| {
            let mut summary = turns.summary.clone();
            summary.used = self
                .engine
                .updater
                .as_ref()
                .map(|updater| updater.lock().unwrap().used.clone())
                .unwrap_or_default();
            if let Some(agenda) = self.agenda {
                (summary.control.meets, summary.control.interrupted) =
                    (agenda.is_due(&summary.control.after), crate::cluster::signals::interrupted());
            }
            summary
        });
        Word { calls: turns.calls.clone(), summary }
    }
}

/// For the micro-batch of this rank.
struct Others(Arc<Attempt>, usize);

impl Others {
    fn call(&self, call: Call) -> Result<Call> {
        if self.is_alone() {
            return Ok(call);
        }
        let (Self(attempt, rank), (reply, answer)) = (self, bounded(1));
        attempt.engine.activity.end();
        {
            let mut turns = attempt.turns.lock().unwrap();
            turns.calls.insert(*rank, call);
            turns.asking.insert(*rank, reply);
        }
        attempt.pass_on()?;
        attempt.engine.process.wait_for(&answer).inspect(|_| attempt.engine.activity.begin())
    }
}

impl Peers for Others {
    fn sum(&self, tag: SumTag, values: Vec<f64>) -> Result<Vec<f64>> {
        let Call::Sum(_, total) = self.call(Call::Sum(tag, values))? else {
            unreachable!("a sum answers a sum")
        };
        Ok(total)
    }

    fn is_alone(&self) -> bool {
        self.0.micro_batches == 1
    }

    fn count(&self, counts: Counts) -> Result<Counts> {
        let Call::Counts(totals) = self.call(Call::Counts(counts))? else {
            unreachable!("counts answer counts")
        };
        Ok(totals)
    }
}
