//! Whatever fails, on whichever worker, ends the whole run with its own message.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use std::thread;
use std::time::Duration;

use epochflow::optim::{Optimizer, Update};
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::Inspect;
use epochflow::{ErrorKind, Trainer};

use crate::processes::{Scratch, in_processes, wait_until};
use crate::support::*;

/// Goes wrong at the value 37, which is in the last worker's share of step 4.
fn trap(samples: &Samples, panics: bool) -> Result<()> {
    if values(samples).contains(&37) {
        assert!(!panics, "the trap sprang");
        return Err(
            samples.error(values(samples).iter().position(|&value| value == 37).unwrap(), "the trap sprang")
        );
    }
    Ok(())
}

#[derive(Debug)]
struct Trapped(bool);

impl Optimizer for Trapped {
    fn learning_rate(&self) -> f64 {
        0.0
    }

    fn update(&self, update: Update) {
        assert!(!(self.0 && update.count == 3), "the trap sprang");
    }
}

/// The model waits on a global sum, so the other workers are blocked when the trap springs.
fn trapped(place: &'static str, panics: bool) -> Trainer {
    let at = move |here: &str, samples: &Samples| if here == place { trap(samples, panics) } else { Ok(()) };
    let model = move |vars: &Vars| {
        if place == "building" {
            assert!(!panics, "the trap sprang");
            return Err(Error::user("the trap sprang"));
        }
        let norm = BatchNorm::new(vars / "norm", 1)?;
        Ok(move |batch: &MicroBatch| {
            at("the model", batch)?;
            Loss::per_row(&norm.forward(&batch.floats("value", 1)?, batch)?)
        })
    };
    Pipeline::read(Source::batches((0..10).map(|part| numbers(10 * part..10 * part + 10))))
        .filter(move |samples| at("filter", samples).map(|()| mask(samples, |_| true)))
        .shuffle_buffer(0)
        .operator(move |stream, _| stream.inspect(move |samples| at("operator", samples).unwrap()))
        .batch(8)
        .map(move |samples| at("map", samples).map(|()| samples.records().clone()))
        .train(model, Trapped(place == "optimizer"))
        .epochs(1_000_000)
}

#[test]
fn an_error_or_a_panic_anywhere_in_user_code_reaches_every_process() {
    let everywhere = ["filter", "map", "the model", "building"]
        .into_iter()
        .flat_map(|place| [(place, false), (place, true)]);
    for (place, panics) in everywhere.chain([("operator", true), ("optimizer", true)]) {
        let mut outcomes = vec![run(trapped(place, panics), 1), run(trapped(place, panics), 3)];
        outcomes.extend(run_over_tcp(3, 1, |_| trapped(place, panics)));
        for error in outcomes.into_iter().map(Result::unwrap_err) {
            assert_eq!(error.exit_status(), 2, "{error}");
            let spot = if panics {
                "failures.rs:"
            } else if place == "building" {
                ""
            } else {
                "\"batch 3 in memory\", row 7"
            };
            assert_says(error, &["the trap sprang", spot, if place == "operator" { "" } else { place }]);
        }
    }
}

#[test]
fn a_panic_in_one_real_process_is_the_one_message_of_all() {
    for ended in in_processes(3, 2, |cluster| trapped("the model", true).quiet().run(cluster).map(drop)) {
        ended.failed(2, &["error: the model, step 4 (epoch 0), worker 3: panic at", "the trap sprang"]);
    }
}

