//! The layers against libtorch's own, and against their formulas.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use epochflow::prelude::*;
use epochflow::tch::Kind;

use crate::gradients::features;
use crate::support::*;

#[test]
fn dense_and_batch_norm_on_any_split_match_libtorch_on_the_whole_batch() {
    for shape in [&[-1_i64, 240][..], &[-1, 5, 48], &[-1, 4, 6, 10]] {
        let ours = move |vars: &Vars| {
            let first = Dense::new(vars / "first", 12, 130)?;
            let second = Dense::new(vars / "second", 130, 240)?;
            let norm = BatchNorm::new(vars / "norm", shape[1])?;
            Ok(move |batch: &MicroBatch| {
                let (input, target) = features(batch)?;
                let hidden = second.forward(&first.forward(&input.unsqueeze(1))?.relu())?.relu();
                let normalised = norm.forward(&(hidden + 3.0).view(shape), batch)?;
                Loss::per_row(&(normalised.flat_view().tanh() - target).square())
            })
        };
        let directory = tempfile::tempdir().unwrap();
        let start = run(counting(1).train(ours, Sgd::new(0.5)).max_steps(0), 1).unwrap().weights;
        start.save(directory.path().join("start")).unwrap();
        let theirs = move |vars: &Vars| {
            use epochflow::tch::nn;
            let first = nn::linear(vars / "first", 12, 130, Default::default());
            let second = nn::linear(vars / "second", 130, 240, Default::default());
            let build = [nn::batch_norm1d, nn::batch_norm1d, nn::batch_norm2d][shape.len() - 2];
            let norm = build(vars / "norm", shape[1], Default::default());
            Ok(move |batch: &MicroBatch| {
                let (input, target) = features(batch)?;
                let hidden = (input.apply(&first).relu().apply(&second).relu() + 3.0).view(shape);
                Loss::per_row(&(hidden.apply_t(&norm, true).flat_view().tanh() - target).square())
            })
        };
        let peer =
            counting(122).batch(61).train(theirs, Sgd::new(0.5)).init_weights(directory.path().join("start"));
        let expected = run(peer, 1).unwrap().weights.tensors().unwrap();
        for (workers, threads) in [(1, 2), (3, 1)] {
            let trainer = counting(122).batch(61).train(ours, Sgd::new(0.5)).threads_per_worker(threads);
            let found = run(trainer, workers).unwrap().weights.tensors().unwrap();
            expected.iter().for_each(|(name, expected)| assert_close(&found[name], expected, 3e-5, name));
            assert_eq!(found["norm.num_batches_tracked"].int64_value(&[]), 2);
        }
    }
}

#[test]
fn conventions_set_the_initial_values_and_the_running_statistics() {
    // The values 0 to 3 have a mean of 1.5, and a variance of 1.25 or, unbiased, of 5/3.
    for (convention, bound, mean, variance, epsilon) in [
        (Convention::Keras, 0.006_f64.sqrt(), 0.015, 1.0025, 1e-3),
        (Convention::PyTorch, 0.05, 0.15, 0.9 + 0.5 / 3.0, 1e-5),
    ] {
        let model = move |vars: &Vars| {
            let vars = &vars.with_convention(convention);
            let _unused = Dense::new(vars / "dense", 400, 600)?;
            let norm = BatchNorm::new(vars / "norm", 1)?;
            Ok(move |batch: &MicroBatch| {
                Loss::per_row(&norm.forward(&batch.floats("value", 1)?, batch)?.square())
            })
        };
        let report = run(counting(4).train(model, Sgd::new(0.0)), 3).unwrap();
        let tensors = report.weights.tensors().unwrap();
        let largest = |name: &str| tensors[name].abs().max().double_value(&[]);
        assert!((largest("dense.weight") / bound - 1.0).abs() < 1e-3);
        assert_eq!(largest("dense.bias") == 0.0, convention == Convention::Keras);
        assert!(
            (largest("norm.running_mean") - mean).abs() < 1e-6
                && (largest("norm.running_var") - variance).abs() < 1e-6
        );
        assert!((report.epochs[0].loss - 1.25 / (1.25 + epsilon)).abs() < 1e-6);
    }
}

#[test]
fn batch_norm_takes_a_last_batch_of_one_row() {
    for (workers, global) in [(1, true), (2, true), (2, false)] {
        let model = move |vars: &Vars| {
            let norm = BatchNorm::new(vars / "norm", 12)?;
            let norm = if global { norm } else { norm.per_micro_batch() };
            Ok(move |batch: &MicroBatch| Loss::per_row(&norm.forward(&features(batch)?.0, batch)?.exp()))
        };
        let report = run(counting(33).batch(16).train(model, Adam::new(0.1)), workers).unwrap();
        assert_eq!(report.epochs[0].rows, 33);
        assert!(
            report
                .weights
                .tensors()
                .unwrap()
                .values()
                .all(|tensor| tensor.isfinite().all().int64_value(&[]) == 1)
        );
    }
}

