//! State that operators and callbacks keep, across resumes, and what becomes of state that is not saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use epochflow::Trainer;
use epochflow::arrow::array::{ArrayRef, Int64Array, ListArray, StringArray};
use epochflow::arrow::datatypes::Int64Type;
use epochflow::callbacks::{Callback, Run};
use epochflow::operators::*;
use epochflow::prelude::*;
use epochflow::reports::{Epoch, Step};
use epochflow::timely::dataflow::operators::vec::Map;

use crate::oracle::{Filter, Job};
use crate::processes::Scratch;
use crate::support::*;

fn blocks() -> Pipeline {
    Pipeline::read(Source::batches((0..9).map(|block| numbers(block * 10..block * 10 + 10))))
}

fn train(pipeline: Pipeline) -> Trainer {
    Witness::default().train(pipeline).epochs(2).micro_batches(3)
}

/// Adds to each value the sum of all earlier ones of its key, and forgets a sum once it is large.
fn running_sums<'scope>(stream: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let sums = flow.state::<i64>("sums");
    let keys =
        |samples: &Samples| Ok(values(samples).iter().map(|&value| (value as u64 % 7, value)).collect());
    let add = move |time, key, value| {
        let sum = sums.remove(time, key).unwrap_or(0) + value;
        if sum < 400 {
            sums.insert(time, key, sum);
        }
        sum
    };
    stream
        .process_by_key(flow, keys, add)
        .map(|(samples, sums)| samples.replace_records(numbers(sums)).unwrap())
}

#[test]
fn state_is_resumed_from_any_step_wherever_its_operator_stands() {
    let places: [fn() -> Pipeline; 3] = [
        || blocks().operator(running_sums).shuffle_buffer(30).batch(12),
        || blocks().shuffle_buffer(50).operator(running_sums).batch(3),
        || blocks().shuffle_buffer(30).batch(12).operator(running_sums),
    ];
    for pipeline in places {
        assert_same_and_resumable(|| train(pipeline()));
    }

    let witness = Witness::default();
    run(witness.train(places[2]()).epochs(2), 3).unwrap();
    let job = Job {
        files: vec![10; 9],
        group_rows: 10,
        seed: 0,
        epochs: 2,
        batch: 12,
        buffer: 30,
        filters: [Filter::NONE; 3],
    };
    let mut sums = BTreeMap::new();
    let mut add = |value: i64| {
        let sum = sums.remove(&(value % 7)).unwrap_or(0) + value;
        sums.extend((sum < 400).then_some((value % 7, sum)));
        sum
    };
    let expected = job
        .steps()
        .into_iter()
        .map(|(epoch, batch)| (epoch, sorted(batch.into_iter().map(&mut add).collect())));
    assert_eq!(witness.steps(), expected.collect::<Steps>());
}

#[test]
fn state_outlasts_a_change_of_the_followed_files() {
    struct AddFile(PathBuf);

    impl Callback for AddFile {
        fn on_epoch(&mut self, _: &Epoch, _: &mut Run) -> Result<()> {
            write_parquet(&self.0, &numbers(10..30), 100);
            Ok(())
        }
    }

    let files = counting_files(&[20], 100);
    let only_new = Pipeline::read(Source::files([files.path()]).follow_files()).operator(|stream, flow| {
        let seen = flow.state::<()>("seen");
        let ledger = flow.ledger();
        let keys = |samples: &Samples| Ok(values(samples).iter().map(|&value| (value as u64, ())).collect());
        stream.process_by_key(flow, keys, move |time, key, ()| seen.insert(time, key, ()).is_none()).map(
            move |(samples, keep)| {
                let (kept, rest) = samples.split(&keep.into()).unwrap();
                ledger.dropped(&rest);
                kept
            },
        )
    });
    let witness = Witness::default();
    run(witness.train(only_new).epochs(2).callback(AddFile(files.path().join("new.parquet"))), 2).unwrap();
    assert_eq!(sorted(witness.epoch(1)), all(20..30));
}

/// Drops the values whose remainder it has seen three times, by a count that no checkpoint holds.
fn forgetful(pipeline: Pipeline) -> Pipeline {
    pipeline.operator(|stream, flow| {
        let ledger = flow.ledger();
        let mut counts = BTreeMap::new();
        stream.map(move |samples| {
            let mut count = |value| {
                *counts.entry((samples.epoch(), value % 20)).and_modify(|count| *count += 1).or_insert(1)
            };
            let keep = values(&samples).iter().map(|&value| Some(count(value) <= 3)).collect();
            let (kept, rest) = samples.split(&keep).unwrap();
            ledger.dropped(&rest);
            kept
        })
    })
}

