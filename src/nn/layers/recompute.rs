//! Activation checkpointing.

use std::sync::{Arc, Mutex, PoisonError};

use tch::Tensor;

use crate::device::{self, Autocast, Saved, attach_backward, is_grad_enabled};
use crate::nn::micro_batch::MicroBatch;
use crate::{Error, Result};

/// Holds a layer whose activations are not kept, but computed again in the backward pass.
///
/// The second pass has the same dropout masks and other random numbers, ours and libtorch's. It cannot repeat a
/// BatchNorm or a global sum, so those are errors.
///
/// ```
/// use epochflow::nn::Recompute;
/// use epochflow::prelude::*;
///
/// fn model(vars: &Vars) -> Result<impl Model + use<>> {
///     let block = Recompute::new((Dense::new(vars / "hidden", 784, 512)?, Dense::new(vars / "output", 512, 10)?));
///     Ok(move |batch: &MicroBatch| {
///         let pixels = batch.floats("image", 784)? / 255.0;
///         let logits = block.forward([&pixels], batch, |(hidden, output), [x], _| output.forward(&hidden.forward(x)?.relu()))?;
///         Loss::cross_entropy(&logits, &batch.classes("label", 10)?)
///     })
/// }
/// # Pipeline::read("pipelines/data").batch(4).train(model, Sgd::new(0.01)).max_steps(1).run(Cluster::workers(1))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[doc(alias("checkpoint", "gradient_checkpointing", "remat"))]
pub struct Recompute<L> {
    layer: Arc<Mutex<L>>,
    is_enabled: bool,
}

impl<L: Send + 'static> Recompute<L> {
    /// Takes a layer, or any value that holds some.
    pub fn new(layer: L) -> Self {
        Self { layer: Arc::new(Mutex::new(layer)), is_enabled: true }
    }

    /// With false, the layer runs once and keeps its activations, as any other does.
    pub fn enabled(self, is_enabled: bool) -> Self {
        Self { is_enabled, ..self }
    }

    /// Returns what `run` makes of the layer and the inputs, and keeps only the inputs. `run` cannot capture
    /// anything, so pass masks and positions as inputs too.
    pub fn forward<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        batch: &MicroBatch,
        run: fn(&L, [&Tensor; N], &MicroBatch) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let layer = self.layer.clone();
        let run = move |inputs: [&Tensor; N], batch: &MicroBatch| {
            run(&layer.lock().unwrap_or_else(PoisonError::into_inner), inputs, batch)
        };
        let Some(key) = (self.is_enabled && is_grad_enabled()).then(device::replay_key).flatten() else {
            return run(inputs, batch);
        };
        let saved = inputs
            .iter()
            .map(|input| Ok((Saved::new(input)?, input.requires_grad())))
            .collect::<Result<Vec<_>>>()?;
        let replay = batch.for_replay();
        let precision = Autocast::kind(batch.device());

        // This pass records a graph too, which shows the parameters that the layer uses, and is then dropped.
        let side_effects = batch.side_effects();
        let leaves = as_leaves::<N>(&saved)?;
        let output = run(leaves.each_ref(), batch)?;
        if batch.side_effects() != side_effects {
            return Err(Error::user(
                "Recompute cannot run a BatchNorm or a global sum twice; keep those outside it",
            ));
        }
        let parameters = device::leaves(&output, &leaves.each_ref());
        let handles: Vec<_> = parameters.iter().map(Tensor::shallow_clone).collect();

        attach_backward(
            output.f_detach()?,
            &inputs.into_iter().chain(&handles).collect::<Vec<_>>(),
            move |gradient| {
                if device::replay_key().is_some() {
                    return Err(Error::user(
                        "a model cannot take gradients through Recompute itself; call the layer directly",
                    ));
                }
                let leaves = as_leaves::<N>(&saved)?;
                let product = tch::with_grad(|| {
                    let _autocast = Autocast::to(precision, replay.device());
                    let (output, _) =
                        device::intercept(key, &|_| Ok(None), || run(leaves.each_ref(), &replay));
                    Ok::<_, Error>(output?.f_mul(gradient)?.f_sum(None)?)
                })?;
                let all = || leaves.iter().chain(&parameters);
                if !product.requires_grad() {
                    return Ok(Vec::new());
                }
                let wanted: Vec<_> = all().filter(|leaf| leaf.requires_grad()).collect();
                let mut gradients = device::nested_backward(&product, &wanted)?.into_iter();
                Ok(all()
                    .map(|leaf| if leaf.requires_grad() { gradients.next().flatten() } else { None })
                    .collect())
            },
        )
    }
}

/// Returns the inputs as leaves of a new graph. Each comes with whether it needs a gradient.
fn as_leaves<const N: usize>(saved: &[(Saved, bool)]) -> Result<[Tensor; N]> {
    let leaves = saved
        .iter()
        .map(|(input, needs_gradient)| Ok(input.get()?.f_detach()?.f_set_requires_grad(*needs_gradient)?));
    Ok(leaves.collect::<Result<Vec<_>>>()?.try_into().expect("each input is saved"))
}
