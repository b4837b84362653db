//! The warnings that a process's models and stages raise while they run.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::error::print_warning;

/// Shows one warning of each topic. Topics come from the program and not from its rows, so they are few.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<State>);

#[derive(Default)]
struct State {
    topics: BTreeSet<String>,
    /// The warnings that wait to be taken. They are printed at once if nothing takes them.
    held: Option<Vec<String>>,
}

impl Warnings {
    /// Raises a warning, unless the same has been raised before.
    pub(crate) fn raise(&self, warning: String) {
        self.raise_once(&warning, || warning.clone());
    }

    pub(crate) fn raise_once(&self, topic: &str, warning: impl FnOnce() -> String) {
        let State { topics, held } = &mut *self.0.lock().unwrap();
        if topics.insert(topic.to_owned()) {
            match held {
                Some(held) => held.push(warning()),
                None => print_warning(&warning()),
            }
        }
    }

    /// Keeps later warnings for [`take`](Self::take), instead of printing them.
    pub(crate) fn hold(&self) {
        self.0.lock().unwrap().held.get_or_insert_default();
    }

    pub(crate) fn take(&self) -> Vec<String> {
        self.0.lock().unwrap().held.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
