//! The update is one worker's update on the whole batch.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use epochflow::Trainer;
use epochflow::prelude::*;
use epochflow::reports::Report;
use epochflow::tch::{Kind, nn};

use crate::support::*;

/// Twelve features and a target, from each sample's value.
pub fn features(batch: &MicroBatch) -> Result<(Tensor, Tensor)> {
    let value = batch.floats("value", 1)?;
    Ok(((&value * Tensor::arange_start(1, 13, (Kind::Float, value.device()))).sin(), value.cos()))
}

pub fn network(vars: &Vars, normalised: bool) -> Result<impl Model + use<>> {
    let layers = [(0, 12, 200), (1, 200, 130), (2, 130, 1)]
        .map(|(at, from, to)| Dense::new(vars / at, from, to).unwrap());
    let norm = BatchNorm::new(vars / "norm", 200)?;
    let dropout = Dropout::new(vars / "dropout", 0.3)?;
    Ok(move |batch: &MicroBatch| {
        let (input, target) = features(batch)?;
        let hidden = layers[0].forward(&input)?;
        let hidden = if normalised { norm.forward(&hidden, batch)? } else { hidden };
        let hidden = layers[1].forward(&dropout.forward(&hidden.relu(), batch)?)?;
        Loss::mse(&layers[2].forward(&hidden.relu())?, &target)
    })
}

pub fn scalar(report: &Report, name: &str) -> f64 {
    report.weights.tensors().unwrap()[name].double_value(&[0])
}

#[test]
fn three_workers_on_an_uneven_batch_take_the_step_of_one() {
    for normalised in [false, true] {
        let trainer = |steps| {
            counting(71)
                .batch(71)
                .train(move |vars| network(vars, normalised), Sgd::new(1.0))
                .max_steps(steps)
        };
        let [start, one, three] =
            [(0, 1), (1, 1), (1, 3)].map(|(steps, workers)| run(trainer(steps), workers).unwrap());
        assert!((three.epochs[0].loss / one.epochs[0].loss - 1.0).abs() < 1e-6);
        let [start, one, three] = [start, one, three].map(|report| report.weights.tensors().unwrap());
        assert!((&one["1.weight"] - &start["1.weight"]).abs().max().double_value(&[]) > 1e-3);
        one.iter().for_each(|(name, expected)| assert_close(&three[name], expected, 1e-6, name));
    }
}

#[test]
fn fixed_micro_batches_give_the_same_bytes_on_any_workers_and_processes() {
    // The last batch of each epoch has fewer rows than micro-batches.
    let trainer = |_| {
        counting(203)
            .batch(100)
            .train(|vars| network(vars, true), Recipe::new(Adam::new(0.01)).clip_norm(0.1))
            .epochs(3)
            .micro_batches(5)
    };
    let mut reports: Vec<_> = [1, 2, 3, 7].map(|workers| run(trainer(0), workers)).into();
    reports.extend(run_over_tcp(2, 2, trainer).into_iter().chain(run_over_tcp(3, 1, trainer)));
    let reports: Vec<_> = reports.into_iter().map(Result::unwrap).collect();
    assert!(reports[0].epochs[2].loss < reports[0].epochs[0].loss);
    for report in &reports[1..] {
        assert!(bytes(&report.weights) == bytes(&reports[0].weights));
        assert_eq!(report.epochs[2].loss, reports[0].epochs[2].loss);
    }
}

/// Fits one number to the values that are `labelled`, in one step of 20 rows in file order.
fn partly_labelled(labelled: fn(i64) -> bool) -> Trainer {
    let model = move |vars: &Vars| {
        let guess = vars.parameter("guess", &[1], Init::Constant(1.0));
        Ok(move |batch: &MicroBatch| {
            let targets: Vec<_> =
                values(batch).iter().filter(|&&value| labelled(value)).map(|&value| value as f32).collect();
            Loss::counted(&(Tensor::from_slice(&targets) - &guess).square().sum(None), targets.len() as f64)
        })
    };
    counting(20).shuffle_buffer(0).batch(20).train(model, Sgd::new(0.25).momentum(0.9))
}

#[test]
fn one_label_here_and_nine_there_count_as_ten() {
    let labelled = |value| value == 0 || value > 10;
    let mut reports = vec![run(partly_labelled(labelled), 1), run(partly_labelled(labelled), 2)];
    reports.extend(run_over_tcp(2, 1, |_| partly_labelled(labelled)));
    for report in reports.into_iter().map(Result::unwrap) {
        // The targets' mean is 13.5, so the gradient is −25. A mean of means would give −13.
        assert!((scalar(&report, "guess") - 7.25).abs() < 1e-5);
        assert!((report.epochs[0].loss - 182.5).abs() < 1e-4);
    }
}

#[test]
fn a_batch_with_no_labels_changes_nothing() {
    let scratch = crate::processes::Scratch::new();
    let error = run(partly_labelled(|_| false).epochs(2).out(scratch.path("run")), 2).unwrap_err();
    assert_says(error, &["nothing was trained", "no step had a term in its loss"]);
    let saved =
        Tensor::read_safetensors(scratch.path("run/checkpoints/step-000000000002/weights.safetensors"));
    assert_eq!(saved.unwrap()[0].1.sum(None).double_value(&[]), 1.0);
    assert_eq!(scratch.lines("run/epochs.jsonl")[1]["rows"], 20);
}

