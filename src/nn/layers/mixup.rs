//! Mixup and CutMix.

use tch::{Kind, Tensor};

use crate::device::upload;
use crate::nn::micro_batch::MicroBatch;
use crate::{Error, Result, Rng};

/// Mixes each image and its class with the one before it in the micro-batch, in training only.
///
/// Mixup blends the two images, and CutMix pastes a rectangle of the other. The share is drawn for each sample from a
/// beta distribution. The partners follow the micro-batches, so a run needs `--micro-batches` to ignore the workers.
///
/// ```
/// use epochflow::nn::Mixup;
/// use epochflow::prelude::*;
///
/// fn model(vars: &Vars) -> Result<impl Model + use<>> {
///     let mixup = Mixup::new(0.2, 1.0)?;
///     let output = Dense::new(vars / "output", 784, 10)?;
///     Ok(move |batch: &MicroBatch| {
///         let images = batch.floats("image", 784)?.view([-1, 1, 28, 28]) / 255.0;
///         let (images, targets) = mixup.forward(&images, &batch.classes("label", 10)?, 10, batch)?;
///         Loss::smoothed_cross_entropy(&output.forward(&images.flatten(1, 3))?, &targets, 0.1)
///     })
/// }
/// # Pipeline::read("pipelines/data").batch(4).train(model, Sgd::new(0.01)).max_steps(1).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[doc(alias = "CutMix")]
pub struct Mixup {
    mixup_alpha: f64,
    cutmix_alpha: f64,
}

/// Returns the logarithm of a draw from a gamma distribution, by Marsaglia and Tsang's method.
fn log_gamma(rng: &mut Rng, shape: f64) -> f64 {
    let third = shape + 2.0 / 3.0;
    loop {
        let normal = rng.normal();
        let cube = (1.0 + normal / (9.0 * third).sqrt()).powi(3);
        if cube > 0.0 && rng.uniform().ln() < normal * normal / 2.0 + third * (1.0 - cube + cube.ln()) {
            return (third * cube).ln() + (1.0 - rng.uniform()).ln() / shape;
        }
    }
}

fn beta(rng: &mut Rng, alpha: f64) -> f64 {
    let [own, other] = [(); 2].map(|()| log_gamma(rng, alpha));
    1.0 / (1.0 + (other - own).exp())
}

impl Mixup {
    /// Takes the α of each method, of which 0 turns it off. With both, each sample gets one of the two.
    pub fn new(mixup_alpha: f64, cutmix_alpha: f64) -> Result<Self> {
        if ![mixup_alpha, cutmix_alpha].iter().all(|alpha| *alpha == 0.0 || (1e-6..=1e6).contains(alpha)) {
            return Err(Error::settings(format!(
                "mixup has the α {mixup_alpha} and CutMix {cutmix_alpha}; choose numbers such as 0.2 and 1, or 0"
            )));
        }
        Ok(Self { mixup_alpha, cutmix_alpha })
    }

    /// Takes floats or bytes of `[rows, channels, height, width]`, and class numbers below `count`. Returns the mixed
    /// images, and each class's probability as `[rows, count]`. Bytes become floats only if they are mixed.
    pub fn forward(
        &self,
        images: &Tensor,
        classes: &Tensor,
        count: i64,
        batch: &MicroBatch,
    ) -> Result<(Tensor, Tensor)> {
        let (rows, _, height, width) = images.size4()?;
        let is_bytes = images.f_kind()? == Kind::Uint8;
        if rows != batch.len() as i64
            || classes.size() != [rows]
            || !(is_bytes || images.f_is_floating_point()?)
        {
            return Err(Error::user(format!(
                "Mixup got {:?} images of {:?} and classes of {:?}; give floats or bytes, and one of each for every row",
                images.kind(),
                images.size(),
                classes.size()
            )));
        }
        let targets = classes.f_one_hot(count)?.f_to_kind(Kind::Float)?;
        if !batch.is_training() || self.mixup_alpha + self.cutmix_alpha == 0.0 {
            return Ok((images.shallow_clone(), targets));
        }
        batch.warn_unless_count_is_fixed("Mixup takes each image's partner from its micro-batch");
        // The partner's weight at a pixel is a factor for its line times one for its column.
        let mut factors = Vec::new();
        for mut rng in batch.rngs("mixup") {
            let cuts = self.mixup_alpha == 0.0 || (self.cutmix_alpha > 0.0 && rng.uniform() < 0.5);
            let extent = beta(&mut rng, if cuts { self.cutmix_alpha } else { self.mixup_alpha }).sqrt();
            for side in [height, width] {
                let center = rng.below(side as u64) as i64;
                let half = (0.5 * extent * side as f64) as i64;
                factors.extend((0..side).map(|at| {
                    if cuts { f32::from((center - half..center + half).contains(&at)) } else { extent as f32 }
                }));
            }
        }
        let factors = upload(Tensor::f_from_slice(&factors)?.f_view([rows, 1, 1, -1])?, images.device())?;
        let weights =
            factors.f_narrow(3, 0, height)?.f_transpose(2, 3)?.f_mul(&factors.f_narrow(3, height, width)?)?;
        let shares = weights.f_flatten(1, 3)?.f_mean_dim(1, true, None)?;
        let mix = |own: &Tensor, weights: &Tensor| {
            own.f_lerp_tensor(&own.f_roll(1, 0)?, &weights.f_to_kind(own.f_kind()?)?)
        };
        let images = if is_bytes { &images.f_to_kind(Kind::Float)? } else { images };
        Ok((mix(images, &weights)?, mix(&targets, &shares)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_have_the_mean_and_the_variance_of_their_beta_distribution() {
        let mut rng = Rng::keyed(&[1]);
        for alpha in [0.01, 0.2, 1.0, 8.0] {
            let draws: Vec<_> = (0..40_000).map(|_| beta(&mut rng, alpha) - 0.5).collect();
            let [mean, variance] =
                [1, 2].map(|power| draws.iter().map(|draw| draw.powi(power)).sum::<f64>() / 40_000.0);
            assert!(
                mean.abs() < 0.01 && (variance * (8.0 * alpha + 4.0) - 1.0).abs() < 0.03,
                "{alpha}: {mean} {variance}"
            );
        }
    }
}
