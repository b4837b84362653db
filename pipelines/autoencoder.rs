//! A two-headed autoencoder for 28 × 28 images: one head rebuilds the image from a code of 128
//! numbers, and the other classifies that code. It follows a Keras model, so it has Keras's defaults.

mod images;

use clap::Parser;
use epochflow::metrics::Accuracy;
use epochflow::nn::{Activation, Meter};
use epochflow::prelude::*;
use images::{CLASSES, Images, PIXELS};

/// Trains a two-headed autoencoder on 28 x 28 images. With no --train, on 6,000 from Fashion-MNIST.
///
/// Defaults: 5 epochs, batches of 1024, Adam at 0.001, seed 0.
#[derive(Parser)]
#[command(name = "autoencoder", version)]
struct Arguments {
    #[command(flatten)]
    images: Images,

    /// The share of the classifier's last hidden units that is dropped
    #[arg(long, value_name = "P", default_value_t = 0.2)]
    dropout: f64,

    #[command(flatten)]
    flags: Flags,
}

struct Autoencoder {
    images: Images,
    encoder: Vec<Dense>,
    decoder: Vec<Dense>,
    head: Vec<Dense>,
    norm: BatchNorm,
    dropout: Dropout,
    output: Dense,
    accuracy: Meter,
}

impl Autoencoder {
    fn new(vars: &Vars, images: &Images, dropout: f64) -> Result<Self> {
        let vars = &vars.with_convention(Convention::Keras);
        let stack = |name: &str, widths: &[i64]| {
            let sizes = widths.windows(2).enumerate();
            let layers = sizes.map(|(at, size)| Dense::new(vars / name / at, size[0], size[1]));
            layers.map(|layer| Ok(layer?.activation(Activation::Relu))).collect::<Result<_>>()
        };
        Ok(Self {
            images: images.clone(),
            encoder: stack("encoder", &[PIXELS, 1024, 256, 128])?,
            decoder: stack("decoder", &[128, 128, 256, 1024, PIXELS])?,
            head: stack("head", &[128, 128, 64, 32])?,
            norm: BatchNorm::new(vars / "norm", 32)?,
            dropout: Dropout::new(vars / "dropout", dropout)?,
            output: Dense::new(vars / "output", 32, CLASSES)?,
            accuracy: vars.metric("accuracy", Accuracy),
        })
    }

    fn logits(&self, code: &Tensor, batch: &MicroBatch) -> Result<Tensor> {
        let features = self.norm.forward(&through(&self.head, code)?, batch)?;
        self.output.forward(&self.dropout.forward(&features, batch)?)
    }
}

/// Applies each layer in turn.
fn through(layers: &[Dense], input: &Tensor) -> Result<Tensor> {
    layers.iter().try_fold(input.shallow_clone(), |input, layer| layer.forward(&input))
}

impl Model for Autoencoder {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let pixels = self.images.pixels(batch)?;
        let labels = self.images.labels(batch)?;
        let code = through(&self.encoder, &pixels)?;
        let rebuilt = through(&self.decoder, &code)?;
        let logits = self.logits(&code, batch)?;
        self.accuracy.update(&logits, &labels, batch)?;
        Ok(Loss::mse(&rebuilt, &pixels)?.named("decoder")
            + Loss::cross_entropy(&logits, &labels)?.named("classifier"))
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let logits = self.logits(&through(&self.encoder, &self.images.pixels(batch)?)?, batch)?;
        images::predictions(&logits)
    }
}

fn run(Arguments { images, dropout, flags }: Arguments) -> Result<()> {
    let columns = images.to_string();
    images
        .read(&flags)?
        .batch(1024)
        .train(move |vars| Autoencoder::new(vars, &images, dropout), Adam::keras(1e-3))
        .epochs(5)
        .setting("--dropout", dropout)
        .setting("--image and --label", columns)
        .run(flags)?;
    Ok(())
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
