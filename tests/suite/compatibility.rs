//! What every later release must keep: the order of samples, the saved runs, and the flags.
//!
//! A failure here is a break for users. Mend the code, or add a migration; never these values.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use clap::Args;
use epochflow::Trainer;
use epochflow::arrow::array::FixedSizeBinaryArray;
use epochflow::callbacks::{EarlyStopping, Goal};
use epochflow::data::Fit;
use epochflow::metrics::Rmse;
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;
use serde_json::Value;

use crate::processes::{Running, Scratch};
use crate::support::*;

#[test]
fn the_order_of_samples_is_this_one() {
    const ORDER: [[u64; 20]; 2] = [
        [11, 17, 2, 3, 16, 13, 12, 18, 1, 14, 0, 15, 8, 10, 5, 4, 7, 19, 6, 9],
        [14, 5, 9, 4, 7, 12, 8, 19, 11, 13, 6, 10, 1, 15, 18, 16, 3, 2, 0, 17],
    ];
    let files = counting_files(&[7, 13], 4);
    for workers in [1, 3] {
        let (scratch, pipeline) = (Scratch::new(), Pipeline::read(files.path()).shuffle_buffer(12).batch(6));
        let trainer = Witness::default().train(pipeline).seed(42).epochs(2);
        run(trainer.log_samples().out(scratch.path("run")), workers).unwrap();
        assert_eq!(scratch.samples("run").iter().map(|row| row[3]).collect::<Vec<_>>(), ORDER.concat());
    }
}

/// Each is cut into blocks or windows by another limit.
#[test]
fn large_data_is_cut_in_these_places() {
    let first_batch = |pipeline: Pipeline| {
        let witness = Witness::default();
        run(witness.train(pipeline.batch(4)).max_steps(1), 1).unwrap();
        witness.epoch(0)
    };
    assert_eq!(first_batch(counting(200_000).shuffle_buffer(1)), [51256, 67591, 72460, 74789], "65,536 rows");

    let (scratch, lines) = (Scratch::new(), (0..50_000).map(|row| format!("{row},{:x<100}\n", "")));
    let text = scratch.write("text.csv", "value,filler\n".to_owned() + &lines.collect::<String>());
    assert_eq!(
        first_batch(Pipeline::read(text).shuffle_buffer(1)),
        [20638, 21109, 30027, 30668],
        "2 MiB of text"
    );

    let filler = FixedSizeBinaryArray::new(1 << 16, vec![0_u8; 600 << 16].into(), None);
    let wide = |at: i64| {
        let values = numbers(600 * at..600 * at + 600).column(0).clone();
        table([("value", values), ("filler", Arc::new(filler.clone()))])
    };
    let wide = Pipeline::read(Source::batches((0..8).map(wide)));
    assert_eq!(first_batch(wide), [15, 712, 2011, 3058], "16 MiB in a block, and 256 MiB in a window");
}

#[test]
fn a_samples_draws_and_the_ids_of_its_children_are_these() {
    let samples = collect(counting(2), 1).unwrap().0;
    assert_eq!(
        samples.rngs("noise").map(|mut rng| rng.bits()).collect::<Vec<_>>(),
        [18242506458883332115, 10193594508140432482]
    );
    let splitting = counting(2).flat_map(|_| Ok((numbers(0..3), vec![0, 0, 1])));
    assert_eq!(
        collect(splitting, 1).unwrap().0.ids(),
        [13986877780408883361, 7409053100987660688, 6933061190502690575]
    );
}