#[test]
fn mistakes_in_a_model_are_named() {
    type Mistake = fn(&MicroBatch, &Dense, &Tensor) -> Result<Loss>;
    let mistakes: [(Mistake, ErrorKind, &str); 10] = [
        (
            |batch, layer, _| Loss::per_row(&layer.forward(&batch.floats("value", 1)?)?),
            ErrorKind::User,
            "layer \"layer\" takes Float of shape [..., 3], and got Float of shape [4, 1]",
        ),
        (
            |batch, _, weight| Loss::per_row(&batch.floats("value", 1)?.mm(&weight.view([2, 1]))),
            ErrorKind::User,
            "shapes cannot be multiplied",
        ),
        (
            |batch, _, _| Loss::mse(&batch.floats("value", 1)?, &batch.tensor("value")?),
            ErrorKind::User,
            "shape [4, 1] and a target of [4]",
        ),
        (
            |batch, _, weight| Loss::per_row(&weight.get(0).expand([4, 1 + values(batch)[0]], false)),
            ErrorKind::User,
            "more terms in each row of one micro-batch",
        ),
        (|_, _, weight| Loss::per_row(weight), ErrorKind::User, "2 rows of terms for 4 samples"),
        (
            |_, _, weight| Ok(Loss::global(&weight.sum(None))? + Loss::global(&weight.sum(None))?),
            ErrorKind::User,
            "two heads are called \"loss\"",
        ),
        (
            |_, _, weight| {
                Loss::global(&epochflow::tch::no_grad(|| weight.shallow_clone().zero_().sum(None)))
            },
            ErrorKind::User,
            "changed the parameter \"weight\" in place",
        ),
        (
            |batch, _, weight| {
                Loss::global(&if values(batch)[0] == 0 {
                    batch.global_sum(weight)?.sum(None)
                } else {
                    weight.sum(None)
                })
            },
            ErrorKind::User,
            "micro-batch 0 is at global sum 0 (forward, 2 values), but micro-batch 1 has finished",
        ),
        (
            |_, _, weight| Loss::global(&weight.sum(None).log()),
            ErrorKind::NonFinite,
            "the loss \"loss\" is not finite",
        ),
        (
            |_, _, weight| Loss::global(&weight.sum(None).sqrt()),
            ErrorKind::NonFinite,
            "the gradient of \"weight\" is not finite",
        ),
    ];
    for (mistake, kind, message) in mistakes {
        let model = move |vars: &Vars| {
            let layer = Dense::new(vars / "layer", 3, 1)?;
            let weight = vars.parameter("weight", &[2], Init::Constant(0.0));
            Ok(move |batch: &MicroBatch| mistake(batch, &layer, &weight))
        };
        let error = run(counting(8).shuffle_buffer(0).train(model, Sgd::new(0.1)), 2).unwrap_err();
        assert!(error.kind() == kind && !error.to_string().contains("frame #"), "{error}");
        assert_says(error, &["step 0", message]);
    }
}

#[test]
fn a_loss_that_reaches_no_parameter_is_an_error() {
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(1.0));
        Ok(move |_: &MicroBatch| Loss::global(&weight.detach()))
    };
    assert_says(
        run(counting(8).train(model, Sgd::new(0.1)), 2).unwrap_err(),
        &["no loss in epoch 0 depended on a parameter"],
    );
}

#[test]
fn weights_cannot_be_read_while_they_are_trained() {
    use epochflow::operators::*;
    let plan = Plan::new(Source::batches([numbers(0..9)])).unwrap();
    let outcome = in_time(move || {
        Cluster::workers(1).execute(move |worker| {
            let outputs = worker.dataflow(|scope| {
                let wired = Flow::build(scope, &plan, |flow| {
                    flow.partition()
                        .batch(flow)
                        .forward_backward(flow, Witness::default().model())
                        .allreduce(flow, Sgd::new(0.1))
                });
                wired.weights
            });
            Ok((outputs.tensors().map(drop), outputs))
        })
    });
    let (early, weights) = outcome.unwrap().remove(0);
    assert_says(early.unwrap_err(), &["still being trained"]);
    assert!(weights.tensors().unwrap().contains_key("guess"));
}

#[test]
fn operators_out_of_order_are_refused() {
    let error = run(Witness::default().train(counting(8).batch(4).shuffle_buffer(8)), 2).unwrap_err();
    assert_says(error, &["in that order, once each"]);
}

#[test]
fn processes_that_differ_say_in_what() {
    type Differing = fn(usize) -> Trainer;
    let cases: [(Differing, &str); 3] = [
        (
            |process| Witness::default().train(counting(9)).seed(process as u64),
            "--seed is 0 on process 0 but 1 on process 1",
        ),
        (
            |process| {
                Witness::default().train(Pipeline::read(Source::batches([numbers([7, process as i64])])))
            },
            "the data is 2 rows with",
        ),
        (
            |process| counting(9).train(Witness::default().model(), Sgd::new(process as f64)),
            "the optimizer is Sgd",
        ),
    ];
    for (trainer, message) in cases {
        run_over_tcp(2, 2, trainer)
            .into_iter()
            .for_each(|outcome| assert_says(outcome.unwrap_err(), &[message]));
    }
    let scratch = Scratch::new();

    scratch.write("one.jsonl", serde_json::json!({"image": vec![0; 784], "label": 1}).to_string());
    for (extra, message) in [
        ("--seed 1", "--seed is 0 on process 0 but 1 on process 1"),
        ("--train one.jsonl", "the data is 6000 rows with"),
        ("-w 2", "has -n 2 -w 2"),
        ("--dropout 0.9", "--dropout is 0.2 on process 0 but 0.9 on process 1"),
        ("--readers 2", "--readers is 1 on process 0 but 2 on process 1"),
        ("--out run", "process 1 has --out, but only process 0 uses it"),
    ] {
        let hosts = scratch.hosts(2);
        for process in
            [scratch.start(&format!("{hosts} -p 0")), scratch.start(&format!("{hosts} -p 1 {extra}"))]
        {
            process.wait().failed(2, &[message]);
        }
    }
}

