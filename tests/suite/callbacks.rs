//! Callbacks see global values, and what they decide holds on all workers and across a resume.

use std::fs;
use std::sync::{Arc, Mutex};

use epochflow::arrow::array::AsArray;
use epochflow::arrow::datatypes::Float32Type;
use epochflow::callbacks::*;
use epochflow::reports::{Epoch, Step};

use epochflow::Trainer;
use epochflow::prelude::*;
use epochflow::reports::Evaluation;
use serde_json::json;

use crate::gradients::scalar;
use crate::processes::{Scratch, python};
use crate::resume::{checkpoints, run_on};
use crate::support::*;

/// Writes down its calls, and stops the run at one of them.
#[derive(Clone, Default)]
struct Diary {
    calls: Arc<Mutex<Vec<String>>>,
    stop_at: &'static str,
}

impl Diary {
    fn note(&self, call: String, run: &mut Run) -> Result<()> {
        if call == self.stop_at {
            run.stop();
        }
        self.calls.lock().unwrap().push(call);
        Ok(())
    }
}

impl Callback for Diary {
    fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
        self.note(format!("step {} of {}", step.step, step.rows), run)
    }

    fn on_evaluation(&mut self, evaluation: &Evaluation, run: &mut Run) -> Result<()> {
        self.note(format!("evaluation {} of {}", evaluation.steps, evaluation.rows), run)
    }

    fn on_epoch(&mut self, epoch: &Epoch, run: &mut Run) -> Result<()> {
        self.note(format!("epoch {} of {}", epoch.epoch, epoch.rows), run)
    }

    fn on_checkpoint(&mut self, run: &mut Run) -> Result<()> {
        let folder = run.last_checkpoint()?.unwrap();
        assert!(
            folder.ends_with(format!("step-{:012}", run.steps())) && folder.join("checksums.json").exists()
        );
        self.note(format!("checkpoint {}", run.steps()), run)
    }
}

#[test]
fn calls_come_once_and_in_order_and_a_stop_in_any_of_them_is_final() {
    const CALLS: [&str; 15] = [
        "step 0 of 10",
        "step 1 of 10",
        "evaluation 2 of 7",
        "step 2 of 5",
        "epoch 0 of 25",
        "checkpoint 3",
        "step 3 of 10",
        "evaluation 4 of 7",
        "checkpoint 4",
        "step 4 of 10",
        "step 5 of 5",
        "evaluation 6 of 7",
        "epoch 1 of 25",
        "checkpoint 6",
        "",
    ];
    let steps_at = [1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 6, 6, 6, 6, 6];
    for (at, stop_at) in CALLS.into_iter().enumerate() {
        let (scratch, diary, witness) =
            (Scratch::new(), Diary { stop_at, ..Diary::default() }, Witness::default());
        let trainer = || {
            let trainer = witness.train(counting(25).batch(10)).epochs(2).callback(diary.clone());
            let trainer = trainer.eval_on(Source::batches([numbers(100..107)])).eval_every(Length::Steps(2));
            trainer.checkpoint_every(4).out(scratch.path("run")).resume()
        };
        run_on(at as u64, trainer);
        let calls = diary.calls.lock().unwrap().clone();
        assert_eq!(calls[..(at + 1).min(14)], CALLS[..(at + 1).min(14)]);
        assert_eq!(calls.last().unwrap(), &format!("checkpoint {}", steps_at[at]));

        run_on(at as u64 + 1, trainer);
        let trained =
            witness.micro_batches().concat().concat().into_iter().filter(|&value| value < 100).count();
        assert_eq!(
            (trained, &*diary.calls.lock().unwrap()),
            ([0, 10, 20, 25, 35, 45, 50][steps_at[at]], &calls),
            "{stop_at}"
        );
    }
}