#[test]
fn dropout_masks_follow_the_sample_the_epoch_and_the_use() {
    let masks = |workers| {
        let masks = Arc::new(Mutex::new(BTreeMap::new()));
        let kept = masks.clone();
        let model = move |vars: &Vars| {
            let one = vars.parameter("one", &[500], Init::Constant(1.0));
            let kept = kept.clone();
            let dropout = Dropout::new(vars / "dropout", 0.2)?;
            Ok(move |batch: &MicroBatch| {
                for turn in 0..2 {
                    let output = dropout.forward(&one.expand([batch.len() as i64, 500], false), batch)?;
                    let rows = Vec::<Vec<f32>>::try_from(output.to_kind(Kind::Float).detach())?;
                    kept.lock()
                        .unwrap()
                        .extend(batch.ids().iter().map(|&id| (batch.epoch(), id, turn)).zip(rows));
                }
                Loss::global(&one.sum(None))
            })
        };
        run(counting(25).batch(10).train(model, Sgd::new(0.0)).epochs(2), workers).unwrap();
        masks.lock().unwrap().values().cloned().collect::<Vec<_>>()
    };
    let alone = masks(1);
    assert!(alone == masks(3));
    assert!(alone.len() == 100 && (1..100).all(|at| !alone[..at].contains(&alone[at])));
    let count = |value| alone.concat().iter().filter(|&&one| one == value).count();
    assert!(count(0.0) + count(1.25) == 50_000 && (9700..10_300).contains(&count(0.0)));
}

#[test]
fn an_activation_within_a_layer_is_the_same_as_one_after_it() {
    use epochflow::nn::{Activation, Conv2d};
    let relu: fn(Tensor) -> Tensor = |input| input.relu();
    for (activation, apply) in [(Activation::Relu, relu), (Activation::Gelu, |input| input.gelu("none"))] {
        let weights = |is_fused: bool| {
            let model = move |vars: &Vars| {
                let mut dense = Dense::new(vars / "dense", 12, 45)?;
                let convolution = Conv2d::builder(3, 19, 3).padding(1).build(vars / "convolution")?;
                let mut norm = BatchNorm::new(vars / "norm", 19)?;
                if is_fused {
                    (dense, norm) = (dense.activation(activation), norm.activation(activation));
                }
                Ok(move |batch: &MicroBatch| {
                    let (input, target) = features(batch)?;
                    let after = |output| if is_fused { output } else { apply(output) };
                    let maps = convolution.forward(&after(dense.forward(&input)?).view([-1, 3, 5, 3]))?;
                    // With the channels first, BatchNorm runs on libtorch's operators.
                    let maps = after(norm.forward(&if is_fused { maps } else { maps.contiguous() }, batch)?);
                    Loss::per_row(&(maps.flatten(1, 3) - target).square())
                })
            };
            let trainer =
                counting(60).batch(30).train(model, Sgd::new(0.5)).micro_batches(3).threads_per_worker(1);
            run(trainer, 2).unwrap().weights.tensors().unwrap()
        };
        let fused = weights(true);
        weights(false).iter().for_each(|(name, expected)| assert_close(&fused[name], expected, 1e-5, name));
    }
}

#[test]
fn a_weight_that_is_tied_and_used_twice_gets_all_its_gradient_from_small_micro_batches() {
    let model = |vars: &Vars| {
        let table = Embedding::dense(vars / "table", 64, 64, Init::Normal(0.2))?;
        let tied = Dense::tied(vars / "tied", &table)?;
        let once = Dense::new(vars / "once", 64, 64)?;
        Ok(move |batch: &MicroBatch| {
            let classes = batch.classes("value", 64)?;
            let hidden =
                once.forward(&tied.forward(&tied.forward(&table.forward(&classes, batch)?)?.tanh())?)?;
            Ok(tied.masked_cross_entropy(&hidden, &classes, &classes.ge(5))?.named("fused")
                + Loss::cross_entropy(&hidden, &classes)?)
        })
    };
    let trainer = || counting(64).batch(32).train(model, Sgd::new(0.5)).threads_per_worker(1);
    let whole = run(trainer(), 1).unwrap().weights.tensors().unwrap();
    let found = [1, 2, 3].map(|workers| run(trainer().micro_batches(7), workers).unwrap().weights);
    assert!(found.iter().all(|weights| bytes(weights) == bytes(&found[0])));
    let found = found[0].tensors().unwrap();
    whole.iter().for_each(|(name, expected)| assert_close(&found[name], expected, 2e-6, name));
}

#[test]
fn layers_keep_libtorchs_layouts_and_need_no_input_for_a_frozen_weight() {
    let model = |vars: &Vars| {
        let [first, frozen] = [Dense::new(vars / "first", 12, 48)?, Dense::new(vars / "frozen", 48, 48)?];
        let (norm, dropout) = (BatchNorm::new(vars / "norm", 16)?, Dropout::new(vars / "dropout", 0.5)?);
        Ok(move |batch: &MicroBatch| {
            let mut hidden = first.forward(&features(batch)?.0)?;
            Tensor::f_run_backward(&[hidden.sum(None)], &[&hidden], false, false)?;
            hidden += frozen.forward(&hidden)?;
            let transposed = hidden.view([-1, 3, 16]).transpose(1, 2);
            let dropped = dropout.forward(&transposed, batch)?.transpose(1, 2).f_view([-1, 48])?;
            Loss::per_row(&(norm.forward(&transposed, batch)?.f_view([-1, 48])? - dropped).square())
        })
    };
    let trainer = counting(20).batch(10).train(model, Recipe::new(Sgd::new(0.1)).freeze("frozen.*"));
    assert_eq!(run(trainer, 2).unwrap().steps, 2);
}
