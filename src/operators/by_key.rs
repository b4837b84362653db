//! Asks the workers that own some keys about a chunk's rows.
//!
//! Only the keys and the answers travel. The rows stay in their chunk and keep their place, so nothing that follows
//! depends on the workers. A chunk waits on its own worker, and the messages about it keep its time open.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use timely::ExchangeData;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange as ByRoute, Pipeline};
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Exchange, Operator};

use super::flow::Flow;
use super::offload::offload;
use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Sealed, Time};
use crate::data::SortKey;
use crate::panics::catch;
use crate::{Error, Result, Samples};

/// Sends each row's key to the worker that has the key's [state](Flow::state), and brings an answer back.
pub trait ProcessByKey<'scope>: Sealed {
    /// Has the worker that owns each row's key answer for that row, and returns each chunk with its rows' answers.
    ///
    /// `keys` gives each row's key, with any value that the owner needs of the row. `process` gets the time, the key and
    /// that value. It sees a time's rows once the time is complete, in an order that does not depend on the workers.
    ///
    /// ```
    /// use epochflow::operators::{Flow, ProcessByKey, SampleStream};
    /// use epochflow::prelude::*;
    /// use epochflow::timely::dataflow::operators::vec::Map;
    ///
    /// /// Trains at most 100 rows of each label, over the whole run.
    /// fn quota<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    ///     let counts = flow.state::<u32>("counts");
    ///     let ledger = flow.ledger();
    ///     let labels = |block: &Samples| Ok(block.hashes("label")?.into_iter().map(|key| (key, ())).collect());
    ///     let is_within = move |time, label, ()| {
    ///         let count = counts.get(label).unwrap_or(0) + 1;
    ///         counts.insert(time, label, count);
    ///         count <= 100
    ///     };
    ///     blocks.process_by_key(flow, labels, is_within).map(move |(block, keep)| {
    ///         let (kept, surplus) = block.split(&keep.into()).unwrap_or_else(|error| error.raise());
    ///         ledger.dropped(&surplus);
    ///         kept
    ///     })
    /// }
    /// # fn model(vars: &Vars) -> Result<impl Model + use<>> {
    /// #     let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
    /// #     Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("label", 1)? - &guess).square()))
    /// # }
    ///
    /// let trainer = Pipeline::read("pipelines/data/*.parquet").operator(quota).train(model, Sgd::new(0.1));
    /// assert_eq!(trainer.run(Cluster::workers(2))?.epochs[0].rows, 1000);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("keyBy", "mapGroupsWithState", "state_machine"))]
    fn process_by_key<V: ExchangeData, A: ExchangeData>(
        self,
        flow: &Flow<'scope>,
        keys: impl Fn(&Samples) -> Result<Vec<(u64, V)>> + Send + 'static,
        process: impl FnMut(Time, u64, V) -> A + 'static,
    ) -> StreamVec<'scope, Time, (Samples, Vec<A>)>;
}

impl<'scope> ProcessByKey<'scope> for SampleStream<'scope> {
    fn process_by_key<V: ExchangeData, A: ExchangeData>(
        self,
        flow: &Flow<'scope>,
        keys: impl Fn(&Samples) -> Result<Vec<(u64, V)>> + Send + 'static,
        mut process: impl FnMut(Time, u64, V) -> A + 'static,
    ) -> StreamVec<'scope, Time, (Samples, Vec<A>)> {
        let unit = flow.time_unit();
        let in_order = |requests: StreamVec<'scope, Time, Request<V>>| {
            requests.unary_frontier(Pipeline, "ProcessByKey", |_, _| {
                let mut stash = Stash::<Vec<Request<V>>>::new();
                move |(input, frontier), output| {
                    input.for_each(|message, requests| stash.at(&message).append(requests));
                    while let Some((time, mut requests)) = stash.pop_before(earliest(frontier)) {
                        requests.sort_by_key(|request| request.place);
                        let mut answer = |(key, value)| process(*time, key, value);
                        let replies = requests.into_iter().map(|request| {
                            request.reply(|rows| rows.into_iter().map(&mut answer).collect::<Vec<_>>())
                        });
                        unit.enter(|| output.session(&time).give_iterator(replies));
                    }
                }
            })
        };
        ask_owners(self, flow, "process_by_key", keys, in_order).map(Answered::into_rows)
    }
}

/// The rows of one chunk whose keys one worker owns.
#[derive(Serialize, Deserialize)]
pub(super) struct Request<V> {
    owner: u64,
    from: Address,
    /// The chunk's place among those of its time.
    place: (SortKey, u64),
    rows: Vec<(u64, V)>,
}

