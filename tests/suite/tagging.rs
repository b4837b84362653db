//! A tag for each word: columns that are padded together, vocabularies of labels, and ragged predictions.

use std::fs::File;
use std::sync::Arc;

use epochflow::Trainer;
use epochflow::arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use epochflow::arrow::datatypes::Int64Type;
use epochflow::data::Fit;
use epochflow::features::Features;
use epochflow::prelude::*;
use epochflow::reports::Report;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::processes::Scratch;
use crate::support::*;

const TAGGED: &str = r#"{"words": ["dogs", "run", "cats"], "tags": ["N", "V", "N"]}
{"words": ["cats"], "tags": ["N"]}
"#;

struct Tagger {
    table: Embedding,
    keeps_padding: bool,
}

impl Model for Tagger {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let ([words, tags], mask) = batch.padded(["words", "tags"])?;
        Loss::masked_cross_entropy(&self.table.forward(&words, batch)?, &tags, &mask)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let ([words], mask) = batch.padded(["words"])?;
        let tags = self.table.forward(&words, batch)?.argmax(2, false);
        match self.keeps_padding {
            true => Predictions::new().tensor("tags", &tags),
            false => Predictions::new().unpadded("tags", &tags, &mask),
        }
    }
}

fn tagger(scratch: &Scratch, lines: &str, keeps_padding: bool) -> Trainer {
    let build = move |vars: &Vars| -> Result<Box<dyn Model>> {
        let [words, tags] = ["words", "tags"].map(|column| vars.fitted().vocabulary(column).unwrap().size());
        let table = Embedding::new(vars / "table", words, tags, Init::Constant(0.0))?;
        Ok(Box::new(Tagger { table, keeps_padding }))
    };
    let source = Source::from(scratch.write("train.jsonl", lines)).columns(["words, tags"]);
    let source = source.nulls("tags", epochflow::data::Nulls::Error);
    Pipeline::read(source).fit(Fit::new().index("words, tags")).train(build, Sgd::new(1.0)).quiet()
}

fn trained() -> Scratch {
    let scratch = Scratch::new();
    run(tagger(&scratch, TAGGED, false).out(scratch.path("run")), 2).unwrap();
    scratch
}

fn predict(scratch: &Scratch, lines: &str, workers: usize, keeps_padding: bool) -> Result<RecordBatch> {
    let mut flags = Flags::from(Cluster::workers(workers));
    let trainer = tagger(scratch, TAGGED, keeps_padding);
    flags.predict = true;
    flags.replace_predictions = true;
    flags.eval = vec![scratch.write("new.jsonl", lines)];
    flags.out = Some(scratch.path("run"));
    in_time(|| trainer.run(flags))?;
    let file = File::open(scratch.path("run/predictions/part-000000.parquet")).unwrap();
    Ok(ParquetRecordBatchReader::try_new(file, 100).unwrap().next().unwrap()?)
}

#[test]
fn untagged_words_get_lists_of_their_own_length_on_any_workers() {
    let scratch = trained();
    let untagged = "{\"words\": [\"run\"]}\n{\"words\": []}\n{\"words\": [\"cats\", \"run\", \"dogs\"]}\n";
    for workers in [1, 3] {
        let found = predict(&scratch, untagged, workers, false).unwrap();
        let lists = found["tags"].as_list::<i32>().iter().flatten();
        let lists: Vec<_> = lists.map(|list| list.as_primitive::<Int64Type>().values().to_vec()).collect();
        assert_eq!(lists, [vec![2], vec![], vec![1, 2, 1]]);
    }
    let padded = predict(&scratch, untagged, 3, true).unwrap_err();
    assert_eq!(padded.exit_status(), 2);
    assert_says(padded, &["Predictions::unpadded"]);
    assert_says(predict(&scratch, "{\"tags\": [\"N\"]}\n", 1, false).unwrap_err(), &["no column \"words\""]);
    assert_says(predict(&scratch, "{\"text\": 1}\n", 1, false).unwrap_err(), &["no column", "\"text\""]);
}

