//! The CUDA path against the CPU's, on the simulated GPUs of `tests/simulated_gpu`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Barrier, Mutex};

use epochflow::nn::BatchNormMode;
use epochflow::optim::schedule::Constant;
use epochflow::optim::{Lamb, Optimizer, Update};
use epochflow::prelude::*;
use epochflow::reports::Report;
use epochflow::tch::Kind;
use epochflow::{DeviceKind, Precision, Trainer};

use crate::gradients::network;
use crate::processes::{CHECKOUT, GPT, Running, Scratch, is_copy_with, python};
use crate::support::*;
use crate::{
    callbacks, embeddings, exported, gradient_stages, gradients, libtorch_layers, precision, recipes,
    torch_script, transformers,
};

pub fn libraries() -> PathBuf {
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulated_gpu");
    Running::start(Command::new(Path::new(CHECKOUT).join("tests/simulated_gpu/build.sh")).arg(&built))
        .wait()
        .succeeded();
    built
}

/// libtorch looks for CUDA once, so a test that uses it needs a process of its own.
pub fn is_copy_on_simulated_gpus() -> bool {
    is_copy_with(&[("LD_LIBRARY_PATH", &libraries())]) && {
        run(counting(1).train(|vars| network(vars, false), Sgd::new(0.0)).device(DeviceKind::Cuda), 1)
            .unwrap();
        true
    }
}

#[track_caller]
fn assert_alike(found: &Report, expected: &Report) {
    let tensors = found.weights.tensors().unwrap();
    expected
        .weights
        .tensors()
        .unwrap()
        .iter()
        .for_each(|(name, tensor)| assert_close(&tensors[name], tensor, 1e-4, name));
    assert!((found.epochs.last().unwrap().loss / expected.epochs.last().unwrap().loss - 1.0).abs() < 1e-4);
}

/// Alone, over NCCL, with a shared GPU, and with processes that share both.
#[track_caller]
fn check(trainer: impl Fn() -> Trainer) {
    let (expected, on_gpu) = (run(trainer(), 1).unwrap(), || trainer().device(DeviceKind::Cuda));
    let clusters = [run_over_tcp(2, 1, |_| on_gpu()), run_over_tcp(3, 2, |_| on_gpu())];
    for [first, rest @ ..] in
        clusters.iter().map(|reports| [0, 1].map(|at| bytes(&reports[at].as_ref().unwrap().weights)))
    {
        assert!(rest.iter().all(|other| *other == first), "the replicas differ");
    }
    let threads = [1, 2, 3].map(|workers| run(on_gpu(), workers));
    threads
        .into_iter()
        .chain(clusters.into_iter().flatten())
        .for_each(|report| assert_alike(&report.unwrap(), &expected));
}

/// It has no form for tensors.
#[derive(Debug)]
struct Averaging;

impl Optimizer for Averaging {
    fn learning_rate(&self) -> f64 {
        0.05
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("sum", 0.0)]
    }

    fn update(&self, update: Update) {
        for ((weight, gradient), sum) in
            update.weights.iter_mut().zip(update.gradient).zip(&mut *update.state[0])
        {
            *sum += gradient;
            *weight -= update.learning_rate as f32 * *sum / update.count as f32;
        }
    }
}

fn dense(recipe: impl Into<Recipe>) -> Trainer {
    // The last batch has fewer rows than some clusters have workers.
    counting(44).batch(20).train(|vars| network(vars, true), recipe).epochs(2)
}

#[test]
fn stages_all_gather_and_reports_give_the_cpus_model() {
    if is_copy_on_simulated_gpus() {
        check(|| gradient_stages::train(gradient_stages::all_stages().clip_norm(0.5).log_norms(2)));
        check(|| crate::examples::two_towers::trainer().unwrap().epochs(1));
        check(|| crate::examples::hard_examples::trainer().unwrap().epochs(2));
    }
}

