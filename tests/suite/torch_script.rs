//! Modules that PyTorch has exported.

use std::path::{Path, PathBuf};
use std::process::Command;

use epochflow::Trainer;
use epochflow::nn::TorchScript;
use epochflow::prelude::*;

use crate::gradients::features;
use crate::processes::{CHECKOUT, Running, Scratch, python};
use crate::support::*;

pub fn trainer(file: PathBuf, adjust: fn(TorchScript) -> TorchScript) -> Trainer {
    let model = move |vars: &Vars| {
        let body = adjust(TorchScript::load(vars / "body", &file)?);
        let head = Dense::new(vars / "head", 8, 1)?;
        Ok(move |batch: &MicroBatch| {
            let (input, target) = features(batch)?;
            Loss::mse(&head.forward(&body.forward(&input, batch)?)?, &target)
        })
    };
    counting(60).shuffle_buffer(0).batch(20).train(model, Sgd::new(0.1))
}

#[test]
fn a_module_trains_as_in_pytorch_and_keeps_its_names_and_buffers() {
    let scratch = Scratch::new();
    let script = |task: &str| python("pytorch_script.py", &[task.as_ref(), &scratch.path("")]);
    script("export");
    let plain = || trainer(scratch.path("body.pt"), |body| body);
    run(plain().max_steps(0), 1).unwrap().weights.save(scratch.path("start")).unwrap();
    run(plain(), 1).unwrap().weights.save(scratch.path("end")).unwrap();
    assert!(script("compare").as_f64().unwrap() < 1e-6);

    // libtorch's BatchNorm follows the micro-batches, so fixing those fixes the model.
    let whole = bytes(&run(plain().micro_batches(4), 1).unwrap().weights);
    let saving = || plain().micro_batches(4).out(scratch.path("run")).resume();
    run(saving().max_steps(1), 3).unwrap();
    assert!(
        run_over_tcp(2, 2, |_| saving()).into_iter().all(|report| bytes(&report.unwrap().weights) == whole)
    );

    let still = run(trainer(scratch.path("body.pt"), TorchScript::always_eval), 2).unwrap();
    assert_eq!(still.weights.tensors().unwrap()["body.1.num_batches_tracked"].int64_value(&[]), 0);
    for (file, message) in [
        ("assigns.pt", "assigns to its buffer \"calls\""),
        ("end", "is not a TorchScript module"),
        ("none", "check the path"),
    ] {
        assert_says(run(trainer(scratch.path(file), |body| body), 1).unwrap_err(), &[message]);
    }
}

#[test]
fn the_example_fine_tunes_a_backbone_from_pytorch() {
    let scratch = Scratch::new();
    let checkout = Path::new(CHECKOUT);
    let execute = |command: &mut Command| Running::start(command.current_dir(checkout)).wait().succeeded();
    execute(
        Command::new(checkout.join(".venv/bin/python"))
            .arg("examples/export_backbone.py")
            .arg(scratch.path("net")),
    );
    let example = Path::new(env!("PROGRAMS")).join("examples/fine_tune");
    execute(
        Command::new(example)
            .arg(scratch.path("net"))
            .args(["-w", "2", "--epochs", "2", "--out"])
            .arg(scratch.path("run")),
    );
    let last = scratch.lines("run/evaluations.jsonl").pop().unwrap();
    assert!(last["phase"] == 1 && last["accuracy"].as_f64().unwrap() > 0.75, "{last}");
}

#[test]
fn weights_load_from_shards_and_by_either_name_of_a_tie() {
    let scratch = Scratch::new();
    Tensor::write_safetensors(&[("head", Tensor::from_slice(&[1_f32, 2.0]))], scratch.path("1.safetensors"))
        .unwrap();
    Tensor::write_safetensors(&[("bias", Tensor::from_slice(&[3_f32]))], scratch.path("2.safetensors"))
        .unwrap();
    let load = |weight_map: &str| {
        let index =
            scratch.write("model.safetensors.index.json", format!(r#"{{"weight_map": {{{weight_map}}}}}"#));
        let model = |vars: &Vars| {
            let parameters = [("words", 2), ("bias", 1)]
                .map(|(name, len)| vars.parameter(name, &[len], Init::Constant(0.0)));
            vars.alias("head", "words");
            Ok(move |_: &MicroBatch| Loss::global(&Tensor::cat(&parameters, 0).sum(None)))
        };
        run(counting(1).batch(1).train(model, Sgd::new(0.0)).init_weights(index), 1)
    };
    assert_eq!(load(r#""head": "1.safetensors", "bias": "2.safetensors""#).unwrap().epochs[0].loss, 6.0);
    assert_says(load(r#""head": "1.safetensors""#).unwrap_err(), &["\"bias\" is missing"]);
    assert_says(load(r#""head": "3.safetensors""#).unwrap_err(), &["cannot read", "3.safetensors"]);
}
