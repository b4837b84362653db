//! Input that waits for its timestamp to be complete.

use std::collections::BTreeMap;

use timely::dataflow::operators::{Capability, InputCapability};
use timely::progress::frontier::MutableAntichain;

use super::stream::Time;

/// This time is later than any time in use.
pub(super) const END: Time = (u64::MAX, u64::MAX);

/// Returns the earliest time that may still arrive, or [`END`].
pub(super) fn earliest(frontier: &MutableAntichain<Time>) -> Time {
    frontier.frontier().first().copied().unwrap_or(END)
}

pub(super) fn time_of(message: &InputCapability<Time>) -> Time {
    *message.least().expect("an operator emits at its input's time")
}

/// A value for each timestamp, with a capability to send at that time on output 0.
pub(super) struct Stash<V>(BTreeMap<Time, (Capability<Time>, V)>);

impl<V: Default> Stash<V> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn at(&mut self, message: &InputCapability<Time>) -> &mut V {
        let time = time_of(message);
        &mut self.0.entry(time).or_insert_with(|| (message.delayed(&time, 0), V::default())).1
    }

    /// Returns the value at the time of `capability`, which the stash keeps unless it has one.
    pub(super) fn at_capability(&mut self, capability: Capability<Time>) -> &mut V {
        &mut self.0.entry(*capability.time()).or_insert_with(|| (capability, V::default())).1
    }

    /// Takes out the earliest entry, if it is before `open`.
    pub(super) fn pop_before(&mut self, open: Time) -> Option<(Capability<Time>, V)> {
        let first = self.0.first_entry()?;
        (*first.key() < open).then(|| first.remove())
    }
}