#[test]
fn a_bad_path_on_one_process_ends_the_other() {
    let files = counting_files(&[5], 5);
    let trainer = |process| {
        Witness::default().train(Pipeline::read(files.path().join(["000.parquet", "absent"][process])))
    };
    run_over_tcp(2, 1, trainer)
        .into_iter()
        .for_each(|outcome| assert_says(outcome.unwrap_err(), &["absent\": No such file"]));
}

#[test]
fn a_peer_that_never_starts_or_a_port_in_use_is_named() {
    let scratch = Scratch::new();
    for (index, missing) in [(0, "process 1 (\"127."), (1, "process 0 (\"127.")] {
        scratch
            .autoencoder(&format!("{} -p {index} --timeout 0.5", scratch.hosts(2)))
            .failed(1, &[missing, "did not join"]);
    }
    let hosts = scratch.hosts(2);
    let _taken =
        TcpListener::bind(std::fs::read_to_string(scratch.path("hosts")).unwrap().lines().next().unwrap())
            .unwrap();
    scratch.autoencoder(&hosts).failed(1, &["process 0 cannot listen on"]);
}

#[test]
fn a_killed_or_frozen_peer_is_named() {
    for (signal, message) in [("KILL", "died or closed"), ("STOP", "showed no life for 4s")] {
        let scratch = Scratch::new();
        let mut processes = scratch.start_cluster(2, "--epochs 1000 --timeout 4 --out run");
        wait_until(|| std::fs::metadata(scratch.path("run/steps.jsonl")).is_ok_and(|steps| steps.len() > 0));
        processes[1].signal(signal);
        processes.remove(0).wait().failed(1, &["process 1 (\"127.", message]);
    }
}

#[test]
fn strangers_at_the_port_and_a_step_longer_than_the_timeout_do_no_harm() {
    let addresses = free_addresses(2);
    let start = |index| {
        let slow = |samples: &Samples| {
            thread::sleep(Duration::from_secs(4));
            Ok(samples.records().clone())
        };
        let cluster = Cluster::workers(1).process(index, &addresses).timeout(Duration::from_secs(3));
        thread::spawn(move || Witness::default().train(counting(9).map(slow)).quiet().run(cluster))
    };
    let first = start(0);
    wait_until(|| TcpStream::connect(&addresses[0]).is_ok());
    let mut strangers = [(); 2].map(|()| TcpStream::connect(&addresses[0]).unwrap());
    strangers[0].write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    for process in [start(1), first] {
        assert_eq!(in_time(|| process.join().unwrap()).unwrap().epochs[0].rows, 9);
    }
}

#[test]
fn a_process_with_another_task_or_with_none_is_named_and_nothing_hangs() {
    let scratch = Scratch::new();
    scratch.write("one.jsonl", serde_json::json!({"image": vec![0; 784], "label": 1}).to_string());
    let hosts = scratch.hosts(2);
    let processes =
        ["-p 0", "-p 1 --evaluate --eval one.jsonl"].map(|own| scratch.start(&format!("{hosts} {own}")));
    for process in processes {
        process.wait().failed(2, &["the task is Train on process 0 but Evaluate on process 1"]);
    }

    let addresses = free_addresses(2);
    let [first, second] = [0, 1].map(|index| Cluster::workers(2).process(index, &addresses));
    let idle = thread::spawn(move || second.execute(|_| Ok(())));
    let error = in_time(|| Witness::default().train(counting(9)).quiet().run(first)).unwrap_err();
    assert_says(error, &["process 1 ended before the others"]);
    assert_says(in_time(|| idle.join().unwrap()).unwrap_err(), &["process 1 ended before the others"]);
}
