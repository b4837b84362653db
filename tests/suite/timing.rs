//! The timeline, and the split of each epoch's time. Sleeps give lower bounds, so no test here races.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::Duration;

use epochflow::prelude::*;
use serde_json::Value;

use crate::processes::{Scratch, in_processes};
use crate::support::*;

const NAP: Duration = Duration::from_millis(100);

/// Ten steps, with a nap for each batch in a stage or in the model of the second worker.
fn napping(in_stage: bool) -> epochflow::Trainer {
    let model = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[1], Init::Constant(1.0));
        Ok(move |batch: &MicroBatch| {
            sleep(NAP * u32::from(!in_stage && values(batch)[0] % 2 == 1));
            Loss::global(&weight)
        })
    };
    let stage = move |samples: &Samples| {
        sleep(NAP * u32::from(in_stage));
        Ok(samples.records().clone())
    };
    counting(20).shuffle_buffer(0).batch(2).map(stage).train(model, Sgd::new(0.1))
}

#[test]
fn a_slow_worker_is_its_own_compute_and_the_others_communication() {
    for report in run_over_tcp(2, 1, |_| napping(false)) {
        let epoch = &report.unwrap().epochs[0];
        let [quick, slow] = &epoch.workers[..] else { panic!("{epoch:?}") };
        assert!(slow.compute >= 1.0 && quick.communication > quick.compute + quick.data, "{epoch:?}");
    }
    let epoch = run(napping(true), 2).unwrap().epochs.remove(0);
    let own = &epoch.workers[0];
    assert!(own.data > own.compute + own.communication, "{epoch:?}");
    assert!(
        (own.data + own.compute + own.communication + own.other - epoch.seconds).abs() < 1e-6,
        "{epoch:?}"
    );
}

#[test]
fn the_summary_names_a_slow_stage() {
    assert_says(
        &in_processes(1, 2, |cluster| napping(true).run(cluster).map(drop))[0].stderr,
        &["the bottleneck is data"],
    );
}

#[test]
fn the_summary_names_a_slow_worker() {
    assert_says(
        &in_processes(2, 1, |cluster| napping(false).epochs(2).run(cluster).map(drop))[0].stderr,
        &["the bottleneck is worker 1,"],
    );
}

#[test]
fn the_summary_blames_no_worker_for_a_few_steps() {
    assert_says(
        &in_processes(2, 1, |cluster| napping(false).run(cluster).map(drop))[0].stderr,
        &["the bottleneck is not clear"],
    );
}

#[test]
fn the_timeline_has_every_worker_and_operator_and_gradients_leave_during_the_backward_pass() {
    let scratch = Scratch::new();
    scratch.train(2, "-w 2 --epochs 1 --batch-size 500 --timeline trace.json --out run");
    let events = scratch.json("trace.json");
    let mut by_worker = BTreeMap::<_, Vec<&Value>>::new();
    let mut by_thread = BTreeMap::<_, Vec<_>>::new();
    let span = |event: &Value| {
        (event["ts"].as_u64().unwrap(), event["ts"].as_u64().unwrap() + event["dur"].as_u64().unwrap())
    };
    for event in events.as_array().unwrap().iter().filter(|event| event["ph"] == "X") {
        by_worker.entry(event["pid"].as_u64().unwrap()).or_default().push(event);
        by_thread.entry(event["tid"].as_u64().unwrap()).or_default().push(span(event));
    }
    assert!(by_worker.keys().copied().eq(0..4));
    let named = |worker: u64, name: &'static str| {
        by_worker[&worker].iter().filter(move |event| event["name"] == name).map(|event| span(event))
    };
    for (&worker, events) in &by_worker {
        let names: BTreeSet<_> = events.iter().map(|event| event["name"].as_str().unwrap()).collect();
        assert!(
            ["Read", "Batch", "ForwardBackward", "Audit", "communication"]
                .iter()
                .all(|name| names.contains(name)),
            "{names:?}"
        );
        assert_eq!(
            ["step", "forward", "backward", "allreduce and update"].map(|name| named(worker, name).count()),
            [12; 4]
        );
    }
    // Viewers need the spans of a thread to nest.
    for spans in by_thread.values_mut() {
        spans.sort_by_key(|&(start, end)| (start, std::cmp::Reverse(end)));
        let mut open = Vec::new();
        for &(start, end) in &*spans {
            open.retain(|&outer| outer > start);
            assert!(open.iter().all(|&outer| outer >= end));
            open.push(end);
        }
    }
    let last_to_end = named(0, "backward")
        .zip(named(1, "backward"))
        .map(|(one, other)| one.max(other).0..one.1.max(other.1));
    assert!(last_to_end.into_iter().any(|backward| named(0, "send").any(|(_, end)| backward.contains(&end))));

    let line = &scratch.lines("run/epochs.jsonl")[0];
    let mean = line["workers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|usage| usage["compute"].as_f64().unwrap())
        .sum::<f64>()
        / 4.0;
    assert!((line["time"]["compute"].as_f64().unwrap() - mean).abs() < 1e-9 && mean > 0.0);
    scratch.write("data.json", "[1]");
    for name in ["data.json", "run/model.safetensors", "run/eval.json"] {
        scratch.autoencoder(&format!("--timeline {name}")).failed(2, &["--timeline", name]);
    }
    assert_eq!(scratch.bytes("data.json"), b"[1]");
    scratch.autoencoder("--max-steps 0 --timeline trace.json").succeeded();
    scratch.autoencoder("--timeline absent/trace.json").failed(2, &["the timeline", "absent/trace.json"]);
}
