//! Fine-tunes a Hugging Face model that `epochflow import` has prepared, and saves it for `from_pretrained`.

mod imported;
mod labels;
mod network;
mod tasks;

use std::path::PathBuf;
use std::sync::Arc;

use clap::Parser;
use epochflow::data::{Fit, Tokenizer, TooLong};
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;
use imported::{Imported, Task};
use labels::Labels;
use network::Lora;

const EPOCHS: u64 = 3;

/// Fine-tunes a model from `epochflow import`, and leaves it in RUN/pretrained for from_pretrained.
///
/// Defaults: 3 epochs, batches of 32 (8 for causal-lm), AdamW at 5e-5 (3e-4 with LoRA) with a decay of 0.01, a
/// linear warmup over a tenth of the steps and then a linear fall, and clipping at 1.
#[derive(Parser)]
#[command(name = "finetune", version)]
struct Arguments {
    /// The folder that `epochflow import` made
    #[arg(long, value_name = "DIR")]
    model: PathBuf,

    /// The column of texts, lists of words or images, or two for pairs of texts; by default text, tokens or image
    #[arg(long, value_name = "COLUMN", num_args = 1..=2, value_delimiter = ',')]
    input: Vec<String>,

    /// The column of classes, as words or numbers; by default label, or ner_tags for a list of them
    #[arg(long, value_name = "COLUMN")]
    label: Option<String>,

    /// The most tokens in a row; by default the model's limit
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<usize>,

    /// What becomes of a longer row
    #[arg(
        long,
        value_enum,
        hide_possible_values = true,
        value_name = "truncate|drop|error",
        default_value = "truncate"
    )]
    too_long: TooLong,

    /// Parameters to leave as they are, such as 'bert.embeddings.*'
    #[arg(long, value_name = "PATTERN", num_args = 1..)]
    freeze: Vec<String>,

    /// Parameters that have no weight decay, such as '*.bias'
    #[arg(long, value_name = "PATTERN", num_args = 1..)]
    no_decay: Vec<String>,

    #[command(flatten)]
    lora: Lora,

    #[command(flatten)]
    flags: Flags,
}

/// What the data, the model and the result are made from.
pub struct Job {
    imported: Imported,
    input: Vec<String>,
    /// A language model has no labels.
    label: Option<String>,
    max_length: usize,
    lora: Lora,
}

impl Job {
    fn new(arguments: &Arguments) -> Result<Self> {
        let imported = Imported::read(&arguments.model)?;
        let (input, label) = match imported.task {
            Task::TextClassification => ("text", Some("label")),
            Task::TokenClassification => ("tokens", Some("ner_tags")),
            Task::CausalLm => ("text", None),
            Task::ImageClassification => ("image", Some("label")),
        };
        if arguments.input.len() > if imported.task == Task::TextClassification { 2 } else { 1 } {
            return Err(Error::user(
                "only text-classification takes a second column, for pairs; give fewer to --input",
            ));
        }
        if label.is_none() && arguments.label.is_some() {
            return Err(Error::user("a language model learns from the text alone; leave out --label"));
        }
        let limit = imported.text.as_ref().map_or(0, |text| text.max_length);
        if arguments.max_length.is_some_and(|length| length > limit) {
            return Err(Error::user(format!(
                "the model takes at most {limit} tokens; lower --max-length, or leave it out"
            )));
        }
        Ok(Self {
            imported,
            input: if arguments.input.is_empty() { vec![input.to_owned()] } else { arguments.input.clone() },
            label: arguments.label.clone().or(label.map(str::to_owned)),
            max_length: arguments.max_length.unwrap_or(limit),
            lora: arguments.lora.clone(),
        })
    }

    fn pipeline(&self, Arguments { too_long, flags, .. }: &Arguments) -> Result<Pipeline> {
        if flags.train.is_empty() && (flags.trains() || flags.eval.is_empty() && flags.test.is_empty()) {
            return Err(Error::user(
                "there is no data; give --train, or --eval with --evaluate or --predict",
            ));
        }
        let label = self.label.clone().filter(|_| !flags.predict);
        let mut source = Source::files(&flags.train).columns(self.input.iter().chain(&label));
        if matches!(self.imported.task, Task::TextClassification | Task::CausalLm) {
            source = self.input.iter().fold(source, |source, column| source.text(column));
        }
        let mut pipeline = Pipeline::read(source);
        if let Some(label) = label {
            // The fit pass numbers the column that it counts, so it gets a copy.
            let copy = move |samples: &Samples| {
                samples.records_with(labels::COUNTED, samples.column(&label)?.clone())
            };
            pipeline = pipeline.map(copy).fit(Fit::new().index(labels::COUNTED));
        }
        let pipeline = match &self.imported.image {
            Some(image) => pipeline.decode_images(&self.input[0], image.pixels()),
            None => {
                let tokenizer =
                    Tokenizer::load(&self.imported.folder)?.max_length(self.max_length, *too_long);
                pipeline.tokenize(&tokenizer, &self.input)
            }
        };
        Ok(pipeline.batch(if self.imported.task == Task::CausalLm { 8 } else { 32 }))
    }

    fn recipe(&self, Arguments { freeze, no_decay, flags, .. }: &Arguments) -> Recipe {
        let epochs = flags.epochs.unwrap_or(EPOCHS).max(1) as f64;
        let schedule = match flags.steps {
            Some(steps) => Decay::linear(Length::Steps(steps.max(1))).warmup(Length::Steps(steps / 10)),
            None => Decay::linear(Length::Epochs(epochs)).warmup(Length::Epochs(epochs / 10.0)),
        };
        let rate = if self.lora.is_on() { 3e-4 } else { 5e-5 };
        let mut recipe =
            Recipe::new(Adam::adamw(rate, 0.01)).schedule(schedule).clip_norm(1.0).no_decay(no_decay);
        if self.lora.is_on() {
            let adapters = recipe.freeze("*").unfreeze("*lora_?.*");
            recipe = self.imported.head.iter().fold(adapters, |recipe, name| recipe.unfreeze(name));
        }
        freeze.iter().fold(recipe, |recipe, pattern| recipe.freeze(pattern))
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let job = Arc::new(Job::new(&arguments)?);
    let for_model = job.clone();
    let trainer = job
        .pipeline(&arguments)?
        .train(move |vars| tasks::model(vars, &for_model), job.recipe(&arguments))
        .epochs(EPOCHS)
        .setting("--model", &job.imported.weights)
        .setting("--input", job.input.join(","))
        .setting("--max-length", format!("{} ({:?})", job.max_length, arguments.too_long))
        .setting("--lora", &job.lora);
    let flags = arguments.flags;
    let trainer = job.label.iter().fold(trainer, |trainer, label| trainer.setting("--label", label));
    let out = flags.out.clone().filter(|_| flags.trains() && flags.cluster.process_index() == 0);
    let weights = trainer.run(flags)?.weights;
    let Some(out) = out else { return Ok(()) };
    let labels = job.label.as_ref().map(|_| Labels::new(&job.imported, weights.fitted())).transpose()?;
    job.imported.save_pretrained(&weights, labels.as_ref().map(Labels::names), &out.join("pretrained"))
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
