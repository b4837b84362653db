//! `epochflow launch`, with a shell script in the place of ssh. `scripts/launchers.py` has the real one.

use std::fs;
use std::process::Command;

use crate::processes::{Running, Scratch, wait_until};
use crate::support::*;

const AUTOENCODER: &str = concat!(env!("PROGRAMS"), "/autoencoder");
const TRAINING: &str = "--steps 24 --batch-size 24 --micro-batches 4 --checkpoint-every 2";

/// A host is lost while a file `down-HOST` exists.
fn launch(scratch: &Scratch, flags: &str, program: &[&str]) -> Running {
    scratch.write("ssh", "[ -e \"down-$1\" ] && exit 255; cd /; HOST=$1 exec sh -c \"$2\"");
    let mut command = Command::new(concat!(env!("PROGRAMS"), "/epochflow"));
    command.current_dir(scratch.path("")).args(["launch", "--ssh", "sh ssh"]).args(flags.split_whitespace());
    Running::start(command.arg("--").args(program))
}

fn train(scratch: &Scratch, flags: &str, training: &str) -> Running {
    let script = format!("echo $$ > pid-$EPOCHFLOW_PROCESS; exec \"$0\" {training}");
    launch(scratch, flags, &["sh", "-c", &script, AUTOENCODER])
}

fn steps(scratch: &Scratch, run: &str) -> usize {
    fs::read_to_string(scratch.path(run).join("steps.jsonl")).map_or(0, |steps| steps.lines().count())
}

fn saved(scratch: &Scratch, run: &str) -> usize {
    let entries = scratch.path(run).join("checkpoints").read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("step-")).count()
}

fn pid(scratch: &Scratch, name: &str) -> String {
    wait_until(|| fs::read_to_string(scratch.path(name)).is_ok_and(|text| text.ends_with('\n')));
    fs::read_to_string(scratch.path(name)).unwrap().trim().to_owned()
}

fn kill(signal: &str, pid: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {pid}")]).status().unwrap().success());
}

#[test]
fn arguments_stay_text_and_each_process_has_its_label_and_the_fresh_token() {
    let scratch = Scratch::new();
    scratch.write("hosts", "me@127.0.0.1 slots=2 # two\r\n");
    let words = ["a b", "it's", "$(touch x) `y` \"z\" \\ * ;", "", "é"];
    let mut tokens = Vec::new();
    let script = r#"printf '%s|' "$@" "$EPOCHFLOW_PROCESS" "$GIVEN"; grep -c "$EPOCHFLOW_TOKEN" /proc/$$/cmdline; echo $EPOCHFLOW_TOKEN >&2"#;
    for flags in ["-n 2", "-h hosts"] {
        let ended = launch(
            &scratch,
            &format!("{flags} -x GIVEN=$HOME'"),
            &[&["sh", "-c", script, "sh"], &words[..]].concat(),
        )
        .wait()
        .succeeded();
        for index in 0..2 {
            assert_says(&ended.stdout, &[&format!("[{index}] {}|{index}|$HOME'|0\n", words.join("|"))]);
        }
        tokens.extend(
            ended
                .stderr
                .lines()
                .filter(|line| !line.starts_with("[launch]"))
                .map(|line| line[4..].to_owned()),
        );
    }
    assert!(
        tokens[0].len() == 64 && tokens[0] == tokens[1] && tokens[1] != tokens[2] && tokens[2] == tokens[3]
    );
}

#[test]
fn a_killed_launcher_leaves_no_orphan() {
    for flags in ["-n 2", "-h hosts"] {
        let scratch = Scratch::new();
        scratch.write("hosts", "127.0.0.1\n127.0.0.1");
        let script = "trap '' TERM HUP; sleep 170 & echo $! > child-$EPOCHFLOW_PROCESS; echo $$ > pid-$EPOCHFLOW_PROCESS; wait";
        let launcher = launch(&scratch, flags, &["sh", "-c", script]);
        let pids = ["pid-0", "pid-1", "child-0", "child-1"].map(|name| pid(&scratch, name));
        let started = std::time::Instant::now();
        launcher.signal("KILL");
        wait_until(|| {
            pids.iter().all(|pid| {
                fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
            })
        });
        assert!(started.elapsed().as_secs() < 150, "they ended by themselves");
    }
}

