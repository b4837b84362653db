//! Small modules from `torch.export`: what a graph can hold, and what is refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use epochflow::nn::{BatchNormMode, Exported, TorchScript};
use epochflow::prelude::*;
use epochflow::tch::Kind;
use epochflow::{Precision, Trainer};

use crate::gradients::features;
use crate::processes::{CHECKOUT, Running, Scratch, python};
use crate::resume::check_every_step;
use crate::support::*;
use crate::torch_script;

/// The files of `pytorch_export.py`, which is run once in each process.
pub fn file(name: &str) -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let export = || {
        let folder = tempfile::Builder::new()
            .prefix("exported-")
            .tempdir_in(env!("CARGO_TARGET_TMPDIR"))
            .unwrap()
            .keep();
        python("pytorch_export.py", &[&folder]);
        folder
    };
    FOLDER.get_or_init(export).join(name)
}

pub fn trainer(path: PathBuf, adjust: fn(Exported) -> Exported, recipe: impl Into<Recipe>) -> Trainer {
    let model = move |vars: &Vars| {
        let body = adjust(Exported::load(vars / "body", &path)?);
        let head = Dense::new(vars / "head", 8, 1)?;
        Ok(move |batch: &MicroBatch| {
            let (input, target) = features(batch)?;
            Loss::mse(&head.forward(&body.forward(&input, batch)?)?, &target)
        })
    };
    counting(61).batch(20).train(model, recipe)
}

pub fn plain(name: &str) -> Trainer {
    trainer(file(name), |body| body, Sgd::new(0.1))
}

pub fn mixed(path: PathBuf) -> Trainer {
    let model = move |vars: &Vars| {
        let module = Exported::load(vars, &path)?;
        assert_eq!(module.inputs(), ["batch.x", "batch.keep", "repeats"]);
        let rows = Rows::read(&file("mixed"));
        Ok(move |batch: &MicroBatch| {
            let rows = rows.of(batch);
            let inputs =
                [("repeats", &Tensor::from(7)), ("batch.keep", &rows["keep"]), ("batch.x", &rows["x"])];
            let outputs = module.call(&inputs, batch)?;
            assert!(outputs.keys().eq(["more.1", "more.2", "scores"]));
            Loss::global(
                &(outputs["scores"].square().sum(None) + outputs["more.1"].sum(None) * &outputs["more.2"]),
            )
        })
    };
    counting(6).shuffle_buffer(0).batch(6).train(model, KeepGradient)
}

#[test]
fn nested_values_blocks_buffers_constants_and_ties_work_as_in_pytorch() {
    let scratch = Scratch::new();
    for path in [file("whole.pt2"), file("decomposed.pt2"), fixture("exported.pt2")] {
        // A decomposed graph has lost its `no_grad` block, in PyTorch too.
        let compared = if path.ends_with("decomposed.pt2") {
            &["loss"][..]
        } else {
            &["loss", "second.weight", "strided"]
        };
        let report = run(mixed(path), 1).unwrap();
        let mut found = report.weights.tensors().unwrap();
        found.insert("loss".to_owned(), Tensor::from(report.epochs[0].loss as f32));
        let expected = BTreeMap::from_iter(Tensor::read_safetensors(file("mixed")).unwrap());
        compared.iter().for_each(|&name| assert_close(&found[name], &expected[name], 1e-5, name));
        assert_eq!(found["calls"].int64_value(&[]), 1);
        report.weights.save(scratch.path("saved")).unwrap();
        let mut saved: Vec<_> =
            Tensor::read_safetensors(scratch.path("saved")).unwrap().into_iter().map(|one| one.0).collect();
        saved.sort();
        assert_eq!(saved, ["calls", "first.bias", "first.weight", "strided"]);
    }
}

#[test]
fn layers_with_activations_have_pytorchs_gradients_whether_trained_or_frozen() {
    let expected = BTreeMap::from_iter(Tensor::read_safetensors(file("activations")).unwrap());
    // A frozen layer is left to libtorch, and its activation must still follow.
    for (recipe, first) in [
        (Recipe::new(KeepGradient), 0),
        (Recipe::new(KeepGradient).freeze("layers.0.*").freeze("layers.1.*"), 2),
    ] {
        let model = |vars: &Vars| {
            let module = Exported::load(vars, file("activations.pt2"))?;
            let x = BTreeMap::from_iter(Tensor::read_safetensors(file("activations"))?).remove("x").unwrap();
            Ok(move |batch: &MicroBatch| Loss::global(&module.forward(&x, batch)?.square().sum(None)))
        };
        let found = run(counting(6).batch(6).train(model, recipe), 1).unwrap().weights.tensors().unwrap();
        for name in
            (first..4).flat_map(|layer| ["weight", "bias"].map(|part| format!("layers.{layer}.{part}")))
        {
            assert_close(&found[&name], &expected[&name], 1e-5, &name);
        }
    }
}

