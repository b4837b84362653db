//! The layers of a transformer against PyTorch, and recomputed activations against kept ones.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use epochflow::nn::{Attention, LayerNorm, Recompute, RmsNorm, Rotary};
use epochflow::prelude::*;
use epochflow::tch::Kind;
use epochflow::{Precision, Trainer};

use crate::packing::documents;
use crate::processes::{Scratch, python};
use crate::support::*;

/// Runs `check` as the model of one batch of three rows.
fn in_a_model(
    check: impl Fn(&Vars) -> Result<Box<dyn Fn(&MicroBatch) -> Result<()> + Send>> + Send + Sync + 'static,
) -> Result<()> {
    let model = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        let check = check(vars)?;
        Ok(move |batch: &MicroBatch| check(batch).and_then(|()| Loss::global(&weight)))
    };
    run(counting(3).train(model, Sgd::new(0.0)), 1).map(drop)
}

#[test]
fn attention_norms_and_rotary_positions_give_pytorchs_values() {
    let scratch = Scratch::new();
    python("pytorch_language.py", &["layers".as_ref(), &scratch.path("")]);
    // So rare a dropout drops nothing, but takes the layer's own arithmetic.
    for dropout in [0.0, 1e-9] {
        let file = scratch.path("layers");
        in_a_model(move |vars| {
            let saved = BTreeMap::from_iter(Tensor::read_safetensors(&file)?);
            let full = Attention::new(vars / "full", dropout)?;
            let causal = Attention::new(vars / "causal", dropout)?.causal();
            let layer_norm = LayerNorm::new(vars / "layer_norm", 8)?;
            let rms_norm = RmsNorm::new(vars / "rms_norm", 8)?;
            let rotary = Rotary::new(vars / "rotary", 8, 10_000.0)?;
            Ok(Box::new(move |batch| {
                let qkv = [&saved["q"], &saved["k"], &saved["v"]];
                for (name, found) in [
                    ("attention", full.forward(qkv, None, batch)?),
                    ("causal", causal.forward(qkv, None, batch)?),
                    ("padded", full.forward(qkv, Some(&saved["padding"]), batch)?),
                    ("within", causal.forward(qkv, Some(&saved["documents"]), batch)?),
                    ("layer_norm", layer_norm.forward(qkv[0])?),
                    ("rms_norm", rms_norm.forward(&(qkv[0] * 1e-3))?),
                    ("rotary", rotary.forward(qkv[0], Some(&saved["positions"]))?),
                ] {
                    assert_close(&found, &saved[name], 2e-5, name);
                }
                let nothing = saved["padding"].zeros_like();
                assert_eq!(full.forward(qkv, Some(&nothing), batch)?.abs().max().double_value(&[]), 0.0);
                assert_says(
                    full.forward([qkv[1], qkv[0], qkv[0]], None, batch).unwrap_err(),
                    &["\"full\"", "[rows, heads, length, width]"],
                );
                Ok(())
            }))
        })
        .unwrap();
    }
}

#[test]
fn attention_dropout_follows_the_sample_and_not_its_padding() {
    let weights_by_row = |micro_batches, workers| {
        let seen = Arc::new(Mutex::new(BTreeMap::new()));
        let shared = seen.clone();
        let model = move |vars: &Vars| {
            let weight = vars.parameter("weight", &[], Init::Constant(0.0));
            let attention = Attention::new(vars / "attention", 0.25)?;
            let seen = shared.clone();
            Ok(move |batch: &MicroBatch| {
                let (_, mask) = batch.padded(["tokens"])?;
                let (rows, length) = mask.size2()?;
                // With these values, the output is the attention weights.
                let values = Tensor::eye(length, (Kind::Float, batch.device()))
                    .expand([rows, 2, length, length], false);
                let output =
                    attention.forward([&values.zeros_like(), &values, &values], Some(&mask), batch)?;
                for (row, id) in (0..).zip(batch.ids()) {
                    let own = mask.get(row).sum(None).int64_value(&[]);
                    let kept = output.get(row).narrow(1, 0, own).narrow(2, 0, own).gt(0.0).flatten(0, 2);
                    seen.lock().unwrap().insert(*id, Vec::<bool>::try_from(kept)?);
                }
                Loss::global(&weight)
            })
        };
        let data = Pipeline::read(Source::batches([documents(0, &[30, 4, 17, 1, 9, 22])]));
        run(data.train(model, Sgd::new(0.0)).micro_batches(micro_batches), workers).unwrap();
        std::mem::take(&mut *seen.lock().unwrap())
    };
    let together = weights_by_row(1, 1);
    assert_eq!(together, weights_by_row(6, 2));
    let longest = &together[&0];
    let dropped = longest.iter().filter(|kept| !**kept).count() as f64 / longest.len() as f64;
    assert!(
        (dropped - 0.25).abs() < 0.04 && longest[..900] != longest[900..] && longest[..30] != longest[30..60]
    );
}

