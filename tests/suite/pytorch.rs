//! The autoencoder against the same model in PyTorch.

use std::path::Path;

use crate::processes::{CHECKOUT, Scratch, python};

/// `train` is how the autoencoder finds `data`, which PyTorch reads by itself.
pub fn check_two_steps(scratch: &Scratch, train: &str, data: &Path) {
    scratch.train(1, &format!("{train} --max-steps 0 --out start"));
    let start = scratch.path("start/model.safetensors");
    for workers in [1, 3] {
        let run = format!("run-{workers}");
        scratch
            .train(1, &format!("{train} -w {workers} --dropout 0 --max-steps 2 --log-samples --out {run}"));
        let theirs = python("pytorch_steps.py", &[&start, &scratch.path(&run), data]);

        let ours = scratch.lines(&format!("{run}/steps.jsonl"));
        assert_eq!(ours.len(), 2);
        for (step, line) in ours.iter().enumerate() {
            let ours = line["loss"].as_f64().unwrap();
            let theirs = theirs["losses"][step].as_f64().unwrap();
            println!("-w {workers}, step {step}: {ours} against PyTorch's {theirs}");
            assert!((ours / theirs - 1.0).abs() < 1e-4);
        }
        // Two steps move a weight by about 2e-3.
        for (name, distance) in theirs["distances"].as_object().unwrap() {
            assert!(distance.as_f64().unwrap() < 2e-5, "{name} is off by {distance}");
        }
    }
}

#[test]
fn pytorch_gets_the_same_losses_and_weights_from_the_same_samples() {
    check_two_steps(&Scratch::new(), "", &Path::new(CHECKOUT).join("pipelines/data/fashion-mnist.parquet"));
}

/// `sources` is how the autoencoder finds its data. PyTorch reads the held-out part of `data`.
pub fn check_evaluation(scratch: &Scratch, sources: &str, data: &Path, rows: u64) {
    let result = || scratch.json("run/eval.json");
    scratch.train(1, &format!("{sources} --epochs 1 -w 2 --out run"));
    let after_training = result();
    assert_eq!(scratch.lines("run/epochs.jsonl")[0]["eval"], after_training);
    scratch.train(2, &format!("{sources} --evaluate --batch-size 333 --out run"));
    scratch.train(2, &format!("{sources} --predict --keys label -w 2 --out run"));

    let theirs = python("pytorch_scores.py", &[&scratch.path("run"), data]);
    println!("{after_training} against PyTorch's {theirs}");
    for ours in [after_training, result()] {
        assert_eq!((&ours["rows"], &ours["accuracy"]), (&rows.into(), &theirs["accuracy"]));
        assert!((ours["loss"].as_f64().unwrap() / theirs["loss"].as_f64().unwrap() - 1.0).abs() < 1e-5);
    }
    scratch.autoencoder(&format!("{sources} --predict --out run")).failed(2, &["holds earlier predictions"]);
}

#[test]
fn pytorch_gets_the_same_scores_and_predictions_from_the_saved_model() {
    let scratch = Scratch::new();
    let data = Path::new(CHECKOUT).join("pipelines/data/fashion-mnist.parquet");
    std::os::unix::fs::symlink(&data, scratch.path("images")).unwrap();
    check_evaluation(&scratch, "--eval images", &data, 6000);
}

#[test]
fn a_state_dict_from_pytorch_gives_pytorchs_loss() {
    let scratch = Scratch::new();
    let data = Path::new(CHECKOUT).join("pipelines/data/fashion-mnist.parquet");
    let theirs = python("pytorch_initial.py", &[&scratch.path("theirs"), &data]).as_f64().unwrap();
    std::os::unix::fs::symlink(&data, scratch.path("images")).unwrap();
    scratch.train(2, "--evaluate --eval images --init-weights theirs --out run");
    assert!((scratch.json("run/eval.json")["loss"].as_f64().unwrap() / theirs - 1.0).abs() < 1e-6);
}