/// Each step adds the learning rate to `x`, and the held-out loss is least at 3.25.
fn climber() -> Trainer {
    let model = |vars: &Vars| {
        let x = vars.parameter("x", &[1], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            Loss::global(&if batch.is_training() { -&x } else { (&x - 3.25).square() })
        })
    };
    let trainer = counting(12).batch(4).train(model, Sgd::new(1.0)).micro_batches(2).epochs(50);
    trainer.eval_on(Source::batches([numbers(0..4)])).eval_every(Length::Steps(1))
}

#[test]
fn early_stopping_the_best_checkpoint_and_a_lowered_rate_survive_a_resume_at_every_step() {
    let goal = || Goal::lowest("loss");
    let scratch = Scratch::new();
    let trainer = |out: &str| {
        let trainer = climber().callback(EarlyStopping::new(goal(), 5)).callback(KeepBest::new(goal()));
        trainer
            .callback(ReduceOnPlateau::new(goal(), 0.5, 2))
            .keep_checkpoints(1)
            .out(scratch.path(out))
            .resume()
    };
    for stop in 0..10 {
        let out = stop.to_string();
        run_on(stop, || trainer(&out).max_steps(stop));
        let report = run_on(stop + 1, || trainer(&out));
        let rates: Vec<_> = scratch
            .lines(&format!("{out}/steps.jsonl"))
            .iter()
            .map(|line| line["lr"].as_f64().unwrap())
            .collect();
        assert_eq!(rates, [1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.25]);
        let last = report.evaluations.last().unwrap();
        assert_eq!((scalar(&report, "x"), last.steps, last.loss), (3.0, 3, 0.0625));
        assert_eq!(scratch.lines(&format!("{out}/evaluations.jsonl")).len(), 8);
        assert_eq!(checkpoints(&scratch, &out), ["best", "step-000000000003", "step-000000000008"]);
        let [best, model] = ["checkpoints/best/weights", "model"]
            .map(|name| fs::read(scratch.path(&format!("{out}/{name}.safetensors"))).unwrap());
        assert!(best == model);
    }
    for report in run_over_tcp(3, 2, |_| climber().callback(EarlyStopping::new(goal(), 2))) {
        assert_eq!(scalar(&report.unwrap(), "x"), 3.0);
    }
    assert_eq!(
        scalar(&run(climber().callback(EarlyStopping::new(goal(), 2).keep_last_weights()), 2).unwrap(), "x"),
        5.0
    );
}

#[test]
fn the_rates_on_a_plateau_are_pytorchs() {
    const LOSSES: [f32; 20] = [
        9.0, 8.0, 8.0, 7.9375, 8.5, 6.0, 6.5, 7.0, 6.0, 5.9375, 6.0, 6.0, 2.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0,
        3.0,
    ];
    let model = |vars: &Vars| {
        let x = vars.parameter("x", &[1], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| Loss::global(&(&x * 0.0 + f64::from(LOSSES[batch.epoch() as usize]))))
    };
    // Keras's patience and cooldown are each one shorter than PyTorch's of the same number.
    for (patience, cooldown) in [(1, 1), (2, 1), (2, 3), (3, 2)] {
        let scratch = Scratch::new();
        let plateau = ReduceOnPlateau::new(Goal::training_loss().margin(0.125), 0.5, patience)
            .cooldown(cooldown)
            .min_rate(0.1);
        run(counting(2).train(model, Sgd::new(1.0)).epochs(20).callback(plateau).out(scratch.path("run")), 2)
            .unwrap();
        let rates: Vec<_> = scratch.lines("run/steps.jsonl").iter().map(|line| line["lr"].clone()).collect();
        let settings = json!({"factor": 0.5, "patience": patience - 1, "cooldown": cooldown - 1, "min_lr": 0.1, "threshold": 0.125});
        let theirs = python(
            "pytorch_plateau.py",
            &[json!(LOSSES).to_string().as_ref(), settings.to_string().as_ref()],
        );
        assert_eq!(json!(rates), theirs);
    }
}

