//! Matches a recipe's patterns with a model's tensors.

use std::sync::Arc;

use super::optimizer::Optimizer;
use super::recipe::{Recipe, Rule};
use super::stages::{Stage, StageKind};
use crate::nn::{BatchNormModes, Weights, name_matches};
use crate::{Error, Result};

/// The names that PyTorch gives to the buffers of a BatchNorm layer.
const BATCH_NORM_BUFFERS: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];

/// The name of the averaged weights, among the optimizer's state and in the logs.
pub(crate) const EMA: &str = "ema";

/// The name of what the master weights have and the weights lack, when updates are rounded.
pub(crate) const RESIDUAL: &str = "wire_residual";

/// What a recipe does with each tensor of a model.
pub(crate) struct Assignment {
    /// Each parameter's group.
    pub(crate) groups: Vec<usize>,
    /// Each parameter's optimizer, or `None` if it is frozen.
    pub(crate) optimizers: Vec<Option<Arc<dyn Optimizer>>>,
    /// The decay of each parameter's average, if it has one.
    pub(crate) ema: Vec<Option<f64>>,
    /// Whether each parameter has a [`RESIDUAL`].
    residuals: Vec<bool>,
    /// Each stage, with whether it covers each parameter.
    pub(crate) stages: Vec<(Stage, Vec<bool>)>,
    /// The first group that trains a parameter. Its rate is the one in the logs.
    pub(crate) logged_group: usize,
    pub(crate) batch_norm_modes: Arc<BatchNormModes>,
}

impl Assignment {
    /// Returns the name and the initial value of each entry of a parameter's state. Any average and then any residual
    /// come last.
    pub(crate) fn state(&self, parameter: usize) -> Vec<(&'static str, f32)> {
        let own = self.optimizers[parameter].iter().flat_map(|optimizer| optimizer.state());
        let residual = self.residuals[parameter].then_some((RESIDUAL, 0.0));
        own.chain(self.ema[parameter].map(|_| (EMA, 0.0))).chain(residual).collect()
    }

    /// Gives a residual to those of the first `dense` parameters that train. For a table it would take too much memory.
    pub(crate) fn keep_residuals(&mut self, dense: usize) {
        (0..dense).for_each(|at| self.residuals[at] = self.optimizers[at].is_some());
    }

    /// Whether a parameter's optimizer or a stage needs it whole.
    pub(crate) fn is_whole(&self, parameter: usize) -> bool {
        let has_stage = self
            .stages
            .iter()
            .any(|(stage, covers)| stage.kind != StageKind::MicroBatch && covers[parameter]);
        self.optimizers[parameter]
            .as_ref()
            .is_some_and(|optimizer| has_stage || optimizer.as_parameter_optimizer().is_some())
    }
}

