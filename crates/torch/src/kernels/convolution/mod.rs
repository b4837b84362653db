//! The convolution over images whose channels are last in memory, by whichever kernel suits its operands.

mod direct;
mod groups;
mod shape;
mod sparse;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod winograd;

use tch::Tensor;

use super::cpu::Cpu;
use super::function::attach;
use super::rows::{column_sums, float_tensor};
use super::window::{CHANNELS_LAST, Window};
use crate::autograd::Saved;
use crate::memory::Floats;
use epochflow_core::Result;
use shape::Shape;
use sparse::SparseGradient;
use winograd::Winograd;

fn reference(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
    groups: i64,
) -> Result<Tensor> {
    let channels_last = input.f_permute(CHANNELS_LAST)?.f_contiguous()?.f_permute([0, 3, 1, 2])?;
    Ok(channels_last.f_conv2d(weight, bias, window.stride, window.padding, window.dilation, groups)?)
}

/// PyTorch's `conv2d` of `[rows, channels, height, width]`. In memory the channels of its result are last.
pub fn conv2d(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    window: Window,
    groups: i64,
) -> Result<Tensor> {
    // oneDNN divides a convolution among threads, which ours does not.
    let cpu = Cpu::taking([input, weight].into_iter().chain(bias))
        .filter(|_| groups == 1 && tch::get_num_threads() == 1);
    let shape = cpu
        .and_then(|cpu| Shape::new(cpu, [input, weight], bias, window))
        .filter(|&shape| shape.direct_pays() || Winograd::new(shape).is_some());
    let Some(shape) = shape else { return reference(input, weight, bias, window, groups) };
    let saved =
        [Saved::new(&input.f_detach()?.f_permute(CHANNELS_LAST)?.f_contiguous()?)?, Saved::new(weight)?];
    let images = saved[0].floats()?;
    let kernels = saved[1].floats()?;
    let shift = bias.map(Floats::of).transpose()?;
    let output = match Winograd::new(shape) {
        Some(winograd) => winograd.forward(&images, &kernels, shift.as_deref()),
        None => shape.forward(&images, &kernels, shift.as_deref()),
    };
    attach(
        output?.into_tensor(),
        [Some(input), Some(weight), bias],
        move |inputs| reference(&inputs[0], &inputs[1], inputs.get(2), window, groups),
        move |gradient, wanted| {
            let gradient = Floats::of(&gradient.f_permute(CHANNELS_LAST)?)?;
            let kernel = BackwardKernel::new(shape, &gradient)?;
            let d_input = wanted[0].then(|| kernel.input_gradient(&gradient, &saved[1].floats()?));
            let d_weight = wanted[1].then(|| kernel.weight_gradient(&gradient, &saved[0].floats()?));
            let d_bias = wanted[2].then(|| float_tensor(&column_sums(shape.cpu, &gradient, shape.outputs)));
            Ok([d_input.transpose()?, d_weight.transpose()?, d_bias.transpose()?])
        },
    )
}

enum BackwardKernel {
    Winograd(Winograd),
    Sparse(SparseGradient),
    Direct(Shape),
}

impl BackwardKernel {
    fn new(shape: Shape, gradient: &[f32]) -> Result<Self> {
        Ok(match Winograd::new(shape) {
            Some(winograd) => Self::Winograd(winograd),
            None => SparseGradient::new(shape, gradient)?.map_or(Self::Direct(shape), Self::Sparse),
        })
    }

    fn input_gradient(&self, gradient: &[f32], weight: &[f32]) -> Result<Tensor> {
        match self {
            Self::Winograd(winograd) => winograd.input_gradient(gradient, weight),
            Self::Sparse(sparse) => sparse.input_gradient(weight),
            Self::Direct(shape) => shape.input_gradient(gradient, weight),
        }
    }

    fn weight_gradient(&self, gradient: &[f32], input: &[f32]) -> Result<Tensor> {
        match self {
            Self::Winograd(winograd) => winograd.weight_gradient(gradient, input),
            Self::Sparse(sparse) => sparse.weight_gradient(input),
            Self::Direct(shape) => shape.weight_gradient(gradient, input),
        }
    }
}
