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
        let weights = vars.path().var_copy("weights", &Tensor::from_slice(&start));
        let gradients = gradients.clone();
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

fn reference() -> Value {
    serde_json::from_str(include_str!("../reference/optimizers.json")).unwrap()
}

fn matrix(value: &Value) -> Vec<f32> {
    serde_json::from_value::<Vec<Vec<f32>>>(value.clone()).unwrap().concat()
}

const FTRL: &str = "ftrl lr=0.2 l1=0.3 l2=0.5 accumulator=0.1";
const ADAGRAD: &str = "adagrad lr=1.0 accumulator=0.1";

fn check_against_tensorflow(optimizer: impl Optimizer + Clone, name: &str) {
    let reference = reference();
    let gradients: Vec<_> = reference["dense_gradients"].as_array().unwrap().iter().map(matrix).collect();
    for steps in 1..=gradients.len() {
        let found = after(optimizer.clone(), matrix(&reference["start"]), gradients[..steps].to_vec(), 2);
        let expected = matrix(&reference["weights_after_each_dense_step"][name][steps - 1]);
        assert_close(&found, &Tensor::from_slice(&expected), 2e-6, name);
    }
}

#[test]
fn keras_adam_ftrl_and_adagrad_take_the_steps_of_tensorflow() {
    check_against_tensorflow(Adam::keras(0.01), "keras-adam lr=0.01 eps=1e-7");
    check_against_tensorflow(Ftrl::new(0.2).l1(0.3).l2(0.5), FTRL);
    check_against_tensorflow(Adagrad::new(1.0), ADAGRAD);
}

/// Each of a step's four rows is a sample, so a repeated id may lie on two workers.
#[test]
fn on_a_table_ftrl_and_adagrad_take_the_sparse_steps_of_tensorflow() {
    let reference = reference();
    let scratch = crate::processes::Scratch::new();
    let start = Tensor::from_slice(&matrix(&reference["start"])).view([5, 2]);
    Tensor::write_safetensors(&[("table.weight", start)], scratch.path("start")).unwrap();
    let steps = reference["sparse_gradients"].as_array().unwrap();
    let ids: Vec<_> = steps
        .iter()
        .flat_map(|step| step["rows"].as_array().unwrap())
        .map(|id| id.as_i64().unwrap())
        .collect();
    let gradients: Vec<_> = steps.iter().flat_map(|step| matrix(&step["values"])).collect();
    let model = move |vars: &Vars| {
        let table = Embedding::new(vars / "table", 5, 2, Init::Constant(0.0))?;
        let ids = Tensor::from_slice(&ids);
        let gradients = Tensor::from_slice(&gradients).view([-1, 2]);
        Ok(move |batch: &MicroBatch| {
            let rows = batch.tensor("value")?;
            let vectors = table.forward(&ids.index_select(0, &rows), batch)?;
            Loss::out_of(&(vectors * gradients.index_select(0, &rows)).sum(None), 1.0)
        })
    };
    let recipes =
        [(FTRL, Recipe::new(Ftrl::new(0.2).l1(0.3).l2(0.5))), (ADAGRAD, Recipe::new(Adagrad::new(1.0)))];
    for (name, recipe) in recipes {
        for steps in 1..=6 {
            let trainer =
                counting(4 * steps as i64).shuffle_buffer(0).batch(4).train(model.clone(), recipe.clone());
            let found = run(trainer.init_weights(scratch.path("start")), 1 + steps % 4)
                .unwrap()
                .weights
                .tensors()
                .unwrap();
            let expected = matrix(&reference["weights_after_each_sparse_step"][name][steps - 1]);
            assert_close(&found["table.weight"].view([-1]), &Tensor::from_slice(&expected), 2e-6, name);
        }
    }
}
