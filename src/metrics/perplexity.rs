//! Perplexity.

use tch::{Kind, Reduction, Tensor};

use super::metric::Metric;
use crate::data::IGNORED;
use crate::{Error, Result};

/// The exponential of the mean cross-entropy for a token. It takes logits of `[..., vocabulary]`, and labels of `[...]`,
/// in which -100 marks a place to leave out, as in [`Packed::labels`](crate::data::Packed::labels).
#[derive(Clone, Copy, Debug)]
pub struct Perplexity;

impl Metric for Perplexity {
    fn measure(&self, logits: &Tensor, labels: &Tensor) -> Result<Vec<f64>> {
        let shape = logits.size();
        let Some((&vocabulary, _)) =
            shape.split_last().filter(|(_, places)| *places == labels.size() && !labels.is_floating_point())
        else {
            return Err(Error::user(format!(
                "it got logits of {shape:?} and {:?} labels of {:?}; give [..., vocabulary], and whole numbers of [...]",
                labels.kind(),
                labels.size()
            )));
        };
        let labels = labels.f_reshape([-1])?.f_to_kind(Kind::Int64)?;
        let logits = logits.f_reshape([labels.numel() as i64, vocabulary])?;
        let terms = logits.f_cross_entropy_loss::<Tensor>(&labels, None, Reduction::None, IGNORED, 0.0)?;
        [terms, labels.f_ne(IGNORED)?]
            .iter()
            .map(|values| Ok(values.f_sum(Kind::Double)?.f_double_value(&[])?))
            .collect()
    }

    fn value(&self, total: &[f64]) -> f64 {
        (total[0] / total[1]).exp()
    }
}
