//! Every sample once per epoch, in the same step on any number of workers.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use epochflow::arrow::array::{ArrayRef, FixedSizeBinaryArray, Int64Array};
use epochflow::operators::*;
use epochflow::prelude::*;
use epochflow::reports::{Epoch, Step};
use epochflow::timely::dataflow::operators::Inspect;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::oracle::{Filter, Job};
use crate::processes::in_processes;
use crate::support::*;

fn jobs() -> impl Strategy<Value = Job> {
    let files = prop::collection::vec(select(vec![0, 0, 1, 2, 3, 7, 13, 31, 64, 97]), 1..5);
    let some_filter = (select(vec![1, 5, 40]), 2..10_i64).prop_map(|(run, every)| Filter { run, every });
    let filters = prop::array::uniform3(prop_oneof![2 => Just(Filter::NONE), 1 => some_filter]);
    let sizes = (
        select(vec![1, 4, 11, 1000]),
        select(vec![1, 2, 5, 8, 17, 64, 500]),
        select(vec![0, 1, 6, 23, 50, 1000]),
    );
    (files, sizes, any::<u64>(), 1..4_u64, filters).prop_map(
        |(files, (group_rows, batch, buffer), seed, epochs, filters)| Job {
            files,
            group_rows,
            seed,
            epochs,
            batch,
            buffer,
            filters,
        },
    )
}

/// Checks what the model saw, what the steps report and what the audit counts against the loop.
fn check(job: &Job, workers: usize, micro_batches: Option<u64>) {
    let files = counting_files(&job.files, job.group_rows);
    let plan = Plan::new(files.path()).unwrap().seed(job.seed).epochs(job.epochs).log_samples();
    let plan = plan.batch_size(job.batch as u64).shuffle_buffer(job.buffer as u64).threads_per_worker(1);
    let plan = micro_batches.into_iter().fold(plan, Plan::micro_batches);
    let witness = Witness::default();
    let steps = Arc::new(Mutex::new(Vec::new()));
    let epochs = Arc::new(Mutex::new(Vec::new()));
    let seen = witness.clone();
    let logged = steps.clone();
    let audited = epochs.clone();
    let filters = job.filters;
    let work = move |worker: &mut epochflow::timely::worker::Worker| {
        let first = worker.index() == 0;
        let logged = logged.clone();
        let audited = audited.clone();
        let keep = |at: usize| move |samples: &Samples| Ok(mask(samples, |value| filters[at].keeps(value)));
        worker.dataflow(|scope| {
            let outputs = Flow::build(scope, &plan, |flow| {
                let shuffled = flow.partition().filter_samples(flow, keep(0)).shuffle_buffer(flow);
                let batches =
                    shuffled.filter_samples(flow, keep(1)).batch(flow).filter_samples(flow, keep(2));
                let steps = batches.forward_backward(flow, seen.model()).allreduce(flow, Sgd::new(0.1));
                steps.inspect(move |step| logged.lock().unwrap().extend(first.then(|| step.clone())))
            });
            outputs.epochs.inspect(move |epoch| audited.lock().unwrap().extend(first.then(|| epoch.clone())));
        });
        Ok(())
    };
    in_time(move || Cluster::workers(workers).execute(work)).unwrap();

    let expected = job.steps();
    let ids = |step: &Step| (step.epoch, step.sample_ids.iter().map(|&id| id as i64).collect());
    assert_eq!(steps.lock().unwrap().iter().map(ids).collect::<Vec<_>>(), expected, "{workers} workers");
    assert_eq!(
        witness.steps(),
        expected.iter().map(|(epoch, ids)| (*epoch, sorted(ids.clone()))).collect::<Vec<_>>()
    );
    let rows = job.files.iter().sum::<i64>() as u64;
    let epochs = epochs.lock().unwrap();
    assert_eq!(epochs.len() as u64, job.epochs);
    for epoch in epochs.iter() {
        let trained = witness.epoch(epoch.epoch).len() as u64;
        assert_eq!((epoch.rows, epoch.audit.planned, epoch.audit.dropped), (trained, rows, rows - trained));
    }
}

proptest! {
    #![proptest_config(Config { cases: 120, rng_seed: RngSeed::Fixed(7), failure_persistence: None, max_shrink_iters: 20, ..Config::default() })]

    #[test]
    fn one_to_five_workers_follow_the_sequential_loop(job in jobs(), micro_batches in prop::option::weighted(0.3, 1..8_u64)) {
        (1..=5).for_each(|workers| check(&job, workers, micro_batches));
    }
}

fn plain(files: &[i64], batch: usize, buffer: usize) -> Job {
    Job {
        files: files.to_vec(),
        group_rows: 4,
        seed: 3,
        epochs: 2,
        batch,
        buffer,
        filters: [Filter::NONE; 3],
    }
}

