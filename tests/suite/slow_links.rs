//! Two processes on a link so slow that the next step begins long before its weights have come.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use epochflow::callbacks::{Callback, Run};
use epochflow::optim::Muon;
use epochflow::optim::schedule::Constant;
use epochflow::prelude::*;
use epochflow::reports::{Report, Step};
use epochflow::tch::nn::{self, Module};
use epochflow::{Trainer, WireFormat};

use crate::gradients::features;
use crate::support::*;

/// Passes on about 16 MB a second, until `is_cut`.
fn relay(mut from: TcpStream, mut to: TcpStream, is_cut: &AtomicBool) {
    let mut bytes = [0; 16 << 10];
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        thread::sleep(Duration::from_micros(len as u64 / 16));
        if is_cut.load(Relaxed) || to.write_all(&bytes[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

/// Process 1 reaches process 0 through a relay at another loopback address, and so takes it for another host.
fn run_over_relay(
    workers: usize,
    is_cut: &Arc<AtomicBool>,
    trainer: impl Fn() -> Trainer,
) -> Vec<Result<Report>> {
    let addresses = free_addresses(2);
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let seen_by_second = vec![listener.local_addr().unwrap().to_string(), addresses[1].clone()];
    let processes = [(0, &addresses), (1, &seen_by_second)].map(|(index, addresses)| {
        let trainer = trainer().quiet();
        let cluster = Cluster::workers(workers).process(index, addresses);
        thread::spawn(move || trainer.run(cluster))
    });
    let started = Instant::now();
    while !processes.iter().all(|process| process.is_finished()) {
        assert!(started.elapsed() < DEADLINE, "the run hung");
        thread::sleep(Duration::from_millis(2));
        let Ok((near, _)) = listener.accept() else { continue };
        let Ok(far) = TcpStream::connect(&addresses[0]) else { continue };
        for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
            to.set_nodelay(true).unwrap();
            let is_cut = is_cut.clone();
            thread::spawn(move || relay(from, to, &is_cut));
        }
    }
    processes.into_iter().map(|process| process.join().unwrap()).collect()
}

/// Its layers are declared in another order than they run, and read their weights in different ways. It counts in
/// `early` the passes that begin before the last layer has come.
fn trainer(recipe: impl Into<Recipe>, early: &Arc<AtomicUsize>) -> Trainer {
    let early = early.clone();
    let model = move |vars: &Vars| {
        let last = vars.parameter("last", &[200, 400], Init::Normal(0.05));
        let transposed = last.tr();
        let _unused = vars.parameter("unused", &[70_000], Init::Normal(1.0));
        let middle = nn::linear(vars / "middle", 300, 400, Default::default());
        let first = Dense::new(vars / "first", 12, 300)?;
        let gains = [0, 1].map(|at| vars.parameter(&format!("gain{at}"), &[200], Init::Constant(1.0)));
        let early = early.clone();
        Ok(move |batch: &MicroBatch| {
            let peek = || {
                let mut values = vec![0_f32; last.numel()];
                last.copy_data(&mut values, last.numel());
                values
            };
            let before = peek();
            let (input, target) = features(batch)?;
            let units = middle.forward(&first.forward(&input)?.relu()).relu() * Tensor::cat(&gains, 0);
            let frozen = units.mm(&transposed.detach());
            early.fetch_add(usize::from(peek() != before), Relaxed);
            Loss::mse(&(frozen + units.mm(&last.tr())).mean_dim(1, true, None), &target)
        })
    };
    counting(26).batch(4).train(model, recipe).micro_batches(4)
}

#[test]
fn a_pass_begins_before_its_weights_have_come_and_reads_none_too_early() {
    let recipes: [fn() -> Recipe; 2] = [
        || Recipe::new(Adam::new(0.01)),
        || {
            Recipe::new(Adam::new(0.01))
                .group("middle.weight", Muon::new(0.01), Constant)
                .clip_norm(0.1)
                .ema(0.5)
        },
    ];
    for (recipe, wire, workers) in
        [(0, WireFormat::F32, 1), (1, WireFormat::F32, 2), (1, WireFormat::Bf16, 1)]
    {
        let early = Arc::default();
        let trainer = || {
            trainer(recipes[recipe](), &early)
                .wire_format(wire)
                .validation_split(0.1)
                .eval_every(Length::Steps(4))
        };
        let alone = run(trainer(), 1).unwrap();
        assert_eq!(early.load(Relaxed), 0);
        let losses = |report: &Report| report.evaluations.iter().map(|one| one.loss).collect::<Vec<_>>();
        for report in run_over_relay(workers, &Arc::default(), trainer) {
            let report = report.unwrap();
            assert!(bytes(&report.weights) == bytes(&alone.weights), "{recipe} {wire:?}");
            assert_eq!(losses(&report), losses(&alone));
        }
        assert!(early.load(Relaxed) > 0, "no pass overlapped the weights' return");
    }
}

/// Adds up all weights after each step.
struct Sums(std::sync::mpsc::Sender<f64>);

impl Callback for Sums {
    fn on_step(&mut self, _: &Step, run: &mut Run) -> Result<()> {
        self.0
            .send(run.tensors()?.values().map(|tensor| tensor.sum(None).double_value(&[])).sum())
            .map_err(Error::user)
    }
}

#[test]
fn a_callback_sees_whole_steps_and_zeros_do_not_travel() {
    let (sender, sums) = std::sync::mpsc::channel();
    let trainer = || trainer(Sgd::new(0.1), &Arc::default()).callback(Sums(sender.clone()));
    run(trainer(), 1).unwrap();
    let expected: Vec<_> = sums.try_iter().collect();
    let sent =
        |reports: Vec<Result<Report>>| reports[0].as_ref().unwrap().epochs[0].workers[1].gradient_bytes_sent;
    let to_another_host = sent(run_over_relay(1, &Arc::default(), trainer));
    assert_eq!((sums.try_iter().collect::<Vec<_>>(), 7), (expected.clone(), expected.len()));
    // Half of what a process sends is gradients, and of two rows' more than half is zeros.
    assert!((to_another_host as f64) < 0.85 * sent(run_over_tcp(2, 1, |_| trainer())) as f64);
}

#[test]
fn a_link_that_breaks_while_a_pass_waits_for_weights_ends_the_run() {
    let is_cut = Arc::new(AtomicBool::new(false));
    let trainer = || {
        let is_cut = is_cut.clone();
        let model = move |vars: &Vars| {
            let weight = vars.parameter("weight", &[400_000], Init::Normal(1.0));
            let is_cut = is_cut.clone();
            Ok(move |batch: &MicroBatch| {
                is_cut.fetch_or(batch.step() == 3, Relaxed);
                Loss::per_row(&(batch.floats("value", 1)? * weight.square().mean(None)))
            })
        };
        counting(40).batch(4).train(model, Sgd::new(0.1))
    };
    for report in run_over_relay(1, &is_cut, trainer) {
        assert_says(report.unwrap_err(), &["process "]);
    }
}
