//! The network's loss, metrics and predictions.

use epochflow::metrics::{Accuracy, TopK};
use epochflow::nn::{Meter, Normalize};
use epochflow::prelude::*;

use crate::arguments::Job;
use crate::network::ResNet18;

pub struct Classifier {
    job: Job,
    classes: i64,
    normalize: Normalize,
    network: ResNet18,
    meters: [Meter; 2],
}

impl Classifier {
    pub fn new(vars: &Vars, job: &Job) -> Result<Self> {
        let classes = match (job.classes, vars.fitted().classes()) {
            (Some(given), _) => given,
            (None, []) => {
                vars.fitted().statistics(&job.label).map_err(|_| {
                    Error::user("these weights do not say how many classes they have; give --classes")
                })?[0]
                    .max as i64
                    + 1
            }
            (None, folders) => folders.len() as i64,
        };
        Ok(Self {
            job: job.clone(),
            classes,
            normalize: Normalize::imagenet(vars)?,
            network: ResNet18::new(vars, classes)?,
            meters: [vars.metric("accuracy", Accuracy), vars.metric("top5", TopK::new(5))],
        })
    }

    fn images(&self, batch: &MicroBatch) -> Result<Tensor> {
        self.normalize.forward(&batch.tensor(&self.job.image)?)
    }
}

impl Model for Classifier {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let inputs = [&self.images(batch)?, &batch.classes(&self.job.label, self.classes)?];
        self.job.augmentation.loss(
            |images| self.network.forward(images, batch),
            inputs,
            self.classes,
            &self.meters,
            batch,
        )
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let logits = self.network.forward(&self.images(batch)?, batch)?;
        Predictions::new()
            .tensor("class", &logits.argmax(1, false))?
            .tensor("probabilities", &logits.softmax(1, None))
    }
}
