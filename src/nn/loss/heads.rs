//! The loss that a model returns: named heads, each a sum and a count.

use std::ops::Add;

use tch::{Kind, Reduction, Tensor};

use super::classes::ClassCheck;
use crate::device::{cross_entropy_sum, widened};
use crate::metrics::doubles;
use crate::nn::micro_batch::MicroBatch;
use crate::{Error, Result};

/// One micro-batch's part of the loss: one or more named and weighted heads, joined by `+`.
///
/// A head's value is its sum over the whole batch, divided by its count over the whole batch. The
/// loss is the weighted sum of those values.
///
/// ```
/// use epochflow::prelude::*;
///
/// fn two_heads(rebuilt: &Tensor, pixels: &Tensor, logits: &Tensor, labels: &Tensor) -> Result<Loss> {
///     Ok(Loss::mse(rebuilt, pixels)?.named("decoder")
///         + Loss::cross_entropy(logits, labels)?.named("classifier").weighted(0.5))
/// }
/// ```
#[derive(Debug)]
#[doc(alias = "criterion")]
pub struct Loss {
    pub(in crate::nn) heads: Vec<Head>,
}

#[derive(Debug)]
pub(in crate::nn) struct Head {
    pub(super) name: String,
    pub(super) weight: f64,
    pub(super) sum: Tensor,
    pub(super) count: Count,
    pub(super) classes: Option<ClassCheck>,
}

/// How to find the number that a head's sum is divided by.
#[derive(Debug)]
pub(super) enum Count {
    /// The head has `terms` terms for each of `rows` rows, which must be all of the micro-batch's.
    PerRow { rows: i64, terms: i64 },
    /// The micro-batch's own count. It depends on the data, so the micro-batches must add their counts up.
    Given(f64),
    /// The whole batch's count, which the model has added up itself.
    Total(f64),
    /// The sum is the whole batch's value already.
    Whole,
}

impl Loss {
    /// The mean of `terms`, whose first dimension is the micro-batch's rows.
    #[doc(alias("mean", "reduction"))]
    pub fn per_row(terms: &Tensor) -> Result<Self> {
        Ok(Self::head("loss", widened(terms)?.f_sum(None)?, per_row(terms)?))
    }

    /// The mean of `count` terms that add up to `sum`, for when the data decides how many there are: labelled
    /// rows, tokens, observations. A head with no terms in the whole batch is left out of that step.
    ///
    /// Beside other heads, it makes all of a worker's micro-batches hold their activations at once, since they
    /// must add up their counts before the backward pass. [`out_of`](Self::out_of) avoids that.
    #[doc(alias("ignore_index", "num_items", "token_mean"))]
    pub fn counted(sum: &Tensor, count: f64) -> Result<Self> {
        Ok(Self::head("loss", scalar(sum)?, Count::Given(checked(count)?)))
    }

    /// The same mean as [`counted`](Self::counted), given the whole batch's count.
    ///
    /// Take that count from a [global sum](MicroBatch::global_sum) before running the model. A
    /// worker's micro-batches then go forward and backward one at a time, which bounds memory.
    #[doc(alias("num_items_in_batch", "global_batch_size"))]
    pub fn out_of(sum: &Tensor, total_count: f64) -> Result<Self> {
        Ok(Self::head("loss", scalar(sum)?, Count::Total(checked(total_count)?)))
    }

    /// The mean of `terms`, each counting as much as its entry in `weights`, which has their shape.
    ///
    /// This divides by the whole batch's sum of weights, as PyTorch does with class weights. Keras
    /// divides by the rows, which is [`per_row`](Self::per_row) of `terms * weights`.
    #[doc(alias = "sample_weight")]
    pub fn weighted_mean(terms: &Tensor, weights: &Tensor) -> Result<Self> {
        same_shape(terms, weights)?;
        Self::counted(
            &widened(terms)?.f_mul(weights)?.f_sum(None)?,
            weights.f_sum(Kind::Double)?.f_double_value(&[])?,
        )
    }

    /// The cross-entropy with a weight for each class, as PyTorch's `cross_entropy` computes it with
    /// `weight`.
    pub fn weighted_cross_entropy(logits: &Tensor, classes: &Tensor, class_weights: &Tensor) -> Result<Self> {
        let (classes, check) = ClassCheck::clamp(classes, logits, Some(class_weights))?;
        let terms = cross_entropy(logits, &classes, Reduction::None, 0.0)?;
        Ok(Self::weighted_mean(&terms, &class_weights.f_take(&classes)?)?.of_classes(check))
    }

