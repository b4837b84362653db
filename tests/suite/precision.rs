//! `bf16` and `f16` on the CPU, against PyTorch's autocast.

use std::path::Path;

use epochflow::prelude::*;
use epochflow::tch::Kind;
use epochflow::{Precision, Trainer};

use crate::gradients::{network, scalar};
use crate::processes::{CHECKOUT, Scratch, python};
use crate::resume::check_every_step;
use crate::support::*;

#[test]
fn the_losses_are_those_of_pytorchs_autocast_and_the_weights_stay_in_f32() {
    let scratch = Scratch::new();
    let data = Path::new(CHECKOUT).join("pipelines/data/fashion-mnist.parquet");
    scratch.train(1, "--max-steps 0 --out start");
    let losses = |precision: &str| {
        scratch.train(1, &format!("--precision {precision} --batch-size 32 --dropout 0 --max-steps 2 --log-samples --out {precision}"));
        scratch
            .lines(&format!("{precision}/steps.jsonl"))
            .iter()
            .map(|line| line["loss"].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let exact = losses("f32");
    for precision in ["bf16", "f16"] {
        let ours = losses(precision);
        let theirs = python(
            "pytorch_steps.py",
            &[&scratch.path("start/model.safetensors"), &scratch.path(precision), &data, precision.as_ref()],
        );
        let error =
            |found: &[f64], step: usize| (found[step] / theirs["losses"][step].as_f64().unwrap() - 1.0).abs();
        println!("{precision}: {ours:?} against {} and {exact:?} in f32", theirs["losses"]);
        assert!(error(&ours, 0) < 1e-6 && error(&ours, 1) < 1e-3);
        // The rounding errors of one step may cancel, as they do with AVX-512's own `f16`.
        assert!((0..2).any(|step| error(&exact, step) > error(&ours, step) + 1e-5));
        assert_eq!(theirs["types"], serde_json::json!(["torch.float32", "torch.int64"]));
    }
}

/// One weight, whose gradient in the narrow type is `slope` from the row of value 7, and 0 from all others.
pub fn steep(slope: f64, recipe: impl Into<Recipe>) -> Trainer {
    let model = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[1, 1], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            let marks = batch.floats("value", 1)?.eq(7.0).to_kind(Kind::Float);
            let terms = (marks.ones_like().mm(&weight).to_kind(Kind::Float) * marks * slope).sum(None);
            Loss::out_of(&terms, 1.0)
        })
    };
    counting(16).shuffle_buffer(0).batch(8).train(model, recipe).precision(Precision::F16)
}

pub fn weight(report: &epochflow::reports::Report) -> f64 {
    report.weights.tensors().unwrap()["weight"].double_value(&[0, 0])
}

#[test]
fn an_overflow_on_one_worker_has_all_run_the_batch_again_at_a_lower_scale() {
    let scratch = Scratch::new();
    // 100 · 2⁹ is the most that fits under f16's 65,504.
    for report in run_over_tcp(2, 2, |_| steep(100.0, Sgd::new(1.0)).out(scratch.path("run"))) {
        let report = report.unwrap();
        assert_eq!((weight(&report), report.epochs[0].rows, report.epochs[0].audit.dropped), (-100.0, 16, 0));
    }
    let scales = || {
        scratch
            .lines("run/steps.jsonl")
            .iter()
            .map(|line| line["loss_scale"].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(scales(), [512.0; 2]);
    // With no slope, only the checkpoint can say that the scale is low, and for how long it has been.
    run(steep(0.0, Sgd::new(1.0)).out(scratch.path("run")).resume().steps(2002), 1).unwrap();
    assert_eq!(scales()[1999..], [512.0, 1024.0, 1024.0]);
}

#[test]
fn the_scale_saves_a_gradient_that_f16_would_round_to_zero() {
    assert!((weight(&run(steep(1e-8, Sgd::new(1e8)), 2).unwrap()) + 1.0).abs() < 1e-3);
    let clipped = run(steep(100.0, Recipe::new(Sgd::new(1.0)).clip_norm(2.0)), 2).unwrap();
    assert!((weight(&clipped) + 2.0).abs() < 1e-5);
}

#[test]
fn a_gradient_that_no_scale_cures_is_an_error_or_a_skipped_step() {
    let trainer = |recipe: Recipe| {
        let model = |vars: &Vars| {
            let root = vars.parameter("root", &[1], Init::Constant(0.0));
            Ok(move |batch: &MicroBatch| {
                Loss::global(&if batch.step() == 0 { root.sqrt() } else { &root * 0.5 })
            })
        };
        counting(16).batch(8).train(model, recipe).precision(Precision::F16)
    };
    assert_says(run(trainer(Sgd::new(1.0).into()), 2).unwrap_err(), &["step 0", "the gradient of \"root\""]);
    let scratch = Scratch::new();
    let report =
        run(trainer(Recipe::new(Sgd::new(1.0)).skip_non_finite()).out(scratch.path("run")), 2).unwrap();
    assert_eq!((scalar(&report, "root"), report.epochs[0].audit.dropped), (-0.5, 8));
    assert_eq!(scratch.lines("run/steps.jsonl")[1]["loss_scale"], 65536.0);
}

#[test]
fn narrow_runs_stop_and_resume_on_any_workers_to_the_same_bytes() {
    for precision in [Precision::Bf16, Precision::F16] {
        check_every_step(|| {
            counting(40)
                .batch(6)
                .train(|vars| network(vars, true), Adam::new(0.01))
                .epochs(2)
                .precision(precision)
        });
    }
}

#[test]
fn tables_and_recurrent_layers_train_in_both() {
    let scratch = Scratch::new();
    for (program, flags) in [
        (crate::processes::RIVER, "--segments 4 --pretrain-steps 0 --validation-days 0"),
        (
            crate::processes::WIDE_AND_DEEP,
            "--deep_hidden_units 8 --batch-size 64 --eval-batches 1 --eval-batch-size 64",
        ),
    ] {
        let [exact, narrow @ ..] = ["f32", "bf16", "f16"].map(|precision| {
            scratch
                .run(program, 1, &format!("{flags} -w 2 --max-steps 3 --precision {precision} --out run"))
                .succeeded();
            let loss = scratch.lines("run/steps.jsonl")[2]["loss"].as_f64().unwrap();
            std::fs::remove_dir_all(scratch.path("run")).map(|()| loss).unwrap()
        });
        assert!(
            narrow.iter().all(|&loss| loss != exact && (loss / exact - 1.0).abs() < 0.02),
            "{narrow:?} {exact}"
        );
    }
}
