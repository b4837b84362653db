//! Parameter groups, each with its optimizer and schedule, and gradient clipping.

use std::sync::Arc;

use super::checks::{check_learning_rate, check_positive};
use super::optimizer::Optimizer;
use super::schedule::{Constant, Progress, Schedule};
use crate::nn::name_matches;
use crate::{Error, Result};

/// An optimizer with its schedule, parameter groups and gradient clipping. An optimizer alone converts to a
/// recipe.
///
/// Parameters are named in full or by patterns such as `encoder.*`. Where several groups match a
/// parameter, it belongs to the one added last. A pattern that matches nothing is an error.
///
/// ```
/// use epochflow::optim::schedule::{Constant, Decay, Length};
/// use epochflow::optim::{Adam, Recipe, Sgd};
///
/// let recipe = Recipe::new(Adam::adamw(1e-3, 0.01))
///     .schedule(Decay::cosine(Length::Epochs(10.0)))
///     .group("head.*", Sgd::new(0.1), Constant)
///     .freeze("encoder.0.*")
///     .clip_norm(1.0);
/// ```
#[derive(Clone, Debug)]
#[doc(alias("param_groups", "configure_optimizers"))]
pub struct Recipe {
    /// The first is the main group, which has every parameter that no other group matches.
    groups: Vec<Group>,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) skip_non_finite: bool,
}

#[derive(Clone, Debug)]
struct Group {
    pattern: String,
    /// The optimizer and its schedule, or `None` if the group is frozen.
    rule: Option<(Arc<dyn Optimizer>, Arc<dyn Schedule>)>,
}

impl Recipe {
    /// Creates a recipe that uses `optimizer` for every parameter, at a constant rate.
    pub fn new(optimizer: impl Optimizer) -> Self {
        Self { groups: Vec::new(), clip_norm: None, skip_non_finite: false }.group("*", optimizer, Constant)
    }

    /// Sets the schedule of the main optimizer.
    #[doc(alias = "lr_scheduler")]
    pub fn schedule(mut self, schedule: impl Schedule) -> Self {
        self.groups[0].rule = Some((self.main().clone(), Arc::new(schedule)));
        self
    }

    /// Gives some parameters another optimizer and schedule. `--lr` changes only the main optimizer's rate.
    #[doc(alias = "add_param_group")]
    pub fn group(mut self, parameters: &str, optimizer: impl Optimizer, schedule: impl Schedule) -> Self {
        self.groups.push(Group {
            pattern: parameters.to_owned(),
            rule: Some((Arc::new(optimizer), Arc::new(schedule))),
        });
        self
    }

    /// Leaves some parameters as they are, and computes no gradient for them. Buffers still change.
    #[doc(alias("requires_grad", "trainable"))]
    pub fn freeze(mut self, parameters: &str) -> Self {
        self.groups.push(Group { pattern: parameters.to_owned(), rule: None });
        self
    }

    /// Scales the whole batch's gradient down to this norm, as `torch.nn.utils.clip_grad_norm_`
    /// does. It costs a round trip in each step.
    #[doc(alias("clip_grad_norm_", "global_clipnorm", "max_grad_norm"))]
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// Skips a step whose loss or gradient is not finite, instead of ending the run. The audit
    /// counts its rows as dropped. It costs the same round trip as clipping.
    pub fn skip_non_finite(self) -> Self {
        Self { skip_non_finite: true, ..self }
    }

    pub(crate) fn main(&self) -> &Arc<dyn Optimizer> {
        self.optimizer(0).expect("the first group is never frozen")
    }

    pub(crate) fn uses_base_rate(&self) -> bool {
        self.groups[0].rule.as_ref().is_some_and(|(_, schedule)| schedule.uses_base_rate())
    }

    pub(crate) fn optimizer(&self, group: usize) -> Option<&Arc<dyn Optimizer>> {
        self.groups[group].rule.as_ref().map(|(optimizer, _)| optimizer)
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (optimizer, schedule) in self.groups.iter().flat_map(|group| &group.rule) {
            check_learning_rate(optimizer.learning_rate()).and(optimizer.check()).and(schedule.check())?;
        }
        self.clip_norm.map_or(Ok(()), |norm| check_positive("the norm to clip to", norm))
    }

    /// Returns the index of each parameter's group.
    pub(crate) fn assign(&self, names: &[&str]) -> Result<Vec<usize>> {
        if let Some(Group { pattern, .. }) =
            self.groups.iter().find(|group| !names.iter().any(|name| name_matches(&group.pattern, name)))
        {
            let some = &names[..names.len().min(4)];
            return Err(Error::settings(format!(
                "no parameter matches {pattern:?}; their names are like {some:?}"
            )));
        }
        let group = |name: &&str| {
            self.groups.iter().rposition(|group| name_matches(&group.pattern, name)).unwrap_or(0)
        };
        Ok(names.iter().map(group).collect())
    }

    /// Returns each group's learning rate. `main` replaces the main optimizer's base rate.
    pub(crate) fn rates(&self, main: Option<f64>, progress: &Progress) -> Result<Vec<f64>> {
        let rate = |(at, group): (usize, &Group)| {
            let Some((optimizer, schedule)) = &group.rule else { return Ok(0.0) };
            let base = match main {
                Some(base) if at == 0 => base,
                _ => optimizer.learning_rate(),
            };
            let rate = schedule.rate(base, progress);
            check_learning_rate(rate).map(|()| rate).map_err(|error| error.within("the schedule"))
        };
        self.groups.iter().enumerate().map(rate).collect()
    }

    /// Returns the text that the run records, and compares between processes.
    pub(crate) fn describe(&self) -> String {
        let groups = self.groups.iter().map(|Group { pattern, rule }| match rule {
            Some((optimizer, schedule)) => format!("{optimizer:?} with {schedule:?} for {pattern:?}"),
            None => format!("{pattern:?} frozen"),
        });
        let clipping = self.clip_norm.map(|norm| format!("clipped to {norm}"));
        let skipping = self.skip_non_finite.then(|| "skipping what is not finite".to_owned());
        groups.chain(clipping).chain(skipping).collect::<Vec<_>>().join(", ")
    }
}

impl<O: Optimizer> From<O> for Recipe {
    fn from(optimizer: O) -> Self {
        Self::new(optimizer)
    }
}
