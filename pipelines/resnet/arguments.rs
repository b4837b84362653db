//! The command line.

use clap::Parser;
use epochflow::Flags;

use crate::augmentation::Augmentation;

/// Trains ResNet-18 on folders of images, on columns of images or on WebDataset shards. With no --train, on 1,500 from
/// Fashion-MNIST, a tenth of them held out.
///
/// Defaults: 5 epochs, batches of 64, and SGD at 0.05 with momentum and a decay of 5e-5, after a warmup over a tenth of the
/// run and with a cosine fall.
#[derive(Parser)]
#[command(name = "resnet", version)]
pub struct Arguments {
    #[command(flatten)]
    pub job: Job,

    /// Normalise each micro-batch by itself, as DDP does
    #[arg(long)]
    pub local_batch_norm: bool,

    #[command(flatten)]
    pub flags: Flags,
}

#[derive(clap::Args, Clone, Debug)]
pub struct Job {
    /// Encoded images, or arrays of pixels from 0 to 255
    #[arg(long, value_name = "COLUMN", default_value = "image")]
    pub image: String,

    /// The class, as a number from 0
    #[arg(long, value_name = "COLUMN", default_value = "label")]
    pub label: String,

    /// The number of classes; by default a pass over the labels finds it
    #[arg(long, value_name = "N", value_parser = 1..=1 << 24)]
    pub classes: Option<i64>,

    /// The height and the width of a crop. Evaluation takes the central 7/8 of the shorter side
    #[arg(long, value_name = "PIXELS", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub side: u32,

    #[command(flatten)]
    pub augmentation: Augmentation,
}
