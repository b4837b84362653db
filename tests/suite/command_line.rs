//! The built programs as a user runs them.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, FixedSizeListArray, UInt8Array};
use epochflow::arrow::datatypes::UInt8Type;
use serde_json::{Value, json};

use crate::oracle::{Filter, Job};
use crate::processes::{CHECKOUT, Running, Scratch, python, wait_until};
use crate::support::*;

/// `lists.parquet` and `wide.parquet` hold the same 50 generated images.
fn with_images() -> Scratch {
    let (scratch, pixel) = (Scratch::new(), |row: usize, at: usize| (row * 31 + at * at) as u8);
    let labels =
        ("label".to_owned(), Arc::new(UInt8Array::from_iter_values((0..50).map(|row| row % 10))) as ArrayRef);
    let images = (0..50).map(|row| Some((0..784).map(move |at| Some(pixel(row, at)))));
    let images =
        Arc::new(FixedSizeListArray::from_iter_primitive::<UInt8Type, _, _>(images, 784)) as ArrayRef;
    write_parquet(&scratch.path("lists.parquet"), &table([("image".to_owned(), images), labels.clone()]), 7);
    let column = |at| Arc::new(UInt8Array::from_iter_values((0..50).map(|row| pixel(row, at)))) as ArrayRef;
    let columns = (0..784).map(|at| (format!("pixel{at}"), column(at)));
    let columns: Vec<_> = columns.chain([labels]).collect();
    write_parquet(&scratch.path("wide.parquet"), &table(columns.clone()), 7);
    write_parquet(&scratch.path("reversed.parquet"), &table(columns.into_iter().rev()), 7);
    scratch
}

#[test]
fn every_kind_of_cluster_writes_the_same_samples_and_the_same_model() {
    let scratch = with_images();
    let common = "--epochs 2 --batch-size 16 --seed 5 --lr 0.002 --micro-batches 4 --log-samples";
    let job = Job {
        files: vec![50],
        group_rows: 7,
        seed: 5,
        epochs: 2,
        batch: 16,
        buffer: 50,
        filters: [Filter::NONE; 3],
    };
    let steps = job.steps().into_iter().zip(0..);
    let expected: Vec<_> = steps
        .flat_map(|((epoch, ids), step)| {
            ids.into_iter().zip(step % 4 * 16..).map(move |(id, at)| [epoch, step, at, id as u64])
        })
        .collect();
    for (run, processes, arguments) in [
        ("a", 1, "--train lists.parquet"),
        ("b", 1, "--train lists.parquet --threads 3 -z"),
        ("c", 2, "--train lists.parquet -w 2 -r"),
        ("d", 2, "--train wide.parquet --image pixel*"),
    ] {
        scratch.train(processes, &format!("{common} {arguments} --out {run}"));
        assert_eq!(scratch.samples(run), expected);
        for file in ["model.safetensors", "steps.jsonl"] {
            assert!(
                fs::read(scratch.path(run).join(file)).unwrap()
                    == fs::read(scratch.path("a").join(file)).unwrap(),
                "{run}/{file}"
            );
        }
    }

    let (steps, epochs) = (scratch.lines("c/steps.jsonl"), scratch.lines("c/epochs.jsonl"));
    let fields =
        |line: &Value, names: &[&str]| names.iter().map(|&name| line[name].clone()).collect::<Value>();
    assert_eq!(fields(&steps[7], &["step", "epoch", "rows", "lr"]), json!([7, 1, 2, 0.002]));
    assert_eq!(fields(&epochs[1], &["epoch", "rows", "steps"]), json!([1, 50, 4]));
    let number = |line: &Value, name: &str| line[name].as_f64().unwrap();
    let weighted: f64 =
        steps[4..].iter().map(|step| number(step, "loss") * number(step, "rows") / 50.0).sum();
    assert!((number(&epochs[1], "loss") - weighted).abs() < 1e-9);
    assert!((number(&epochs[1], "rows_per_s") * number(&epochs[1], "seconds") - 50.0).abs() < 1e-6);
    assert!(number(&epochs[1], "rss_bytes") > 1e7);
    let about: Value = serde_json::from_slice(&fs::read(scratch.path("c/run.json")).unwrap()).unwrap();
    assert_eq!(fields(&about["settings"], &["seed", "shuffle_buffer", "batch_size"]), json!([5, 50, 16]));
    assert_eq!(fields(&about["manifest"]["files"][0], &["path", "rows"]), json!(["lists.parquet", 50]));
}