/// The program that wrote `fixtures/format-1`: `whole` to its end, and `stopped` with `max_steps(10)`,
/// which is within an epoch and a window. It also wrote `format-2/stopped`, from the same data.
/// It has a part of each kind that a checkpoint holds. The data is generated.
pub fn trainer(data: &Path) -> Trainer {
    let model = |vars: &Vars| {
        let size = vars.fitted().vocabulary("city")?.size();
        let cities = Embedding::new(vars / "cities", size, 3, Init::Normal(0.5))?;
        let (hidden, norm) = (Dense::new(vars / "hidden", 2, 3)?, BatchNorm::new(vars / "norm", 3)?);
        let (dropout, output) = (Dropout::new(vars / "dropout", 0.2)?, Dense::new(vars / "output", 3, 1)?);
        let rmse = vars.metric("rmse", Rmse);
        Ok(move |batch: &MicroBatch| {
            let numbers = norm.forward(&hidden.forward(&batch.floats("x, y", 2)?)?.tanh(), batch)?;
            let both = numbers + cities.forward(&batch.tensor("city")?, batch)?;
            let (guess, price) =
                (output.forward(&dropout.forward(&both, batch)?)?, batch.floats("price", 1)?);
            rmse.update(&guess, &price, batch)?;
            Loss::mse(&guess, &price)
        })
    };
    let recipe = Recipe::new(Adam::new(0.05)).schedule(Decay::cosine(Length::Epochs(4.0))).clip_norm(1.0);
    let pipeline = Pipeline::read(data).fit(Fit::new().standardize("x, y").index("city"));
    let trainer = pipeline.shuffle_buffer(40).batch(8).train(model, recipe).epochs(3).seed(5);
    let trainer = trainer.validation_split(0.2).callback(EarlyStopping::new(Goal::lowest("rmse"), 5));
    trainer.micro_batches(2).keep_checkpoints(1).log_samples().resume()
}

/// Every field of `old` is in `new`. Numbers may differ as they do between processors, and what is measured freely.
#[track_caller]
fn assert_keeps(new: &Value, old: &Value, at: &str) {
    const MEASURED: [&str; 5] = ["seconds", "rows_per_s", "rss_bytes", "time", "workers"];
    match old {
        Value::Object(fields) => fields.iter().for_each(|(name, old)| {
            assert_keeps(
                new.get(name).unwrap_or_else(|| panic!("{at} has lost {name}")),
                old,
                &format!("{at} {name}"),
            )
        }),
        Value::Array(workers) if at.ends_with(" workers") => assert_keeps(&new[0], &workers[0], at),
        Value::Array(items) => {
            assert_eq!(new.as_array().unwrap().len(), items.len(), "{at}");
            items.iter().enumerate().for_each(|(index, old)| assert_keeps(&new[index], old, at))
        }
        _ if at.split(' ').any(|name| MEASURED.contains(&name)) => assert!(new.is_number(), "{at}"),
        Value::Number(old) if old.is_f64() => {
            assert!((new.as_f64().unwrap() - old.as_f64().unwrap()).abs() < 1e-4, "{at}: {new} for {old}")
        }
        _ => assert_eq!(new, old, "{at}"),
    }
}

#[test]
fn a_run_of_each_format_resumes_to_the_end_that_it_had() {
    let scratch = Scratch::new();
    Running::start(Command::new("cp").arg("-R").arg(fixture("format-1/.")).arg(scratch.path("")))
        .wait()
        .succeeded();
    Running::start(Command::new("cp").arg("-R").arg(fixture("format-2/stopped")).arg(scratch.path("second")))
        .wait()
        .succeeded();
    for (name, format) in [("stopped", 1), ("second", 2)] {
        assert_eq!(
            scratch.json(&format!("{name}/checkpoints/step-000000000010/index.json"))["format"],
            format
        );
        assert!(!scratch.tool(&format!("audit {name}")).succeeded().stdout.contains("damaged"));
    }
    assert_says(scratch.tool("audit whole").succeeded().stdout, &["epoch 2"]);
    scratch.tool("report whole stopped").succeeded();

    let expected = Tensor::read_safetensors(scratch.path("whole/model.safetensors")).unwrap();
    for (name, epochs) in [("stopped", 2), ("second", 2), ("afresh", 3)] {
        let report = run(trainer(&scratch.path("data")).out(scratch.path(name)), 2).unwrap();
        assert_eq!(report.epochs.len(), epochs, "{name}");
        assert!(report.warnings.iter().all(|warning| warning.contains("--shuffle-buffer")), "{report:?}");
        assert_eq!(scratch.samples(name), scratch.samples("whole"), "{name}");
        for log in ["steps.jsonl", "epochs.jsonl", "evaluations.jsonl"] {
            let [new, old] = [name, "whole"].map(|run| Value::from(scratch.lines(&format!("{run}/{log}"))));
            assert_keeps(&new, &old, &format!("{name}/{log}"));
        }
        assert_keeps(&scratch.json(&format!("{name}/eval.json")), &scratch.json("whole/eval.json"), name);
        let found = report.weights.tensors().unwrap();
        expected.iter().for_each(|(name, tensor)| assert_close(&found[name], tensor, 1e-4, name));
    }
}

