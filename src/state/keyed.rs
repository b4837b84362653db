//! An operator's values by key, with a log that can undo the changes which training has not reached.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;

use super::operators::{Checkpointed, TimeUnit};
use super::saved_values::SavedValues;
use crate::Error;

type Time = (u64, u64);

/// One worker's part of an operator's state. It comes from [`Flow::state`](crate::operators::Flow::state), and its
/// clones share their values.
///
/// The worker `key % workers` owns a key, and Timely's `Exchange` routes by the same rule. A resume deals the keys
/// anew. Using another worker's key ends the run with an error, and so does a change at an earlier time than the last.
///
/// [`process_by_key`](crate::operators::ProcessByKey::process_by_key) keeps to both rules, and has an example.
#[doc(alias("ValueState", "state_dict"))]
pub struct KeyedState<V>(Arc<Shared<V>>);

struct Shared<V> {
    name: String,
    unit: TimeUnit,
    rank: u64,
    workers: u64,
    /// Whether checkpoints may be taken. If not, nothing needs to be undone.
    is_saved: bool,
    values: Mutex<Values<V>>,
}

/// Each key with the value that it had before a change.
type Changes<V> = Vec<(u64, Option<V>)>;

struct Values<V> {
    current: BTreeMap<u64, V>,
    /// The changes of the times that a resume would replay, in order. Credit bounds them.
    undo: VecDeque<(Time, Changes<V>)>,
    last_change: Time,
    settled: Time,
    /// The last checkpoint has taken all earlier changes.
    saved: Time,
}

impl<V> Clone for KeyedState<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V: Clone> KeyedState<V> {
    pub(crate) fn new(
        name: &str,
        unit: TimeUnit,
        rank: usize,
        workers: usize,
        is_saved: bool,
        own: Vec<(u64, V)>,
    ) -> Self {
        let values = Values {
            current: own.into_iter().collect(),
            undo: VecDeque::new(),
            last_change: (0, 0),
            settled: (0, 0),
            saved: (0, 0),
        };
        Self(Arc::new(Shared {
            name: name.to_owned(),
            unit,
            rank: rank as u64,
            workers: workers as u64,
            is_saved,
            values: Mutex::new(values),
        }))
    }

    /// Returns a copy of a key's value.
    pub fn get(&self, key: u64) -> Option<V> {
        self.check_owner(key);
        self.0.lock().current.get(&key).cloned()
    }

    /// Sets a key's value, and returns the one before. `time` is that of the rows which cause the change, and the
    /// operator must not have let go of it.
    pub fn insert(&self, time: (u64, u64), key: u64, value: V) -> Option<V> {
        self.change(time, key, |current| current.insert(key, value))
    }

    /// Removes a key, and returns its value. `time` is as for [`insert`](Self::insert).
    pub fn remove(&self, time: (u64, u64), key: u64) -> Option<V> {
        self.change(time, key, |current| current.remove(&key))
    }

    /// Returns this worker's keys in ascending order.
    pub fn keys(&self) -> Vec<u64> {
        self.0.lock().current.keys().copied().collect()
    }

    pub(crate) fn checkpointed(&self) -> Arc<dyn Checkpointed>
    where
        V: Serialize + 'static,
    {
        self.0.clone()
    }

    fn change(
        &self,
        time: Time,
        key: u64,
        change: impl FnOnce(&mut BTreeMap<u64, V>) -> Option<V>,
    ) -> Option<V> {
        self.check_owner(key);
        if !self.0.unit.may_change() {
            self.refuse("was made at another place in the dataflow than it is changed, so a resume would get it wrong; call flow.state where its operator is wired".to_owned());
        }
        let Values { current, undo, last_change, settled, saved } = &mut *self.0.lock();
        if time < *last_change {
            self.refuse(format!(
                "was changed at the time {time:?} after {last_change:?}; take up each time once the frontier has passed it"
            ));
        }
        if time < *saved {
            self.refuse(format!(
                "was changed at the time {time:?}, which a checkpoint has passed; hold each time's rows back until its changes are made"
            ));
        }
        *last_change = time;
        let before = change(current);
        if self.0.is_saved && time >= *settled {
            match undo.back_mut().filter(|(last, _)| *last == time) {
                Some((_, changes)) => changes.push((key, before.clone())),
                None => undo.push_back((time, vec![(key, before.clone())])),
            }
        }
        before
    }

    fn check_owner(&self, key: u64) {
        let Shared { rank, workers, .. } = *self.0;
        if key % workers != rank {
            self.refuse(format!(
                "was given the key {key} on worker {rank}, but worker {} owns it; use process_by_key, or exchange by the key",
                key % workers
            ));
        }
    }

    fn refuse(&self, problem: String) -> ! {
        Error::user(format!("the state {:?} {problem}", self.0.name)).raise()
    }
}

impl<V> Shared<V> {
    /// A refusal unwinds before it has changed anything, and must not hide behind a poisoned lock.
    fn lock(&self) -> MutexGuard<'_, Values<V>> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<V: Serialize> Checkpointed for Shared<V> {
    fn settle(&self, replayed: Time) {
        let mut values = self.lock();
        values.settled = replayed;
        values.undo.retain(|(time, _)| *time >= replayed);
    }

    fn save(&self) -> bincode::Result<SavedValues> {
        let values = &mut *self.lock();
        values.saved = values.settled;
        // The sort is stable, so each key keeps the value from before its first change.
        let changes = values.undo.iter().flat_map(|(_, changes)| changes);
        let mut earlier: Vec<_> = changes.map(|(key, value)| (*key, value.as_ref())).collect();
        earlier.sort_by_key(|(key, _)| *key);
        earlier.dedup_by_key(|(key, _)| *key);

        let mut earlier = earlier.into_iter().peekable();
        let mut current = values.current.iter().map(|(key, value)| (*key, Some(value))).peekable();
        let merged = std::iter::from_fn(|| {
            let key = [earlier.peek(), current.peek()].into_iter().flatten().map(|(key, _)| *key).min()?;
            let now = current.next_if(|(next, _)| *next == key);
            earlier.next_if(|(next, _)| *next == key).or(now)
        });
        SavedValues::encode(merged.filter_map(|(key, value)| Some((key, value?))))
    }
}