#[test]
fn sharded_tables_stay_on_the_host_and_give_the_cpus_model() {
    if is_copy_on_simulated_gpus() {
        let trainer = || embeddings::trainer(Recipe::new(Adam::new(0.05)).clip_norm(0.5).log_norms(2));
        let expected = run(trainer(), 1).unwrap();
        assert_alike(&run(trainer().device(DeviceKind::Cuda).shard_tables(), 2).unwrap(), &expected);

        let rounded = trainer().device(DeviceKind::Cuda).wire_format(epochflow::WireFormat::Bf16);
        assert_says(run(rounded, 1).unwrap_err(), &["--wire bf16", "--device cuda, give --wire f32"]);

        let scratch = Scratch::new();
        for (processes, steps) in [(2, 3), (3, 8)] {
            let on_gpu = || trainer().device(DeviceKind::Cuda).max_steps(steps);
            crate::sharded_tables::run_sharded(processes, 1, &scratch.path("run"), on_gpu);
        }
        let expected = expected.weights.tensors().unwrap();
        let found = Tensor::read_safetensors(scratch.path("run/model.safetensors")).unwrap();
        assert_eq!(found.len(), expected.len());
        found.iter().for_each(|(name, tensor)| assert_close(tensor, &expected[name], 1e-4, name));
    }
}

#[test]
fn batch_norm_dropout_groups_and_clipping_give_the_cpus_model() {
    if is_copy_on_simulated_gpus() {
        let recipe = || {
            Recipe::new(Sgd::new(0.02).momentum(0.9))
                .group("1.*", Averaging, Constant)
                .freeze("norm.weight")
                .clip_norm(1.0)
        };
        check(|| dense(recipe()));
        check(|| {
            dense(recipe())
                .micro_batches(5)
                .validation_split(0.2)
                .then(counting(20).batch(10), Sgd::new(0.01))
        });
    }
}

#[test]
fn tables_and_unused_parameters_give_the_cpus_model() {
    if is_copy_on_simulated_gpus() {
        check(|| {
            embeddings::trainer(
                Recipe::new(Adam::adamw(0.01, 0.1))
                    .group("small.*", Ftrl::new(0.1).l1(0.01), Constant)
                    .clip_norm(1.0),
            )
        });
        let rarely = |vars: &Vars| {
            let [common, rare, _never] =
                ["common", "rare", "never"].map(|name| vars.parameter(name, &[3], Init::Constant(1.0)));
            Ok(move |batch: &MicroBatch| {
                let loss = Loss::global(&common.square().sum(None))?.named("common");
                Ok(if values(batch).contains(&7) {
                    loss + Loss::counted(&rare.sum(None), 2.0)?
                } else {
                    loss
                })
            })
        };
        check(|| counting(30).batch(6).train(rarely, Adam::adamw(0.1, 0.1)).epochs(2));
    }
}

#[test]
fn a_checkpoint_moves_between_gpus_and_the_cpu_and_a_torchscript_module_trains() {
    if is_copy_on_simulated_gpus() {
        let scratch = Scratch::new();
        let all: [&dyn Fn() -> Trainer; 2] =
            [&|| dense(Sgd::new(0.02).momentum(0.9)), &|| embeddings::trainer(Adam::new(0.01))];
        for (at, trainer) in all.into_iter().enumerate() {
            let saving = || trainer().out(scratch.path(&at.to_string())).resume();
            run(saving().device(DeviceKind::Cuda).max_steps(2), 2).unwrap();
            run(saving().max_steps(4), 3).unwrap();
            assert_alike(&run(saving().device(DeviceKind::Cuda), 3).unwrap(), &run(trainer(), 1).unwrap());
        }
        python("pytorch_script.py", &["export".as_ref(), &scratch.path("")]);
        let module = || torch_script::trainer(scratch.path("body.pt"), |body| body).micro_batches(2);
        assert_alike(&run(module().device(DeviceKind::Cuda), 2).unwrap(), &run(module(), 1).unwrap());
    }
}

#[test]
fn exported_models_and_libtorchs_own_layers_keep_their_promises() {
    if is_copy_on_simulated_gpus() {
        check(|| exported::plain("steady"));
        check(|| libtorch_layers::with_batch_norm(libtorch_layers::in_mode(BatchNormMode::Global)));
        check(|| gradients::counted(true, Arc::default()).micro_batches(8));
        check(|| recipes::partly_decaying(Adam::adamw(0.5, 0.5)));
        let mixed = || exported::mixed(exported::file("whole.pt2"));
        assert_alike(&run(mixed().device(DeviceKind::Cuda), 1).unwrap(), &run(mixed(), 1).unwrap());
        let narrow =
            run(exported::plain("steady").device(DeviceKind::Cuda).precision(Precision::Bf16), 2).unwrap();
        assert!(
            (narrow.epochs[0].loss / run(exported::plain("steady"), 1).unwrap().epochs[0].loss - 1.0).abs()
                < 0.05
        );

        // Five workers share two GPUs, and so their generators. A GPU's draws are not the CPU's.
        for trainer in [libtorch_layers::noisy, || exported::plain("body")] {
            let on_gpus =
                |workers| run(trainer().micro_batches(6).device(DeviceKind::Cuda), workers).unwrap();
            assert_alike(&on_gpus(5), &on_gpus(1));
            assert_warns(&run(trainer().device(DeviceKind::Cuda), 2).unwrap(), &["--micro-batches"]);
        }
    }
}

