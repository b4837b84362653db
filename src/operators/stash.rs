//! Input that waits for its timestamp to be complete.

use std::collections::BTreeMap;

use timely::dataflow::operators::{Capability, InputCapability};
use timely::progress::frontier::MutableAntichain;

use super::Time;

/// Later than any time in use.
pub(super) const END: Time = (u64::MAX, u64::MAX);

/// The earliest time that may still arrive, or [`END`].
pub(super) fn earliest(frontier: &MutableAntichain<Time>) -> Time {
    frontier.frontier().first().copied().unwrap_or(END)
}

pub(super) fn time_of(message: &InputCapability<Time>) -> Time {
    *message.least().expect("an operator emits at its input's time")
}

/// A value for each timestamp, with the right to send at that time on output 0.
pub(super) struct Stash<V>(BTreeMap<Time, (Capability<Time>, V)>);

impl<V: Default> Stash<V> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn at(&mut self, message: &InputCapability<Time>) -> &mut V {
        let time = time_of(message);
        &mut self.0.entry(time).or_insert_with(|| (message.delayed(&time, 0), V::default())).1
    }

    /// The earliest entry, if `complete` says that it is.
    pub(super) fn pop_if(
        &mut self,
        complete: impl FnOnce(Time, &V) -> bool,
    ) -> Option<(Capability<Time>, V)> {
        let first = self.0.first_entry()?;
        complete(*first.key(), &first.get().1).then(|| first.remove())
    }
}
