//! Parameter groups, each with its optimizer and schedule, stages on gradients, clipping, and how BatchNorm trains.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::checks::{check_fraction, check_learning_rate, check_positive};
use super::optimizer::Optimizer;
use super::schedule::{Constant, Progress, Schedule};
use super::stages::{ParameterTensor, Stage, StageContext, StageKind};
use crate::nn::BatchNormMode;
use crate::{Error, Result};

/// An optimizer with its schedule, parameter groups and gradient clipping. An optimizer alone converts to a
/// recipe.
///
/// Parameters are named in full or by patterns such as `encoder.*`, and a tied one by either name. Where several groups match a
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
///     .no_decay("*.bias").no_decay("*.norm.weight")
///     .clip_norm(1.0);
/// ```
#[derive(Clone, Debug)]
#[doc(alias("param_groups", "configure_optimizers"))]
pub struct Recipe {
    /// The first is the main group, which has every parameter that no other group matches.
    pub(super) groups: Vec<Group>,
    /// The patterns of the parameters that have no weight decay.
    pub(super) no_decay: Vec<String>,
    pub(super) batch_norm: Vec<(String, BatchNormMode)>,
    pub(super) stages: Vec<Stage>,
    pub(crate) log_norms: Option<u64>,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) skip_non_finite: bool,
    pub(crate) ema: Option<f64>,
}

#[derive(Clone, Debug)]
pub(super) struct Group {
    pub(super) pattern: String,
    pub(super) rule: Rule,
}

#[derive(Clone, Debug)]
pub(super) enum Rule {
    Train(Arc<dyn Optimizer>, Arc<dyn Schedule>),
    Freeze,
    /// The parameters go back to the main group.
    Unfreeze,
}

impl Group {
    fn trains(&self) -> Option<(&Arc<dyn Optimizer>, &dyn Schedule)> {
        if let Rule::Train(optimizer, schedule) = &self.rule { Some((optimizer, &**schedule)) } else { None }
    }
}

impl Recipe {
    /// Creates a recipe that uses `optimizer` for every parameter, at a constant rate.
    pub fn new(optimizer: impl Optimizer) -> Self {
        Self {
            groups: Vec::new(),
            no_decay: Vec::new(),
            batch_norm: Vec::new(),
            stages: Vec::new(),
            log_norms: None,
            clip_norm: None,
            skip_non_finite: false,
            ema: None,
        }
        .group("*", optimizer, Constant)
    }

    /// Sets the schedule of the main optimizer.
    #[doc(alias = "lr_scheduler")]
    pub fn schedule(mut self, schedule: impl Schedule) -> Self {
        self.groups[0].rule = Rule::Train(self.main().clone(), Arc::new(schedule));
        self
    }

    /// Gives some parameters another optimizer and schedule. `--lr` changes only the main optimizer's rate.
    #[doc(alias = "add_param_group")]
    pub fn group(mut self, parameters: &str, optimizer: impl Optimizer, schedule: impl Schedule) -> Self {
        self.groups.push(Group {
            pattern: parameters.to_owned(),
            rule: Rule::Train(Arc::new(optimizer), Arc::new(schedule)),
        });
        self
    }

    /// Leaves some parameters as they are, and computes no gradient for them. BatchNorm's running statistics
    /// still change, unless [`batch_norm`](Self::batch_norm) freezes them too.
    #[doc(alias("requires_grad", "trainable"))]
    pub fn freeze(mut self, parameters: &str) -> Self {
        self.groups.push(Group { pattern: parameters.to_owned(), rule: Rule::Freeze });
        self
    }

    /// Gives some parameters back to the main optimizer, as in `freeze("*").unfreeze("head.*")`.
    pub fn unfreeze(mut self, parameters: &str) -> Self {
        self.groups.push(Group { pattern: parameters.to_owned(), rule: Rule::Unfreeze });
        self
    }

    /// Turns weight decay off for some parameters. They keep their group's rate and schedule.
    pub fn no_decay(mut self, parameters: &str) -> Self {
        self.no_decay.push(parameters.to_owned());
        self
    }

    /// Chooses the statistics that the BatchNorm layers of a name or a pattern train with. The last call that
    /// matches a layer decides, and only `*` matches one that has no running statistics.
    ///
    /// It holds for [`BatchNorm`](crate::nn::BatchNorm) and for [`Exported`](crate::nn::Exported) models, which are
    /// otherwise global, and for `tch::nn` and TorchScript, which are otherwise local.
    #[doc(alias("SyncBatchNorm", "freeze_bn"))]
    pub fn batch_norm(mut self, layers: &str, mode: BatchNormMode) -> Self {
        self.batch_norm.push((layers.to_owned(), mode));
        self
    }

    /// Adds a stage that gets all gradients of each micro-batch, before they are summed. They are that micro-batch's
    /// share of the batch's gradient, so they are already divided by the batch's count.
    ///
    /// The model then depends on how a batch is cut, so set [`micro_batches`](crate::Trainer::micro_batches). No
    /// gradient leaves until the backward pass is over.
    #[doc(alias("per_sample_gradient", "register_comm_hook"))]
    pub fn micro_batch_stage(
        mut self,
        name: &str,
        stage: impl Fn(&mut [ParameterTensor], &mut StageContext) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let name = name.to_owned();
        let function = Arc::new(stage);
        self.stages.push(Stage {
            kind: StageKind::MicroBatch,
            name,
            pattern: "*".to_owned(),
            interval: 1,
            function,
        });
        self
    }