#[test]
fn a_head_may_be_used_by_one_worker_or_by_none() {
    let model = |vars: &Vars| {
        let [common, rare, _never] =
            ["common", "rare", "never"].map(|name| vars.parameter(name, &[1], Init::Constant(1.0)));
        Ok(move |batch: &MicroBatch| {
            let loss = Loss::global(&common.square())?.named("common").weighted(0.5);
            Ok(if values(batch).contains(&7) {
                loss + Loss::counted(&(&rare * 3.0), 2.0)?.named("rare")
            } else {
                loss
            })
        })
    };
    for workers in [1, 2] {
        let report =
            run(counting(16).shuffle_buffer(0).batch(8).train(model, Sgd::new(0.1).momentum(0.5)), workers)
                .unwrap();
        // Momentum would move `rare` again in the second step, if that counted as a use.
        for (name, expected) in [("common", 0.76), ("rare", 0.85), ("never", 1.0)] {
            assert!((scalar(&report, name) - expected).abs() < 1e-6, "{name}");
        }
        let epoch = &report.epochs[0];
        let names = ["common", "rare"].map(str::to_owned);
        assert!(epoch.heads.iter().map(|(name, _)| name).eq(&names));
        assert!(
            (epoch.heads[0].1 - 0.905).abs() < 1e-6 && (epoch.loss - (0.4525 + 0.75)).abs() < 1e-6,
            "{epoch:?}"
        );
    }
}

#[test]
fn a_global_sum_gives_the_gradient_of_the_whole_batch() {
    let model = |vars: &Vars| {
        let guess = vars.parameter("guess", &[1], Init::Constant(1.0));
        Ok(move |batch: &MicroBatch| {
            let squares = batch.global_sum(&(batch.floats("value", 1)? - &guess).square().sum(None))?;
            Loss::global(&(squares / batch.batch_rows() as f64).sqrt())
        })
    };
    for (workers, micro_batches) in [(1, 1), (1, 3), (3, 3), (4, 7)] {
        let report =
            run(counting(5).train(model, Sgd::new(1.0)).micro_batches(micro_batches), workers).unwrap();
        // The errors are −1 to 3: their mean is 1, and their mean square 3.
        assert!((report.epochs[0].loss - 3_f64.sqrt()).abs() < 1e-6);
        assert!((scalar(&report, "guess") - (1.0 + 3_f64.sqrt().recip())).abs() < 1e-6);
    }
}

#[test]
fn plain_tch_layers_start_equal_and_stay_equal_with_their_buffers() {
    let trainer = |process: usize| {
        let model = move |vars: &Vars| {
            let layers = nn::seq_t()
                .add(nn::linear(vars / "first", 12, 8, Default::default()))
                .add(nn::batch_norm1d(vars / "norm", 8, Default::default()))
                .add_fn_t(|hidden, train| hidden.dropout(0.1, train))
                .add(nn::linear(vars / "last", 8, 1, Default::default()));
            let offset = vars.path().var_copy("offset", &Tensor::from_slice(&[process as f32]));
            Ok(move |batch: &MicroBatch| {
                let (input, target) = features(batch)?;
                Loss::mse(&(input.apply_t(&layers, true) + &offset), &target)
            })
        };
        counting(96).batch(24).train(model, Adam::new(0.02)).epochs(10)
    };
    for steps in [0, 40] {
        let reports: Vec<_> = run_over_tcp(2, 2, |process| trainer(process).max_steps(steps))
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert!(bytes(&reports[0].weights) == bytes(&reports[1].weights));
        assert_eq!(scalar(&reports[1], "offset") == 0.0, steps == 0);
        assert_eq!(scalar(&reports[1], "norm.running_var") == 1.0, steps == 0);
    }
}

#[test]
fn views_and_constants_made_while_building_are_those_of_the_shared_model() {
    let model = |vars: &Vars| {
        let ours = vars.parameter("ours", &[2, 2], Init::Constant(1.0));
        let theirs = vars.path().ones("theirs", &[2, 2]);
        let tied = [ours.tr(), theirs.get(0)];
        let anchor = ours.detach().copy();
        Ok(move |_: &MicroBatch| {
            Loss::global(&((&tied[0] + &anchor).square().sum(None) + tied[1].square().sum(None)))
        })
    };
    // Each step halves `ours + 1`, and the first row of `theirs`.
    let report = run(counting(8).batch(4).train(model, Sgd::new(0.25)), 2).unwrap();
    let tensors = report.weights.tensors().unwrap();
    assert_eq!(tensors["ours"], Tensor::from_slice2(&[[-0.5_f32; 2]; 2]));
    assert_eq!(tensors["theirs"], Tensor::from_slice2(&[[0.25_f32; 2], [1.0; 2]]));
}