#[test]
fn a_callback_that_cannot_work_says_so_on_every_process() {
    struct Panics;
    impl Callback for Panics {
        fn on_step(&mut self, _: &Step, _: &mut Run) -> Result<()> {
            panic!("planted")
        }
    }
    let cases: [(fn() -> _, _); 5] = [
        (|| climber().callback(Panics), "Panics, after 1 step: panic"),
        (
            || climber().callback(EarlyStopping::new(Goal::highest("auc"), 2)),
            "early stopping on max:auc: the model has no metric \"auc\"",
        ),
        (|| climber().callback(KeepBest::new(Goal::lowest("loss"))), "give --out"),
        (|| climber().callback(ReduceOnPlateau::new(Goal::lowest("loss"), 2.0, 1)), "the factor is 2"),
        (
            || Witness::default().train(counting(9)).callback(EarlyStopping::new(Goal::lowest("loss"), 2)),
            "give --eval",
        ),
    ];
    for (trainer, message) in cases {
        run_over_tcp(2, 1, |_| trainer())
            .into_iter()
            .for_each(|one| assert_says(one.unwrap_err(), &[message]));
    }
}

#[test]
fn a_resume_may_change_the_callbacks_and_their_data() {
    let scratch = Scratch::new();
    let start = |out: &str, change: fn(Trainer) -> Trainer| {
        run(change(climber().steps(9).out(scratch.path(out)).resume()), 2).unwrap()
    };
    let stopping = |trainer: Trainer| trainer.callback(EarlyStopping::new(Goal::lowest("loss"), 2));
    assert_eq!(["without", "patient", "other"].map(|out| start(out, stopping).steps), [5; 3]);

    let without = start("without", |trainer| trainer);
    assert_eq!((without.steps, scalar(&without, "x")), (9, 9.0));
    assert_says(without.warnings.concat(), &["had early stopping on min:loss, and goes on without"]);
    let patient = start("patient", |trainer| trainer.callback(EarlyStopping::new(Goal::lowest("loss"), 4)));
    assert_eq!((patient.steps, scalar(&patient, "x")), (7, 3.0));
    let other = start("other", |trainer| {
        trainer
            .callback(EarlyStopping::new(Goal::lowest("loss"), 2))
            .eval_on(Source::batches([numbers(0..5)]))
    });
    assert_eq!((other.steps, scalar(&other, "x")), (8, 6.0));
    assert_says(other.warnings.concat(), &["the evaluation data has changed"]);
}

#[test]
fn a_flag_replaces_the_programs_callback_and_the_last_steps_compete() {
    let stopping = |patience| EarlyStopping::new(Goal::lowest("loss"), patience);
    let mut flags = Flags::from(Cluster::workers(1));
    (flags.early_stop, flags.patience) = (Some(Goal::lowest("loss")), Some(4));
    assert_eq!(in_time(move || climber().callback(stopping(1)).quiet().run(flags)).unwrap().steps, 7);
    assert_eq!(run(climber().callback(stopping(3)).callback(stopping(4)), 1).unwrap().steps, 6);
    let report = run(climber().steps(3).eval_every(Length::Steps(2)).callback(stopping(1)), 1).unwrap();
    assert_eq!(scalar(&report, "x"), 3.0);
}

#[test]
fn the_best_of_each_phase_stays_and_a_copy_without_links_resumes() {
    let scratch = Scratch::new();
    let trainer = || {
        let first = climber().epochs(2).callback(KeepBest::new(Goal::lowest("loss")));
        let second =
            first.then(counting(8).batch(4), Sgd::new(1.0)).eval_on(Source::batches([numbers(0..4)]));
        second.epochs(3).callback(KeepBest::new(Goal::lowest("loss"))).out(scratch.path("run")).resume()
    };
    let mut flags = Flags::from(Cluster::workers(1));
    (flags.max_steps, flags.lr, flags.keep_checkpoints) = (Some(5), Some(0.5), Some(1));
    let first = trainer().quiet();
    in_time(|| first.run(flags)).unwrap();
    fs::remove_file(scratch.path("run/checkpoints/best")).unwrap();
    fs::create_dir(scratch.path("run/checkpoints/best")).unwrap();
    assert_eq!(scalar(&run(trainer(), 2).unwrap(), "x"), 6.0 + 6.0 * 0.5);
    assert_eq!(
        checkpoints(&scratch, "run"),
        ["best", "step-000000000003", "step-000000000008", "step-000000000012"]
    );
}

