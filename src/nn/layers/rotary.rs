//! Rotary position embeddings.

use tch::{Kind, Tensor};

use crate::nn::vars::Vars;
use crate::{Error, Result};

/// Turns queries or keys by angles that grow with their position. It has no parameters.
///
/// Element `i` of a head pairs with element `i + width / 2`, as in Hugging Face's Llama.
///
/// ```
/// use epochflow::nn::{Attention, Rotary};
/// use epochflow::prelude::*;
///
/// fn model(vars: &Vars) -> Result<impl Model + use<>> {
///     let rotary = Rotary::new(vars / "rotary", 28, 10_000.0)?;
///     let attention = Attention::new(vars / "attention", 0.1)?;
///     let output = Dense::new(vars / "output", 784, 10)?;
///     Ok(move |batch: &MicroBatch| {
///         // An image is a sequence of 28 lines, for one head.
///         let lines = batch.floats("image", 784)?.view([-1, 1, 28, 28]) / 255.0;
///         let turned = rotary.forward(&lines, None)?;
///         let mixed = attention.forward([&turned, &turned, &lines], None, batch)?;
///         Loss::cross_entropy(&output.forward(&mixed.flatten(1, 3))?, &batch.classes("label", 10)?)
///     })
/// }
/// # Pipeline::read("pipelines/data").batch(4).train(model, Sgd::new(0.01)).max_steps(1).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[doc(alias("RoPE", "RotaryEmbedding"))]
pub struct Rotary {
    name: String,
    /// The angle of each pair at position 1.
    frequencies: Tensor,
}

impl Rotary {
    /// Creates a layer for heads of an even `width`. `base` is usually 10,000.
    pub fn new(vars: Vars, width: i64, base: f64) -> Result<Self> {
        let name = vars.name();
        if width < 2 || width % 2 != 0 || base.is_nan() || base <= 0.0 {
            return Err(Error::settings(format!(
                "layer {name:?} has a width of {width} and a base of {base}; choose an even width, and a base above 0"
            )));
        }
        let frequencies: Vec<_> =
            (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64) as f32).collect();
        Ok(Self { name, frequencies: Tensor::f_from_slice(&frequencies)?.f_to_device(vars.device())? })
    }

    /// Turns `[rows, heads, length, width]`. `positions` is `[rows, length]`, and by default counts from 0.
    pub fn forward(&self, input: &Tensor, positions: Option<&Tensor>) -> Result<Tensor> {
        let shape = input.size();
        let width = 2 * self.frequencies.numel() as i64;
        let fits = |rows, length| positions.is_none_or(|positions| positions.size() == [rows, length]);
        let length = match shape[..] {
            [rows, _, length, own] if own == width && fits(rows, length) => length,
            _ => {
                return Err(Error::user(format!(
                    "layer {:?} takes [rows, heads, length, {width}] and positions of [rows, length], and got {shape:?} and {:?}",
                    self.name,
                    positions.map(Tensor::size).unwrap_or_default()
                )));
            }
        };
        let positions = match positions {
            Some(positions) => positions.f_to_kind(Kind::Float)?.f_unsqueeze(1)?,
            None => Tensor::f_arange(length, (Kind::Float, input.device()))?,
        };
        let angles = positions.f_unsqueeze(-1)?.f_mul(&self.frequencies)?;
        let [cos, sin] = [angles.f_cos()?, angles.f_sin()?];
        let [first, second] = [input.f_narrow(3, 0, width / 2)?, input.f_narrow(3, width / 2, width / 2)?];
        let turned = [
            first.f_mul(&cos)?.f_sub(&second.f_mul(&sin)?)?,
            second.f_mul(&cos)?.f_add(&first.f_mul(&sin)?)?,
        ];
        Ok(Tensor::f_cat(&turned, 3)?.f_to_kind(input.f_kind()?)?)
    }
}
