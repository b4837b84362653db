//! Low-rank adapters (LoRA) on a graph's matrix products.

use tch::Tensor;

use super::graph::{Argument, Graph, Node};
use crate::nn::vars::{Init, LoraNames, Vars};
use crate::{Error, Result};

/// The settings of low-rank adapters, for [`Exported::lora`](crate::nn::Exported::lora).
///
/// ```
/// use epochflow::nn::LoraConfig;
///
/// let attention = LoraConfig::new(8).alpha(32.0).target_modules(["q_proj", "v_proj"]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraConfig {
    rank: i64,
    alpha: f64,
    pub(super) targets: Vec<String>,
}

impl LoraConfig {
    /// Adapts all linear layers, with an alpha of twice the rank.
    pub fn new(rank: i64) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new() }
    }

    /// Has the adapters count `alpha / rank` times.
    #[doc(alias = "lora_alpha")]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts only the linear layers whose names end in one of these, such as `q_proj`. With none, it adapts all.
    pub fn target_modules(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: names.into_iter().map(Into::into).collect(), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { rank, alpha, .. } = *self;
        if rank < 1 || !(alpha.is_finite() && alpha > 0.0) {
            return Err(Error::settings(format!(
                "LoRA has the rank {rank} and an alpha of {alpha}; choose both above 0"
            )));
        }
        Ok(())
    }
}

/// Where a node that is a linear layer has its arguments.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub(super) input: usize,
    pub(super) weight: usize,
    /// Whether the weight is `[inputs, outputs]`, as in GPT-2's `Conv1D`.
    pub(super) is_transposed: bool,
}

impl Product {
    pub(super) fn of(node: &Node) -> Option<Self> {
        match (node.operator_name()?, &node.arguments[..]) {
            ("aten::linear", [_, _, _]) => Some(Self { input: 0, weight: 1, is_transposed: false }),
            ("aten::addmm", [_, _, _, _, None]) => Some(Self { input: 1, weight: 2, is_transposed: true }),
            _ => None,
        }
    }
}

impl Graph {
    /// Returns an entry for each use of an input: whether it is transposed if it is a linear layer's weight there,
    /// and otherwise `None`.
    pub(super) fn uses_of(&self, input: usize) -> Vec<Option<bool>> {
        let wanted = self.inputs[input].slots();
        let reads = |argument: &Argument| argument.slots().iter().any(|slot| wanted.contains(slot));
        let mut uses: Vec<_> = self.outputs.iter().filter(|output| reads(output)).map(|_| None).collect();
        for node in &self.nodes {
            for (at, _) in
                node.arguments.iter().enumerate().filter(|(_, one)| one.as_ref().is_some_and(reads))
            {
                uses.push(
                    Product::of(node)
                        .filter(|product| product.weight == at)
                        .map(|product| product.is_transposed),
                );
            }
        }
        uses
    }
}

/// Adds `scale · up · down · input` to a layer's output. The layer's own weight then needs no gradient.
#[derive(Debug)]
pub(super) struct Adapter {
    down: Tensor,
    up: Tensor,
    scale: f64,
}

impl Adapter {
    /// Declares an adapter for the parameter `weight`, with PEFT's initial values. It starts by changing nothing.
    pub(super) fn new(
        vars: &Vars,
        weight: &str,
        shape: (i64, i64),
        is_transposed: bool,
        &LoraConfig { rank, alpha, .. }: &LoraConfig,
    ) -> Self {
        let (outputs, inputs) = if is_transposed { (shape.1, shape.0) } else { shape };
        let (layer, last) = vars.locate(weight);
        let [down, up] = ["lora_A", "lora_B"].map(|name| &layer / name);
        let scale = alpha / rank as f64;
        vars.declared.borrow_mut().lora.push(LoraNames {
            weight: layer.path().path(last),
            down: down.path().path(last),
            up: up.path().path(last),
            scale,
            is_transposed,
        });
        Self {
            down: down.parameter(last, &[rank, inputs], Init::Uniform((inputs as f64).sqrt().recip())),
            up: up.parameter(last, &[outputs, rank], Init::Constant(0.0)),
            scale,
        }
    }

    pub(super) fn add_to(&self, output: &Tensor, input: &Tensor) -> Result<Tensor> {
        let narrow = input.f_linear::<Tensor>(&self.down, None)?.f_mul_scalar(self.scale)?;
        Ok(output.f_add(&narrow.f_linear::<Tensor>(&self.up, None)?)?)
    }
}