#[test]
fn a_signal_is_passed_on_through_a_wrapper_and_a_user_error_is_not_retried() {
    let scratch = Scratch::new();
    let wrapper = ["sh", "-c", "\"$0\" --epochs 1000 --batch-size 24 --out run; exit $?", AUTOENCODER];
    let launcher = launch(&scratch, "-n 2 --max-restarts 5", &wrapper);
    wait_until(|| steps(&scratch, "run") > 0);
    launcher.signal("TERM");
    let ended = launcher.wait();
    assert_says(
        &ended.stderr,
        &["[0] error: stopped by a signal", "[1] error: stopped by a signal", "a checkpoint is saved"],
    );
    assert!(
        ended.status == Some(1)
            && !ended.stderr.contains("restart 1")
            && !ended.stderr.contains("epochflow-launch")
    );

    for (program, part) in [
        (&[AUTOENCODER, "--train", "absent"][..], "absent"),
        (&[AUTOENCODER, "-n", "3"], "leave out -n"),
        (&["./absent"], "not found"),
    ] {
        let ended = launch(&scratch, "-n 2 --max-restarts 5", program).wait();
        assert!(ended.status == Some(2) && !ended.stderr.contains("restart 1"), "{ended:?}");
        assert_says(ended.stderr, &[part, "a restart would not cure"]);
    }
    let ended = launch(&scratch, "-n 2 --max-restarts 2", &["false"]).wait();
    assert!(ended.status == Some(1) && ended.stderr.matches("process 0 of 2").count() == 3, "{ended:?}");
    assert_says(ended.stderr, &["restart 1 of 2\n", "restart 2 of 2 in 4s"]);
}

#[test]
fn a_run_outlives_a_lost_host_and_a_frozen_process_and_takes_in_a_new_host() {
    let scratch = Scratch::new();
    scratch.train(1, &format!("{TRAINING} --out whole"));
    scratch.write("hosts", "a@127.0.0.1\nb@127.0.0.1\nc@127.0.0.1");
    let flags = format!("{} --timeout 6 --out run", TRAINING.replace("--steps 24", "--steps 100000"));
    let launcher = train(&scratch, "-h hosts --max-restarts 2 --min-processes 2", &flags);
    let goes_on_after = |text: &str| {
        wait_until(|| {
            launcher.stderr().split_once(text).is_some_and(|(_, after)| after.contains("resuming"))
        });
        let before = steps(&scratch, "run");
        wait_until(|| steps(&scratch, "run") > before);
        scratch.json("run/run.json")["cluster"]["processes"].as_u64().unwrap()
    };
    wait_until(|| saved(&scratch, "run") > 0);
    scratch.write("down-b@127.0.0.1", "");
    kill("KILL", &pid(&scratch, "pid-1"));
    assert_eq!(goes_on_after("restart 1 of 2"), 2);
    kill("STOP", &pid(&scratch, "pid-1"));
    assert_eq!(goes_on_after("restart 2 of 2"), 2);
    scratch.write("hosts", "d@127.0.0.1\na@127.0.0.1\nc@127.0.0.1");
    assert_eq!(goes_on_after("the hosts have changed"), 3);
    assert!(
        launcher.stderr().matches("process 0 of").count() == launcher.stderr().matches("is on a@").count()
    );
    wait_until(|| steps(&scratch, "run") >= 24);
    launcher.signal("TERM");
    assert_eq!(launcher.wait().status, Some(1));
    assert_eq!(scratch.lines("run/steps.jsonl")[..24], scratch.lines("whole/steps.jsonl"));
}

#[test]
fn process_0_does_not_start_afresh_on_a_host_without_the_run() {
    let scratch = Scratch::new();
    scratch.train(1, "--max-steps 1 --batch-size 24 --out disk-b@127.0.0.1");
    scratch.write("hosts", "a@127.0.0.1\nb@127.0.0.1");
    let launcher = train(
        &scratch,
        "-h hosts --max-restarts 3 --min-processes 1",
        "--epochs 1000 --batch-size 24 --checkpoint-every 2 --out disk-$HOST",
    );
    wait_until(|| saved(&scratch, "disk-a@127.0.0.1") >= 2);
    scratch.write("down-a@127.0.0.1", "");
    kill("KILL", &pid(&scratch, "pid-0"));
    let ended = launcher.wait();
    assert_eq!(ended.status, Some(2));
    assert_says(ended.stderr, &["process 0 has moved", "--checkpoint-store"]);
    let ended = train(&scratch, "-h hosts --min-processes 1", "--resume --out other").wait();
    assert_says(ended.stderr, &["first host is down", "nothing to resume"]);
}

