//! Starting from other people's weights: names, layouts, ties, and what is left over.

use std::collections::BTreeMap;
use std::path::PathBuf;

use epochflow::Trainer;
use epochflow::optim::schedule::Constant;
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};

use crate::processes::Scratch;
use crate::support::*;

const SHAPES: [(&str, &[i64]); 3] =
    [("body.0.weight", &[2, 3]), ("body.1.weight", &[2, 2]), ("head.bias", &[2])];

fn tensor(shape: &[i64]) -> Tensor {
    Tensor::arange(shape.iter().product::<i64>(), (Kind::Float, Device::Cpu)).view(shape)
}

fn write(scratch: &Scratch, tensors: impl IntoIterator<Item = (String, Tensor)>) -> PathBuf {
    let tensors: Vec<_> = tensors.into_iter().map(|(name, tensor)| (name, tensor.contiguous())).collect();
    Tensor::write_safetensors(&tensors, scratch.path("model.safetensors")).unwrap();
    scratch.path("model.safetensors")
}

fn named(rename: impl Fn(&str) -> String) -> [(String, Tensor); 3] {
    SHAPES.map(|(name, shape)| (rename(name), tensor(shape)))
}

fn loading(file: PathBuf) -> Trainer {
    let model = |vars: &Vars| {
        let all = SHAPES.map(|(name, shape)| {
            let (layers, last) = name.rsplit_once('.').unwrap();
            layers.split('.').fold(vars.clone(), |vars, part| vars / part).parameter(
                last,
                shape,
                Init::Normal(1.0),
            )
        });
        Ok(move |_: &MicroBatch| Loss::global(&all[0].sum(None)))
    };
    counting(1).train(model, Sgd::new(0.0)).init_weights(file)
}

#[track_caller]
fn assert_loads(trainer: Trainer) -> Vec<String> {
    let report = run(trainer, 2).unwrap();
    assert_eq!(report.weights.tensors().unwrap(), BTreeMap::from(named(str::to_owned)));
    report.warnings
}

#[test]
fn the_prefixes_of_ddp_and_compile_are_taken_off_and_a_folder_will_do() {
    let scratch = Scratch::new();
    for prefix in ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."] {
        write(&scratch, named(|name| format!("{prefix}{name}")));
        assert_eq!(assert_loads(loading(scratch.path(""))), [""; 0]);
    }
    assert_loads(loading(write(&scratch, named(|name| name.replace("body.", "body._orig_mod.")))));
}

#[test]
fn other_names_and_layouts_get_the_flag_that_loads_them() {
    let scratch = Scratch::new();
    let file = write(&scratch, named(|name| name.replace("body.", "bert.encoder.")));
    assert_says(
        run(loading(file.clone()), 1).unwrap_err(),
        &["\"body.0.weight\" is missing", "--rename-weights \"bert.encoder.=body.\""],
    );
    assert_loads(loading(file.clone()).rename_weights("bert.encoder.", "body."));
    assert_says(
        run(loading(file.clone()).rename_weights("gpt.", ""), 1).unwrap_err(),
        &["no name in it holds \"gpt.\""],
    );
    assert_says(run(loading(file).rename_weights(".1.", ".0."), 1).unwrap_err(), &["two of its tensors"]);

    let transposed = named(str::to_owned).map(|(name, tensor)| (name, tensor.tr()));
    let file = write(&scratch, transposed);
    assert_says(
        run(loading(file.clone()), 1).unwrap_err(),
        &["[3, 2]", "transposed", "--transpose-weights", "square"],
    );
    assert_loads(loading(file.clone()).transpose_weights("*"));
    assert_says(run(loading(file).transpose_weights("fc.*"), 1).unwrap_err(), &["check --transpose-weights"]);
}

#[test]
fn unused_tensors_are_named() {
    let scratch = Scratch::new();
    let deeper = (2..4).map(|layer| (format!("body.{layer}.weight"), tensor(&[2, 2])));
    let file = write(&scratch, named(str::to_owned).into_iter().chain(deeper));
    let warnings = assert_loads(loading(file.clone()));
    assert_says(
        warnings.concat(),
        &["2 tensors that the model does not use", "\"body.2.weight\", \"body.3.weight\""],
    );
    assert_eq!(run(loading(file).new_weights("head.*"), 1).unwrap().warnings, warnings);
}

fn tied(recipe: impl Into<Recipe>) -> Trainer {
    let model = |vars: &Vars| {
        let words = Embedding::dense(vars / "words", 5, 3, Init::Normal(1.0))?;
        let output = Dense::tied(vars / "output", &words)?;
        let bias = vars.parameter("bias", &[5], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            let ids = batch.tensor("value")?;
            Loss::cross_entropy(&(output.forward(&words.forward(&ids, batch)?)? + &bias), &(&ids + 1))
        })
    };
    counting(4).batch(4).train(model, recipe)
}

#[test]
fn a_tied_embedding_has_both_gradients_goes_by_either_name_and_is_saved_once() {
    let scratch = Scratch::new();
    let start = run(tied(Sgd::new(0.0)), 1).unwrap().weights;
    let weight = start.tensors().unwrap()["words.weight"].set_requires_grad(true);
    let ids = Tensor::from_slice(&[0_i64, 1, 2, 3]);
    weight.index_select(0, &ids).mm(&weight.tr()).cross_entropy_for_logits(&(&ids + 1)).backward();
    let found = run(tied(KeepGradient), 3).unwrap().weights.tensors().unwrap();
    assert_close(&found["output.weight"], &weight.grad(), 1e-6, "the gradient");

    let grouped = Recipe::new(Sgd::new(0.0)).group("output.*", KeepGradient, Constant);
    assert_close(
        &run(tied(grouped), 1).unwrap().weights.tensors().unwrap()["words.weight"],
        &weight.grad(),
        1e-6,
        "the group",
    );
    start.save(scratch.path("start")).unwrap();
    assert_eq!(Tensor::read_safetensors(scratch.path("start")).unwrap().len(), 2);

    let untied =
        [("words.weight", tensor(&[5, 3])), ("output.weight", -tensor(&[5, 3])), ("bias", tensor(&[5]))];
    let file = write(&scratch, untied.map(|(name, tensor)| (name.to_owned(), tensor)));
    assert_warns(
        &run(tied(Sgd::new(0.0)).init_weights(&file), 1).unwrap(),
        &["other values for \"output.weight\""],
    );
    let fresh = run(tied(Sgd::new(0.0)).init_weights(file).new_weights("output.weight"), 1).unwrap();
    assert_eq!(fresh.weights.tensors().unwrap()["words.weight"], weight);

    let sparse = |vars: &Vars| {
        Dense::tied(vars / "output", &Embedding::new(vars / "words", 5, 3, Init::Normal(1.0))?)?;
        Ok(|_: &MicroBatch| Loss::global(&Tensor::from(0.0)))
    };
    assert_says(run(counting(1).train(sparse, Sgd::new(0.1)), 1).unwrap_err(), &["Embedding::dense"]);
}