    /// Adds a stage that gets the whole batch's gradient of each of some parameters, before any clipping.
    ///
    /// Stages of one kind run in the order in which they were added, and leave out parameters that have no gradient.
    /// They may run on any worker, and more than once for a step, so they must keep nothing between calls.
    ///
    /// ```
    /// use epochflow::prelude::*;
    ///
    /// let recipe = Recipe::new(Sgd::new(0.1))
    ///     .gradient_stage("noise", "*", |gradient, _| {
    ///         gradient.values += gradient.values.randn_like() * 0.01;
    ///         Ok(())
    ///     })
    ///     .after_update("max norm", "*.weight", |weights, _| {
    ///         weights.values = weights.values.renorm(2.0, 0, 3.0);
    ///         Ok(())
    ///     });
    /// ```
    #[doc(alias("register_hook", "on_before_optimizer_step", "gradient_transformers"))]
    pub fn gradient_stage(
        mut self,
        name: &str,
        parameters: &str,
        stage: impl Fn(&mut ParameterTensor, &mut StageContext) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.stages.push(Stage::on_each(StageKind::Summed, name, parameters, stage));
        self
    }

    /// Adds a stage that gets the new weights of each of some parameters, after each update and before any
    /// [average](Self::ema). The rules are those of [`gradient_stage`](Self::gradient_stage).
    #[doc(alias("constraint", "register_step_post_hook", "weight_clipping"))]
    pub fn after_update(
        mut self,
        name: &str,
        parameters: &str,
        stage: impl Fn(&mut ParameterTensor, &mut StageContext) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.stages.push(Stage::on_each(StageKind::AfterUpdate, name, parameters, stage));
        self
    }

    /// Logs `gradient_norm/NAME` and `weight_norm/NAME` of each parameter every so many steps, after the other stages.
    /// It changes no weight. A sparse table has only the first.
    #[doc(alias("track_grad_norm", "watch"))]
    pub fn log_norms(self, steps: u64) -> Self {
        Self { log_norms: Some(steps), ..self }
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

    /// Also keeps an exponential moving average of the weights, as PyTorch's `AveragedModel` does: the first update
    /// sets it, and each later one keeps `decay` of it.
    ///
    /// A trainer [evaluates](crate::reports::Evaluation::ema) it beside the model, and saves it as `ema.safetensors`.
    /// Buffers and sparse [`Embedding`](crate::nn::Embedding) tables are not averaged, and keep the model's values.
    #[doc(alias("AveragedModel", "polyak", "swa_utils"))]
    pub fn ema(self, decay: f64) -> Self {
        Self { ema: Some(decay), ..self }
    }

    fn main(&self) -> &Arc<dyn Optimizer> {
        self.optimizer(0).expect("the first group is never frozen")
    }

    pub(crate) fn uses_base_rate(&self) -> bool {
        self.groups[0].trains().is_some_and(|(_, schedule)| schedule.uses_base_rate())
    }

    pub(super) fn optimizer(&self, group: usize) -> Option<&Arc<dyn Optimizer>> {
        self.groups[group].trains().map(|(optimizer, _)| optimizer)
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (optimizer, schedule) in self.groups.iter().flat_map(Group::trains) {
            check_learning_rate(optimizer.learning_rate()).and(optimizer.check()).and(schedule.check())?;
        }
        let mut names = BTreeSet::new();
        if let Some(stage) = self.stages.iter().find(|stage| !names.insert(&stage.name)) {
            return Err(Error::settings(format!(
                "two stages are called {:?}; give each its own name",
                stage.name
            )));
        }
        self.log_norms.map_or(Ok(()), |steps| check_positive("--log-norms", steps as f64))?;
        self.ema.map_or(Ok(()), |decay| check_fraction("the decay of the average", decay))?;
        self.clip_norm.map_or(Ok(()), |norm| check_positive("the norm to clip to", norm))
    }

    /// Returns each group's learning rate. `main` replaces the main optimizer's base rate.
    pub(crate) fn rates(&self, main: Option<f64>, progress: &Progress) -> Result<Vec<f64>> {
        let rate = |(at, group): (usize, &Group)| {
            let Some((optimizer, schedule)) = group.trains() else { return Ok(0.0) };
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
            Rule::Train(optimizer, schedule) => format!("{optimizer:?} with {schedule:?} for {pattern:?}"),
            Rule::Freeze => format!("{pattern:?} frozen"),
            Rule::Unfreeze => format!("{pattern:?} unfrozen"),
        });
        let no_decay = self.no_decay.iter().map(|pattern| format!("no decay for {pattern:?}"));
        let batch_norm =
            self.batch_norm.iter().map(|(pattern, mode)| format!("{mode:?} BatchNorm for {pattern:?}"));
        let clipping = self.clip_norm.map(|norm| format!("clipped to {norm}"));
        let skipping = self.skip_non_finite.then(|| "skipping what is not finite".to_owned());
        groups
            .chain(no_decay)
            .chain(batch_norm)
            .chain(self.stages.iter().map(|stage| format!("{stage:?}")))
            .chain(clipping)
            .chain(skipping)
            .chain(self.ema.map(|decay| format!("averaged with a decay of {decay}")))
            .collect::<Vec<_>>()
            .join(", ")
    }
}

impl<O: Optimizer> From<O> for Recipe {
    fn from(optimizer: O) -> Self {
        Self::new(optimizer)
    }
}