/// Passes steps on to a callback that has no `on_step` of its own.
struct Wrapper(EarlyStopping, Arc<Mutex<u64>>);

impl Callback for Wrapper {
    fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
        *self.1.lock().unwrap() += 1;
        self.0.on_step(step, run)
    }
}

#[test]
fn training_pauses_after_every_step_only_for_a_callback_that_takes_steps() {
    let pauses = |trainer: Trainer| {
        let scratch = Scratch::new();
        let mut flags = Flags::from(Cluster::workers(2));
        flags.cluster = flags.cluster.timeline(scratch.path("trace.json"));
        assert_eq!(in_time(|| trainer.quiet().run(flags)).unwrap().steps, 40);
        scratch.json("trace.json").as_array().unwrap().iter().filter(|event| event["name"] == "pause").count()
    };
    let trainer = || Witness::default().train(counting(40).batch(2)).epochs(2);
    let early_stopping = || EarlyStopping::new(Goal::training_loss(), 9);
    // It pauses at the start and after each epoch, and with a callback also after the first step.
    assert_eq!(pauses(trainer()), 3);
    assert_eq!(pauses(trainer().callback(early_stopping())), 4);
    let steps = Arc::<Mutex<u64>>::default();
    assert_eq!(pauses(trainer().callback(Wrapper(early_stopping(), steps.clone()))), 43);
    assert_eq!(*steps.lock().unwrap(), 40);
}

struct Line(Tensor);

impl Model for Line {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        Loss::per_row(&(batch.floats("value", 1)? * &self.0 - 1.0).square())
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        assert!(!batch.is_training());
        Predictions::new().tensor("scaled", &(batch.floats("value", 1)? * &self.0).squeeze_dim(1))
    }
}

/// Notes what the model makes of 1 and 2 after each step, and its weight.
struct Probe(Arc<Mutex<Vec<[f32; 3]>>>);

impl Callback for Probe {
    fn on_step(&mut self, _: &Step, run: &mut Run) -> Result<()> {
        assert_says(
            run.predict(table([("other", numbers(0..1).column(0).clone())])).unwrap_err(),
            &["the model", "\"value\""],
        );
        let predicted = run.predict(numbers(1..3))?;
        let scaled = predicted["scaled"].as_primitive::<Float32Type>();
        self.0.lock().unwrap().push([
            scaled.value(0),
            scaled.value(1),
            run.tensors()?["slope"].double_value(&[]) as f32,
        ]);
        Ok(())
    }
}

pub fn check_predictions_in_a_callback(device: epochflow::DeviceKind) {
    let seen = Arc::default();
    let model = |vars: &Vars| Ok(Line(vars.parameter("slope", &[], Init::Constant(0.0))));
    run(
        counting(9).batch(3).train(model, Sgd::new(0.01)).device(device).callback(Probe(Arc::clone(&seen))),
        2,
    )
    .unwrap();
    let seen = seen.lock().unwrap();
    assert!(
        seen.len() == 3
            && seen[0] != seen[2]
            && seen.iter().all(|&[one, two, slope]| [one, two] == [slope, 2.0 * slope])
    );
}

#[test]
fn a_callback_runs_the_model_of_the_moment() {
    check_predictions_in_a_callback(epochflow::DeviceKind::Cpu);
}
