//! The sharded optimizers against libtorch's, and against values that TensorFlow computed.

use epochflow::optim::{Optimizer, RmsProp};
use epochflow::prelude::*;
use epochflow::tch::nn::{self, OptimizerConfig};
use epochflow::tch::{Device, Kind};
use serde_json::Value;

use crate::support::*;

/// The weights after steps whose gradients are given.
fn after(optimizer: impl Optimizer, start: Vec<f32>, gradients: Vec<Vec<f32>>, workers: usize) -> Tensor {
    let steps = gradients.len() as i64;
    let model = move |vars: &Vars| {
        let (weights, gradients) =
            (vars.path().var_copy("weights", &Tensor::from_slice(&start)), gradients.clone());
        Ok(move |batch: &MicroBatch| {
            Loss::global(&weights.dot(&Tensor::from_slice(&gradients[batch.step() as usize])))
        })
    };
    let report =
        run(counting(steps).batch(1).train(model, optimizer).threads_per_worker(2), workers).unwrap();
    report.weights.tensors().unwrap().remove("weights").unwrap()
}

fn check_against_libtorch(ours: impl Optimizer + Clone, theirs: impl OptimizerConfig) {
    // Long enough for several tasks in a shard, with gradients small enough for epsilon to matter.
    let wave = |step: i64| {
        (Tensor::arange(150_001, (Kind::Float, Device::Cpu)) * (step as f64 + 0.7)).sin().pow_tensor_scalar(5)
    };
    let store = nn::VarStore::new(Device::Cpu);
    let weights = store.root().var_copy("weights", &wave(9));
    let mut optimizer = theirs.build(&store, ours.learning_rate()).unwrap();
    (0..6).for_each(|step| optimizer.backward_step(&weights.dot(&wave(step))));

    let floats = |step| Vec::try_from(wave(step)).unwrap();
    for workers in [1, 3] {
        let found = after(ours.clone(), floats(9), (0..6).map(floats).collect(), workers);
        assert_close(&found, &weights, 2e-6, &format!("{ours:?}"));
    }
}

#[test]
fn sgd_and_adam_take_the_steps_of_libtorch() {
    check_against_libtorch(Sgd::new(0.1), nn::Sgd::default());
    check_against_libtorch(Sgd::new(0.1).momentum(0.9), nn::Sgd { momentum: 0.9, ..Default::default() });
    check_against_libtorch(Adam::new(0.1), nn::Adam::default());
    check_against_libtorch(
        Adam::new(0.1).betas(0.5, 0.9).epsilon(1e-3),
        nn::Adam::default().beta1(0.5).beta2(0.9).eps(1e-3),
    );
}

#[test]
fn so_do_their_variants_and_rmsprop() {
    let nesterov = nn::Sgd { momentum: 0.9, nesterov: true, wd: 0.1, ..Default::default() };
    check_against_libtorch(Sgd::new(0.1).nesterov(0.9).weight_decay(0.1), nesterov);
    check_against_libtorch(
        Adam::new(0.1).epsilon(0.1).weight_decay(0.1),
        nn::Adam::default().eps(0.1).wd(0.1),
    );
    check_against_libtorch(Adam::adamw(0.1, 0.3), nn::AdamW::default().wd(0.3));
    check_against_libtorch(RmsProp::new(0.01), nn::RmsProp::default());
    let tuned = nn::RmsProp { alpha: 0.9, eps: 0.1, wd: 0.1, momentum: 0.5, centered: false };
    check_against_libtorch(RmsProp::new(0.01).alpha(0.9).epsilon(0.1).weight_decay(0.1).momentum(0.5), tuned);
}

#[test]
fn keras_adam_takes_the_steps_of_tensorflow() {
    let reference: Value = serde_json::from_str(include_str!("../reference/optimizers.json")).unwrap();
    let matrix = |value: &Value| serde_json::from_value::<Vec<Vec<f32>>>(value.clone()).unwrap().concat();
    let gradients = reference["dense_gradients"].as_array().unwrap().iter().map(matrix).collect();
    let expected = reference["weights_after_each_dense_step"]["keras-adam lr=0.01 eps=1e-7"]
        .as_array()
        .unwrap()
        .last()
        .unwrap();
    let found = after(Adam::keras(0.01), matrix(&reference["start"]), gradients, 2);
    assert_close(&found, &Tensor::from_slice(&matrix(expected)), 2e-6, "Keras's Adam");
}