#[test]
fn a_pattern_gives_held_out_columns_in_the_order_that_was_trained_on() {
    let scratch = with_images();
    let score = |arguments: &str, run: &str| {
        scratch.autoencoder(&format!("--image pixel* --batch-size 16 {arguments} --out {run}")).succeeded();
        serde_json::from_slice::<Value>(&fs::read(scratch.path(run).join("eval.json")).unwrap()).unwrap()
    };
    let expected = score("--epochs 1 --train wide.parquet --eval wide.parquet", "a");
    assert_eq!(score("--epochs 1 --train wide.parquet --eval reversed.parquet", "b"), expected);
    assert_eq!(score("--evaluate --eval reversed.parquet", "a"), expected);
    let onward =
        "--max-steps 0 --init-weights a/model.safetensors --train reversed.parquet --eval reversed.parquet";
    assert_eq!(score(onward, "c")["loss"], expected["loss"]);
}

#[test]
fn the_built_in_data_trains_with_no_flags_but_the_epochs_and_prints_plain_lines() {
    let ended = Scratch::new().autoencoder("--epochs 2").succeeded();
    assert_says(&ended.stderr, &["epoch 2/2: 6000 rows, 6 steps,", "rows/s", "(decoder ", ", classifier "]);
    assert!(!ended.stderr.contains(['\r', '\x1b']));
}