#[test]
fn transformers_whole_parameters_and_averages_give_the_cpus_model() {
    if is_copy_on_simulated_gpus() {
        let recipe = || {
            Recipe::new(Sgd::new(0.05)).group("dense.*", Lamb::new(0.01).weight_decay(0.1), Constant).ema(0.5)
        };
        let trainer = || transformers::recomputing(true, recipe()).validation_split(0.3);
        check(trainer);
        let [on_cpu, on_gpus] =
            [DeviceKind::Cpu, DeviceKind::Cuda].map(|device| run(trainer().device(device), 2).unwrap());
        let averaged = |report: &Report| report.evaluations[0].metric("ema/loss").unwrap();
        assert!((averaged(&on_gpus) / averaged(&on_cpu) - 1.0).abs() < 1e-4);
        callbacks::check_predictions_in_a_callback(DeviceKind::Cuda);

        let scratch = Scratch::new();
        let loss = |flags: &str| {
            let out = flags.replace(' ', "");
            let arguments = format!(
                "--layers 1 --width 16 --steps 5 --optimizer muon --dropout 0.1 {flags} --out run{out}"
            );
            let mut command = Command::new(GPT);
            Running::start(command.current_dir(scratch.path("")).args(arguments.split(' ')))
                .wait()
                .succeeded();
            scratch.json(&format!("run{out}/eval.json"))["loss"].as_f64().unwrap()
        };
        // Muon iterates in bf16 on a GPU.
        assert!((loss("--device cuda -w 2") - loss("-w 1")).abs() < 5e-3);
    }
}

#[test]
fn an_overflow_is_run_again_and_what_is_not_finite_is_named() {
    if is_copy_on_simulated_gpus() {
        let steep = |slope| precision::steep(slope, Sgd::new(1.0)).device(DeviceKind::Cuda);
        assert_eq!(precision::weight(&run(steep(100.0), 2).unwrap()), -100.0);
        assert_says(run(steep(1e30), 2).unwrap_err(), &["step 0", "the gradient of \"weight\""]);
    }
}

#[test]
fn the_programs_pass_the_checks_for_a_gpu_machine() {
    let mut script = Command::new(Path::new(CHECKOUT).join(".venv/bin/python"));
    script
        .arg(Path::new(CHECKOUT).join("scripts/gpu.py"))
        // The other parts take minutes here, and other tests cover their models.
        .args("--parts autoencoder classifier river wide_and_deep gpt cases failures".split(' '))
        .args(["--gpus", "2", "--libraries"])
        .arg(libraries());
    script.arg("--programs").arg(env!("PROGRAMS"));
    assert_says(Running::start(&mut script).wait().succeeded().stdout, &["All checks passed"]);
}

#[test]
fn a_step_waits_for_the_gpu_three_times_and_its_batch_is_copied_ahead() {
    let (scratch, libraries) = (Scratch::new(), libraries());
    let counts = |steps: u64| {
        let variables = format!("LD_LIBRARY_PATH={} SIMULATED_GPU_COUNTS=counts", libraries.display());
        scratch
            .start_with(&variables, &format!("--device cuda --batch-size 16 --max-steps {steps}"))
            .wait()
            .succeeded();
        ["host_waits", "pinned_copies"].map(|name| scratch.json("counts")[name].as_u64().unwrap())
    };
    let ([early_waits, early_copies], [waits, copies]) = (counts(10), counts(30));
    // The losses, the buffers and the norm. Each copy ahead is waited for by a thread of its own.
    assert_eq!((waits - copies) - (early_waits - early_copies), 3 * 20);
    assert!(copies > early_copies);
}

