//! Files that come and go take effect at the next epoch, with stable ids, and a resume replays that.

use std::fs;
use std::path::PathBuf;

use epochflow::Trainer;
use epochflow::callbacks::{Callback, Run};
use epochflow::prelude::*;
use epochflow::reports::Step;

use crate::processes::Scratch;
use crate::resume::{assert_same_run, run_on};
use crate::support::*;

/// Changes the files in the middle of epochs 0, 1 and 2.
struct Meddler(PathBuf);

impl Callback for Meddler {
    fn on_step(&mut self, step: &Step, _: &mut Run) -> Result<()> {
        let put = |name: &str, values| write_parquet(&self.0.join(name), &numbers(values), 5);
        match step.step {
            1 => put("a", 20..30),
            4 => {
                fs::remove_file(self.0.join("m"))?;
                fs::write(self.0.join("unfinished"), "PAR1\0")?;
            }
            6 => put("m", 30..35),
            _ => {}
        }
        Ok(())
    }
}

fn trainer(scratch: &Scratch, name: &str) -> Trainer {
    let data = scratch.path(&format!("{name}-data"));
    if fs::create_dir(&data).is_ok() {
        write_parquet(&data.join("m"), &numbers(0..10), 5);
        write_parquet(&data.join("n"), &numbers(10..20), 5);
    }
    let pipeline = Pipeline::read(Source::from(&data).follow_files()).shuffle_buffer(10).batch(10);
    let trainer =
        pipeline.train(|vars| crate::gradients::network(vars, true), Adam::new(0.01)).callback(Meddler(data));
    trainer.epochs(4).micro_batches(2).log_samples().out(scratch.path(name)).resume()
}

#[test]
fn changes_take_effect_at_the_next_epoch_and_ids_stay() {
    let scratch = Scratch::new();
    let report = run_on(0, || trainer(&scratch, "whole"));
    assert_says(report.warnings.concat(), &["left out for now", "unfinished"]);
    let ids = |epoch| {
        sorted(
            scratch.samples("whole").iter().filter(|row| row[0] == epoch).map(|row| row[3] as i64).collect(),
        )
    };
    assert_eq!([0, 1, 2, 3].map(ids), [all(0..20), all(0..30), all(10..30), all(10..35)]);
    let verdicts = scratch.tool("audit whole").succeeded().stdout;
    assert_eq!(verdicts.matches("each once; the sample log agrees").count(), 4, "{verdicts}");
    assert_says(
        scratch.tool("audit whole --step 2").succeeded().stdout,
        &["step 2: epoch 1, 10 rows", "-data/"],
    );

    for stop in 1..10 {
        let name = format!("stop-{stop}");
        run_on(stop, || trainer(&scratch, &name).max_steps(stop));
        run_on(stop + 1, || trainer(&scratch, &name));
        assert_same_run(&scratch, &name);
        assert_eq!(scratch.lines(&format!("{name}/files.jsonl")).len(), 5);
    }
}

#[test]
fn a_file_that_goes_in_mid_epoch_is_read_to_its_end_but_a_resume_needs_it() {
    struct Remover(PathBuf);
    impl Callback for Remover {
        fn on_step(&mut self, step: &Step, _: &mut Run) -> Result<()> {
            if step.step == 0 { Ok(fs::remove_file(self.0.join("001.parquet"))?) } else { Ok(()) }
        }
    }
    let trainer = |files: &std::path::Path| {
        let data =
            Pipeline::read(Source::from(files).follow_files().cache_bytes(0)).shuffle_buffer(0).batch(10);
        Witness::default().train(data).epochs(2).callback(Remover(files.to_owned()))
    };
    let files = counting_files(&[300, 50], 10);
    assert_eq!(
        run(trainer(files.path()), 2).unwrap().epochs.iter().map(|epoch| epoch.rows).collect::<Vec<_>>(),
        [350, 300]
    );

    let files = counting_files(&[300, 50], 10);
    let scratch = Scratch::new();
    run(trainer(files.path()).out(scratch.path("run")).max_steps(2), 1).unwrap();
    assert_says(
        run(trainer(files.path()).out(scratch.path("run")).resume(), 1).unwrap_err(),
        &["001.parquet\" was removed", "still needs it"],
    );
}

#[test]
fn a_new_file_whose_rows_do_not_fit_is_left_out() {
    let files = counting_files(&[20], 5);
    let source = Source::from(files.path()).follow_files().expect_classes("value", 20);
    let trainer = Witness::default().train(Pipeline::read(source).batch(10));
    let report = run(trainer.epochs(2).callback(Meddler(files.path().into())), 2).unwrap();
    assert_eq!(report.epochs[1].rows, 20);
    assert_says(report.warnings.concat(), &["left out for now", "from 0 to 19"]);
}

#[test]
fn a_change_of_files_keeps_the_optimizers_state() {
    let model = |vars: &Vars| {
        let x = vars.parameter("x", &[1], Init::Constant(0.0));
        Ok(move |_: &MicroBatch| Loss::global(&-&x))
    };
    let files = counting_files(&[20], 5);
    let data = Pipeline::read(Source::from(files.path()).follow_files()).batch(10);
    let report = run(
        data.train(model, Sgd::new(1.0).momentum(0.5)).steps(4).callback(Meddler(files.path().into())),
        2,
    )
    .unwrap();
    assert_eq!(crate::gradients::scalar(&report, "x"), 1.0 + 1.5 + 1.75 + 1.875);
}
