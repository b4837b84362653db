//! One phase's callbacks, each under a name of its own.

use std::any::Any;

use super::callback::{Callback, Setup};
use super::run::Run;
use crate::Result;
use crate::panics::catch;
use crate::state::{Epoch, Evaluation, Step};
use crate::wording::counted;

/// One of the methods of [`Callback`], with its argument.
#[derive(Clone, Copy)]
pub(in crate::run) enum Hook<'a> {
    Start,
    Step(&'a Step),
    Evaluation(&'a Evaluation),
    Epoch(&'a Epoch),
    Checkpoint,
}

#[derive(Default)]
pub(in crate::run) struct CallbackList(Vec<Named>);

struct Named {
    name: String,
    callback: Box<dyn Callback>,
    /// This is true until a call has shown that the callback has only the default `on_step`.
    needs_steps: bool,
}

impl CallbackList {
    pub(in crate::run) fn add(&mut self, callback: impl Callback) {
        let name = callback.name();
        let mut names = [name.clone()].into_iter().chain((2..).map(|number| format!("{name} ({number})")));
        let name = names.find(|name| !self.names().contains(&&name[..])).expect("numbers do not run out");
        self.0.push(Named { name, callback: Box::new(callback), needs_steps: true });
    }

    /// Adds a callback in the place of any of the same type.
    pub(in crate::run) fn replace<C: Callback>(&mut self, callback: C) {
        self.0.retain(|known| !(&*known.callback as &dyn Any).is::<C>());
        self.add(callback);
    }

    pub(in crate::run) fn names(&self) -> Vec<&str> {
        self.0.iter().map(|named| &named.name[..]).collect()
    }

    pub(in crate::run) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether training must pause after every step for these callbacks.
    pub(in crate::run) fn needs_steps(&self) -> bool {
        self.0.iter().any(|named| named.needs_steps)
    }

    pub(in crate::run) fn check(&self, setup: &Setup) -> Result<()> {
        self.0.iter().try_for_each(|Named { name, callback, .. }| {
            catch(|| callback.check(setup)).map_err(|error| error.within(name))
        })
    }

    pub(in crate::run) fn call(&mut self, hook: Hook, run: &mut Run) -> Result<()> {
        for Named { name, callback, needs_steps } in &mut self.0 {
            run.caller.clone_from(name);
            let called = catch(|| match hook {
                Hook::Start => callback.on_start(run),
                Hook::Step(step) => callback.on_step(step, run),
                Hook::Evaluation(evaluation) => callback.on_evaluation(evaluation, run),
                Hook::Epoch(epoch) => callback.on_epoch(epoch, run),
                Hook::Checkpoint => callback.on_checkpoint(run),
            });
            called.map_err(|error| error.within(format!("{name}, after {}", counted(run.steps, "step"))))?;
            // The types must match, since a callback's own `on_step` may call the default one of another.
            if run.default_on_step.take() == Some((&**callback as &dyn Any).type_id()) {
                *needs_steps = false;
            }
        }
        Ok(())
    }
}