#[test]
fn nccl_is_aborted_when_a_peer_dies_and_a_missing_gpu_is_an_error() {
    let scratch = Scratch::new();
    let (variables, hosts) = (
        format!("LD_LIBRARY_PATH={} TMPDIR=. SIMULATED_NCCL_LOG=nccl", libraries().display()),
        scratch.hosts(2),
    );
    let [first, second] = [0, 1].map(|index| {
        scratch.start_with(&variables, &format!("--device cuda --batch-size 16 --out run {hosts} -p {index}"))
    });
    crate::processes::wait_until(|| {
        std::fs::metadata(scratch.path("run/steps.jsonl")).is_ok_and(|about| about.len() > 0)
    });
    second.signal("KILL");
    first.wait().failed(1, &["process 1", "died"]);
    assert_says(String::from_utf8(scratch.bytes("nccl")).unwrap(), &["init rank 1 of 2", "abort rank 0"]);

    scratch
        .start_with("CUDA_VISIBLE_DEVICES=", "--device cuda --out none")
        .wait()
        .failed(2, &["--device cuda", "--device cpu"]);
    assert!(!scratch.path("none").exists());
}

#[test]
fn padded_text_trains_as_on_the_cpu() {
    if is_copy_on_simulated_gpus() {
        let trainer = || crate::padding::bigrams().epochs(4);
        assert_alike(&run(trainer().device(DeviceKind::Cuda), 2).unwrap(), &run(trainer(), 1).unwrap());
    }
}

fn on_simulated_gpus(scratch: &Scratch, variables: &str, flags: &str) -> Running {
    let libraries = libraries();
    let all =
        format!("LD_LIBRARY_PATH={} TMPDIR=. SIMULATED_GPU_COUNTS=counts {variables}", libraries.display());
    scratch.start_with(&all, &format!("--device cuda --batch-size 16 --max-steps 2 {flags}"))
}

#[test]
fn a_fault_of_the_hardware_may_be_retried() {
    let scratch = Scratch::new();
    for operator in [1, 60, 120, 240] {
        let ended = on_simulated_gpus(&scratch, &format!("SIMULATED_GPU_FAULT={operator}"), "").wait();
        ended.failed(1, &["uncorrectable ECC error"]);
    }
    on_simulated_gpus(&scratch, "SIMULATED_GPUS=0", "").wait().failed(1, &["finds no GPU", "nvidia-smi"]);
}

#[test]
fn only_tf32_lets_products_use_it_and_instances_of_one_card_sum_by_copies() {
    let scratch = Scratch::new();
    for precision in ["f32", "tf32"] {
        on_simulated_gpus(&scratch, "", &format!("--precision {precision}")).wait().succeeded();
        assert_eq!(scratch.json("counts")["tf32_products"] != 0, precision == "tf32");
    }
    on_simulated_gpus(&scratch, "SIMULATED_MIG=1 SIMULATED_NCCL_LOG=nccl", "-w 2").wait().succeeded();
    assert!(!scratch.path("nccl").exists());
    let ended = on_simulated_gpus(&scratch, "TMPDIR=absent", "-w 2").wait();
    ended.failed(1, &["NCCL failed", "absent"]);
}

#[test]
fn a_class_out_of_range_is_named_and_never_reaches_a_kernel() {
    if is_copy_on_simulated_gpus() {
        for kind in 0..3 {
            let model = move |vars: &Vars| {
                let logits = vars.parameter("logits", &[1, 5], Init::Constant(0.0));
                Ok(move |batch: &MicroBatch| {
                    let classes = batch.tensor("value")? - 1;
                    let logits = logits.expand([batch.len() as i64, 5], false);
                    match kind {
                        0 => Loss::cross_entropy(&logits, &classes),
                        1 => Loss::masked_cross_entropy(&logits, &classes, &classes.lt(100)),
                        _ => Loss::weighted_cross_entropy(&logits, &classes, &logits.get(0).ones_like()),
                    }
                })
            };
            let trainer = counting(8).batch(8).train(model, Sgd::new(0.1)).device(DeviceKind::Cuda);
            let error = run(trainer, 1).unwrap_err();
            assert_eq!(error.exit_status(), 2);
            assert_says(error, &["step 0", "3 classes outside 0 to 4"]);
        }
    }
}