    /// A value that is the same in every micro-batch: a penalty on the weights, or a function of
    /// [global sums](MicroBatch::global_sum) such as a root mean square. It counts once.
    #[doc(alias("regularization", "penalty"))]
    pub fn global(value: &Tensor) -> Result<Self> {
        Ok(Self::head("loss", scalar(value)?, Count::Whole))
    }

    /// The mean squared error over all elements. The shapes must be equal.
    #[doc(alias("MSELoss", "mse_loss"))]
    pub fn mse(prediction: &Tensor, target: &Tensor) -> Result<Self> {
        same_shape(prediction, target)?;
        Ok(Self::head(
            "mse",
            widened(prediction)?.f_mse_loss(&widened(target)?, Reduction::Sum)?,
            per_row(target)?,
        ))
    }

    /// The root of the whole batch's mean squared error, over the targets that are not NaN. A batch
    /// with none leaves the head out. It costs a [global sum](MicroBatch::global_sum).
    ///
    /// An evaluation reports the mean over its batches, so use [`Rmse`](crate::metrics::Rmse) there.
    pub fn rmse(prediction: &Tensor, target: &Tensor, batch: &MicroBatch) -> Result<Self> {
        same_shape(prediction, target)?;
        let missing = target.f_isnan()?;
        let squares =
            widened(prediction)?.f_sub(target)?.f_masked_fill(&missing, 0.0)?.f_square()?.f_sum(None)?;
        let own =
            [squares.f_detach()?.f_to_kind(Kind::Double)?, missing.f_logical_not()?.f_sum(Kind::Double)?];
        let totals = batch.next_global_sum().forward(doubles(&Tensor::f_stack(&own, 0)?)?)?;
        let total = totals[0];
        let count = totals[1];
        // Divided by the count, this adds up to the root, and has its gradient.
        let root = (total / count).sqrt();
        let sum =
            squares.f_add(&squares.f_detach()?)?.f_mul_scalar(if root == 0.0 { 0.0 } else { 0.5 / root })?;
        Ok(Self::head("rmse", sum, Count::Total(count)))
    }

    /// The mean cross-entropy of `logits`, `[rows, classes]`, against class numbers, `[rows]`.
    #[doc(alias("CrossEntropyLoss", "sparse_categorical_crossentropy"))]
    pub fn cross_entropy(logits: &Tensor, classes: &Tensor) -> Result<Self> {
        Self::smoothed_cross_entropy(logits, classes, 0.0)
    }

    /// The mean cross-entropy with PyTorch's `label_smoothing`, which spreads that share of each target over all classes.
    /// The targets are class numbers, or probabilities in the shape of the logits.
    #[doc(alias("label_smoothing", "SoftTargetCrossEntropy"))]
    pub fn smoothed_cross_entropy(logits: &Tensor, targets: &Tensor, smoothing: f64) -> Result<Self> {
        if !(0.0..=1.0).contains(&smoothing) {
            return Err(Error::settings(format!("the label smoothing is {smoothing}; choose from 0 to 1")));
        }
        let (targets, check) = ClassCheck::clamp(targets, logits, None)?;
        let sum = cross_entropy(logits, &targets, Reduction::Sum, smoothing)?;
        let terms = logits.f_select(1, 0)?;
        Ok(Self::head("loss", sum, per_row(&terms)?).of_classes(check))
    }

    /// The mean cross-entropy over the places of the whole batch where `mask` is true: a loss per token.
    ///
    /// `logits` is `[..., classes]`, and `classes` and `mask` have its shape without the last dimension.
    /// It is a [`counted`](Self::counted) head. [`Samples::padded`](crate::Samples::padded) gives such a mask.
    pub fn masked_cross_entropy(logits: &Tensor, classes: &Tensor, mask: &Tensor) -> Result<Self> {
        let (logits, classes) = kept_places(logits, classes, mask)?;
        let (classes, check) = ClassCheck::clamp(&classes, &logits, None)?;
        let sum = cross_entropy(&logits, &classes, Reduction::Sum, 0.0)?;
        Ok(Self::counted(&sum, classes.numel() as f64)?.of_classes(check))
    }

    /// The mean binary cross-entropy of `logits` against targets from 0 to 1, of the same shape.
    #[doc(alias("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"))]
    pub fn binary_cross_entropy(logits: &Tensor, target: &Tensor) -> Result<Self> {
        same_shape(logits, target)?;
        let sum = widened(logits)?.f_binary_cross_entropy_with_logits::<Tensor>(
            &widened(target)?,
            None,
            None,
            Reduction::Sum,
        )?;
        Ok(Self::head("binary_cross_entropy", sum, per_row(target)?))
    }