#[test]
fn a_gradient_of_zeros_that_takes_no_memory_is_one_of_zeros() {
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[1], Init::Constant(2.0));
        let layer = Dense::new(vars / "layer", 200, 200)?;
        Ok(move |batch: &MicroBatch| {
            Loss::per_row(
                &(layer.forward(&batch.floats("value", 1)?.expand([-1, 200], false))?.sgn() + weight.sgn()),
            )
        })
    };
    assert_eq!(scalar(&run(counting(64).batch(64).train(model, Sgd::new(1.0)), 2).unwrap(), "weight"), 2.0);
}

#[test]
fn a_count_that_is_summed_first_lets_micro_batches_run_one_at_a_time() {
    let model = |vars: &Vars| {
        let guess = vars.parameter("guess", &[1], Init::Constant(1.0));
        Ok(move |batch: &MicroBatch| {
            let labelled = batch.floats("value", 1)?.gt(10.0);
            let total = batch.global_sum(&labelled.sum(Kind::Double))?.double_value(&[]);
            Loss::out_of(&((batch.floats("value", 1)? - &guess).square() * labelled).sum(None), total)
        })
    };
    // The targets' mean is 15.
    let report = run(counting(20).train(model, Sgd::new(0.25)).micro_batches(5), 2).unwrap();
    assert!((scalar(&report, "guess") - 8.0).abs() < 1e-5);
}

#[test]
fn a_gradient_penalty_through_dense_is_that_through_libtorchs_linear() {
    let gradients = |is_ours: bool| {
        let model = move |vars: &Vars| {
            let layer = |name: &str, from, to| -> Box<dyn nn::Module> {
                let init = Init::Uniform(0.5);
                if is_ours {
                    return Box::new(Dense::with_init(vars / name, from, to, init, Some(init)).unwrap());
                }
                let ws = (vars / name).parameter("weight", &[to, from], init);
                Box::new(nn::Linear { ws, bs: Some((vars / name).parameter("bias", &[to], init)) })
            };
            let layers = [layer("first", 12, 16), layer("second", 16, 1)];
            Ok(move |batch: &MicroBatch| {
                let input = features(batch)?.0.set_requires_grad(true);
                let score = layers[1].forward(&layers[0].forward(&input).tanh().relu());
                let slope = Tensor::f_run_backward(&[score.sum(None)], &[&input], true, true)?.remove(0);
                Loss::per_row(&(slope.square().sum_dim_intlist(1, true, None) + score))
            })
        };
        run(counting(9).train(model, KeepGradient), 2).unwrap().weights.tensors().unwrap()
    };
    let found = gradients(true);
    gradients(false).iter().for_each(|(name, tensor)| assert_close(&found[name], tensor, 1e-6, name));
}

/// Rows below 20 have no terms. With `is_mixed`, a micro-batch that has the row 30 has a second head.
pub fn counted(is_mixed: bool, threads: Arc<Mutex<Vec<ThreadId>>>) -> Trainer {
    let model = move |vars: &Vars| {
        let threads = threads.clone();
        let layer = Dense::new(vars / "layer", 12, 1)?;
        Ok(move |batch: &MicroBatch| {
            threads.lock().unwrap().push(std::thread::current().id());
            let (input, target) = features(batch)?;
            let errors = (layer.forward(&input)? - target).square();
            let values = batch.floats("value", 1)?;
            let loss = Loss::weighted_mean(&errors, &(values.remainder(3.0) * values.ge(20)))?;
            if is_mixed && crate::support::values(batch).contains(&30) {
                return Ok(loss + Loss::counted(&(errors * values.eq(30)).sum(None), 1.0)?.named("rare"));
            }
            Ok(loss)
        })
    };
    let recipe = Recipe::new(Sgd::new(0.1).momentum(0.9).weight_decay(0.1)).clip_norm(0.7);
    counting(64).shuffle_buffer(0).batch(16).train(model, recipe)
}

#[test]
fn a_counted_loss_runs_one_micro_batch_at_a_time_and_gives_the_whole_batchs_step() {
    for is_mixed in [false, true] {
        let trainer = || counted(is_mixed, Default::default());
        let whole = run(trainer(), 1).unwrap();
        let threads = Arc::default();
        let cut = run(counted(is_mixed, Arc::clone(&threads)).micro_batches(8), 1).unwrap();
        // A micro-batch that waits keeps its thread, and with it its activations.
        let threads: HashSet<_> = threads.lock().unwrap().iter().copied().collect();
        assert_eq!(threads.len() == 1, !is_mixed);

        let found = cut.weights.tensors().unwrap();
        whole
            .weights
            .tensors()
            .unwrap()
            .iter()
            .for_each(|(name, tensor)| assert_close(&found[name], tensor, 1e-6, name));
        assert!((cut.epochs[0].loss - whole.epochs[0].loss).abs() < 1e-6 && cut.epochs[0].rows == 64);
        for report in run_over_tcp(2, 2, |_| trainer().micro_batches(8))
            .into_iter()
            .chain([run(trainer().micro_batches(8), 3)])
        {
            assert!(bytes(&report.unwrap().weights) == bytes(&cut.weights));
        }
    }
}