#[test]
fn a_bad_path_column_shape_or_flag_gets_one_message_and_leaves_the_directory_usable() {
    let scratch = with_images();
    fs::create_dir(scratch.path("empty")).unwrap();
    fs::write(scratch.path("hosts"), "127.0.0.1:1\n").unwrap();
    for (arguments, message) in [
        ("--train absent.parquet", "cannot read \"absent.parquet\""),
        ("--train *.pq", "no file matches \"*.pq\""),
        ("--train lists.parquet --label class", "no column \"class\"; the columns are \"image\", \"label\""),
        ("--train wide.parquet --image pixel1*", "has a width of 111, but the model needs 784"),
        ("--train wide.parquet --image pixel* --label pixel1", "a class is a whole number from 0 to 9"),
        ("--train lists.parquet empty", "\"empty\" holds no data files"),
        ("--checkpoint-every 0", "--checkpoint-every is 0"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--micro-batches 0", "--micro-batches is 0"),
        ("--lr -1", "the learning rate is -1"),
        ("--dropout 1", "a dropout of 1"),
        ("-w 0", "-w is 0"),
        ("-n 2 -p 2", "-p must be below -n"),
        ("-n 2 -h hosts", "has addresses for 1"),
        ("--init-weights hosts", "\"hosts\": is not a whole safetensors file"),
    ] {
        scratch.autoencoder(&format!("{arguments} --out run")).failed(2, &[message]);
    }
    let unknown = scratch.autoencoder("--epoch 3");
    assert!(unknown.status == Some(2) && unknown.stderr.contains("'--epochs'"), "{unknown:?}");
    assert_says(
        scratch.autoencoder("--help").succeeded().stdout,
        &["two-headed", "-h, --hostfile", "--dropout"],
    );
    scratch.train(1, "--max-steps 1 --out run");
    scratch
        .autoencoder("--lr 1e39 --max-steps 1 --out huge")
        .failed(2, &["the parameter \"encoder.0.weight\" is not finite"]);
    assert!(!scratch.path("huge/model.safetensors").exists());
}

#[test]
fn a_directory_that_holds_a_run_or_is_being_written_is_refused() {
    let scratch = Scratch::new();
    let running = scratch.start("--epochs 1000 --out run");
    wait_until(|| fs::metadata(scratch.path("run/steps.jsonl")).is_ok_and(|steps| steps.len() > 0));
    scratch.autoencoder("--out run").failed(2, &["another run is writing \"run\""]);
    drop(running);
    let steps = fs::read(scratch.path("run/steps.jsonl")).unwrap();
    scratch.autoencoder("--out run").failed(2, &["\"run\" holds a run already"]);
    scratch
        .autoencoder("--evaluate --validation-split 0.1 --init-weights none --out run")
        .failed(2, &["has not ended; finish it with --resume"]);
    assert_eq!(fs::read(scratch.path("run/steps.jsonl")).unwrap(), steps);
}

#[test]
fn initial_weights_are_matched_by_name() {
    let scratch = Scratch::new();
    let model = |run: &str| {
        epochflow::tch::Tensor::read_safetensors(scratch.path(run).join("model.safetensors")).unwrap()
    };
    scratch.train(1, "--max-steps 1 --out first");
    scratch.train(2, "--max-steps 0 --seed 1 --init-weights first/model.safetensors --out copy");
    let [first, copy] =
        ["first", "copy"].map(|run| fs::read(scratch.path(run).join("model.safetensors")).unwrap());
    assert!(first == copy);

    let mut partial = model("first");
    partial.retain(|(name, _)| name != "output.bias");
    partial
        .iter_mut()
        .filter(|(name, _)| name == "output.weight")
        .for_each(|(_, weight)| *weight = weight.narrow(0, 0, 3));
    epochflow::tch::Tensor::write_safetensors(&partial, scratch.path("partial")).unwrap();
    scratch
        .autoencoder("--init-weights partial")
        .failed(2, &["\"output.weight\" has the shape [3, 32], and the model [10, 32]"]);
    scratch
        .autoencoder("--init-weights partial --new-weights output.weight")
        .failed(2, &["\"output.bias\" is missing"]);
    scratch.train(1, "--max-steps 0 --init-weights partial --new-weights output.* --out headed");
    let (first, headed) = (model("first"), model("headed"));
    let changed = first.iter().filter(|entry| !headed.contains(entry)).map(|(name, _)| name.as_str());
    assert_eq!(changed.collect::<std::collections::BTreeSet<_>>(), ["output.bias", "output.weight"].into());
}

#[test]
fn the_examples_run() {
    for (name, output) in [
        ("quickstart", "done after 235 steps"),
        ("custom_stage", "trained on 5410 rows and dropped 590"),
        ("custom_operator", "epoch 0: 6000 of 6000 rows\nepoch 1: 5"),
        ("custom_source", "is 1.80 Fahrenheit"),
        ("by_hand", "epoch 2: 6000 rows"),
    ] {
        let program = Path::new(env!("PROGRAMS")).join("examples").join(name);
        let ended = Running::start(Command::new(program).args(["-w", "2"]).current_dir(CHECKOUT)).wait();
        let ended = ended.succeeded();
        assert_says(ended.stdout + &ended.stderr, &[output]);
    }
}

#[test]
fn the_classifier_learns_and_tensorboard_reads_one_run_across_a_resume() {
    let scratch = Scratch::new();
    let common = "--epochs 2 --micro-batches 2 --resume";
    scratch.classifier(&format!("{common} --out whole")).succeeded();
    scratch.classifier(&format!("{common} --out run -w 2 --max-steps 50")).succeeded();
    // The steps after the epoch's checkpoint are taken twice.
    fs::remove_dir_all(scratch.path("run/checkpoints/step-000000000050")).unwrap();
    scratch.classifier(&format!("{common} --out run -w 3")).succeeded();
    for file in ["model.safetensors", "steps.jsonl", "evaluations.jsonl", "eval.json"] {
        assert!(
            fs::read(scratch.path("run").join(file)).unwrap()
                == fs::read(scratch.path("whole").join(file)).unwrap(),
            "{file}"
        );
    }
    let last = &scratch.lines("run/epochs.jsonl")[1]["eval"];
    assert!(last["accuracy"].as_f64().unwrap() > 0.55 && last["top5"].as_f64().unwrap() > 0.95, "{last}");

    let scalars = python("tensorboard_scalars.py", &[&scratch.path("run")]);
    for (tag, log, step, field) in [
        ("train/loss", "steps", "step", "loss"),
        ("train/loss/cross_entropy", "steps", "step", "loss"),
        ("train/lr", "steps", "step", "lr"),
        ("eval/top5", "evaluations", "steps", "top5"),
    ] {
        // An evaluation stands at the last step before it.
        let point = |line: &Value| {
            json!([
                line[step].as_u64().unwrap() - u64::from(log == "evaluations"),
                f64::from(line[field].as_f64().unwrap() as f32)
            ])
        };
        assert_eq!(
            scalars[tag],
            scratch.lines(&format!("run/{log}.jsonl")).iter().map(point).collect::<Value>(),
            "{tag}"
        );
    }
}

#[test]
fn scoring_a_validation_split_needs_the_runs_own_seed_and_fraction() {
    let scratch = Scratch::new();
    scratch.train(1, "--steps 2 --seed 3 --validation-split 0.1 --early-stop max:accuracy --out run");
    let trained = scratch.json("run/eval.json");
    for flags in ["--validation-split 0.1", "--seed 3 --validation-split 0.2"] {
        scratch
            .autoencoder(&format!("--evaluate {flags} --out run"))
            .failed(2, &["give --seed 3 --validation-split 0.1"]);
    }
    scratch.autoencoder("--evaluate --validation-split 0.1 --init-weights run/checkpoints/step-000000000002/weights.safetensors").failed(2, &["give --seed 3"]);
    scratch.train(1, "--evaluate --seed 3 --validation-split 0.1 --out run");
    assert_eq!(scratch.json("run/eval.json"), trained);
}