struct Block {
    norm: RmsNorm,
    dense: Dense,
    attention: Attention,
    rotary: Rotary,
    dropout: Dropout,
    table: Embedding,
}

impl Block {
    fn forward(&self, [x, ids]: [&Tensor; 2], batch: &MicroBatch) -> Result<Tensor> {
        let hidden =
            self.dense.forward(&self.norm.forward(&(x + self.table.forward(ids, batch)?))?)?.unsqueeze(1);
        let turned = self.rotary.forward(&hidden, None)?;
        let mixed = self.attention.forward([&turned, &turned, &hidden], None, batch)?.squeeze_dim(1);
        Ok(x + self.dropout.forward(&mixed, batch)?)
    }
}

/// One block that runs twice, after a layer that is not recomputed.
pub fn recomputing(is_enabled: bool, recipe: impl Into<Recipe>) -> Trainer {
    let model = move |vars: &Vars| {
        let first = vars.parameter("first", &[5, 8], Init::Normal(1.0));
        let block = Block {
            norm: RmsNorm::new(vars / "norm", 8)?,
            dense: Dense::new(vars / "dense", 8, 8)?,
            attention: Attention::new(vars / "attention", 0.2)?.causal(),
            rotary: Rotary::new(vars / "rotary", 8, 100.0)?,
            dropout: Dropout::new(vars / "dropout", 0.2)?,
            table: Embedding::new(vars / "table", 7, 8, Init::Normal(1.0))?,
        };
        let _unused = vars.parameter("unused", &[1], Init::Constant(1.0));
        let block = Recompute::new(block).enabled(is_enabled);
        Ok(move |batch: &MicroBatch| {
            let ids = batch.tensor("value")?.remainder(7).view([-1, 1]).expand([-1, 5], false);
            let x = batch.floats("value", 1)?.sin().unsqueeze(2) * &first;
            let x = block.forward([&x, &ids], batch, Block::forward)?;
            Loss::per_row(&block.forward([&x, &ids], batch, Block::forward)?.square())
        })
    };
    counting(24).batch(8).train(model, recipe).micro_batches(2)
}

#[test]
fn recomputed_activations_give_the_same_model() {
    let sgd = || Recipe::new(Sgd::new(0.05).weight_decay(0.1));
    for (recipe, precision) in [
        (sgd(), Precision::F32),
        (sgd().freeze("first").freeze("norm.*"), Precision::F32),
        (sgd(), Precision::Bf16),
    ] {
        let model = |is_enabled, workers| {
            run(recomputing(is_enabled, recipe.clone()).precision(precision), workers).unwrap().weights
        };
        let [kept, recomputed] = [false, true].map(|is_enabled| model(is_enabled, 1).tensors().unwrap());
        kept.iter().for_each(|(name, tensor)| assert_close(&recomputed[name], tensor, 1e-6, name));
        assert_eq!(recomputed["unused"].double_value(&[0]), 1.0);
        assert_eq!(bytes(&model(true, 2)), bytes(&model(true, 1)));
    }
}

#[test]
fn recomputing_draws_libtorchs_numbers_again_and_refuses_batch_norm() {
    let noisy = |vars: &Vars| {
        let weight = vars.parameter("weight", &[50], Init::Constant(1.0));
        let seen = vars.buffer("seen", Tensor::zeros([50], (Kind::Float, vars.device())));
        let layer = Recompute::new(weight);
        Ok(move |batch: &MicroBatch| {
            let _earlier = seen.rand_like();
            let output = layer
                .forward([], batch, |weight, [], _| Ok(weight.dropout(0.5, true) * weight.randn_like()))?;
            seen.shallow_clone().copy_(&output.detach());
            Loss::global(&output.sum(None))
        })
    };
    let tensors = run(counting(1).train(noisy, KeepGradient), 1).unwrap().weights.tensors().unwrap();
    assert!(
        tensors["weight"] == tensors["seen"] && tensors["seen"].count_nonzero(None).int64_value(&[]) > 10
    );

    let error = in_a_model(|vars| {
        let norm = Recompute::new(BatchNorm::new(vars / "norm", 1)?);
        Ok(Box::new(move |batch| {
            norm.forward([&batch.floats("value", 1)?], batch, |norm, [x], batch| norm.forward(x, batch))
                .map(drop)
        }))
    });
    assert_says(error.unwrap_err(), &["Recompute cannot run a BatchNorm"]);
}
