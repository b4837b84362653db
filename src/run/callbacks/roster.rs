//! One phase's callbacks, each under a name of its own.

use std::any::Any;

use super::{Callback, Run, Setup};
use crate::Result;
use crate::panics::catch;
use crate::wording::counted;

#[derive(Default)]
pub(in crate::run) struct Roster(Vec<(String, Box<dyn Callback>)>);

impl Roster {
    pub(in crate::run) fn add(&mut self, callback: impl Callback) {
        let name = callback.name();
        let mut names = [name.clone()].into_iter().chain((2..).map(|number| format!("{name} ({number})")));
        let free = names.find(|name| !self.names().contains(&&name[..])).expect("numbers do not run out");
        self.0.push((free, Box::new(callback)));
    }

    /// Takes the place of any of the same type.
    pub(in crate::run) fn replace<C: Callback>(&mut self, callback: C) {
        self.0.retain(|(_, known)| !(&**known as &dyn Any).is::<C>());
        self.add(callback);
    }

    pub(in crate::run) fn names(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| &name[..]).collect()
    }

    pub(in crate::run) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(in crate::run) fn check(&self, setup: &Setup) -> Result<()> {
        self.0.iter().try_for_each(|(name, callback)| {
            catch(|| callback.check(setup)).map_err(|error| error.within(name))
        })
    }

    pub(in crate::run) fn call(
        &mut self,
        run: &mut Run,
        mut hook: impl FnMut(&mut dyn Callback, &mut Run) -> Result<()>,
    ) -> Result<()> {
        self.0.iter_mut().try_for_each(|(name, callback)| {
            run.caller.clone_from(name);
            catch(|| hook(&mut **callback, run))
                .map_err(|error| error.within(format!("{name}, after {}", counted(run.steps, "step"))))
        })
    }
}
