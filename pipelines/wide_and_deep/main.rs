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
use epochflow::prelude::*;
use feature_file::{FeatureFile, Training};
use generated::Clicks;
use legacy::Legacy;
use model::WideAndDeep;
use results::Scores;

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

fn run(Arguments { features, training, legacy, mut flags }: Arguments) -> Result<()> {
    let (file, infers) = (FeatureFile::open(&features)?, !flags.trains());
    let has_held_out = !flags.eval.is_empty() || !flags.test.is_empty();
    let is_generated = flags.train.is_empty() && !(infers && has_held_out);
    if is_generated && features != Path::new("outbrain") {
        return Err(Error::user(
            "the generated data has only Outbrain's features; give --train, or --eval with no training",
        ));
    }
    let settings =
        training.settle(&flags, &if is_generated { generated::training() } else { file.training.clone() })?;
    let log = legacy.begin(&flags, &settings)?;
    legacy.apply_to(&mut flags, &settings);

    let is_planted = is_generated && !has_held_out;
    let columns =
        file.columns(flags.predict).into_iter().chain(is_planted.then(|| generated::PLANTED.to_owned()));
    let source = if is_generated { Clicks::training(&file) } else { Source::files(&flags.train) };
    let source = file.reading.apply_to(source).columns(columns);
    let mut pipeline = file.features.prepare(Pipeline::read(source)).batch(settings.global_batch_size);
    if legacy.print_display_ids {
        let group = file
            .group
            .clone()
            .ok_or_else(|| Error::user("--print_display_ids needs a `group` in the feature file"))?;
        pipeline = pipeline.map(move |samples| legacy::print_groups(samples, &group));
    }

    let clock = Clock::default();
    let parts = (file.clone(), settings.clone(), (legacy.benchmark && infers).then(|| clock.clone()));
    let mut trainer = pipeline
        .train(
            move |vars| WideAndDeep::new(vars, &parts.0, &parts.1, is_planted, parts.2.clone()),
            model::recipe(&settings),
        )
        .epochs(settings.num_epochs)
        .eval_batch_size(settings.eval_batch_size)
        .setting("the feature file's checksum", format!("{:08x}", file.checksum))
        .setting("--deep_dropout", settings.deep_dropout);
    if legacy.benchmark && !infers {
        trainer = trainer.callback(clock.clone());
    } else if is_planted {
        let least_rows = if legacy.benchmark {
            (u64::from(legacy.benchmark_steps) + 1) * settings.eval_batch_size
        } else {
            0
        };
        trainer = trainer.eval_on(Clicks::held_out(&file, least_rows));
    }
    if !flags.eval.is_empty() || flags.validation_split.is_some_and(|share| share > 0.0) {
        trainer = trainer.eval_every(Length::Epochs(settings.eval_epoch_interval));
    }
    let scores = flags.out.as_deref().filter(|_| flags.predict).map(Scores::new);
    if let Some(scores) = scores.clone() {
        trainer = trainer.map_predictions(move |predictions| scores.add(predictions));
    }
    if is_generated && flags.cluster.process_index() == 0 {
        eprintln!(
            "note: the data is generated; planted_map is the MAP of the scores that its clicks were drawn from"
        );
    }

    let report = trainer.run(flags)?;
    scores.map_or(Ok(()), Scores::finish)?;
    log.map_or(Ok(()), |mut log| legacy.finish(&mut log, &report, &clock.rates(), infers))
}

fn main() {
    let matches = legacy::with_aliases(Arguments::command()).get_matches();
    run(Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()))
        .unwrap_or_else(|error| error.exit());
}