/// Where an answer goes.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Address {
    worker: u64,
    chunk: u64,
    /// The answer's index among the chunk's.
    answer: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply<A>(Address, A);

impl<V> Request<V> {
    pub(super) fn reply<A>(self, answer: impl FnOnce(Vec<(u64, V)>) -> A) -> Reply<A> {
        Reply(self.from, answer(self.rows))
    }

    pub(super) fn try_reply<A>(self, answer: impl FnOnce(Vec<(u64, V)>) -> Result<A>) -> Result<Reply<A>> {
        Ok(Reply(self.from, answer(self.rows)?))
    }
}

/// A chunk, with an answer from each worker that owns any of its keys.
pub(super) struct Answered<A> {
    pub(super) samples: Samples,
    pub(super) answers: Vec<A>,
    /// Each row's answer, and its index among the rows that went into that one.
    pub(super) places: Vec<(usize, usize)>,
}

impl<A> Answered<Vec<A>> {
    /// Puts answers that have an item for each row into the order of the rows.
    pub(super) fn into_rows(self) -> (Samples, Vec<A>) {
        let mut answers: Vec<_> = self.answers.into_iter().map(Vec::into_iter).collect();
        (self.samples, self.places.into_iter().filter_map(|(answer, _)| answers[answer].next()).collect())
    }
}

/// `keys` runs on a thread of its own. `serve` gets the requests on their owners, and must reply to each at its time.
pub(super) fn ask_owners<'scope, V: ExchangeData, A: ExchangeData>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    name: &'static str,
    keys: impl Fn(&Samples) -> Result<Vec<(u64, V)>> + Send + 'static,
    serve: impl FnOnce(StreamVec<'scope, Time, Request<V>>) -> StreamVec<'scope, Time, Reply<A>>,
) -> StreamVec<'scope, Time, Answered<A>> {
    let worker = flow.scope.index() as u64;
    let workers = flow.scope.peers() as u64;
    let manifest = flow.spec.plan.manifest.clone();
    let waiting = Arc::new(Mutex::new(BTreeMap::<u64, Answered<Option<A>>>::new()));
    let asking = waiting.clone();
    let mut chunk = 0;
    let requests = offload(stream, name, "keys", move |samples: Samples| {
        let Some(&first_id) = samples.ids().first() else { return Ok(Vec::new()) };
        let rows = catch(|| keys(&samples)).and_then(|rows| one_for_each(rows, &samples));
        let rows = rows
            .map_err(|error| manifest.locate(error).within(format!("{name}, epoch {}", samples.epoch())))?;
        chunk += 1;
        let mut requests = Vec::<Request<V>>::new();
        let mut answer_of = vec![None; workers as usize];
        let mut places = Vec::with_capacity(rows.len());
        for (key, value) in rows {
            let owner = key % workers;
            let answer = *answer_of[owner as usize].get_or_insert_with(|| {
                let from = Address { worker, chunk, answer: requests.len() };
                requests.push(Request { owner, from, place: (samples.sort_key, first_id), rows: Vec::new() });
                from.answer
            });
            places.push((answer, requests[answer].rows.len()));
            requests[answer].rows.push((key, value));
        }
        let answers = requests.iter().map(|_| None).collect();
        asking.lock().unwrap().insert(chunk, Answered { samples, answers, places });
        Ok(requests)
    });

    let replies = serve(requests.exchange(|request: &Request<V>| request.owner));
    replies.unary(ByRoute::new(|reply: &Reply<A>| reply.0.worker), "Answers", |_, _| {
        move |input, output| {
            input.for_each(|message, replies| {
                let mut waiting = waiting.lock().unwrap();
                for Reply(to, answer) in replies.drain(..) {
                    let answers =
                        &mut waiting.get_mut(&to.chunk).expect("a chunk waits for all its answers").answers;
                    answers[to.answer] = Some(answer);
                    if answers.iter().all(Option::is_some)
                        && let Some(Answered { samples, answers, places }) = waiting.remove(&to.chunk)
                    {
                        let answers = answers.into_iter().flatten().collect();
                        output.session(&message).give(Answered { samples, answers, places });
                    }
                }
            });
        }
    })
}

fn one_for_each<T>(keys: Vec<T>, samples: &Samples) -> Result<Vec<T>> {
    if keys.len() == samples.len() {
        return Ok(keys);
    }
    Err(Error::user(format!(
        "there are {} keys for {} samples; give one for each row",
        keys.len(),
        samples.len()
    )))
}
