//! The summed cross-entropy, of given logits or of an output layer's. Both make their gradients in the forward pass.

use tch::{Device, Kind, Reduction, Tensor};

use super::cpu::{Cpu, dispatch};
use super::function::{attach, wanted};
use super::linear::{Weight, fits};
use super::product::product;
use super::rows::{column_sums, float_tensor};
use super::softmax::softmax;
use super::vector::Vector;
use crate::autocast::widened;
use crate::matrix::{Matrix, Write};
use crate::memory::{Floats, FloatsMut};
use crate::shim::for_each_in_parallel;
use epochflow_core::Result;

/// The logits that an output layer makes at once, unless that leaves fewer than `FEWEST_ROWS`.
const CHUNK_FLOATS: usize = 1 << 20;
/// Each chunk reads the weight twice and adds to its gradient, which fewer rows would not pay for.
const FEWEST_ROWS: usize = 256;

fn reference(logits: &Tensor, classes: &Tensor) -> Result<Tensor> {
    Ok(widened(logits)?.f_cross_entropy_loss::<Tensor>(classes, None, Reduction::Sum, i64::MIN, 0.0)?)
}

/// Returns the classes if there is a valid one for each row. For any others the reference has the error.
fn checked_classes(classes: &Tensor, rows: &Tensor, count: i64) -> Option<Vec<i64>> {
    let fits = matches!(rows.size()[..], [rows, _] if classes.size() == [rows])
        && classes.f_kind().ok()? == Kind::Int64
        && classes.device() == Device::Cpu;
    let classes = fits.then(|| Vec::<i64>::try_from(classes).ok())??;
    classes.iter().all(|class| (0..count).contains(class)).then_some(classes)
}

/// PyTorch's `cross_entropy` with the reduction `sum`, and no class that is ignored.
pub fn cross_entropy_sum(logits: &Tensor, classes: &Tensor) -> Result<Tensor> {
    let checked = Cpu::taking([logits])
        .and_then(|cpu| Some((cpu, checked_classes(classes, logits, *logits.size().last()?)?)));
    let Some((cpu, checked)) = checked else { return reference(logits, classes) };
    let mut gradient = FloatsMut::empty(&logits.size())?;
    gradient.copy_from_slice(&Floats::of(logits)?);
    let sum = into_gradient(cpu, &mut gradient, &checked);
    let classes = classes.shallow_clone();
    attach_gradients(sum, [Some(logits)], [Some(gradient.into_tensor())], move |inputs| {
        reference(&inputs[0], &classes)
    })
}

/// The same for the logits `linear(input, weight, bias)`, of which only a chunk of rows exists at a time.
pub fn linear_cross_entropy_sum(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    classes: &Tensor,
) -> Result<Tensor> {
    let cpu = Cpu::taking([input, weight].into_iter().chain(bias)).filter(|_| fits(input, weight, bias));
    let Some((cpu, checked)) =
        cpu.and_then(|cpu| Some((cpu, checked_classes(classes, input, weight.size()[0])?)))
    else {
        return reference(&input.f_linear(weight, bias)?, classes);
    };
    let inputs = [Some(input), Some(weight), bias];
    let wanted = wanted(inputs);
    let mut d_input = wanted[0].then(|| FloatsMut::empty(&input.size())).transpose()?;
    let mut d_weight = wanted[1].then(|| FloatsMut::empty(&weight.size())).transpose()?;
    let (values, weight, bias) =
        (Floats::of(input)?, Weight::new(weight)?, bias.map(Floats::of).transpose()?);
    let weight = weight.matrix();
    let [count, width] = weight.shape;
    let mut d_bias = vec![0.0; if wanted[2] { count } else { 0 }];

    let height = checked.len().div_ceil(checked.len().div_ceil((CHUNK_FLOATS / count).max(FEWEST_ROWS)));
    let mut chunk = FloatsMut::scratch(height * count)?;
    let mut sum = 0.0;
    for (at, (rows, classes)) in values.chunks(height * width).zip(checked.chunks(height)).enumerate() {
        let logits = &mut chunk[..classes.len() * count];
        let x = Matrix::new(rows, width);
        product(cpu, x, weight.transposed(), logits, bias.as_deref().map_or(Write::Set, Write::Bias))?;
        sum += into_gradient(cpu, logits, classes);
        let dy = Matrix::new(logits, count);
        if let Some(d_input) = &mut d_input {
            product(cpu, dy, weight, &mut d_input[at * height * width..][..rows.len()], Write::Set)?;
        }
        if let Some(d_weight) = &mut d_weight {
            product(cpu, dy.transposed(), x, d_weight, if at == 0 { Write::Set } else { Write::Add })?;
        }
        if wanted[2] {
            d_bias.iter_mut().zip(column_sums(cpu, logits, count)).for_each(|(total, sum)| *total += sum);
        }
    }
    let [d_input, d_weight] = [d_input, d_weight].map(|gradient| gradient.map(FloatsMut::into_tensor));
    let gradients = [d_input, d_weight, wanted[2].then(|| float_tensor(&d_bias)).transpose()?];
    let classes = classes.shallow_clone();
    attach_gradients(sum, inputs, gradients, move |inputs| {
        reference(&inputs[0].f_linear(&inputs[1], inputs.get(2))?, &classes)
    })
}

/// Returns a scalar whose gradients are known.
fn attach_gradients<const N: usize>(
    value: f64,
    inputs: [Option<&Tensor>; N],
    gradients: [Option<Tensor>; N],
    reference: impl Fn(&[Tensor]) -> Result<Tensor> + Send + 'static,
) -> Result<Tensor> {
    attach(
        Tensor::f_scalar_tensor(value, (Kind::Float, Device::Cpu))?,
        inputs,
        reference,
        move |factor, _| {
            let mut scaled = [const { None }; N];
            for (scaled, gradient) in scaled.iter_mut().zip(&gradients) {
                *scaled = gradient.as_ref().map(|gradient| gradient.f_mul(factor)).transpose()?;
            }
            Ok(scaled)
        },
    )
}

/// Replaces logits by the gradient of their summed cross-entropy, and returns that sum.
fn into_gradient(cpu: Cpu, logits: &mut [f32], classes: &[i64]) -> f64 {
    const ROWS: usize = 32;

    #[inline(always)]
    fn rows<V: Vector>(logits: &mut [f32], classes: &[i64]) -> f64 {
        let mut total = 0.0;
        for (row, &class) in logits.chunks_mut(logits.len() / classes.len()).zip(classes) {
            let own = row[class as usize];
            let (highest, sum) = softmax::<V>(row, 1.0);
            total += f64::from(highest - own + sum.ln());
            row[class as usize] -= 1.0;
        }
        total
    }

    let mut sums = vec![0.0; classes.len().div_ceil(ROWS)];
    let chunks =
        logits.chunks_mut(logits.len() / classes.len() * ROWS).zip(classes.chunks(ROWS)).zip(&mut sums);
    for_each_in_parallel(chunks.collect(), |((logits, classes), sum)| {
        *sum = dispatch!(cpu, rows::<V>(logits, classes))
    });
    sums.iter().sum()
}
