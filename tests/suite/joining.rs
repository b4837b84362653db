//! Job tokens, meeting with no hostfile, schedulers' variables and stall warnings, in real processes.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use epochflow::prelude::*;
use epochflow::timely::dataflow::channels::pact::Pipeline as Local;
use epochflow::timely::dataflow::operators::{Inspect, Operator};

use crate::processes::{Scratch, in_processes, wait_until};
use crate::support::*;

const TOKEN: &str = "the-secret-of-this-job";
const SHORT: &str = "--max-steps 2 --batch-size 12 --micro-batches 3";

#[test]
fn a_wrong_token_gets_nothing_and_does_the_job_no_harm() {
    let scratch = Scratch::new();
    let address = free_addresses(1).remove(0);
    scratch.write("token", format!("{TOKEN}\r\n"));
    let start = |variables: &str, flags: &str| {
        scratch.start_with(variables, &format!("{SHORT} -n 2 --meet {address} {flags}"))
    };
    let first = start("", "-p 0 --token-file token");
    for variables in ["", "EPOCHFLOW_TOKEN=the-secret-of-another-job"] {
        start(variables, "-p 1").wait().failed(2, &["process 0", "another job token"]);
    }
    start("EPOCHFLOW_TOKEN=short", "-p 1").wait().failed(2, &["can be guessed"]);

    let mut stranger = TcpStream::connect(&address).unwrap();
    let mut told = Vec::new();
    stranger.set_read_timeout(Some(DEADLINE)).unwrap();
    stranger
        .write_all(&[&b"epochflow link 3"[..], &[0; 100]].concat())
        .and_then(|()| stranger.read_to_end(&mut told))
        .unwrap();
    assert!(told.len() == 116 && told[32..].iter().all(|&byte| byte == 0), "a nonce and a refusal");
    [start(&format!("EPOCHFLOW_TOKEN={TOKEN}"), "-p 1"), first]
        .into_iter()
        .for_each(|one| drop(one.wait().succeeded()));

    let waiting = start("", "-p 0 --token-file token --timeout 8");
    start("", "-p 1").wait().failed(2, &["another job token"]);
    waiting.wait().failed(1, &["process 1 did not join", "turned away"]);
}

#[test]
fn the_token_is_never_sent_and_a_listener_without_it_is_refused() {
    let scratch = Scratch::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialler = scratch.start_with(
        &format!("EPOCHFLOW_TOKEN={TOKEN}"),
        &format!("-n 2 -p 1 --meet {}", listener.local_addr().unwrap()),
    );
    let heard = in_time(move || {
        let mut socket = listener.accept().unwrap().0;
        let mut heard = [0; 116];
        socket
            .write_all(&[&b"epochflow link 3"[..], &[7; 16]].concat())
            .and_then(|()| socket.read_exact(&mut heard))
            .unwrap();
        // Its own proof, played back.
        socket.write_all(&heard[32..]).map(|()| heard).unwrap()
    });
    assert!(!String::from_utf8_lossy(&heard).contains("secret"));
    dialler.wait().failed(2, &["another job token"]);
}

#[test]
fn each_schedulers_variables_make_one_cluster() {
    let scratch = Scratch::new();
    let address = free_addresses(1).remove(0);
    scratch.train(1, &format!("{SHORT} --out alone"));
    let below = address.rsplit(':').next().unwrap().parse::<u16>().unwrap() - 1;
    for (run, variables, flags) in [
        ("torchrun", format!("RANK=# WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={below}"), String::new()),
        (
            "mpi",
            format!("OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 EPOCHFLOW_MEET={address}"),
            String::new(),
        ),
        (
            "slurm",
            "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=127.0.0.[1-3] SLURM_JOB_ID=9"
                .to_owned(),
            String::new(),
        ),
        ("kubernetes", "JOB_COMPLETION_INDEX=#".to_owned(), format!("-n 3 --meet {address}")),
    ] {
        let start = |index: &str| {
            scratch.start_with(&variables.replace('#', index), &format!("{SHORT} {flags} --out {run}"))
        };
        ["2", "0", "1"].map(start).into_iter().for_each(|one| drop(one.wait().succeeded()));
        assert_eq!(scratch.json(&format!("{run}/run.json"))["cluster"]["processes"], 3);
        assert!(
            scratch.bytes(&format!("{run}/model.safetensors")) == scratch.bytes("alone/model.safetensors")
        );
    }
    let mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    scratch.start_with(mpi, "").wait().failed(2, &["Open MPI does not say where process 0 is", "--meet"]);
    scratch
        .start_with("JOB_COMPLETION_INDEX=1 EPOCHFLOW_MEET=127.0.0.1:1", "")
        .wait()
        .failed(2, &["no count of processes"]);
    scratch.start_with(mpi, "-n 2").wait().failed(2, &["-n is 2", "4 were started"]);
}