#[test]
fn no_rows_and_one_row_end_on_any_worker_count() {
    for (rows, workers) in [0, 1].into_iter().flat_map(|rows| (1..=5).map(move |workers| (rows, workers))) {
        check(&plain(&[rows], 8, 10), workers, None);
    }
}

#[test]
fn uneven_files_train_once_in_real_processes_and_the_replicas_end_equal() {
    let ended = in_processes(2, 1, |cluster| {
        let files = counting_files(&[10, 35], 1000);
        let witness = Witness::default();
        let report =
            witness.train(Pipeline::read(files.path()).batch(8)).epochs(2).seed(3).quiet().run(cluster)?;
        println!("\n{}", serde_json::json!([witness.steps(), bytes(&report.weights)]));
        Ok(())
    });
    let said = ended
        .into_iter()
        .map(|ended| serde_json::from_str(ended.succeeded().stdout.lines().last().unwrap()).unwrap());
    let [(first, first_weights), (second, second_weights)]: [(Steps, Vec<u8>); 2] =
        said.collect::<Vec<_>>().try_into().unwrap();

    let together = first
        .into_iter()
        .zip(second)
        .map(|((epoch, ours), (_, theirs))| (epoch, sorted([ours, theirs].concat())));
    let expected = Job { group_rows: 1000, ..plain(&[10, 35], 8, 45) }
        .steps()
        .into_iter()
        .map(|(epoch, ids)| (epoch, sorted(ids)));
    assert_eq!(together.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    assert_eq!(first_weights, second_weights);
}

#[test]
fn each_epoch_is_another_permutation() {
    let witness = Witness::default();
    run(witness.train(counting(8).shuffle_buffer(8).batch(1)).epochs(3), 1).unwrap();
    let orders: BTreeSet<_> = (0..3).map(|epoch| witness.epoch(epoch)).collect();
    assert_eq!(orders.len(), 3);
    assert!(orders.into_iter().all(|order| sorted(order) == all(0..8)));
}

#[test]
fn one_row_group_feeds_every_worker_and_an_idle_worker_finishes() {
    for (rows, expected) in [(100, vec![25; 4]), (3, vec![1; 3])] {
        let files = counting_files(&[rows], 1000);
        let witness = Witness::default();
        run(witness.train(Pipeline::read(files.path()).batch(100)), 4).unwrap();
        assert_eq!(witness.micro_batches()[0].iter().map(Vec::len).collect::<Vec<_>>(), expected);
        assert_eq!(witness.epoch(0), all(0..rows));
    }
}

#[test]
fn a_process_with_no_rows_finishes() {
    let ended = in_processes(4, 1, |cluster| {
        let report = Witness::default().train(counting(3).batch(100)).epochs(2).quiet().run(cluster)?;
        println!("rows: {:?}", report.epochs.iter().map(|epoch| epoch.rows).collect::<Vec<_>>());
        Ok(())
    });
    ended.into_iter().for_each(|ended| assert_says(ended.succeeded().stdout, &["rows: [3, 3]"]));
}

#[test]
fn a_buffer_too_small_for_sorted_files_names_the_size_that_mixes_them() {
    let files = counting_files(&[100; 10], 1000);
    let train = |buffer| {
        let witness = Witness::default();
        let report =
            run(witness.train(Pipeline::read(files.path()).shuffle_buffer(buffer).batch(50)), 2).unwrap();
        let classes = |(_, values): (u64, Vec<i64>)| {
            values.iter().map(|value| value / 100).collect::<BTreeSet<_>>().len()
        };
        (report.warnings, witness.steps().into_iter().map(classes).min().unwrap())
    };
    assert_says(train(10).0.concat(), &["buffer of 10 rows", "--shuffle-buffer 1000 would"]);
    let (warnings, fewest_classes) = train(1000);
    assert!(warnings.is_empty() && fewest_classes >= 8, "{warnings:?} {fewest_classes}");
}

#[test]
fn filters_that_empty_whole_windows_and_stages_that_split_rows_keep_batches_full() {
    let keeps = |value: i64| value % 10 == 0 && !(100..400).contains(&value);
    let files = counting_files(&[1000], 10);
    let pipeline = |buffer| {
        let thirds = |samples: &Samples| {
            // All first parts and then all second ones, as concatenating whole batches gives them.
            let parts = (0..3).flat_map(|part| values(samples).iter().map(move |value| value + part));
            Ok((numbers(parts), (0..3).flat_map(|_| 0..samples.len()).collect()))
        };
        let kept = Pipeline::read(files.path()).filter(move |samples| Ok(mask(samples, keeps)));
        kept.shuffle_buffer(buffer).flat_map(thirds).batch(32)
    };
    for buffer in [0, 20] {
        let alone = Witness::default();
        let together = Witness::default();
        let apart = Witness::default();
        let mut reports =
            vec![run(alone.train(pipeline(buffer)), 1), run(together.train(pipeline(buffer)), 3)];
        reports.extend(run_over_tcp(2, 2, |_| apart.train(pipeline(buffer))));

        let sizes: Vec<_> = alone.steps().iter().map(|(_, values)| values.len()).collect();
        assert_eq!(sizes, [32, 32, 32, 32, 32, 32, 18]);
        let expected = (0..1000).filter(|&value| keeps(value)).flat_map(|value| value..value + 3);
        assert_eq!(sorted(alone.epoch(0)), expected.collect::<Vec<_>>());
        assert_eq!((together.steps(), apart.steps()), (alone.steps(), alone.steps()));
        for report in reports {
            let Epoch { rows, audit, .. } = report.unwrap().epochs.remove(0);
            assert_eq!((rows, audit.planned, audit.dropped, audit.added), (210, 1000, 1000, 210));
        }
    }
}

#[test]
fn random_stages_draw_anew_for_each_sample_and_epoch_and_alike_on_any_worker() {
    let drawn = |workers| {
        let draw = |samples: &Samples| {
            let drawn = samples.rngs("noise").map(|mut rng| rng.below(1 << 50) as i64);
            samples.records_with("value", Arc::new(Int64Array::from_iter_values(drawn)))
        };
        let witness = Witness::default();
        run(witness.train(counting(40).shuffle_buffer(40).map(draw).batch(8)).epochs(2), workers).unwrap();
        [witness.epoch(0), witness.epoch(1)].concat()
    };
    let alone = drawn(1);
    assert_eq!(alone.iter().collect::<BTreeSet<_>>().len(), 80);
    assert_eq!(drawn(4), alone);
}

#[test]
fn a_step_limit_ends_anywhere_with_the_rest_accounted_for() {
    let job = Job {
        epochs: 3,
        filters: [Filter::NONE, Filter { run: 1, every: 2 }, Filter::NONE],
        ..plain(&[29, 30], 4, 12)
    };
    let files = counting_files(&job.files, job.group_rows);
    let expected = job.steps();
    for limit in 0..=expected.len() {
        let witness = Witness::default();
        let trainer = |_| {
            let kept = Pipeline::read(files.path())
                .shuffle_buffer(12)
                .filter(|samples| Ok(mask(samples, |value| value % 2 == 0)));
            witness.train(kept.batch(4)).seed(3).epochs(u64::MAX).max_steps(limit as u64)
        };
        let report = if limit % 2 == 0 { run(trainer(0), 3) } else { run_over_tcp(2, 1, trainer).remove(1) };
        let wanted: Vec<_> =
            expected[..limit].iter().map(|(epoch, ids)| (*epoch, sorted(ids.clone()))).collect();
        assert_eq!(witness.steps(), wanted);
        let epochs = report.unwrap().epochs;
        assert_eq!(epochs.len(), limit.div_ceil(8));
        assert!(
            epochs.iter().all(|one| one.rows + one.audit.dropped + one.audit.untrained == 59),
            "{epochs:?}"
        );
    }
}

#[test]
fn the_reader_stays_within_two_buffers_of_a_slow_model() {
    const ROWS: usize = 50_000;
    const BUFFER: u64 = 4000;
    const BATCH: u64 = 1000;
    let file = tempfile::NamedTempFile::new().unwrap();
    let distinct = (0..ROWS as u64).map(|row| row.to_le_bytes().repeat(125));
    let padding = Arc::new(FixedSizeBinaryArray::try_from_iter(distinct).unwrap()) as ArrayRef;
    write_parquet(file.path(), &table([("padding", padding)]), 250);
    assert!(file.as_file().metadata().unwrap().len() >= 50_000_000);

    let read = Arc::new(AtomicU64::new(0));
    let furthest = Arc::new(AtomicU64::new(0));
    let counter = read.clone();
    let noted = furthest.clone();
    let count = move |samples: &Samples| {
        counter.fetch_add(samples.len() as u64, SeqCst);
        Ok(samples.records().clone())
    };
    let slow = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[1], Init::Constant(1.0));
        let read = read.clone();
        let furthest = noted.clone();
        Ok(move |batch: &MicroBatch| {
            std::thread::sleep(Duration::from_millis(3));
            furthest.fetch_max(read.load(SeqCst) - batch.step() * BATCH, SeqCst);
            Loss::global(&weight.square())
        })
    };
    let pipeline = Pipeline::read(file.path()).map(count).shuffle_buffer(BUFFER).batch(BATCH);
    let report = run(pipeline.train(slow, Sgd::new(0.1)).epochs(30), 2).unwrap();

    assert!(report.epochs.len() == 30 && report.epochs.iter().all(|epoch| epoch.rows == ROWS as u64));
    // Two windows, and between the shuffle and the model three rounds, four steps and one batch.
    let furthest = furthest.load(SeqCst);
    assert!((BUFFER..=2 * BUFFER + 9 * BATCH).contains(&furthest), "{furthest} rows were in flight");
}
