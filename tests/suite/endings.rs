//! However a run ends, its status is true, the cause is named, and the work so far is saved.

use std::path::{Path, PathBuf};

use epochflow::prelude::*;
use epochflow::{ErrorKind, Trainer};

use crate::processes::{RIVER, Scratch, WIDE_AND_DEEP, in_processes};
use crate::resume::checkpoints;
use crate::support::*;

/// A directory that a test has in common with the copies of its binary that it starts.
fn shared_with_copies(scratch: &Scratch) -> PathBuf {
    let is_copy = std::env::var_os("EPOCHFLOW_TEST_PROCESS").is_some();
    let owner = if is_copy { std::os::unix::process::parent_id() } else { std::process::id() };
    let name = format!("{owner}-{}", std::thread::current().name().unwrap().replace("::", "-"));
    let link = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !is_copy {
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(scratch.path(""), &link).unwrap();
    }
    link
}

/// Has a gradient penalty, which needs autograd in evaluations too.
fn penalised(asks_for_autograd: bool) -> Trainer {
    let model = move |vars: &Vars| {
        let slope = vars.parameter("slope", &[1], Init::Constant(3.0));
        Ok(move |batch: &MicroBatch| {
            let loss = || {
                let input = batch.floats("value", 1)?.set_requires_grad(true);
                let gradient = Tensor::run_backward(&[(&input * &slope).sum(None)], &[&input], true, true);
                Loss::per_row(&gradient[0].square())
            };
            if asks_for_autograd { epochflow::tch::with_grad(loss) } else { loss() }
        })
    };
    counting(20).batch(10).train(model, Sgd::new(0.25)).eval_on(Source::batches([numbers(0..4)])).epochs(2)
}

#[test]
fn a_crash_in_an_evaluation_costs_no_work_and_a_model_may_ask_for_autograd_there() {
    let scratch = Scratch::new();
    let out = shared_with_copies(&scratch).join("run");
    let ended = in_processes(1, 1, |cluster| penalised(false).out(&out).run(cluster).map(drop)).remove(0);
    assert_eq!(ended.status, None, "{ended:?}");
    assert_says(ended.stderr, &["error: the process crashed with SIGSEGV"]);
    assert_says(String::from_utf8(scratch.bytes("run/error.txt")).unwrap(), &["SIGSEGV"]);
    assert_eq!(checkpoints(&scratch, "run"), ["step-000000000002"]);

    // Each step halves the slope, and the loss is its square.
    let report = run(penalised(true).out(&out).resume(), 2).unwrap();
    let losses: Vec<_> = report.evaluations.iter().map(|one| one.loss).collect();
    assert!(
        losses.len() == 2 && (losses[0].sqrt() - 0.75).abs() + (losses[1].sqrt() - 0.1875).abs() < 1e-6,
        "{losses:?}"
    );
    assert_eq!(scratch.lines("run/epochs.jsonl").len(), 2);
}

#[test]
fn running_out_of_memory_is_named_with_the_size_that_was_wanted() {
    let scratch = Scratch::new();
    let out = shared_with_copies(&scratch).join("run");
    let greedy = |samples: &Samples| {
        std::hint::black_box(vec![1_u8; std::hint::black_box(1 << 60)]);
        Ok(samples.records().clone())
    };
    let pipeline = counting(20).map(greedy).batch(10);
    let ended =
        in_processes(1, 1, |cluster| Witness::default().train(pipeline).out(&out).run(cluster).map(drop));
    assert_eq!(ended[0].status, Some(2), "{ended:?}");
    assert_says(&ended[0].stderr, &["1152921504606846976 bytes", "error: the process is out of memory"]);
    assert_says(String::from_utf8(scratch.bytes("run/error.txt")).unwrap(), &["out of memory"]);

    let river = scratch.start_program_after(RIVER, "--hidden 65535", "ulimit -d 4000000; exec");
    river.wait().failed(2, &["a parameter of the shape [65535, 262140]", "68717379600 bytes"]);
}

#[test]
fn sigusr1_saves_and_stops() {
    let scratch = Scratch::new();
    let running = scratch.start("--batch-size 24 --epochs 1000 --out run");
    scratch.wait_for_a_step("run");
    running.signal("USR1");
    running.wait().failed(1, &["stopped by a signal", "a checkpoint is saved"]);
    let steps = scratch.lines("run/steps.jsonl").len();
    assert_eq!(checkpoints(&scratch, "run").last().unwrap(), &format!("step-{steps:012}"));
}

#[test]
fn a_run_that_trains_nothing_fails_with_the_true_cause_and_saves_no_model() {
    let scratch = Scratch::new();
    let nulls = scratch.write("nulls.csv", "value,other\n,1\n,2\n");
    let bad = scratch.write("bad.jsonl", "{\"value\": [1, 2]}\n{\"value\": [3, 4]}\n");
    let witnessed = |pipeline: Pipeline| Witness::default().train(pipeline.batch(2));
    let infinite = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |_: &MicroBatch| Loss::global(&weight.log()))
    };
    let cases = [
        (witnessed(counting(4).filter(|samples| Ok(mask(samples, |_| false)))), "every row was dropped"),
        (
            witnessed(Pipeline::read(Source::from(nulls).nulls("value", epochflow::data::Nulls::Skip))),
            "every row was dropped",
        ),
        (
            witnessed(Pipeline::read(Source::from(bad).expect_width("value", 1).skip_bad_rows(9))),
            "every row is bad",
        ),
        (
            counting(4).batch(2).train(infinite, Recipe::new(Sgd::new(0.1)).skip_non_finite()),
            "not finite in 4 steps",
        ),
    ];
    for (at, (trainer, cause)) in cases.into_iter().enumerate() {
        let error = run(trainer.epochs(2).out(scratch.path(&at.to_string())), 2).unwrap_err();
        assert!(error.exit_status() == 2 && error.kind() != ErrorKind::Audit, "{error}");
        assert_says(error, &["nothing was trained", cause]);
        assert!(!scratch.path(&format!("{at}/model.safetensors")).exists());
    }
}

#[test]
fn a_full_standard_error_stops_no_program() {
    let scratch = Scratch::new();
    let river = "--segments 4 --pretrain-steps 0 --validation-days 0 --max-steps 1";
    let clicks =
        "--hvd --batch-size 16 --deep_hidden_units 4 --max-steps 1 --eval-batches 1 --eval-batch-size 16";
    for (program, flags) in [(RIVER, river), (WIDE_AND_DEEP, clicks)] {
        scratch.start_program_after(program, flags, "exec 2>/dev/full").wait().succeeded();
    }
}

#[test]
fn a_warning_of_libtorch_is_printed_once() {
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[1], Init::Constant(0.0));
        Ok(move |_: &MicroBatch| {
            let _ = weight.std(true);
            Loss::global(&weight)
        })
    };
    let ended = in_processes(1, 2, |cluster| {
        counting(20).batch(4).train(model, Sgd::new(0.1)).run(cluster).map(drop)
    });
    assert_eq!(ended[0].stderr.matches("degrees of freedom").count(), 1, "{ended:?}");
}