#[test]
fn batch_norm_is_global_and_evaluation_has_its_own_graph() {
    let evaluated =
        |name, workers| run(plain(name).eval_on(Source::batches([numbers(0..9)])), workers).unwrap();
    let one = evaluated("steady", 1);
    let three = evaluated("steady", 3);
    assert_eq!((&one.warnings, &three.warnings), (&vec![], &vec![]));
    let expected = one.weights.tensors().unwrap();
    three
        .weights
        .tensors()
        .unwrap()
        .iter()
        .for_each(|(name, tensor)| assert_close(tensor, &expected[name], 1e-5, name));
    assert_eq!(expected["body.1.num_batches_tracked"].int64_value(&[]), 4);

    // The two folders differ only in their dropout, which no evaluation has.
    let untrained = |name| {
        run(plain(name).eval_on(Source::batches([numbers(0..9)])).max_steps(0), 2).unwrap().evaluations[0]
            .loss
    };
    assert_eq!(untrained("body"), untrained("steady"));
    assert_warns(&evaluated("body", 2), &["depends on the number of workers", "dropout", "--micro-batches"]);
}

#[test]
fn it_resumes_from_every_step_and_trains_in_narrow_types() {
    check_every_step(|| plain("body").epochs(4));
    let loss = |precision| run(plain("steady").precision(precision), 2).unwrap().epochs[0].loss;
    for precision in [Precision::Bf16, Precision::F16] {
        let error = (loss(precision) / loss(Precision::F32) - 1.0).abs();
        assert!(error > 0.0 && error < 0.05, "{precision:?}: {error}");
    }
}

#[test]
fn groups_and_freezing_go_by_pytorchs_names() {
    let start = run(plain("steady").max_steps(0), 1).unwrap().weights.tensors().unwrap();
    let changed = |trainer| {
        let end = run(trainer, 2).unwrap().weights.tensors().unwrap();
        end.into_iter()
            .filter(|(name, tensor)| *tensor != start[name])
            .map(|(name, _)| name)
            .collect::<Vec<_>>()
    };
    let last = || Recipe::new(Sgd::new(0.1)).freeze("*").unfreeze("body.4.weight");
    let frozen = last().batch_norm("body.*", BatchNormMode::Frozen);
    assert_eq!(changed(trainer(file("steady"), |body| body, frozen)), ["body.4.weight"]);
    assert_eq!(changed(trainer(file("steady"), Exported::always_eval, last())), ["body.4.weight"]);
    assert_eq!(changed(trainer(file("steady"), |body| body, last())).len(), 4);
}

#[test]
fn a_resume_says_if_the_graph_is_another() {
    let out = tempfile::tempdir().unwrap();
    let warnings = |name, steps| {
        run(plain(name).micro_batches(1).max_steps(steps).out(out.path()).resume(), 1)
            .unwrap()
            .warnings
            .concat()
    };
    assert_eq!([warnings("body", 1), warnings("body", 2)], ["", ""]);
    assert_says(warnings("body/train.pt2", 3), &["another graph"]);
}

#[test]
fn a_graph_of_one_mode_gets_a_warning() {
    let warnings = |trainer: Trainer| run(trainer.micro_batches(1), 1).unwrap();
    assert_warns(&warnings(plain("body/train.pt2")), &["train.pt2", "recorded in train()", "evaluations"]);
    assert_warns(&warnings(plain("body/eval.pt2")), &["eval.pt2", "no dropout", "always_eval"]);
    assert_eq!(
        warnings(trainer(file("body/eval.pt2"), Exported::always_eval, Sgd::new(0.1))).warnings,
        [""; 0]
    );

    let traced = |name, adjust| warnings(torch_script::trainer(file(name), adjust));
    assert_warns(
        &traced("train.pt", TorchScript::always_eval),
        &["train.pt", "recorded in train()", "nn::Exported"],
    );
    assert_warns(&traced("eval.pt", |body| body), &["eval.pt", "no dropout"]);
    assert_eq!(traced("eval.pt", TorchScript::always_eval).warnings, [""; 0]);
    assert_eq!(traced("steady.pt", |body| body).warnings, [""; 0]);
}

