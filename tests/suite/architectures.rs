//! Six architectures of transformers, tiny and exported, against PyTorch.

use std::path::{Path, PathBuf};
use std::time::Duration;

use epochflow::Trainer;
use epochflow::nn::Exported;
use epochflow::prelude::*;

use crate::processes::{Scratch, hugging_face, in_processes, wait_until};
use crate::support::*;

fn trainer(
    graphs: PathBuf,
    inputs: PathBuf,
    rows: i64,
    recipe: impl Into<Recipe>,
    at_step: fn(u64),
) -> Trainer {
    let model = move |vars: &Vars| {
        let model = Exported::load(vars, &graphs)?;
        let inputs = Rows::read(&inputs);
        Ok(move |batch: &MicroBatch| {
            at_step(batch.step());
            let mut inputs = inputs.of(batch);
            let targets = inputs.remove("targets").unwrap();
            let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (&name[..], tensor)).collect();
            Loss::masked_cross_entropy(&model.call(&inputs, batch)?["logits"], &targets, &targets.ge(0))
        })
    };
    counting(rows).batch(8).train(model, recipe)
}

fn check_gradients(names: &[&str]) {
    let scratch = Scratch::new();
    hugging_face("gradients", &scratch.path(""), names);
    // The graphs were exported with 3 rows of 7 tokens. These cases have 5 of 13, and 1 of 1.
    for (name, (case, rows, workers)) in
        names.iter().flat_map(|name| [(0, 5, 1), (0, 5, 3), (1, 1, 1)].map(|one| (name, one)))
    {
        let inputs = scratch.path(&format!("{name}-{case}-inputs"));
        let graph = scratch.path(&format!("{name}.pt2"));
        let report = run(trainer(graph, inputs, rows, KeepGradient, drop), workers).unwrap();
        let mut found = report.weights.tensors().unwrap();
        found.insert("loss".to_owned(), Tensor::from(report.epochs[0].loss as f32));
        let expected = Tensor::read_safetensors(scratch.path(&format!("{name}-{case}-expected"))).unwrap();
        assert_eq!(found.len(), expected.len(), "{name}");
        for (key, tensor) in &expected {
            assert_close(
                &found[key],
                tensor,
                1e-5,
                &format!("{key} of {name}, case {case}, {workers} workers"),
            );
        }
    }
}

#[test]
fn bert_gpt2_and_llama_have_pytorchs_loss_and_gradients() {
    check_gradients(&["bert", "gpt2", "llama"]);
}

#[test]
fn t5_vit_and_resnet_have_pytorchs_loss_gradients_and_running_statistics() {
    check_gradients(&["t5", "vit", "resnet"]);
}

/// `finetune.rs` has the other five, which have a task there.
#[test]
fn t5_with_dropout_has_the_same_bytes_on_any_workers_and_after_a_kill() {
    // The copies of this test, which are its child processes, find its folder by their parent's id.
    fn folder(id: u32) -> PathBuf {
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("t5-{id}"))
    }
    let t5 = |folder: &Path, at_step| {
        let trainer = trainer(folder.to_owned(), folder.join("inputs"), 45, Adam::new(0.01), at_step);
        trainer.micro_batches(4).epochs(2).checkpoint_every(2)
    };
    let parents = folder(std::os::unix::process::parent_id());
    let own = folder(std::process::id());
    if !parents.exists() {
        std::fs::create_dir_all(&own).unwrap();
        hugging_face("t5_with_dropout", &own, &[]);
    }
    let kill = |step| {
        if step == 9 {
            // Checkpoints are written in the background, so even that of the first epoch may lag.
            let run = folder(std::os::unix::process::parent_id()).join("run");
            wait_until(|| run.join("checkpoints/step-000000000008").exists());
            signal_hook::low_level::raise(signal_hook::consts::SIGKILL).unwrap();
        }
    };
    let killed = in_processes(2, 1, |cluster| {
        t5(&parents, kill).out(parents.join("run")).run(cluster.timeout(Duration::from_secs(60))).map(drop)
    });
    assert!(killed.iter().any(|process| process.status.is_none()), "{killed:?}");

    let whole = run(t5(&own, drop).out(own.join("whole")), 1).unwrap();
    assert_eq!(whole.warnings, [""; 0]);
    let three = run(t5(&own, drop).out(own.join("three")), 3).unwrap();
    let resumed = run(t5(&own, drop).out(own.join("run")).resume(), 3).unwrap();
    assert_eq!(resumed.epochs.len(), 1);
    let processes = run_over_tcp(2, 1, |_| t5(&own, drop).out(own.join("processes"))).remove(0).unwrap();
    assert!([three, resumed, processes].iter().all(|report| bytes(&report.weights) == bytes(&whole.weights)));
    std::fs::remove_dir_all(own).unwrap();
}
