//! A small convolutional network for 28 × 28 images, trained as a Horovod script would train it:
//! shifted images, SGD with a warmup and stepped decay, and top-1 and top-5 accuracy.

mod images;

use std::sync::Arc;

use clap::Parser;
use epochflow::arrow::array::{FixedSizeListArray, Float32Array, RecordBatch};
use epochflow::arrow::datatypes::{DataType, Field};
use epochflow::metrics::{Accuracy, TopK};
use epochflow::nn::{Activation, Conv2d, MaxPool2d, Meter};
use epochflow::optim::schedule::{Ranges, Warmup};
use epochflow::prelude::*;
use images::{CLASSES, Images, PIXELS};

const SIDE: i64 = 28;
const LARGEST_SHIFT: i64 = 2;
/// The column that the augmentation adds.
const SHIFTED: &str = "shifted";

/// Trains a convolutional classifier on 28 x 28 images. With no --train, on 6,000 from
/// Fashion-MNIST, a tenth of them held out.
///
/// Defaults: 5 epochs, batches of 128, SGD at 0.05 after a warmup of one epoch, and at a tenth and
/// a hundredth of that in the fourth and from the fifth.
#[derive(Parser)]
#[command(name = "classifier", version)]
struct Arguments {
    #[command(flatten)]
    images: Images,

    #[command(flatten)]
    flags: Flags,
}

/// Moves each image by up to two pixels each way.
fn shift(images: &Images, samples: &Samples) -> Result<RecordBatch> {
    let pixels = Vec::<f32>::try_from(images.pixels(samples)?.view([-1]))?;
    let mut shifted = vec![0.0; pixels.len()];
    let images = pixels.chunks(PIXELS as usize).zip(shifted.chunks_mut(PIXELS as usize));
    for ((image, shifted), mut rng) in images.zip(samples.rngs("shift")) {
        let [down, right] = [(); 2].map(|()| rng.below(2 * LARGEST_SHIFT as u64 + 1) as i64 - LARGEST_SHIFT);
        let columns =
            |y: i64, right: i64| (y * SIDE + right.max(0)) as usize..((y + 1) * SIDE + right.min(0)) as usize;
        for y in down.max(0)..SIDE + down.min(0) {
            shifted[columns(y, right)].copy_from_slice(&image[columns(y - down, -right)]);
        }
    }
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    let lists =
        FixedSizeListArray::try_new(item, PIXELS as i32, Arc::new(Float32Array::from(shifted)), None)?;
    samples.records_with(SHIFTED, Arc::new(lists))
}

struct Classifier {
    images: Images,
    convolutions: [Conv2d; 2],
    hidden: Dense,
    dropout: Dropout,
    output: Dense,
    meters: [Meter; 2],
}

impl Classifier {
    fn new(vars: &Vars, images: &Images) -> Result<Self> {
        // Under Keras's convention the bias starts at zero.
        let keras = &vars.with_convention(Convention::Keras);
        let convolution = |name: &str, inputs, outputs| {
            Conv2d::builder(inputs, outputs, 5).init(Init::HeNormal).build(keras / name)
        };
        Ok(Self {
            images: images.clone(),
            convolutions: [convolution("conv1", 1, 16)?, convolution("conv2", 16, 32)?],
            hidden: Dense::new(vars / "hidden", 32 * 4 * 4, 128)?.activation(Activation::Relu),
            dropout: Dropout::new(vars / "dropout", 0.25)?,
            output: Dense::new(vars / "output", 128, CLASSES)?,
            meters: [vars.metric("accuracy", Accuracy), vars.metric("top5", TopK::new(5))],
        })
    }

    fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
        let pixels =
            if batch.is_training() { batch.floats(SHIFTED, PIXELS) } else { self.images.pixels(batch) };
        let pooled =
            |at: usize, maps: &Tensor| MaxPool2d::new(2, 2, 0).forward(&self.convolutions[at].forward(maps)?);
        let maps = pooled(0, &pixels?.view([-1, 1, SIDE, SIDE]))?.relu_();
        // After `flatten`, a ReLU and its gradient have the same layout in memory.
        let features = pooled(1, &maps)?.flatten(1, 3).relu_();
        self.output.forward(&self.dropout.forward(&self.hidden.forward(&features)?, batch)?)
    }
}

impl Model for Classifier {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let logits = self.logits(batch)?;
        let labels = self.images.labels(batch)?;
        self.meters.iter().try_for_each(|meter| meter.update(&logits, &labels, batch))?;
        Loss::cross_entropy(&logits, &labels)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        images::predictions(&self.logits(batch)?)
    }
}

fn run(Arguments { images, flags }: Arguments) -> Result<()> {
    let schedule = Ranges::new().warmup(1, Warmup::FromBatchSize(16)).constant(3..4, 0.1).constant(4.., 0.01);
    let for_stage = images.clone();
    let columns = images.to_string();
    let mut trainer = images
        .read(&flags)?
        .batch(128)
        .augment(move |samples| shift(&for_stage, samples))
        .train(
            move |vars| Classifier::new(vars, &images),
            Recipe::new(Sgd::new(0.05).nesterov(0.9)).schedule(schedule),
        )
        .epochs(5)
        .setting("--image and --label", columns);
    if flags.train.is_empty() {
        trainer = trainer.validation_split(0.1);
    }
    trainer.run(flags)?;
    Ok(())
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
