//! What the arguments and the imported model make of the data and of the optimizer.

use epochflow::data::{Fit, Tokenizer, TooLong};
use epochflow::nn::{Pretrained, Task};
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;

use crate::arguments::Arguments;
use crate::augmentation::Augmentation;
use crate::label_column::{self, HeldOut};
use crate::lora::Lora;

pub const EPOCHS: u64 = 3;
/// Packing fills every sequence, so the default length is at most this, whatever the model allows.
const PACKED_LENGTH: usize = 1024;

/// What the data, the model and the result are made from.
pub struct Job {
    pub pretrained: Pretrained,
    pub input: Vec<String>,
    /// A language model has no labels.
    pub label: Option<String>,
    pub held_out: Vec<HeldOut>,
    pub trains: bool,
    pub tokenizer: Option<Tokenizer>,
    pub max_length: usize,
    pub too_long: TooLong,
    pub packs: bool,
    pub lora: Lora,
    pub augmentation: Augmentation,
}

impl Job {
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let flags = &arguments.flags;
        let pretrained = Pretrained::load(&arguments.model)?;
        let (input, label) = match pretrained.task() {
            Task::TextClassification => ("text", Some("label")),
            Task::TokenClassification => ("tokens", Some("ner_tags")),
            Task::CausalLm => ("text", None),
            Task::ImageClassification => ("image", Some("label")),
            other => return Err(Error::user(format!("finetune has no recipe for {other:?}"))),
        };
        if arguments.input.len()
            > if matches!(pretrained.task(), Task::TextClassification | Task::CausalLm) { 2 } else { 1 }
        {
            return Err(Error::user(
                "only text-classification and causal-lm take a second column; give fewer to --input",
            ));
        }
        if label.is_none() && arguments.label.is_some() {
            return Err(Error::user("a language model learns from the text alone; leave out --label"));
        }
        if pretrained.task() == Task::ImageClassification
            && (arguments.max_length.is_some() || arguments.batch_tokens.is_some())
        {
            return Err(Error::user("images have no tokens; leave out --max-length and --batch-tokens"));
        }
        let limit = pretrained.max_length().unwrap_or(0);
        if arguments.max_length.is_some_and(|length| length > limit) {
            return Err(Error::user(format!(
                "the model takes at most {limit} tokens; lower --max-length, or leave it out"
            )));
        }
        let packs = pretrained.supports_packing() && !arguments.no_packing && !flags.predict;
        // The later parts of a split completion would lack their prompt.
        let too_long = if packs && arguments.input.len() < 2 { TooLong::Split } else { TooLong::Truncate };
        let label = arguments.label.clone().or(label.map(str::to_owned));
        let sets = flags.eval_set.iter().map(|(_, path)| std::slice::from_ref(path));
        let held_out = [&flags.eval[..], &flags.test]
            .into_iter()
            .chain(sets)
            .filter(|paths| !paths.is_empty() && !flags.predict);
        let held_out = held_out.filter_map(|paths| Some(HeldOut::read(paths, label.as_ref()?, flags)));
        Ok(Self {
            held_out: held_out.collect::<Result<_>>()?,
            trains: flags.trains(),
            tokenizer: pretrained.max_length().map(|_| pretrained.tokenizer()).transpose()?,
            pretrained,
            packs,
            too_long: arguments.too_long.unwrap_or(too_long),
            input: if arguments.input.is_empty() { vec![input.to_owned()] } else { arguments.input.clone() },
            label,
            max_length: arguments.max_length.unwrap_or(if packs { limit.min(PACKED_LENGTH) } else { limit }),
            lora: arguments.lora.clone(),
            augmentation: arguments.augmentation,
        })
    }

    pub fn takes_images(&self) -> bool {
        self.pretrained.task() == Task::ImageClassification
    }

    pub fn pipeline(&self, Arguments { batch_tokens, flags, .. }: &Arguments) -> Result<Pipeline> {
        if flags.train.is_empty() && (flags.trains() || flags.eval.is_empty() && flags.test.is_empty()) {
            return Err(Error::user(
                "there is no data; give --train, or --eval with --evaluate or --predict",
            ));
        }
        let label = self.label.clone().filter(|_| !flags.predict);
        let mut source = Source::files(&flags.train).columns(self.input.iter().chain(&label));
        source = match (&self.input[..], self.pretrained.task()) {
            ([column], Task::CausalLm) => source.documents(column),
            (columns, Task::TextClassification | Task::CausalLm) => {
                columns.iter().fold(source, |source, column| source.text(column))
            }
            _ => source,
        };
        let mut pipeline = Pipeline::read(source);
        if let Some(label) = label.filter(|_| flags.trains()) {
            // The fit pass numbers the column that it counts, so it gets a copy.
            let copy = move |samples: &Samples| {
                samples.records_with(label_column::COUNTED, label_column::discrete(samples, &label)?)
            };
            pipeline = pipeline
                .map(copy)
                .fit(Fit::new().index(label_column::COUNTED).including_validation_split().always_refit());
        }
        let pipeline = match self.tokenizer.clone() {
            Some(tokenizer) => self.tokenized(pipeline, tokenizer)?,
            None => {
                pipeline.decode_images(&self.input[0], self.augmentation.add_to(self.pretrained.pixels()?))
            }
        };
        Ok(match batch_tokens {
            Some(tokens) => pipeline.batch_tokens("input_ids", *tokens),
            None => pipeline.batch(if self.pretrained.task() == Task::CausalLm { 8 } else { 32 }),
        })
    }

    fn tokenized(&self, texts: Pipeline, mut tokenizer: Tokenizer) -> Result<Pipeline> {
        if !self.packs {
            let tokenizer = tokenizer.max_length(self.max_length, self.too_long);
            return Ok(texts.tokenize(&tokenizer, &self.input).micro_batches_by_length("input_ids"));
        }
        let packing = self.pretrained.packing(self.max_length as u64)?.too_long(self.too_long);
        if self.input.len() == 1 {
            return Ok(texts.tokenize(&tokenizer, &self.input).pack(packing));
        }
        // Packing would cut off the completion, where the tokenizer first cuts a longer prompt. A row that is cut fills
        // its sequence, so it gets no end token.
        if self.too_long == TooLong::Truncate {
            tokenizer = tokenizer.max_length(self.max_length, self.too_long);
        }
        Ok(texts.tokenize(&tokenizer, &self.input).pack(packing.loss_mask("token_type_ids")))
    }

    pub fn recipe(&self, arguments: &Arguments) -> Recipe {
        let Arguments { freeze, no_decay, weight_decay, warmup_ratio, flags, .. } = arguments;
        let epochs = flags.epochs.unwrap_or(EPOCHS).max(1) as f64;
        let schedule = match flags.steps {
            // Without the margin, 0.29 of 100 steps would round down to 28.
            Some(steps) => Decay::linear(Length::Steps(steps.max(1)))
                .warmup(Length::Steps((warmup_ratio * steps as f64 + 1e-9) as u64)),
            None => Decay::linear(Length::Epochs(epochs)).warmup(Length::Epochs(warmup_ratio * epochs)),
        };
        let rate = if self.lora.is_on() { 3e-4 } else { 5e-5 };
        let recipe = Recipe::new(Adam::adamw(rate, *weight_decay)).schedule(schedule).clip_norm(1.0);
        let recipe = no_decay.iter().fold(recipe, |recipe, pattern| recipe.no_decay(pattern));
        freeze.iter().fold(recipe, |recipe, pattern| recipe.freeze(pattern))
    }
}
