//! Water temperature in a river network, as river-dl trains it: first on a process model's output,
//! and then on observations. A sample is a window of days over all segments.

mod basin;
mod generated;
mod graph;
mod long_table;
mod model;
mod prepared;

use std::io::Write;

use basin::Basin;
use clap::Parser;
use clap::builder::Resettable;
use epochflow::callbacks::{EarlyStopping, Goal};
use epochflow::prelude::*;
use long_table::LongTable;
use model::{River, Shape};

/// Trains a recurrent network on a long table or on river-dl's prepared npz. With no --train, on a
/// generated network of rivers.
///
/// Defaults: batches of 2 windows; after pretraining, Adam at 0.01 for up to 100 epochs, with a patience of 20.
#[derive(Parser)]
#[command(name = "river", version, mut_arg("patience", |flag| {
    flag.requires(Resettable::Reset).help("How many evaluations early stopping waits; by default 20")
}))]
struct Arguments {
    /// Steps on the process model's output; 0 for none
    #[arg(long, value_name = "N", default_value_t = 200)]
    pretrain_steps: u64,

    /// The learning rate of those
    #[arg(long, value_name = "X", default_value_t = 0.005)]
    pretrain_lr: f64,

    /// The size of the generated network
    #[arg(long, value_name = "N", default_value_t = 42, conflicts_with = "train", value_parser = clap::value_parser!(u16).range(1..=5000))]
    segments: u16,

    #[command(flatten)]
    shape: Shape,

    #[command(flatten)]
    table: LongTable,

    #[command(flatten)]
    flags: Flags,
}

/// Reads the data, and takes its flags out of the arguments. The files are read here, so the trainer must not
/// be given them.
fn read(Arguments { table, flags, segments, pretrain_steps, .. }: &mut Arguments) -> Result<Basin> {
    let trains = flags.trains();
    let train = std::mem::take(&mut flags.train);
    let eval = std::mem::take(&mut flags.eval);
    if (trains && !eval.is_empty())
        || !flags.test.is_empty()
        || flags.validation_split.is_some()
        || !flags.keys.is_empty()
    {
        return Err(Error::user(
            "rivers are held out and predicted by date; leave out --test, --validation-split and --keys, \
             give --split-date, and use --eval only with --evaluate or --predict",
        ));
    }
    let pretrains = trains && *pretrain_steps > 0;
    let basin = match &if eval.is_empty() { train } else { eval }[..] {
        [] => {
            if flags.cluster.process_index() == 0 {
                // A full or closed standard error is no reason to stop.
                let _ = writeln!(std::io::stderr(), "note: the data is generated");
            }
            let (source, distances) = generated::basin((*segments).into())?;
            table.split_date.get_or_insert(generated::SPLIT_DATE);
            table.read(source, Some(distances), flags, pretrains)
        }
        [path] if path.extension().is_some_and(|ending| ending == "npz") => {
            table.refuse_with(path).and_then(|()| prepared::read(path, pretrains))
        }
        paths => table.read(Source::files(paths), None, flags, pretrains),
    };
    flags.reading = Default::default();
    basin
}

fn run(mut arguments: Arguments) -> Result<()> {
    let Basin { layout, pretraining, training, validation, test } = read(&mut arguments)?;
    let Arguments { pretrain_steps, pretrain_lr, shape, table, flags, .. } = arguments;
    let for_model = layout.clone();
    let described = format!("{shape:?}");
    let graph = layout
        .adjacency
        .as_ref()
        .map(|weights| format!("{:08x}", crc32c::crc32c(bytemuck::cast_slice(weights))));
    let model = move |vars: &Vars| River::new(vars, &shape, &for_model);
    let windows = |source| Pipeline::read(source).batch(flags.batch_size.unwrap_or(2));
    let adam = |rate| Recipe::new(Adam::new(rate)).clip_norm(3.0);
    let mut trainer = match pretraining {
        Some(simulated) => windows(simulated)
            .train(model, adam(pretrain_lr))
            .steps(pretrain_steps)
            .then(windows(training), adam(0.01)),
        None => windows(training).train(model, adam(0.01)),
    };
    if let Some(validation) = validation {
        let goal = Goal::lowest(if layout.targets.len() == 1 { "rmse" } else { "loss" });
        trainer =
            trainer.eval_on(validation).callback(EarlyStopping::new(goal, flags.patience.unwrap_or(20)));
    }
    if let Some(test) = test {
        trainer = trainer.test_on(test);
    }
    let trainer = trainer
        .epochs(100)
        .setting("the model", described)
        .setting("the graph's checksum", graph.as_deref().unwrap_or("absent"))
        .setting("--split-date", table.split_date.map_or("not given".to_owned(), |date| date.to_string()));
    trainer.map_predictions(move |windows| model::by_segment_and_date(windows, &layout)).run(flags)?;
    Ok(())
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