#[test]
fn an_operator_that_has_lost_its_own_state_is_told_so() {
    let out = tempfile::tempdir().unwrap();
    let trainer = || train(forgetful(blocks()).shuffle_buffer(40).batch(4)).out(out.path()).resume();
    let whole = Witness::default();
    run(whole.train(forgetful(blocks()).shuffle_buffer(40).batch(4)), 1).unwrap();
    run(trainer().max_steps(whole.steps().len() as u64 - 1), 1).unwrap();
    let error = run(trainer(), 1).unwrap_err();
    assert_says(
        error,
        &["cannot resume: the stages give other rows in epoch 0", "has lost state", "Flow::state"],
    );
}

#[test]
fn a_map_that_gives_other_values_after_a_resume_gets_a_warning() {
    let out = tempfile::tempdir().unwrap();
    let trainer = |added: i64| {
        let mapped =
            blocks().map(move |samples| Ok(numbers(values(samples).iter().map(|value| value + added))));
        train(mapped.batch(8)).out(out.path()).resume()
    };
    run(trainer(1).max_steps(3), 1).unwrap();
    assert!(run(trainer(1).max_steps(5), 2).unwrap().warnings.is_empty());
    assert_warns(&run(trainer(2), 3).unwrap(), &["the stages give other values", "Pipeline::join"]);
}

#[test]
fn a_state_that_is_new_gone_or_of_another_type_is_named() {
    fn with_state<V: Clone + Default + serde::Serialize + serde::de::DeserializeOwned + 'static>(
        name: &'static str,
        out: &Path,
    ) -> Trainer {
        let pipeline = blocks().operator(move |stream, flow| {
            let state = flow.state::<V>(name);
            let keys = |samples: &Samples| Ok(samples.ids().iter().map(|&id| (id, ())).collect());
            stream
                .process_by_key(flow, keys, move |time, key, ()| drop(state.insert(time, key, V::default())))
                .map(|(samples, _)| samples)
        });
        train(pipeline).epochs(3).out(out).resume()
    }

    let out = tempfile::tempdir().unwrap();
    run(with_state::<u64>("first", out.path()).max_steps(4), 2).unwrap();
    let error = run(with_state::<u32>("first", out.path()), 2).unwrap_err();
    assert_says(error, &["cannot resume: the state \"first\" has values of another type"]);
    let error = run(with_state::<f64>("first", out.path()), 2).unwrap_err();
    assert_says(error, &["cannot resume", "the type u64, and now has f64"]);
    let wrapped = run(with_state::<std::num::Wrapping<u64>>("first", out.path()).max_steps(5), 2).unwrap();
    assert_warns(&wrapped, &["the type u64", "Wrapping<u64>"]);
    let warnings = run(with_state::<u64>("second", out.path()), 2).unwrap().warnings.join("\n");
    assert_says(warnings, &["no state \"second\", so that starts empty", "had the state \"first\""]);
}

#[test]
fn a_misused_state_ends_the_run_with_its_name() {
    let fails = |misuse: fn(&Flow), parts| {
        let pipeline = blocks().operator(move |stream, flow| {
            misuse(flow);
            stream
        });
        assert_says(run(train(pipeline), 2).unwrap_err(), parts);
    };
    fails(
        |flow| _ = flow.state::<u8>("a").get(1),
        &["the state \"a\" was given the key 1 on worker 0, but worker 1 owns it"],
    );
    fails(|flow| _ = [flow.state::<u8>("a"), flow.state("a")], &["two states are called \"a\""]);

    let backwards = blocks().operator(|stream, flow| {
        let state = flow.state("a");
        state.insert((0, 2), 0, 1);
        state.insert((0, 1), 0, 1);
        stream
    });
    assert_says(run(train(backwards), 1).unwrap_err(), &["was changed at the time (0, 1) after (0, 2)"]);
}

#[test]
fn hashes_tell_rows_apart_however_they_are_cut() {
    let lists = [
        Some(vec![Some(1), Some(2)]),
        Some(vec![Some(1)]),
        Some(vec![None]),
        Some(vec![]),
        None,
        Some(vec![Some(1), Some(2)]),
    ];
    let records = table([
        ("list", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)) as ArrayRef),
        ("left", Arc::new(StringArray::from(vec!["ab", "a", "", "ab", "b", "ab"]))),
        ("right", Arc::new(StringArray::from(vec!["c", "bc", "abc", "", "ac", "c"]))),
        ("number", Arc::new(Int64Array::from(vec![7, 8, 9, 10, 11, 7]))),
    ]);
    let samples = Source::batches([records]).load().unwrap();
    for columns in ["list", "left,right", "number", "*"] {
        let hashes = samples.hashes(columns).unwrap();
        assert_eq!((hashes[0], BTreeSet::from_iter(&hashes).len()), (hashes[5], 5), "{columns}");
        assert_eq!(samples.slice(5, 1).hashes(columns).unwrap(), [hashes[0]], "{columns}");
    }
    // Checkpoints hold these hashes as keys.
    assert_eq!(samples.hashes("number").unwrap()[0], twox_hash::XxHash3_64::oneshot(&7_i64.to_le_bytes()));
    assert_eq!(samples.hashes("right").unwrap()[0], twox_hash::XxHash3_64::oneshot(b"\x01\0\0\0\0\0\0\0c"));
}