#[test]
fn what_cannot_be_run_is_named_when_the_file_is_loaded() {
    let scratch = Scratch::new();
    let whole = std::fs::read(file("body/train.pt2")).unwrap();
    let weight = whole.windows(8).position(|name| name == b"weight_0").unwrap() + 200;
    let mut flipped = whole.clone();
    flipped[weight] ^= 1;
    scratch.write("half/train.pt2", &whole);
    for (path, parts) in [
        (file("unknown.pt2"), &["unknown.pt2", "\"torch.ops.torchvision.nms.default\"", "cannot be run"][..]),
        (file("files.pt2"), &["from_file", "cannot be run"]),
        (file("future.pt2"), &["version 9.17", "torch 2.11.0"]),
        (file("pickled.pt2"), &["\"0.weight\" is pickled"]),
        (file("beyond.pt2"), &["not a whole exported program", "weight_0"]),
        (file("double.pt2"), &["\"weight\" is Double", "float()"]),
        (file("steady.pt"), &["nn::TorchScript"]),
        (file("pickle.pt"), &["torch.save", "torch.export.save"]),
        (scratch.write("cut.pt2", &whole[..whole.len() / 2]), &["cut.pt2", "not a whole exported program"]),
        (scratch.write("flipped.pt2", flipped), &["flipped.pt2", "weight_0", "checksum"]),
        (scratch.path("half"), &["eval.pt2\" is missing"]),
        (scratch.path("none.pt2"), &["check the path"]),
    ] {
        let error = run(trainer(path, |body| body, Sgd::new(0.1)), 1).unwrap_err();
        assert_says(error, &[&["building the model"], parts].concat());
    }
    assert_says(
        run(torch_script::trainer(file("static.pt2"), |body| body), 1).unwrap_err(),
        &["torch.export", "nn::Exported"],
    );
    let differing = run_over_tcp(2, 1, |process| plain(["body", "steady"][process]));
    assert_says(differing.into_iter().next().unwrap().unwrap_err(), &["exported model 0"]);
}

#[test]
fn inputs_that_a_graph_does_not_hold_for_are_refused() {
    for (name, parts) in [
        ("static.pt2", &["[20, 12]", "dimension 0 must be 3", "Dim.AUTO"][..]),
        ("branches.pt2", &["% 3) == 0", "[20, 12]"]),
        ("counts.pt2", &["changes \"calls\"", "persistent"]),
    ] {
        assert_says(run(plain(name), 1).unwrap_err(), parts);
    }
    for (name, kind, shape, part) in [
        ("x", Kind::Float, &[2, 12][..], "takes the inputs [\"input\"], and got [\"x\"]"),
        ("input", Kind::Uint8, &[2, 12], "give Float"),
        ("input", Kind::Float, &[2, 3, 4], "give 2 dimensions"),
    ] {
        let model = move |vars: &Vars| {
            let body = Exported::load(vars, file("body"))?;
            Ok(move |batch: &MicroBatch| {
                Loss::per_row(
                    &body.call(&[(name, &Tensor::zeros(shape, (kind, batch.device())))], batch)?["0"],
                )
            })
        };
        assert_says(run(counting(2).train(model, Sgd::new(0.1)), 1).unwrap_err(), &[part]);
    }
}

#[test]
fn the_example_trains_a_module_from_the_recipe() {
    let scratch = Scratch::new();
    let checkout = Path::new(CHECKOUT);
    let execute = |command: &mut Command| Running::start(command.current_dir(checkout)).wait().succeeded();
    execute(
        Command::new(checkout.join(".venv/bin/python"))
            .arg("examples/export_module.py")
            .arg(scratch.path("net")),
    );
    let example = Path::new(env!("PROGRAMS")).join("examples/exported");
    for workers in ["1", "3"] {
        execute(
            Command::new(&example)
                .arg(scratch.path("net"))
                .args(["-w", workers, "--out"])
                .arg(scratch.path(workers)),
        );
    }
    assert!(scratch.json("1/eval.json")["accuracy"].as_f64().unwrap() > 0.75);
    assert!(scratch.bytes("1/model.safetensors") == scratch.bytes("3/model.safetensors"));
}