#[test]
fn no_shared_flag_is_lost() {
    const FLAGS: &str = "
        --batch-size --cache-mb --checkpoint-every --checkpoint-minutes --checkpoint-store --column-names
        --dates --decimal --early-stop --encoding --epochs --eval --eval-batch-size --eval-batches
        --eval-every --eval-every-epochs --evaluate --follow-files --format --header --help --hostfile
        --init-weights --keep-best --keep-checkpoints --keys --log-samples --lr --max-steps --meet
        --micro-batches --missing --new-weights --nulls --out --patience --prebatch-size --predict
        --prefetch --process --processes --readers --replace-predictions --report --resume --seed
        --separator --shuffle-buffer --skip-bad-rows --skip-lines --steps --test --text --threads
        --threads-per-worker --timeout --token-file --train --validation-split --zerocopy -h -n -p -r -w -z
        --device --idle-spin --precision --progress-mode --refit --timeline --workers";
    let command = Flags::augment_args(clap::Command::new("program"));
    let (added, first): (Vec<_>, Vec<_>) =
        command.get_arguments().partition(|flag| flag.get_id().as_str().starts_with("epochflow."));
    let names = first.iter().flat_map(|flag| {
        let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten());
        let shorts = flag.get_short().into_iter().chain(flag.get_all_short_aliases().into_iter().flatten());
        longs.map(|name| format!("--{name}")).chain(shorts.map(|name| format!("-{name}")))
    });
    assert_eq!(
        names.collect::<BTreeSet<_>>(),
        FLAGS.split_whitespace().map(str::to_owned).collect(),
        r#"FLAGS is closed, as a program may use any other name; declare a new flag with id = "epochflow.NAME""#
    );

    // The ids of flags and groups can clash with a program's fields and structs.
    for flag in first {
        let name = flag.get_visible_aliases().map_or(flag.get_long().unwrap(), |aliases| aliases[0]);
        assert_eq!(flag.get_id().as_str(), name.replace('-', "_"));
    }
    let groups: BTreeSet<_> = command.get_groups().map(|group| group.get_id().as_str()).collect();
    assert_eq!(groups, ["Cluster", "Flags", "Reading"].into(), "give a new struct of flags #[group(skip)]");

    // Each flag that was added later is listed, so that it is guarded from its first release.
    const ADDED: [&str; 10] = [
        "eval-set",
        "wire",
        "shard-tables",
        "batch-norm",
        "log-norms",
        "rename-weights",
        "transpose-weights",
        "delimiter",
        "quoting",
        "backslash-escapes",
    ];
    assert_eq!(added.iter().map(|flag| flag.get_long().unwrap()).collect::<Vec<_>>(), ADDED);
    for flag in added {
        assert_eq!(flag.get_id().as_str(), format!("epochflow.{}", flag.get_long().unwrap()));
        assert!(!flag.is_required_set() && flag.get_short().is_none(), "{}", flag.get_id());
    }
}