impl Recipe {
    pub(crate) fn assign(&self, weights: &Weights) -> Result<Assignment> {
        let names: Vec<_> = weights.parameters().iter().map(|one| one.name.as_str()).collect();
        let of_stages = self.stages.iter().map(|stage| &stage.pattern);
        let mut patterns =
            self.groups.iter().map(|group| &group.pattern).chain(&self.no_decay).chain(of_stages);
        if let Some(pattern) =
            patterns.find(|pattern| !names.iter().any(|name| weights.matches(pattern, name)))
        {
            let some = &names[..names.len().min(4)];
            return Err(Error::settings(format!(
                "no parameter matches {pattern:?}; their names are like {some:?}"
            )));
        }
        let groups = self.groups_of(weights);
        let without_decay: Vec<_> = (0..self.groups.len())
            .map(|group| self.optimizer(group)?.without_weight_decay().map(Arc::from))
            .collect();
        let optimizer = |(name, &group): (&&str, &usize)| {
            let is_named = || self.groups[1..].iter().any(|group| weights.matches(&group.pattern, name));
            let Some(optimizer) = self.optimizer(group).filter(|_| !weights.is_lora_base(name) || is_named())
            else {
                return Ok(None);
            };
            if !self.no_decay.iter().any(|pattern| weights.matches(pattern, name)) {
                return Ok(Some(optimizer.clone()));
            }
            without_decay[group].clone().map(Some).ok_or_else(|| {
                Error::settings(format!(
                    "no_decay names {name:?}, but {optimizer:?} cannot turn its decay off; implement Optimizer::without_weight_decay"
                ))
            })
        };
        let optimizers: Vec<_> = names.iter().zip(&groups).map(optimizer).collect::<Result<_>>()?;
        let is_taken = |name: &str| name == RESIDUAL || (name == EMA && self.ema.is_some());
        if let Some((name, _)) =
            optimizers.iter().flatten().flat_map(|one| one.state()).find(|(name, _)| is_taken(name))
        {
            return Err(Error::user(format!(
                "the run has a state of its own called {name:?}; give the optimizer's another name"
            )));
        }
        let mut ema = Vec::new();
        for (parameter, optimizer) in weights.parameters().iter().zip(&optimizers) {
            ema.push(self.ema.filter(|_| optimizer.is_some() && parameter.table.is_none()));
            let Some(whole) = optimizer.as_ref().and_then(|optimizer| optimizer.as_parameter_optimizer())
            else {
                continue;
            };
            if parameter.table.is_some() {
                return Err(Error::settings(format!(
                    "{whole:?} needs whole parameters, and the table {:?} has sparse gradients; give it to another \
                     optimizer with Recipe::group, or make it with Embedding::dense",
                    parameter.name
                )));
            }
            whole.check_parameter(&parameter.name, &parameter.shape)?;
        }
        let stages = self.stages.iter().cloned().chain(self.log_norms.into_iter().flat_map(Stage::norms));
        let with_parameters = |stage: Stage| {
            let covers = names.iter().map(|name| weights.matches(&stage.pattern, name)).collect();
            (stage, covers)
        };
        Ok(Assignment {
            stages: stages.map(with_parameters).collect(),
            residuals: vec![false; optimizers.len()],
            optimizers,
            ema,
            logged_group: self.logged_group(&groups),
            batch_norm_modes: Arc::new(self.batch_norm_modes(weights)?),
            groups,
        })
    }

    /// Returns the rate that the logged group's schedule starts from. `main` replaces the main optimizer's.
    pub(crate) fn base_rate(&self, main: Option<f64>, weights: &Weights) -> f64 {
        let group = self.logged_group(&self.groups_of(weights));
        main.filter(|_| group == 0)
            .unwrap_or_else(|| self.optimizer(group).expect("it trains").learning_rate())
    }

    fn groups_of(&self, weights: &Weights) -> Vec<usize> {
        let group = |name: &str| {
            let last = self.groups.iter().rposition(|group| weights.matches(&group.pattern, name));
            last.filter(|&at| !matches!(self.groups[at].rule, Rule::Unfreeze)).unwrap_or(0)
        };
        weights.parameters().iter().map(|parameter| group(&parameter.name)).collect()
    }

    fn logged_group(&self, groups: &[usize]) -> usize {
        groups.iter().copied().filter(|&group| self.optimizer(group).is_some()).min().unwrap_or(0)
    }

    fn batch_norm_modes(&self, weights: &Weights) -> Result<BatchNormModes> {
        let mut modes = BatchNormModes::default();
        let mut is_used: Vec<_> = self.batch_norm.iter().map(|(pattern, _)| pattern == "*").collect();
        for (index, name) in weights.buffer_names().enumerate() {
            let (layer, buffer) = name.rsplit_once('.').unwrap_or(("", name));
            let mut chosen = None;
            for ((pattern, mode), is_used) in self.batch_norm.iter().zip(&mut is_used) {
                if BATCH_NORM_BUFFERS.contains(&buffer)
                    && (name_matches(pattern, layer) || name_matches(pattern, name))
                {
                    *is_used = true;
                    chosen = Some((index, *mode));
                }
            }
            modes.buffers.extend(chosen);
        }
        if let Some(((pattern, _), _)) = self.batch_norm.iter().zip(is_used).find(|(_, is_used)| !is_used) {
            return Err(Error::settings(format!(
                "no BatchNorm layer matches {pattern:?}; name a layer that has a running_mean, or give \"*\""
            )));
        }
        modes.others = self.batch_norm.iter().rfind(|(pattern, _)| pattern == "*").map(|(_, mode)| *mode);
        Ok(modes)
    }
}
