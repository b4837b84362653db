//! The fully connected layer, with its bias and its activation.

use tch::Tensor;

use super::activation::{Activation, SavedActivation, activate};
use super::cpu::Cpu;
use super::deferred;
use super::function::attach;
use super::prefetch::Lines;
use super::product::{product, product_prefetching};
use super::rows::{column_sums, float_tensor};
use crate::autograd::Saved;
use crate::matrix::{Matrix, Write};
use crate::memory::{Floats, FloatsMut};
use crate::shim::identity;
use epochflow_core::Result;

fn reference(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    activation: Option<Activation>,
) -> Result<Tensor> {
    activate(input.f_linear(weight, bias)?, activation)
}

/// PyTorch's `linear`, followed by an activation.
pub fn linear(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    activation: Option<Activation>,
) -> Result<Tensor> {
    let Some(cpu) =
        Cpu::taking([input, weight].into_iter().chain(bias)).filter(|_| fits(input, weight, bias))
    else {
        return reference(input, weight, bias, activation);
    };
    let pass = ForwardPass {
        cpu,
        input: Saved::new(&input.f_contiguous()?)?,
        shape: input.size(),
        weight: Saved::new(weight)?,
        parameter: identity(weight),
        activation: None,
    };
    let (outputs, inputs) = weight.size2()?;
    let room = SavedActivation::room(activation, input.numel() / inputs as usize * outputs as usize)?;
    let output = pass.output(bias, room.as_deref().map(Lines::of_slice).unwrap_or_default())?;
    let (output, pass) = match activation {
        Some(activation) => {
            let (output, saved) = SavedActivation::activate(cpu, output, activation, room)?;
            (output, ForwardPass { activation: Some(saved), ..pass })
        }
        None => (output.into_tensor(), pass),
    };
    attach(
        output,
        [Some(input), Some(weight), bias],
        move |inputs| reference(&inputs[0], &inputs[1], inputs.get(2), activation),
        move |gradient, wanted| pass.backward(gradient, wanted),
    )
}

/// Whether the shapes are those of a linear layer. For any others the reference has the error.
pub(super) fn fits(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> bool {
    matches!(weight.size()[..], [outputs, inputs]
        if input.size().last() == Some(&inputs) && bias.is_none_or(|bias| bias.size() == [outputs]))
}

/// A weight of `[outputs, inputs]`, which GPT-2 stores transposed.
pub(super) struct Weight {
    values: Floats,
    inputs: usize,
    is_transposed: bool,
}

impl Weight {
    pub(super) fn new(weight: &Tensor) -> Result<Self> {
        let is_transposed = !weight.is_contiguous();
        let values = if is_transposed { Floats::of(&weight.f_tr()?)? } else { Floats::of(weight)? };
        Ok(Self { values, inputs: weight.size2()?.1 as usize, is_transposed })
    }

    pub(super) fn matrix(&self) -> Matrix<'_> {
        match self.is_transposed {
            true => Matrix::new(&self.values, self.values.len() / self.inputs).transposed(),
            false => Matrix::new(&self.values, self.inputs),
        }
    }
}

struct ForwardPass {
    cpu: Cpu,
    input: Saved,
    shape: Vec<i64>,
    weight: Saved,
    parameter: usize,
    activation: Option<SavedActivation>,
}

impl ForwardPass {
    /// It may fetch the `next` lines meanwhile.
    fn output(&self, bias: Option<&Tensor>, next: Lines) -> Result<FloatsMut> {
        let weight = Weight::new(self.weight.get()?)?;
        let weight = weight.matrix();
        let mut shape = self.shape.clone();
        *shape.last_mut().expect("it fits") = weight.rows() as i64;
        let mut output = FloatsMut::empty(&shape)?;
        let bias = bias.map(Floats::of).transpose()?;
        let write = bias.as_deref().map_or(Write::Set, Write::Bias);
        product_prefetching(
            self.cpu,
            Matrix::new(&self.input.floats()?, weight.columns()),
            weight.transposed(),
            &mut output,
            write,
            next,
        )?;
        Ok(output)
    }

    fn backward(&self, gradient: &Tensor, wanted: [bool; 3]) -> Result<[Option<Tensor>; 3]> {
        let cpu = self.cpu;
        let weight = Weight::new(self.weight.get()?)?;
        let [outputs, inputs] = weight.matrix().shape;
        let (gradient, sums) = match &self.activation {
            Some(activation) => activation
                .backward(cpu, gradient)
                .map(|(gradient, sums)| (Floats::new(gradient), Some(sums)))?,
            None => (Floats::of(gradient), None),
        };
        let gradient = gradient?;
        let multiply = |left: Matrix, right: Matrix, shape: &[i64]| -> Result<Tensor> {
            let mut result = FloatsMut::empty(shape)?;
            product(cpu, left, right, &mut result, Write::Set)?;
            Ok(result.into_tensor())
        };
        let mut results = [None, None, None];
        if wanted[2] {
            results[2] = Some(float_tensor(&sums.unwrap_or_else(|| column_sums(cpu, &gradient, outputs)))?);
        }
        let dy = Matrix::new(&gradient, outputs);
        if wanted[0] {
            results[0] = Some(multiply(dy, weight.matrix(), &self.shape)?);
        }
        if !wanted[1] {
            return Ok(results);
        }
        let input = self.input.floats()?;
        let x = Matrix::new(&input, inputs);
        if weight.is_transposed {
            results[1] = Some(multiply(x.transposed(), dy, &[inputs as i64, outputs as i64])?.f_tr()?);
        } else if deferred::is_wanted(self.parameter, [dy.rows(), outputs, inputs]) {
            // The next micro-batch may overwrite a buffer or a workspace.
            let input = Floats::new(self.input.get()?.f_mul_scalar(1)?)?;
            deferred::defer(self.parameter, cpu, gradient, input, [outputs, inputs]);
        } else {
            results[1] = Some(multiply(dy.transposed(), x, &[outputs as i64, inputs as i64])?);
        }
        Ok(results)
    }
}
