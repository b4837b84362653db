//! Scaled dot-product attention with keyed dropout, a block of queries at a time.
//!
//! A block is scored only against the range of keys that it can see. The backward pass computes its weights again, so
//! memory follows the length and not its square.

mod operands;
mod row;

use tch::{Kind, Tensor};

use crate::autograd::Saved;
use crate::kernels::cpu::Cpu;
use crate::kernels::dropout::{Rate, dropout};
use crate::kernels::function::attach;
use crate::shim::try_for_each_in_parallel;
use epochflow_core::Result;

pub use operands::AttentionOptions;
use operands::{Heads, Rules, Shape, Visible};
use row::Row;

/// libtorch's fused kernels draw their own masks, so with dropout this spells the operators out.
fn reference([query, key, value]: [&Tensor; 3], options: &AttentionOptions) -> Result<Tensor> {
    let ((_, heads, queries, _), (_, key_heads, keys, _)) = (query.size4()?, key.size4()?);
    let drops = options.dropout.as_ref().filter(|_| query.numel() > 0 && keys > 0);
    let mut visible = options.visible.as_ref().map(Tensor::shallow_clone);
    if options.is_causal && (drops.is_some() || visible.is_some()) {
        let earlier = Tensor::f_ones([queries, keys], (Kind::Bool, query.device()))?.f_tril(0)?;
        visible =
            Some(visible.map_or(Ok(earlier.shallow_clone()), |visible| visible.f_logical_and(&earlier))?);
    }
    let Some((probability, rows)) = drops else {
        let is_causal = options.is_causal && visible.is_none();
        let is_grouped = key_heads < heads;
        return Ok(Tensor::f_scaled_dot_product_attention(
            query,
            key,
            value,
            visible,
            0.0,
            is_causal,
            options.scale,
            is_grouped,
        )?);
    };

    let grouped = |tensor: &Tensor| match heads / key_heads {
        1 => Ok(tensor.shallow_clone()),
        group => tensor.f_repeat_interleave_self_int(group, 1, heads),
    };
    let mut scores = query.f_mul_scalar(options.scale(query))?.f_matmul(&grouped(key)?.f_transpose(2, 3)?)?;
    if let Some(visible) = visible {
        scores = scores.f_masked_fill_(&visible.f_logical_not()?, f64::NEG_INFINITY)?;
    }
    // Only a mask can hide all keys from a query, whose weights must then be zero.
    let weights = match options.visible {
        Some(_) => scores.f_internal_safe_softmax(3, Kind::Float)?,
        None => scores.f_softmax(3, Kind::Float)?,
    };
    let of_heads = rows.iter().flat_map(|row| (0..heads as u64).map(|head| row.with(head)));
    let rngs = of_heads.flat_map(|head| (0..queries as u64).map(move |query| head.with(query).rng()));
    Ok(dropout(&weights, *probability, rngs.collect())?
        .f_to_kind(value.f_kind()?)?
        .f_matmul(&grouped(value)?)?)
}

/// PyTorch's `scaled_dot_product_attention`, of `[rows, heads, length, width]`. Keys and values may have fewer heads.
pub fn attention(inputs: [&Tensor; 3], options: AttentionOptions) -> Result<Tensor> {
    let shape = Cpu::taking(inputs).and_then(|cpu| Shape::new(cpu, inputs, &options));
    let Some(shape) = shape else { return reference(inputs, &options) };
    let saved = [Saved::new(inputs[0])?, Saved::new(inputs[1])?, Saved::new(inputs[2])?];
    let rules = Rules {
        visible: options.visible.as_ref().map(Visible::new).transpose()?,
        is_causal: options.is_causal,
        scale: options.scale(inputs[0]) as f32,
        dropout: options.dropout.clone().map(|(probability, keys)| (Rate::new(probability), keys)),
    };

    let operands = Heads::all(&saved)?;
    let mut output = shape.empty(shape.heads, shape.queries, shape.value_width)?;
    let len = output.len() / shape.rows;
    try_for_each_in_parallel(output.chunks_mut(len).enumerate().collect(), |(row, output)| {
        Row { shape, rules: &rules, operands: &operands, row }.forward(output)
    })?;
    attach(
        output.into_tensor(),
        inputs.map(Some),
        move |inputs| reference([&inputs[0], &inputs[1], &inputs[2]], &options),
        move |gradient, _| {
            let (operands, gradient) = (Heads::all(&saved)?, Heads::new(gradient)?);
            let mut results = [
                shape.empty(shape.heads, shape.queries, shape.width)?,
                shape.empty(shape.key_heads, shape.keys, shape.width)?,
                shape.empty(shape.key_heads, shape.keys, shape.value_width)?,
            ];
            let [query, key, value] = results.each_mut().map(|result| {
                let len = result.len() / shape.rows;
                result.chunks_mut(len)
            });
            try_for_each_in_parallel(
                query.zip(key).zip(value).enumerate().collect(),
                |(row, ((query, key), value))| {
                    Row { shape, rules: &rules, operands: &operands, row }
                        .backward(&gradient, [query, key, value])
                },
            )?;
            Ok(results.map(|result| Some(result.into_tensor())))
        },
    )
}