#[test]
fn a_callback_remembers_tensors_across_resumes() {
    struct SumOfWeights(Arc<Mutex<Vec<f64>>>);

    impl Callback for SumOfWeights {
        fn on_step(&mut self, _: &Step, run: &mut Run) -> Result<()> {
            let sum = run.recall_tensor("a/b")?.unwrap_or(Tensor::from_slice(&[0.0_f64]))
                + &run.tensors()?["guess"];
            self.0.lock().unwrap().push(sum.double_value(&[0]));
            run.remember_tensor("a/b", &sum)
        }
    }

    let out = tempfile::tempdir().unwrap();
    let [whole, parts] = [(); 2].map(|()| Arc::<Mutex<Vec<f64>>>::default());
    run(train(blocks()).callback(SumOfWeights(whole.clone())), 1).unwrap();
    for steps in [2, 3, 6] {
        run(
            train(blocks()).callback(SumOfWeights(parts.clone())).max_steps(steps).out(out.path()).resume(),
            2,
        )
        .unwrap();
    }
    assert_eq!(*parts.lock().unwrap(), *whole.lock().unwrap());
    assert_eq!(whole.lock().unwrap().len(), 6);
    let without = run(train(blocks()).epochs(3).out(out.path()).resume(), 1).unwrap();
    assert_warns(&without, &["the run had SumOfWeights"]);
}

#[test]
fn a_dataflow_that_is_wired_by_hand_is_saved_resumed_and_evaluated_as_a_pipeline_is() {
    let source = || Source::batches((0..9).map(|block| numbers(block * 10..block * 10 + 10)));
    let by_hand = || {
        let plan = Plan::new(source()).unwrap().shuffle_buffer(30).batch_size(12).epochs(2).micro_batches(3);
        let trainer = plan.train(
            |flow| {
                let batches = running_sums(flow.partition(), flow).shuffle_buffer(flow).batch(flow);
                batches.forward_backward(flow, Witness::default().model())
            },
            Sgd::new(0.1),
        );
        trainer.validation_split(0.2)
    };
    let report = assert_same_and_resumable(by_hand);
    let piped =
        run(train(blocks().operator(running_sums).shuffle_buffer(30).batch(12)).validation_split(0.2), 2)
            .unwrap();
    assert!(bytes(&report.weights) == bytes(&piped.weights));
    assert_eq!((report.evaluations.len(), report.epochs[0].rows + report.evaluations[0].rows), (2, 90));
    assert_eq!(report.evaluations[1].loss, piped.evaluations[1].loss);
    assert_says(
        run(by_hand().then(blocks(), Sgd::new(0.1)), 1).unwrap_err(),
        &["wired by hand has one phase"],
    );
}

#[test]
fn the_audit_names_the_source_rows_of_what_a_stage_has_made() {
    let scratch = Scratch::new();
    write_parquet(&scratch.path("data.parquet"), &numbers(0..4), 10);
    let doubled = Pipeline::read(scratch.path("data.parquet")).flat_map(|samples| {
        let parents: Vec<_> = (0..2 * samples.len()).map(|row| row / 2).collect();
        Ok((numbers(parents.iter().map(|&row| values(samples)[row])), parents))
    });
    run(train(doubled).out(scratch.path("run")).log_samples(), 2).unwrap();
    let shown = scratch.tool("audit run --step 0").succeeded().stdout;
    for row in 0..4 {
        assert_eq!(shown.matches(&format!("data.parquet\", row {row}")).count(), 2, "{shown}");
    }
}

#[test]
fn a_state_that_is_made_before_the_place_of_its_operator_is_refused() {
    let witness = Witness::default();
    let trainer = Plan::new(Source::batches([numbers(0..20)])).unwrap().train(
        move |flow| {
            let early = flow.state::<()>("early");
            let keys = |samples: &Samples| Ok(samples.ids().iter().map(|&id| (id, ())).collect());
            let noted = flow
                .partition()
                .batch(flow)
                .process_by_key(flow, keys, move |time, key, ()| early.insert(time, key, ()));
            noted.map(|(samples, _)| samples).forward_backward(flow, witness.model())
        },
        Sgd::new(0.1),
    );
    assert_says(run(trainer, 2).unwrap_err(), &["the state \"early\"", "where its operator is wired"]);
}
