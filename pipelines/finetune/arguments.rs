//! The command line.

use std::path::PathBuf;

use clap::Parser;
use epochflow::Flags;
use epochflow::data::TooLong;

use crate::augmentation::Augmentation;
use crate::lora::Lora;

/// Fine-tunes a model from `epochflow import`, and leaves it in RUN/pretrained for from_pretrained.
///
/// Defaults: 3 epochs, batches of 32 (8 sequences for causal-lm), AdamW at 5e-5 (3e-4 with LoRA) with a decay of 0.01, a
/// linear warmup over a tenth of the steps and then a linear fall, and clipping at 1.
#[derive(Parser)]
#[command(name = "finetune", version)]
pub struct Arguments {
    /// The folder that `epochflow import` made
    #[arg(long, value_name = "DIR")]
    pub model: PathBuf,

    /// The column of texts, lists of words or images, or two for pairs of texts or for prompts and completions; by default text, tokens or image
    #[arg(long, value_name = "COLUMN", num_args = 1..=2, value_delimiter = ',')]
    pub input: Vec<String>,

    /// The column of classes, as words or numbers; by default label, or ner_tags for a list of them
    #[arg(long, value_name = "COLUMN")]
    pub label: Option<String>,

    /// The most tokens in a row; by default the model's limit, and at most 1024 for packed sequences
    #[arg(long, value_name = "TOKENS")]
    pub max_length: Option<usize>,

    /// What becomes of a longer row; by default it is split if it is packed and has no prompt, and otherwise truncated
    #[arg(long, value_enum, hide_possible_values = true, value_name = "split|truncate|drop|error")]
    pub too_long: Option<TooLong>,

    /// Give a language model one text in each row, instead of packing several into a sequence
    #[arg(long)]
    pub no_packing: bool,

    /// Put as many rows in a batch as fit in this many tokens
    #[arg(long, value_name = "TOKENS", conflicts_with = "batch_size")]
    pub batch_tokens: Option<u64>,

    /// Parameters to leave as they are, such as 'bert.embeddings.*'
    #[arg(long, value_name = "PATTERN", num_args = 1..)]
    pub freeze: Vec<String>,

    /// AdamW's weight decay
    #[arg(long, value_name = "X", default_value_t = 0.01)]
    pub weight_decay: f64,

    /// The share of the run over which the rate rises
    #[arg(long, value_name = "SHARE", default_value_t = 0.1, value_parser = share)]
    pub warmup_ratio: f64,

    /// Parameters that have no weight decay, such as '*.bias'
    #[arg(long, value_name = "PATTERN", num_args = 1..)]
    pub no_decay: Vec<String>,

    #[command(flatten)]
    pub lora: Lora,

    #[command(flatten)]
    pub augmentation: Augmentation,

    #[command(flatten)]
    pub flags: Flags,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..1.0).contains(share)).ok_or("give a number from 0 to below 1")
}
