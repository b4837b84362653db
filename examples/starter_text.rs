//! A language model to start from. `epochflow new --template text` makes a crate of it, with generated sentences.

use clap::Parser;
use epochflow::data::Packing;
use epochflow::metrics::Perplexity;
use epochflow::nn::{Activation, Attention, LayerNorm, Rotary};
use epochflow::prelude::*;

/// `--train` takes other files: raw text, or tables with a column `text`.
const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data");
/// A token is a byte. For a `tokenizer.json`, put `Pipeline::tokenize` before `pack`.
const VOCABULARY: i64 = 256;
const END_TOKEN: u32 = 0;
const CONTEXT: u64 = 64;
const WIDTH: i64 = 64;
const HEADS: i64 = 4;

/// Learns to predict each byte of a text from those before it.
#[derive(Parser)]
struct Arguments {
    /// The number of transformer blocks
    #[arg(long, value_name = "N", default_value_t = 2)]
    layers: usize,

    #[command(flatten)]
    flags: Flags,
}

/// Declares one block's parameters, and returns its forward pass.
fn block(vars: Vars) -> Result<impl Fn(Tensor, &Tensor, &MicroBatch) -> Result<Tensor> + use<>> {
    let attention_norm = LayerNorm::new(&vars / "attention_norm", WIDTH)?;
    let qkv = Dense::new(&vars / "qkv", WIDTH, 3 * WIDTH)?;
    let rotary = Rotary::new(&vars / "rotary", WIDTH / HEADS, 10_000.0)?;
    let attention = Attention::new(&vars / "attention", 0.0)?.causal();
    let projection = Dense::new(&vars / "projection", WIDTH, WIDTH)?;
    let mlp_norm = LayerNorm::new(&vars / "mlp_norm", WIDTH)?;
    let up = Dense::new(&vars / "up", WIDTH, 4 * WIDTH)?.activation(Activation::Gelu);
    let down = Dense::new(&vars / "down", 4 * WIDTH, WIDTH)?;
    Ok(move |x: Tensor, documents: &Tensor, batch: &MicroBatch| {
        let parts = qkv.forward(&attention_norm.forward(&x)?)?.unflatten(2, [3, HEADS, -1]);
        let parts = parts.permute([2, 0, 3, 1, 4]).unbind(0);
        let query = rotary.forward(&parts[0], None)?;
        let key = rotary.forward(&parts[1], None)?;
        // A sequence holds several documents, and a token sees only its own.
        let mixed = attention.forward([&query, &key, &parts[2]], Some(documents), batch)?;
        let x = x + projection.forward(&mixed.transpose(1, 2).flatten(2, 3))?;
        Ok(down.forward(&up.forward(&mlp_norm.forward(&x)?)?)? + x)
    })
}

/// Declares the parameters, and returns the function from a micro-batch to its loss.
fn model(vars: &Vars, layers: usize) -> Result<impl Model + use<>> {
    let embedding = Embedding::dense(vars / "embedding", VOCABULARY, WIDTH, Init::Normal(0.02))?;
    let blocks = (0..layers).map(|at| block(vars / "blocks" / at)).collect::<Result<Vec<_>>>()?;
    let norm = LayerNorm::new(vars / "norm", WIDTH)?;
    let output = Dense::tied(vars / "output", &embedding)?;
    let perplexity = vars.metric("perplexity", Perplexity);
    Ok(move |batch: &MicroBatch| {
        let packed = batch.packed()?;
        let mut x = embedding.forward(&packed.input_ids, batch)?;
        for block in &blocks {
            x = block(x, &packed.document_ids, batch)?;
        }
        let logits = output.forward(&norm.forward(&x)?)?;
        perplexity.update(&logits, &packed.labels, batch)?;
        Loss::masked_cross_entropy(&logits, &packed.labels, &packed.loss_mask)
    })
}

fn train(Arguments { layers, flags }: Arguments) -> Result<()> {
    Pipeline::read(Source::files([DATA]).documents("text"))
        .pack(Packing::new("text", CONTEXT, END_TOKEN))
        .batch(16)
        .train(move |vars| model(vars, layers), Recipe::new(Adam::adamw(5e-3, 0.1)).clip_norm(1.0))
        .epochs(2)
        .validation_split(0.1)
        .setting("--layers", layers)
        .run(flags)?;
    Ok(())
}

fn main() {
    // The exit status tells a launcher whether a restart can help.
    train(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
