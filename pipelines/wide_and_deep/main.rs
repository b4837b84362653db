//! Wide & Deep (Cheng et al., 2016) for clicks and other yes-or-no labels, over features that a file describes.

mod benchmark;
mod feature_file;
mod generated;
mod legacy;
mod model;
mod results;

use std::path::{Path, PathBuf};

use benchmark::Clock;
use clap::{CommandFactory, FromArgMatches, Parser};
use epochflow::Trainer;
use epochflow::prelude::*;
use feature_file::{FeatureFile, Settings, Training};
use generated::Clicks;
use legacy::Legacy;
use model::WideAndDeep;
use results::{Scores, note};

/// Trains a Wide & Deep model. With no --train, on half a million generated clicks of Outbrain's shape.
///
/// The feature file gives the defaults for the batch, the epochs and the model.
#[derive(Parser)]
#[command(name = "wide_and_deep", version)]
struct Arguments {
    /// What describes the data: outbrain, adult or a TOML file
    #[arg(long, value_name = "NAME|FILE", default_value = "outbrain")]
    features: PathBuf,

    #[command(flatten)]
    training: Training,

    #[command(flatten)]
    legacy: Legacy,

    #[command(flatten)]
    flags: Flags,
}

fn pipeline(source: Source, file: &FeatureFile, settings: &Settings, legacy: &Legacy) -> Result<Pipeline> {
    let pipeline = file.features.prepare(Pipeline::read(source)).batch(settings.global_batch_size);
    if !legacy.print_display_ids {
        return Ok(pipeline);
    }
    let Some(group) = file.group.clone() else {
        return Err(Error::user("--print_display_ids needs a `group` in the feature file"));
    };
    Ok(pipeline.map(move |samples| legacy::print_groups(samples, &group)))
}

/// `is_planted` says that the data has the true scores, and `clock` times the model's evaluation.
fn trainer(
    pipeline: Pipeline,
    file: &FeatureFile,
    settings: &Settings,
    is_planted: bool,
    clock: Option<Clock>,
) -> Trainer {
    let model = {
        let file = file.clone();
        let settings = settings.clone();
        move |vars: &Vars| WideAndDeep::new(vars, &file, &settings, is_planted, clock.clone())
    };
    pipeline
        .train(model, model::recipe(settings))
        .epochs(settings.num_epochs)
        .eval_batch_size(settings.eval_batch_size)
        .setting("the feature file's checksum", format!("{:08x}", file.checksum))
        .setting("--deep_dropout", settings.deep_dropout)
}

fn run(Arguments { features, training, legacy, mut flags }: Arguments) -> Result<()> {
    let file = FeatureFile::open(&features)?;
    let infers = !flags.trains();
    let has_held_out = !flags.eval.is_empty() || !flags.test.is_empty();
    let is_generated = flags.train.is_empty() && !(infers && has_held_out);
    if is_generated && features != Path::new("outbrain") {
        return Err(Error::user(
            "the generated data has only Outbrain's features; give --train, or --eval with no training",
        ));
    }
    let settings = training
        .resolve(&flags, &if is_generated { generated::training() } else { file.training.clone() })?;
    let log = legacy.begin(&flags, &settings)?;
    legacy.apply_to(&mut flags, &settings);

    let is_planted = is_generated && !has_held_out;
    let source = if is_generated { Clicks::training(&file) } else { Source::files(&flags.train) };
    let mut columns = file.columns(flags.predict);
    if is_planted {
        columns.push(generated::PLANTED.to_owned());
    }
    let source = file.reading.apply_to(source).columns(columns);
    let pipeline = pipeline(source, &file, &settings, &legacy)?;

    let clock = Clock::default();
    let inference_clock = (legacy.benchmark && infers).then(|| clock.clone());
    let mut trainer = trainer(pipeline, &file, &settings, is_planted, inference_clock);
    if legacy.benchmark && !infers {
        trainer = trainer.callback(clock.clone());
    } else if is_planted {
        let least_batches = if legacy.benchmark { u64::from(legacy.benchmark_steps) + 1 } else { 0 };
        trainer = trainer.eval_on(Clicks::held_out(&file, least_batches * settings.eval_batch_size));
    }
    if !flags.eval.is_empty() || flags.validation_split.is_some_and(|fraction| fraction > 0.0) {
        trainer = trainer.eval_every(Length::Epochs(settings.eval_epoch_interval));
    }
    let scores = if flags.predict {
        flags.out.as_deref().map(|out| Scores::new(out, !has_held_out && flags.validation_split.is_some()))
    } else {
        None
    };
    if let Some(scores) = scores.clone() {
        trainer = trainer.map_predictions(move |predictions| scores.add(predictions));
    }
    if is_generated && flags.cluster.process_index() == 0 {
        note(
            "note: the data is generated; planted_map is the MAP of the scores that its clicks were drawn from",
        );
    }

    let report = trainer.run(flags)?;
    if let Some(scores) = scores {
        scores.finish()?;
    }
    if let Some(mut log) = log {
        legacy.finish(&mut log, &report, &clock.rates(), infers)?;
    }
    Ok(())
}

fn main() {
    let matches = legacy::with_aliases(Arguments::command()).get_matches();
    run(Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()))
        .unwrap_or_else(|error| error.exit());
}
