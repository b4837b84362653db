//! Joins a kernel to autograd.

use tch::Tensor;

use crate::autograd::{Saved, attach_differentiable_backward, is_grad_enabled, recorded_backward};
use epochflow_core::Result;

/// Makes `output` a function of `inputs`, of which only the last ones may be absent.
///
/// `backward` gets the output's gradient, and whether each input wants one. For a second derivative, autograd runs
/// and records `reference` in its place.
pub(super) fn attach<const N: usize>(
    output: Tensor,
    inputs: [Option<&Tensor>; N],
    reference: impl Fn(&[Tensor]) -> Result<Tensor> + Send + 'static,
    backward: impl Fn(&Tensor, [bool; N]) -> Result<[Option<Tensor>; N]> + Send + 'static,
) -> Result<Tensor> {
    let wanted = wanted(inputs);
    if !wanted.contains(&true) {
        return Ok(output);
    }
    let inputs: Vec<_> = inputs.into_iter().flatten().collect();
    let recorded: Vec<_> = inputs.iter().map(|input| Saved::with_history(input)).collect();
    attach_differentiable_backward(output, &inputs, move |gradient| {
        if !is_grad_enabled() {
            return Ok(backward(gradient, wanted)?.into());
        }
        // The gradient may depend on the inputs too, but not on these aliases.
        let aliases = recorded.iter().map(|input| Ok(input.get()?.f_alias()?)).collect::<Result<Vec<_>>>()?;
        let total = reference(&aliases)?.f_mul(gradient)?.f_sum(None)?;
        let differentiable: Vec<_> = aliases.iter().filter(|alias| alias.requires_grad()).collect();
        let mut gradients = recorded_backward(&total, &differentiable)?.into_iter();
        Ok(aliases
            .iter()
            .map(|alias| if alias.requires_grad() { gradients.next().flatten() } else { None })
            .collect())
    })
}

/// Returns whether each input will want a gradient.
pub(super) fn wanted<const N: usize>(inputs: [Option<&Tensor>; N]) -> [bool; N] {
    inputs.map(|input| input.is_some_and(Tensor::requires_grad) && is_grad_enabled())
}