    /// Sets the name that logs and reports show. The heads of a loss must have different names.
    pub fn named(mut self, name: &str) -> Self {
        self.heads.iter_mut().for_each(|head| head.name = name.to_owned());
        self
    }

    /// Multiplies the heads' weights. Their own values are reported without it.
    pub fn weighted(mut self, weight: f64) -> Self {
        self.heads.iter_mut().for_each(|head| head.weight *= weight);
        self
    }

    fn head(name: &str, sum: Tensor, count: Count) -> Self {
        Self { heads: vec![Head { name: name.to_owned(), weight: 1.0, sum, count, classes: None }] }
    }

    fn of_classes(mut self, check: Option<ClassCheck>) -> Self {
        self.heads[0].classes = check;
        self.named("cross_entropy")
    }
}

impl Add for Loss {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self.heads.extend(other.heads);
        self
    }
}

fn per_row(terms: &Tensor) -> Result<Count> {
    match &terms.size()[..] {
        [rows, rest @ ..] => Ok(Count::PerRow { rows: *rows, terms: rest.iter().product() }),
        [] => Err(Error::user("a loss per row got one number; pass the terms before reducing them")),
    }
}

/// Returns the rows of `[..., width]` and the classes at the places where `mask` is true.
pub(in crate::nn) fn kept_places(
    logits: &Tensor,
    classes: &Tensor,
    mask: &Tensor,
) -> Result<(Tensor, Tensor)> {
    let shape = logits.size();
    let places = mask.size();
    let fits = shape.split_last().is_some_and(|(_, rest)| rest == places) && classes.size() == places;
    if !fits || mask.f_kind()? != Kind::Bool || classes.f_is_floating_point()? {
        return Err(Error::user(format!(
            "a masked loss got logits of shape {shape:?}, {:?} classes of {:?} and a {:?} mask of {places:?}; \
             give [..., classes], and whole numbers and Bool of [...]",
            classes.kind(),
            classes.size(),
            mask.kind()
        )));
    }
    let kept = mask.f_reshape([-1])?.f_nonzero()?.f_view([-1])?;
    let logits = logits.f_reshape([mask.numel() as i64, shape[places.len()]])?;
    let logits = if kept.numel() == mask.numel() { logits } else { logits.f_index_select(0, &kept)? };
    let classes = classes.f_reshape([-1])?.f_index_select(0, &kept)?.f_to_kind(Kind::Int64)?;
    Ok((logits, classes))
}

/// This has no `ignore_index`, because the terms of an ignored class would still be counted.
fn cross_entropy(logits: &Tensor, classes: &Tensor, reduction: Reduction, smoothing: f64) -> Result<Tensor> {
    let loss = match reduction {
        Reduction::Sum if smoothing == 0.0 => cross_entropy_sum(logits, classes),
        _ => widened(logits)?
            .f_cross_entropy_loss::<Tensor>(classes, None, reduction, i64::MIN, smoothing)
            .map_err(Error::from),
    };
    loss.map_err(|cause| {
        Error::user(format!(
            "a cross-entropy got logits of shape {:?} and {:?} classes of {:?} ({cause}); give [rows, classes] with a \
             logit for each class from 0 on, and Int64 of [rows]; for a loss per token, use Loss::masked_cross_entropy",
            logits.size(),
            classes.kind(),
            classes.size()
        ))
    })
}

fn checked(count: f64) -> Result<f64> {
    if count >= 0.0 && count.is_finite() {
        return Ok(count);
    }
    Err(Error::user(format!("a loss has a count of {count}; it must be 0 or more")))
}

fn scalar(value: &Tensor) -> Result<Tensor> {
    if value.numel() != 1 {
        return Err(Error::user(format!("a loss has the shape {:?}; sum it to one number", value.size())));
    }
    Ok(value.f_sum(Kind::Float)?)
}

/// Refuses shapes that differ: `[rows, 1]` against `[rows]` would broadcast, and train on nonsense.
fn same_shape(prediction: &Tensor, target: &Tensor) -> Result<()> {
    match (prediction.size(), target.size()) {
        (left, right) if left == right => Ok(()),
        (left, right) => Err(Error::user(format!(
            "a loss got a prediction of shape {left:?} and a target of {right:?}; make them equal"
        ))),
    }
}
