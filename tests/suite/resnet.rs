//! The `resnet` program.

use crate::processes::{RESNET, Scratch};
use crate::support::*;

/// torchvision's own network and transforms give our evaluation.
pub fn check_scores(scratch: &Scratch, run: &str, side: &str) -> f64 {
    let theirs = scratch.vision("score", &[run, side]);
    let ours = scratch.json(&format!("{run}/eval.json"));
    // The two scale images with other roundings, which can decide a close row. On equal pixels nothing may differ.
    scratch.run(RESNET, 1, &format!("--evaluate --eval scaled --side {side} --out {run}")).succeeded();
    let on_equal_pixels = scratch.json(&format!("{run}/eval.json"));
    println!("{ours}, and on its pixels {on_equal_pixels}, beside torchvision's {theirs}");
    assert_eq!(on_equal_pixels["accuracy"], theirs["accuracy"]);
    let [loss, loss_on_equal_pixels, expected] =
        [&ours, &on_equal_pixels, &theirs].map(|scores| scores["loss"].as_f64().unwrap());
    assert!((loss_on_equal_pixels - expected).abs() < 1e-5 * expected.max(1.0));
    assert!((loss - expected).abs() < 0.01 * expected.max(1.0));
    ours["accuracy"].as_f64().unwrap()
}

#[test]
fn with_all_augmentation_its_bytes_are_equal_on_any_cluster_and_load_in_torchvision() {
    let scratch = Scratch::new();
    scratch.vision("classes", &[]);
    let augmented = "--color-jitter 0.3 --random-erasing 0.5 --mixup 0.2 --cutmix 1 --micro-batches 3";
    let job = format!("--train train --eval held --side 32 --batch-size 18 --steps 3 --lr 0.002 {augmented}");
    for (processes, more) in [
        (1, "--out one"),
        (1, "-w 3 --out threads"),
        (2, "--max-steps 1 --out resumed"),
        (2, "--resume --out resumed"),
    ] {
        scratch.run(RESNET, processes, &format!("{job} {more}")).succeeded();
    }
    for run in ["threads", "resumed"] {
        assert!(
            scratch.bytes(&format!("{run}/model.safetensors")) == scratch.bytes("one/model.safetensors"),
            "{run}"
        );
    }
    check_scores(&scratch, "one", "32");
    assert_says(
        scratch.run(RESNET, 1, "--predict --eval held --side 32 --out one").succeeded().stderr,
        &["wrote 36 predictions"],
    );
    scratch.write("unsorted/new.png", scratch.bytes("held/bee/1.png"));
    let unsorted = "--predict --replace-predictions --eval unsorted --side 32 --out one";
    assert_says(scratch.run(RESNET, 1, unsorted).succeeded().stderr, &["wrote 1 predictions"]);
}

#[test]
fn it_takes_shards_and_its_own_arrays() {
    let scratch = Scratch::new();
    scratch.copy(&fixture("tables/shard.tar"));
    let local = scratch
        .run(RESNET, 1, "--train shard.tar --side 16 --steps 1 -w 2 --local-batch-norm --out shard")
        .succeeded();
    assert_says(local.stderr, &["BatchNorm normalises each micro-batch by itself"]);
    let weights = epochflow::tch::Tensor::read_safetensors(scratch.path("shard/model.safetensors")).unwrap();
    assert!(weights.iter().any(|(name, tensor)| name == "fc.weight" && tensor.size() == [4, 512]));
    scratch
        .run(RESNET, 1, "--train shard.tar --classes 3 --steps 1")
        .failed(2, &["shard.tar\", row 3", "from 0 to 2"]);
    let new_head = "--init-weights shard --new-weights fc.* --out built-in";
    scratch.run(RESNET, 1, &format!("--side 16 --crop-padding 2 --steps 2 {new_head}")).succeeded();
    let weights =
        epochflow::tch::Tensor::read_safetensors(scratch.path("built-in/model.safetensors")).unwrap();
    assert!(weights.iter().any(|(name, tensor)| name == "fc.bias" && tensor.size() == [10]));

    let split = |data: &str| {
        let flags = format!("--side 16 --validation-split 0.1 --evaluate --out built-in {data}");
        scratch.run(RESNET, 1, &flags).succeeded().stderr.contains("of other data than the run's")
    };
    scratch.vision("classes", &[]);
    for (label, name) in ["ant", "bee", "cat"].into_iter().enumerate() {
        let [from, to] =
            [name.to_owned(), label.to_string()].map(|folder| scratch.path("train").join(folder));
        std::fs::rename(from, to).unwrap();
    }
    assert_eq!([split(""), split("--train train")], [false, true]);
    scratch.run(RESNET, 1, "--local-batch-norm --batch-norm global").failed(2, &["only one of the two"]);
}
