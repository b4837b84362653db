//! Labelled images of 28 × 28 grey pixels: their columns, and the built-in ones.

#[path = "fashion_mnist.rs"]
mod fashion_mnist;

use std::fmt;

use clap::Args;
use epochflow::data::Pixels;
use epochflow::prelude::*;

pub const PIXELS: i64 = 784;
pub const CLASSES: i64 = 10;

#[derive(Args, Clone)]
pub struct Images {
    /// 784 values from 0 to 255: a column of lists, vectors or encoded images, or several columns such as 'pixel*'
    #[arg(long, value_name = "COLUMNS", default_value = "image")]
    image: String,

    /// The class, from 0 to 9
    #[arg(long, value_name = "COLUMN", default_value = "label")]
    label: String,
}

impl Images {
    /// Reads the files of `--train`, or else the built-in images. Predictions need no labels.
    pub fn read(&self, flags: &Flags) -> Result<Pipeline> {
        let source =
            if flags.train.is_empty() { fashion_mnist::first(6000)? } else { Source::files(&flags.train) };
        let source = source.columns([&self.image].into_iter().chain((!flags.predict).then_some(&self.label)));
        let source = source.expect_width(&self.image, PIXELS).expect_classes(&self.label, CLASSES);
        Ok(Pipeline::read(source).decode_images(&self.image, Pixels::grey(28, 28)))
    }

    /// Returns the pixels as `[rows, 784]`, from 0 to 1.
    pub fn pixels(&self, samples: &Samples) -> Result<Tensor> {
        Ok(samples.floats(&self.image, PIXELS)?.f_div_scalar_(255.0)?)
    }

    pub fn labels(&self, samples: &Samples) -> Result<Tensor> {
        samples.classes(&self.label, CLASSES)
    }
}

pub fn predictions(logits: &Tensor) -> Result<Predictions> {
    Predictions::new()
        .tensor("class", &logits.argmax(1, false))?
        .tensor("probabilities", &logits.softmax(1, None))
}

impl fmt::Display for Images {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} and {:?}", self.image, self.label)
    }
}
