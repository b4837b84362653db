//! Fine-tunes a Hugging Face text classifier. `epochflow new --template hugging-face` makes a crate of it, with
//! generated sentences. The run leaves `pretrained` in its directory, for `from_pretrained`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Parser;
use epochflow::arrow::array::StringArray;
use epochflow::metrics::Accuracy;
use epochflow::nn::{Meter, Pretrained, PretrainedModel};
use epochflow::operators::{Flow, ProcessByKey, SampleStream};
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::vec::Map;

/// `--train` takes other files with the columns `text` and `label`.
const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data");
const LABELS: [&str; 3] = ["food", "travel", "weather"];

/// Learns the label of a text.
#[derive(Parser)]
struct Arguments {
    /// The folder that `epochflow import NAME --task text-classification --labels N` made
    #[arg(long, value_name = "DIR", default_value = "model")]
    model: PathBuf,

    /// The name of each class; by default those of the trained head, or else those of the generated data
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    labels: Vec<String>,

    /// Train each text only once in an epoch, however many rows have it
    #[arg(long)]
    deduplicate: bool,

    #[command(flatten)]
    flags: Flags,
}

struct Classifier {
    /// The name of each class.
    names: Vec<String>,
    network: PretrainedModel,
    accuracy: Meter,
}

impl Classifier {
    /// Declares the parameters and the metric.
    fn new(vars: &Vars, pretrained: &Pretrained) -> Result<Self> {
        Ok(Self {
            names: pretrained.labels().to_vec(),
            network: pretrained.model(vars)?,
            accuracy: vars.metric("accuracy", Accuracy),
        })
    }
}

impl Model for Classifier {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let logits = self.network.logits(batch)?;
        let labels = self.network.classes(batch, "label")?;
        self.accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    }

    /// `--predict` writes these columns.
    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let logits = self.network.logits(batch)?;
        let classes = Vec::<i64>::try_from(logits.argmax(1, false))?;
        let names = StringArray::from_iter_values(classes.iter().map(|&class| &self.names[class as usize]));
        Predictions::new()
            .column("prediction", Arc::new(names))
            .tensor("probabilities", &logits.softmax(1, None))
    }
}

/// An operator of your own. Checkpoints hold its state, which is the last epoch that has met each text.
fn first_of_each_text<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    if !flow.is_training() {
        return blocks;
    }
    let last_epochs = flow.state::<u64>("last_epochs");
    let ledger = flow.ledger();
    let texts = |block: &Samples| Ok(block.hashes("text")?.into_iter().map(|key| (key, ())).collect());
    let is_first = move |time @ (epoch, _), text, ()| last_epochs.insert(time, text, epoch) != Some(epoch);
    blocks.process_by_key(flow, texts, is_first).map(move |(block, is_first)| {
        let (kept, repeats) = block.split(&is_first.into()).unwrap_or_else(|error| error.raise());
        ledger.dropped(&repeats);
        kept
    })
}

fn train(Arguments { model, labels, deduplicate, flags }: Arguments) -> Result<()> {
    let mut pretrained = Pretrained::load(model)?;
    if !labels.is_empty() {
        pretrained = pretrained.with_labels(&labels)?;
    } else if pretrained.labels().len() == LABELS.len() {
        pretrained = pretrained.with_labels(LABELS)?;
    }
    let tokenizer = pretrained.tokenizer()?;
    let classifier = move |vars: &Vars| match labels.is_empty() {
        true => Classifier::new(vars, &pretrained.clone().with_trained_labels(vars)),
        false => Classifier::new(vars, &pretrained),
    };
    let mut texts = Pipeline::read(Source::files([DATA]).text("text"));
    if deduplicate {
        texts = texts.operator(first_of_each_text);
    }
    texts
        .tokenize(&tokenizer, ["text"])
        .batch(32)
        .train(classifier, Recipe::new(Adam::adamw(1e-4, 0.01)).clip_norm(1.0))
        .epochs(2)
        // The model's dropout follows the micro-batches, so a fixed number gives one result on any workers.
        .micro_batches(4)
        .validation_split(0.1)
        .setting("--deduplicate", deduplicate)
        .run(flags)?;
    Ok(())
}

fn main() {
    // The exit status tells a launcher whether a restart can help.
    train(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
