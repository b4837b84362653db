//! Scaled dot-product attention, with dropout that follows the samples.

use tch::{Kind, Tensor};

use super::dropout::Dropout;
use crate::device::{AttentionOptions, attention};
use crate::nn::micro_batch::MicroBatch;
use crate::nn::vars::Vars;
use crate::order::Key;
use crate::{Error, Result};

/// `softmax(q · kᵀ / √width) · v`, as PyTorch's `scaled_dot_product_attention`. It has no parameters.
///
/// Whether a weight is dropped depends on the sample, the head and the two positions. So neither the padding nor the
/// other rows of a micro-batch change a sample's result.
///
/// ```
/// use epochflow::nn::Attention;
/// use epochflow::prelude::*;
///
/// /// `qkv` is `[rows, length, 3 * width]`.
/// fn within_documents(attention: &Attention, qkv: &Tensor, heads: i64, batch: &MicroBatch) -> Result<Tensor> {
///     let parts = qkv.unflatten(2, [3, heads, -1]).permute([2, 0, 3, 1, 4]).unbind(0);
///     let documents = batch.packed()?.document_ids;
///     Ok(attention.forward([&parts[0], &parts[1], &parts[2]], Some(&documents), batch)?.transpose(1, 2).flatten(2, 3))
/// }
/// ```
#[derive(Debug)]
#[doc(alias("scaled_dot_product_attention", "sdpa", "MultiheadAttention", "gqa"))]
pub struct Attention {
    name: String,
    dropout: Dropout,
    is_causal: bool,
}

impl Attention {
    /// Creates a layer that drops attention weights with the probability `dropout`.
    pub fn new(vars: Vars, dropout: f64) -> Result<Self> {
        Ok(Self { name: vars.name(), dropout: Dropout::new(vars, dropout)?, is_causal: false })
    }

    /// Lets each position see only itself and those before it.
    pub fn causal(self) -> Self {
        Self { is_causal: true, ..self }
    }

    /// Takes queries, keys and values of `[rows, heads, length, width]`, and returns a value for each query. Keys and
    /// values may have another length, and fewer heads, each of which serves a group of neighbouring query heads. The
    /// result's layout in memory varies, so use `reshape` on it, and not `view`.
    ///
    /// `mask` is `[rows, length]`. A `Bool` one, as from [`Samples::padded`](crate::Samples::padded), is true for the
    /// keys that may be seen. With whole numbers, such as [`document_ids`](crate::data::Packed::document_ids), a position
    /// sees those that have its own number.
    pub fn forward(
        &self,
        [query, key, value]: [&Tensor; 3],
        mask: Option<&Tensor>,
        batch: &MicroBatch,
    ) -> Result<Tensor> {
        self.check(query, key, value, mask, batch)?;
        let dropout = self.dropout.acts_on(batch).then(|| {
            (
                self.dropout.probability,
                self.dropout.rngs(batch).map(|mut rng| Key::new(0).with(rng.bits())).collect(),
            )
        });
        let visible = mask.map(pairs).transpose()?;
        attention(
            [query, key, value],
            AttentionOptions { visible, is_causal: self.is_causal, scale: None, dropout },
        )
    }

    fn check(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        mask: Option<&Tensor>,
        batch: &MicroBatch,
    ) -> Result<()> {
        let shapes = [query, key, value].map(Tensor::size);
        if let [
            &[rows, heads, queries, width],
            &[key_rows, key_heads, keys, key_width],
            values @ &[_, _, _, _],
        ] = shapes.each_ref().map(Vec::as_slice)
            && [rows, key_rows] == [batch.len() as i64; 2]
            && (heads.checked_rem(key_heads), width) == (Some(0), key_width)
            && values[..3] == [rows, key_heads, keys]
            && mask.is_none_or(|mask| {
                mask.size() == [rows, keys]
                    && !mask.is_floating_point()
                    && (mask.kind() == Kind::Bool || queries == keys)
            })
        {
            return Ok(());
        }
        let mask = mask
            .map(|mask| format!(" and a {:?} mask of {:?}", mask.kind(), mask.size()))
            .unwrap_or_default();
        Err(Error::user(format!(
            "layer {:?} got queries, keys and values of {shapes:?}{mask} for {} samples; give [rows, heads, length, width], \
             and a mask of [rows, length] that is Bool or whole numbers",
            self.name,
            batch.len()
        )))
    }
}

/// Returns which keys each query may see, in a shape that broadcasts to `[rows, heads, queries, keys]`.
fn pairs(mask: &Tensor) -> Result<Tensor> {
    let keys = mask.f_unsqueeze(1)?.f_unsqueeze(1)?;
    Ok(if mask.f_kind()? == Kind::Bool { keys } else { keys.f_eq_tensor(&keys.f_transpose(2, 3)?)? })
}