#[test]
fn each_gpu_draws_its_own_numbers_and_the_same_in_every_run() {
    if is_copy_on_simulated_gpus() {
        let draws = || {
            let seen = Arc::new(Mutex::new(BTreeSet::new()));
            let shared = seen.clone();
            let both_seeded = Arc::new(Barrier::new(2));
            let model = move |vars: &Vars| {
                let weight = vars.parameter("weight", &[], Init::Constant(0.0));
                let (seen, both_seeded) = (shared.clone(), both_seeded.clone());
                Ok(move |batch: &MicroBatch| {
                    both_seeded.wait();
                    let draw = Tensor::randint(1 << 40, [], (Kind::Int64, batch.device()));
                    seen.lock().unwrap().insert(draw.int64_value(&[]));
                    Loss::global(&weight)
                })
            };
            run(counting(12).batch(4).train(model, Sgd::new(0.0)).device(DeviceKind::Cuda), 2).unwrap();
            seen.lock().unwrap().clone()
        };
        let first = draws();
        assert_eq!((first.len(), &first), (6, &draws()));
    }
}

/// Returns the simulation's counts and NCCL's log for a run in a copy of this binary, where it does not return.
fn counts_of(variant: &str, trainer: impl FnOnce() -> Trainer) -> (serde_json::Value, String) {
    const VARIANT: &str = "EPOCHFLOW_TEST_VARIANT";
    match std::env::var(VARIANT) {
        Ok(wanted) if wanted == variant => {
            run(trainer().device(DeviceKind::Cuda), 2).unwrap();
            std::process::exit(0);
        }
        Ok(_) => return Default::default(),
        Err(_) => {}
    }
    let scratch = Scratch::new();
    let mut copy = Command::new(std::env::current_exe().unwrap());
    copy.args([std::thread::current().name().unwrap(), "--exact"]).current_dir(scratch.path(""));
    copy.envs([(VARIANT, variant), ("SIMULATED_GPU_COUNTS", "counts"), ("SIMULATED_NCCL_LOG", "nccl")]);
    Running::start(copy.env("LD_LIBRARY_PATH", libraries())).wait().succeeded();
    (scratch.json("counts"), String::from_utf8(scratch.bytes("nccl")).unwrap())
}

#[test]
fn a_new_phase_holds_no_second_optimizer_state_and_keeps_its_connection() {
    let one_phase = || {
        let model = |vars: &Vars| {
            let table = Embedding::new(vars / "table", 1 << 17, 8, Init::Constant(0.0))?;
            Ok(move |batch: &MicroBatch| Loss::per_row(&table.forward(&batch.tensor("value")?, batch)?))
        };
        counting(8).batch(4).train(model, Adam::new(0.1))
    };
    let (one, _) = counts_of("one", one_phase);
    let (two, nccl) = counts_of("two", || one_phase().then(counting(8).batch(4), Adam::new(0.1)));
    let [one, two] = [one, two].map(|counts| counts["peak_device_bytes"].as_f64().unwrap());
    assert!(one > 2.0 * 3.0 * 4e6 && two < 1.02 * one, "{one} and {two}");
    assert_eq!(nccl.matches("init").count(), 2, "{nccl}");
}

fn with_large_buffer(steps: i64, changes: bool) -> Trainer {
    let model = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(1.0));
        let table = vars.buffer("table", Tensor::ones([1 << 18], (Kind::Float, vars.device())));
        Ok(move |_: &MicroBatch| {
            if changes {
                // This write bypasses the version counter.
                let _ = table.data().get(7).f_mul_scalar_(2.0)?;
            }
            Loss::global(&(&weight * table.get(7)))
        })
    };
    counting(2 * steps).batch(2).train(model, Sgd::new(0.1)).micro_batches(2)
}

#[test]
fn a_constant_buffer_stays_on_its_gpu() {
    let counts = [("2", 2), ("12", 12)]
        .map(|(variant, steps)| counts_of(variant, || with_large_buffer(steps, false)).0);
    let [few, many] = counts.map(|counts| counts["transferred_bytes"].as_u64().unwrap());
    assert!(many - few < 10_000, "{few} and {many}");
}

#[test]
fn a_large_buffer_that_changes_is_read_back() {
    if is_copy_on_simulated_gpus() {
        let report = run(with_large_buffer(4, true).device(DeviceKind::Cuda), 1).unwrap();
        assert_eq!(report.weights.tensors().unwrap()["table"].double_value(&[7]), 16.0);
        assert_alike(&report, &run(with_large_buffer(4, true), 1).unwrap());
    }
}