#[test]
fn words_and_tags_must_pair_up_in_each_row() {
    let uneven = format!("{TAGGED}{}\n", r#"{"words": ["cats", "run"], "tags": ["N"]}"#);
    assert_says(
        run(tagger(&Scratch::new(), &uneven, false), 1).unwrap_err(),
        &["train.jsonl", "row 2", "\"words\" has 2 items and \"tags\" has 1"],
    );
}

#[test]
fn labels_that_the_initial_weights_do_not_know_are_never_quietly_zero() {
    let scratch = trained();
    let tune = |lines: &str, more: fn(Trainer) -> Trainer| {
        run(more(tagger(&scratch, lines, false).init_weights(scratch.path("run/model.safetensors"))), 2)
    };
    let words =
        |report: &Report, column| report.weights.fitted().vocabulary(column).unwrap().words().to_vec();
    assert_eq!(tune(TAGGED, |same| same).unwrap().warnings, [""; 0]);

    let one_new = tune(&TAGGED.replace("\"V\"", "\"verb\""), |same| same).unwrap();
    assert_says(&one_new.warnings[0], &["\"tags\" lacks 1 of its 4 training values", "\"verb\""]);
    assert_eq!(words(&one_new, "tags"), ["N", "V"]);

    let all_new = "{\"words\": [\"run\", \"run\"], \"tags\": [\"x\", \"y\"]}\n";
    assert_says(tune(all_new, |same| same).unwrap_err(), &["lacks 2 of its 2", "--refit \"tags\""]);
    let refitted = tune(all_new, |trainer| trainer.refit("tags").new_weights("table.*")).unwrap();
    assert_eq!(words(&refitted, "tags"), ["x", "y"]);
    assert_eq!(words(&refitted, "words"), ["cats", "dogs", "run"]);
    assert_says(
        tune(TAGGED, |trainer| trainer.refit("words,tag")).unwrap_err(),
        &["matches nothing", "\"tags\""],
    );
    assert_says(run(tagger(&scratch, TAGGED, false).refit("tags"), 1).unwrap_err(), &["--init-weights too"]);

    assert_says(tune(all_new, |trainer| trainer.refit("tags")).unwrap_err(), &["anew", "--new-weights"]);
    assert_says(&tune(&all_new.replace('y', "x"), |same| same).unwrap().warnings[0], &["lacks 2 of its 2"]);

    let later = Pipeline::read(scratch.write("later.jsonl", all_new)).fit(Fit::new().index("words, tags"));
    let phases = tagger(&scratch, TAGGED, false).then(later, Sgd::new(1.0)).out(scratch.path("run")).resume();
    assert_says(run(phases, 2).unwrap_err(), &["phase 1", "lacks 2 of its 2"]);
}

#[test]
fn a_refitted_run_resumes_with_its_own_vocabulary() {
    let scratch = trained();
    let tuning = || {
        let trainer = tagger(&scratch, &TAGGED.replace("\"N\"", "\"noun\""), false)
            .epochs(3)
            .refit("tags")
            .new_weights("table.*");
        trainer.init_weights(scratch.path("run/model.safetensors")).micro_batches(2)
    };
    run(tuning().out(scratch.path("tuned")).max_steps(1), 1).unwrap();
    let resumed = run(tuning().out(scratch.path("tuned")).resume(), 2).unwrap();
    assert_eq!(bytes(&resumed.weights), bytes(&run(tuning(), 1).unwrap().weights));
}

#[test]
fn a_features_vocabulary_only_warns_and_is_refitted_by_its_name() {
    let scratch = Scratch::new();
    let trainer = |cities: &str| {
        let features: Features = "city = { kind = 'vocabulary' }".parse().unwrap();
        let data = features.prepare(Pipeline::read(scratch.write("cities.csv", format!("city,n\n{cities}"))));
        data.train(|vars| crate::gradients::network(vars, false), Sgd::new(0.0)).max_steps(0)
    };
    run(trainer("Oslo,1\n").out(scratch.path("run")), 1).unwrap();
    let tuning = || trainer("Lima,1\nKyiv,2\n").init_weights(scratch.path("run/model.safetensors"));
    assert_says(&run(tuning(), 1).unwrap().warnings[0], &["lacks 2 of its 2", "--refit \"city\""]);
    assert_eq!(run(tuning().refit("city").new_weights("*"), 1).unwrap().warnings, [""; 0]);
}

#[test]
fn reshaped_predictions_may_have_a_null_in_only_some_micro_batches() {
    let scratch = trained();
    let mut flags = Flags::from(Cluster::workers(2));
    flags.predict = true;
    flags.out = Some(scratch.path("run"));
    let trainer =
        tagger(&scratch, TAGGED, false).eval_on(scratch.path("train.jsonl")).map_predictions(|rows| {
            let ids: UInt64Array = rows.ids().iter().map(|&id| (id > 0).then_some(id)).collect();
            Ok(table([("id", Arc::new(ids) as ArrayRef)]))
        });
    in_time(|| trainer.run(flags)).unwrap();
    assert_eq!(rows_of(scratch.path("run/predictions")).unwrap(), ["null", "1"]);
}