#[test]
fn a_restart_does_not_take_over_a_run_that_its_launch_never_began() {
    let scratch = Scratch::new();
    scratch.train(1, "--max-steps 1 --batch-size 24 --out run");
    let script = "[ -e tried ] && exec \"$0\" --max-steps 2 --batch-size 24 --out run; : > tried; exit 1";
    let ended = launch(&scratch, "-n 1 --max-restarts 1", &["sh", "-c", script, AUTOENCODER]).wait();
    assert_says(ended.stderr, &["restart 1 of 1", "holds a run already"]);
}

#[test]
#[ignore = "starts 64 workers"]
fn sixteen_processes_of_four_workers_give_the_bytes_of_one_worker() {
    let scratch = Scratch::new();
    let flags = "--epochs 1 --batch-size 1000 --micro-batches 64 --log-samples";
    scratch.train(1, &format!("{flags} --out alone"));
    train(&scratch, "-n 16", &format!("{flags} -w 4 --out many")).wait().succeeded();
    assert_eq!(scratch.json("many/run.json")["cluster"]["processes"], 16);
    assert!(scratch.bytes("many/model.safetensors") == scratch.bytes("alone/model.safetensors"));
    assert_eq!(scratch.samples("many"), scratch.samples("alone"));
}

#[test]
fn a_straggler_or_a_lone_frozen_process_is_named_and_restarted_and_a_signal_ends_the_wait() {
    let scratch = Scratch::new();
    let straggler = "[ $EPOCHFLOW_PROCESS = 0 ] || [ -e tried ] || { : > tried; sleep 170; }";
    let ended =
        launch(&scratch, "-n 2 --timeout 1 --max-restarts 1", &["sh", "-c", straggler]).wait().succeeded();
    assert_says(ended.stderr, &["process 1 on localhost did not end within 1s", "restart 1 of 1"]);

    let training = "--epochs 1000 --batch-size 24 --timeout 5 --out run";
    let launcher = train(&scratch, "-n 1 --max-restarts 5", training);
    scratch.wait_for_a_step("run");
    let first = pid(&scratch, "pid-0");
    kill("STOP", &first);
    wait_until(|| launcher.stderr().contains("restart 1"));
    assert_says(launcher.stderr(), &["process 0 on localhost showed no life for 5s"]);
    let before = steps(&scratch, "run");
    wait_until(|| pid(&scratch, "pid-0") != first && steps(&scratch, "run") > before);
    kill("STOP", &pid(&scratch, "pid-0"));
    launcher.signal("TERM");
    let ended = launcher.wait();
    assert!(ended.status == Some(1) && !ended.stderr.contains("restart 2"), "{ended:?}");
}

#[test]
fn silence_after_a_run_or_behind_a_filter_is_no_failure() {
    let scratch = Scratch::new();
    let scripts = [
        r#""$0" --max-steps 1 --timeout 1; sleep 3"#,
        r#""$0" --max-steps 1 --timeout 1 2>&1 | (head -2; sleep 3; cat) >&2"#,
    ];
    let launchers = scripts.map(|script| launch(&scratch, "-n 1", &["sh", "-c", script, AUTOENCODER]));
    launchers.into_iter().for_each(|launcher| drop(launcher.wait().succeeded()));
}

#[test]
fn logins_are_paced_and_an_alias_is_resolved() {
    let scratch = Scratch::new();
    // Like sshd, this drops a login if ten others are under way.
    let ssh = r#"#!/bin/sh
        [ "$1" = -G ] && exec echo hostname 127.0.0.1
        : > login-$$; [ $(ls login-* | wc -l) -gt 10 ] && exit 255
        sleep 0.3; rm login-$$; exec sh -c "$2""#;
    let path = scratch.write("bin/ssh", ssh);
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    scratch.write("hosts", "alias slots=24");
    let mut command = Command::new(concat!(env!("PROGRAMS"), "/epochflow"));
    command.current_dir(scratch.path("")).args(["launch", "--ssh", "bin/ssh", "-h", "hosts", "--"]);
    let ended = Running::start(command.args(["printenv", "EPOCHFLOW_MEET"])).wait().succeeded();
    assert_eq!(ended.stdout.matches("] 127.0.0.1:").count(), 24, "{ended:?}");
}