#[test]
fn at_a_meeting_all_learn_who_is_missing() {
    let scratch = Scratch::new();
    let address = free_addresses(1).remove(0);
    let start = |flags: &str| scratch.start(&format!("-n 3 --meet {address} {flags}"));
    [start("-p 2"), start("-p 0 --timeout 8")]
        .into_iter()
        .for_each(|one| one.wait().failed(1, &["process 1 did not join"]));
}

#[test]
fn every_survivor_names_a_killed_or_frozen_peer() {
    for (signal, message) in [("KILL", "died or closed"), ("STOP", "showed no life")] {
        let scratch = Scratch::new();
        let mut processes = scratch.start_cluster(3, "--epochs 1000 --timeout 6 --out run");
        wait_until(|| std::fs::metadata(scratch.path("run/steps.jsonl")).is_ok_and(|steps| steps.len() > 0));
        let victim = processes.remove(1);
        victim.signal(signal);
        processes.into_iter().for_each(|survivor| survivor.wait().failed(1, &["process 1 (\"127.", message]));
    }
}

/// All stalls are on worker 1, outlast the timeout, and end by themselves.
#[test]
fn a_stall_warning_names_the_worker_and_the_operator() {
    let ended = in_processes(2, 1, |cluster| {
        let is_slow = cluster.process_index() == 1;
        let dawdle = move || thread::sleep(Duration::from_secs(if is_slow { 7 } else { 0 }));
        let model = move |vars: &Vars| {
            let weight = vars.parameter("weight", &[], Init::Constant(1.0));
            Ok(move |batch: &MicroBatch| {
                let _first = batch.global_sum(&weight).inspect(|_| dawdle())?;
                Loss::global(&batch.global_sum(&weight)?)
            })
        };
        let slow_map = move |samples: &Samples| Ok(samples.records().clone()).inspect(|_| dawdle());
        let pipeline =
            counting(2).batch(2).map(slow_map).operator(move |stream, _| stream.inspect(move |_| dawdle()));
        let pipeline = pipeline.operator(move |stream, _| {
            let scope = stream.scope();
            let mut held = None;
            stream.unary(Local, "Hoard", move |_, info| {
                let activator = scope.activator_for(info.address);
                move |input, output| {
                    input.for_each(|time, runs| {
                        held = Some((time.retain_stamp(0), std::mem::take(runs), std::time::Instant::now()))
                    });
                    match held.take_if(|(.., since)| !is_slow || since.elapsed().as_secs() >= 7) {
                        Some((time, mut runs, _)) => output.session(&time).give_container(&mut runs),
                        None => {
                            held.iter().for_each(|_| activator.activate_after(Duration::from_millis(100)))
                        }
                    }
                }
            })
        });
        pipeline.train(model, Sgd::new(0.1)).run(cluster.timeout(Duration::from_secs(6))).map(drop)
    });
    for process in ended {
        let said = process.succeeded().stderr;
        for what in [
            "the operator \"stage 0 (map)\"",
            "an operator on Timely's thread, most likely your operator 0,",
            "your operator 1, which holds back",
            "the model",
        ] {
            assert_says(&said, &[&format!("warning: worker 1 has been in {what}")]);
        }
        assert!(!said.contains("worker 0 has"), "{said}");
    }
}
