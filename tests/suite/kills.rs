//! The autoencoder in real processes: on any cluster, through kills, signals and a disk that fills.

use std::fs;
use std::time::{Duration, Instant};

use epochflow::tch::Tensor;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::processes::{Running, Scratch, wait_until};
use crate::resume::{assert_same_run, checkpoints};
use crate::support::*;

const AUTOENCODER: &str =
    "--epochs 2 --batch-size 250 --micro-batches 4 --validation-split 0.05 --log-samples --resume";
/// As (processes, workers).
const CLUSTERS: [(usize, usize); 5] = [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2)];

fn logged_steps(scratch: &Scratch, run: &str) -> usize {
    fs::read_to_string(scratch.path(run).join("steps.jsonl")).map_or(0, |steps| steps.lines().count())
}

fn with_whole_run() -> Scratch {
    let scratch = Scratch::new();
    scratch.train(1, &format!("{AUTOENCODER} --out whole"));
    scratch
}

#[test]
fn every_cluster_gives_the_same_bytes_and_so_do_kills_at_random_moments() {
    let scratch = with_whole_run();
    for (processes, workers) in &CLUSTERS[1..] {
        scratch.train(*processes, &format!("{AUTOENCODER} -w {workers} --out {processes}-{workers}"));
        assert_same_run(&scratch, &format!("{processes}-{workers}"));
    }

    // A kill comes some time after a count of steps; with none, that is during the start.
    let kills = prop::collection::vec((0..7_usize, 0..150_u64), 15)
        .new_tree(&mut TestRunner::default())
        .unwrap()
        .current();
    println!("the kills, as steps and milliseconds: {kills:?}");
    for ((steps, pause), (processes, workers)) in kills.into_iter().zip(CLUSTERS.into_iter().cycle()) {
        let goal = (logged_steps(&scratch, "killed") + steps).min(46);
        let running = scratch.start_cluster(
            processes,
            &format!("{AUTOENCODER} -w {workers} --checkpoint-every 2 --out killed"),
        );
        wait_until(|| logged_steps(&scratch, "killed") >= goal);
        std::thread::sleep(Duration::from_millis(if steps == 0 { 8 * pause } else { pause }));
        drop(running);
    }
    scratch.train(3, &format!("{AUTOENCODER} --out killed"));
    assert_same_run(&scratch, "killed");

    let again = scratch.autoencoder(&format!("{AUTOENCODER} --out killed")).succeeded();
    assert_says(again.stderr, &["had already finished after 46 steps"]);
    assert_same_run(&scratch, "killed");
}

#[test]
fn without_micro_batches_the_first_loss_and_gradient_agree() {
    let scratch = Scratch::new();
    let [first, others @ ..] = CLUSTERS.map(|(processes, workers)| {
        let run = format!("{processes}-{workers}");
        scratch.train(processes, &format!("--max-steps 1 -w {workers} --out {run}"));
        // After one step, Adam's first moment is a tenth of the gradient.
        let mut state = Tensor::read_safetensors(
            scratch.path(&run).join("checkpoints/step-000000000001/optimizer.safetensors"),
        )
        .unwrap();
        state.retain(|(name, _)| name.ends_with(".exp_avg"));
        state.sort_by(|left, right| left.0.cmp(&right.0));
        let gradient =
            Tensor::cat(&state.iter().map(|(_, moment)| moment.view([-1]) * 10.0).collect::<Vec<_>>(), 0);
        (scratch.lines(&format!("{run}/steps.jsonl"))[0]["loss"].as_f64().unwrap(), gradient)
    });
    for (loss, gradient) in others {
        let loss = loss / first.0 - 1.0;
        let gradient = ((gradient - &first.1).norm() / first.1.norm()).double_value(&[]);
        println!("relative to one worker, the loss is off by {loss:.1e} and the gradient by {gradient:.1e}");
        assert!(loss.abs() < 1e-5 && gradient < 1e-5);
    }
}

#[test]
fn signals_the_clock_and_a_full_disk_leave_a_checkpoint_to_go_on_from() {
    let scratch = with_whole_run();
    let stop = |running: Vec<Running>, victim: usize, signal: &str, goal: usize| {
        wait_until(|| logged_steps(&scratch, "run") >= goal);
        running[victim].signal(signal);
        for ended in running.into_iter().map(Running::wait) {
            let steps = logged_steps(&scratch, "run");
            ended.failed(1, &[&format!("stopped by a signal after {steps} step"), "; a checkpoint is saved"]);
            assert_eq!(checkpoints(&scratch, "run").pop(), Some(format!("step-{steps:012}")));
        }
    };
    let arguments = format!("{AUTOENCODER} --out run");
    let goal = || logged_steps(&scratch, "run") + 1;
    for victim in [1, 0] {
        stop(scratch.start_cluster(2, &arguments), victim, "TERM", goal());
    }
    // This undoes what a shell does to its background jobs.
    let attentive = "exec env --default-signal=INT";
    stop(vec![scratch.start_after(&arguments, attentive)], 0, "INT", goal());

    // Its writes then fail as on a full disk.
    let cramped = "trap '' XFSZ; ulimit -f 1024; exec";
    let before = checkpoints(&scratch, "run");
    let ended = scratch.start_after(&format!("{arguments} --checkpoint-every 1"), cramped).wait();
    ended.failed(1, &["cannot write", "checkpoints/step-", "check the disk"]);
    assert_eq!(checkpoints(&scratch, "run"), before);

    scratch.train(1, &format!("{arguments} -w 3").replace("--micro-batches 4", ""));
    assert_same_run(&scratch, "run");

    let started = Instant::now();
    scratch
        .train(1, "--epochs 1 --batch-size 50 --checkpoint-minutes 0.003 --keep-checkpoints 999 --out timed");
    let saved = checkpoints(&scratch, "timed").len();
    let possible = started.elapsed().as_secs_f64() / 0.18;
    assert!(saved > 1 && saved as f64 <= possible + 1.0, "{saved} of {possible}");
}
