//! GPT-2's architecture, with nanoGPT's names and initial weights.

use std::fmt;

use epochflow::metrics::Perplexity;
use epochflow::nn::{Activation, Attention, LayerNorm, Meter, Recompute};
use epochflow::prelude::*;

const DEVIATION: f64 = 0.02;

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Shape {
    /// The number of transformer blocks
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = 1..=1024)]
    layers: i64,
    /// The attention heads in a block
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = 1..=1024)]
    heads: i64,
    /// The size of a token's vector
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = 1..=1 << 16)]
    width: i64,
    /// The tokens in a sequence
    #[arg(long, value_name = "TOKENS", default_value_t = 64, value_parser = 1..=1 << 20)]
    pub context: i64,
    /// The share of activations and attention weights that is dropped
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    pub dropout: f64,
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layers, heads, width, context, .. } = self;
        write!(formatter, "--layers {layers} --heads {heads} --width {width} --context {context}")
    }
}

struct Block {
    heads: i64,
    norms: [LayerNorm; 2],
    qkv: Dense,
    attention: Attention,
    projection: Dense,
    up: Dense,
    down: Dense,
    dropout: Dropout,
}

impl Block {
    fn new(vars: Vars, Shape { layers, heads, width, dropout, .. }: Shape) -> Result<Self> {
        let dense = |vars, inputs, outputs, deviation| {
            Dense::with_init(vars, inputs, outputs, Init::Normal(deviation), Some(Init::Constant(0.0)))
        };
        let residual = DEVIATION / (2.0 * layers as f64).sqrt();
        Ok(Self {
            heads,
            norms: [LayerNorm::new(&vars / "ln_1", width)?, LayerNorm::new(&vars / "ln_2", width)?],
            qkv: dense(&vars / "attn" / "c_attn", width, 3 * width, DEVIATION)?,
            attention: Attention::new(&vars / "attn", dropout)?.causal(),
            projection: dense(&vars / "attn" / "c_proj", width, width, residual)?,
            up: dense(&vars / "mlp" / "c_fc", width, 4 * width, DEVIATION)?.activation(Activation::Gelu),
            down: dense(&vars / "mlp" / "c_proj", 4 * width, width, residual)?,
            dropout: Dropout::new(&vars / "dropout", dropout)?,
        })
    }

    fn forward(&self, [x]: [&Tensor; 1], batch: &MicroBatch) -> Result<Tensor> {
        let qkv = self.qkv.forward(&self.norms[0].forward(x)?)?.unflatten(2, [3, self.heads, -1]).unbind(2);
        let [q, k, v] = [0, 1, 2].map(|at| qkv[at].transpose(1, 2));
        let mixed = self.attention.forward([&q, &k, &v], None, batch)?.transpose(1, 2).flatten(2, 3);
        let x = x + self.dropout.forward(&self.projection.forward(&mixed)?, batch)?;
        let hidden = self.up.forward(&self.norms[1].forward(&x)?)?;
        Ok(x + self.dropout.forward(&self.down.forward(&hidden)?, batch)?)
    }
}

pub struct Gpt {
    tokens: Embedding,
    positions: Tensor,
    dropout: Dropout,
    blocks: Vec<Recompute<Block>>,
    norm: LayerNorm,
    output: Dense,
    perplexity: Meter,
}

impl Gpt {
    pub fn new(vars: &Vars, shape: Shape, vocabulary: i64, recomputes: bool) -> Result<Self> {
        let Shape { layers, heads, width, context, dropout } = shape;
        if width % heads != 0 {
            return Err(Error::user(format!(
                "--width {width} is no multiple of --heads {heads}; change one"
            )));
        }
        let body = &(vars / "transformer");
        let tokens = Embedding::dense(body / "wte", vocabulary, width, Init::Normal(DEVIATION))?;
        let block = |at| Ok(Recompute::new(Block::new(body / "h" / at, shape)?).enabled(recomputes));
        Ok(Self {
            positions: (body / "wpe").parameter("weight", &[context, width], Init::Normal(DEVIATION)),
            dropout: Dropout::new(body / "drop", dropout)?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::new(body / "ln_f", width)?,
            output: Dense::tied(vars / "lm_head", &tokens)?,
            perplexity: vars.metric("perplexity", Perplexity),
            tokens,
        })
    }

    fn hidden(&self, ids: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let x = self.tokens.forward(ids, batch)? + self.positions.narrow(0, 0, ids.size()[1]);
        let mut x = self.dropout.forward(&x, batch)?;
        for block in &self.blocks {
            x = block.forward([&x], batch, Block::forward)?;
        }
        self.norm.forward(&x)
    }
}

impl Model for Gpt {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let packed = batch.packed()?;
        let hidden = self.hidden(&packed.input_ids, batch)?;
        if batch.is_training() {
            return self.output.masked_cross_entropy(&hidden, &packed.labels, &packed.loss_mask);
        }
        let logits = self.output.forward(&hidden)?;
        self.perplexity.update(&logits, &packed.labels, batch)?;
        Loss::masked_cross_entropy(&logits, &packed.labels, &packed.loss_mask)
    }

    /// Gives the logits of the token that follows each row's `input_ids`.
    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let ([ids], mask) = batch.padded(["input_ids"])?;
        let last = mask.sum_dim_intlist(1, false, None).view([-1, 1, 1]) - 1;
        let hidden = self.hidden(&ids, batch)?.take_along_dim(&last, 1).squeeze_dim(1);
        Predictions::new().tensor("logits", &self.output.forward(&hidden)?)
    }
}
