//! The loss, the metric and the predictions of each classification task.

use std::sync::Arc;

use epochflow::arrow::array::{Array, AsArray, ListArray, ListBuilder, StringArray, StringBuilder};
use epochflow::arrow::datatypes::Int32Type;
use epochflow::metrics::Accuracy;
use epochflow::nn::{Meter, PretrainedModel, Task};
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};

use crate::job::Job;
use crate::label_column::discrete;
use crate::labels::{IGNORED, Labels};
use crate::language_model::LanguageModel;

pub fn model(vars: &Vars, job: &Arc<Job>) -> Result<Box<dyn Model>> {
    let Some(column) = job.label.clone() else {
        let network = job.lora.add_to(job.pretrained.model(vars)?, vars)?;
        return Ok(Box::new(LanguageModel::new(vars, network, job)));
    };
    let labels = Labels::new(job, vars)?;
    let network = job.lora.add_to(job.pretrained.clone().with_labels(labels.names())?.model(vars)?, vars)?;
    let classifier =
        Classifier { network, job: job.clone(), labels, column, accuracy: vars.metric("accuracy", Accuracy) };
    Ok(match job.pretrained.task() {
        Task::TokenClassification => Box::new(Tagger { classifier, words: job.input[0].clone() }),
        _ => Box::new(classifier),
    })
}

/// Gives a class to each text, pair or image.
struct Classifier {
    network: PretrainedModel,
    job: Arc<Job>,
    labels: Labels,
    column: String,
    accuracy: Meter,
}

impl Model for Classifier {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let column = &discrete(batch, &self.column)?;
        if column.data_type().is_nested() {
            return Err(Error::user(format!(
                "column {:?} holds lists; give --label one class for each row",
                self.column
            )));
        }
        let classes = Tensor::from_slice(&self.labels.classes(column, batch, |row| row)?).to(batch.device());
        if self.job.takes_images() {
            let network = |pixels: &Tensor| self.network.image_logits(pixels, batch);
            let inputs = [&batch.tensor(&self.job.input[0])?, &classes];
            let count = self.labels.names().len() as i64;
            return self.job.augmentation.loss(
                network,
                inputs,
                count,
                std::slice::from_ref(&self.accuracy),
                batch,
            );
        }
        let logits = self.network.logits(batch)?;
        self.accuracy.update(&logits, &classes, batch)?;
        Loss::cross_entropy(&logits, &classes)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let logits = match self.job.takes_images() {
            true => self.network.image_logits(&batch.tensor(&self.job.input[0])?, batch)?,
            false => self.network.logits(batch)?,
        };
        let names = StringArray::from(self.likeliest(&logits)?);
        Predictions::new()
            .column("prediction", Arc::new(names))
            .tensor("probabilities", &logits.softmax(1, Kind::Float))
    }
}

impl Classifier {
    /// Returns the name of the likeliest class in each row of `logits`.
    fn likeliest(&self, logits: &Tensor) -> Result<Vec<&str>> {
        let classes = Vec::<i64>::try_from(logits.argmax(1, false).to(Device::Cpu))?;
        Ok(classes.into_iter().map(|class| &self.labels.names()[class as usize][..]).collect())
    }
}

/// Gives a class to each word, at its first token.
struct Tagger {
    classifier: Classifier,
    words: String,
}

impl Tagger {
    /// Returns the logits at each word's first token, and that word's row and index. A word that was cut off has none.
    fn first_tokens(&self, batch: &MicroBatch) -> Result<(Tensor, Vec<(usize, usize)>)> {
        let logits = self.classifier.network.logits(batch)?;
        let length = logits.size()[1];
        let mut places = Vec::new();
        let mut words = Vec::new();
        for (row, word_ids) in lists(batch, "word_ids")?.iter().flatten().enumerate() {
            let word_ids = word_ids.as_primitive::<Int32Type>().values();
            for (at, &word) in word_ids.iter().enumerate() {
                if word >= 0 && (at == 0 || word_ids[at - 1] != word) {
                    places.push(row as i64 * length + at as i64);
                    words.push((row, word as usize));
                }
            }
        }
        Ok((logits.flatten(0, 1).index_select(0, &Tensor::from_slice(&places).to(batch.device())), words))
    }
}

impl Model for Tagger {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let Classifier { labels, column, accuracy, .. } = &self.classifier;
        let words = lists(batch, &self.words)?;
        let tags = lists(batch, column)?;
        let mut classes = Vec::new();
        for row in 0..batch.len() {
            let counts = [words, tags].map(|lists| lists.value_length(row));
            if counts[0] != counts[1] {
                return Err(batch.error(
                    row,
                    format!(
                        "its words and labels number {} and {}; give each word one label",
                        counts[0], counts[1]
                    ),
                ));
            }
            classes.push(labels.classes(&tags.value(row), batch, |_| row)?);
        }
        let (logits, words) = self.first_tokens(batch)?;
        let classes: Vec<_> = words.iter().map(|&(row, word)| classes[row][word]).collect();
        let classes = Tensor::from_slice(&classes).to(batch.device());
        let counts = classes.ne(IGNORED);
        accuracy.update(&logits.index(&[Some(&counts)]), &classes.masked_select(&counts), batch)?;
        Loss::masked_cross_entropy(&logits, &classes, &counts)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let words = lists(batch, &self.words)?;
        let (logits, tagged) = self.first_tokens(batch)?;
        let mut tagged = tagged.into_iter().zip(self.classifier.likeliest(&logits)?).peekable();
        let mut tags = ListBuilder::new(StringBuilder::new());
        for row in 0..batch.len() {
            let mut tag = |word| tagged.next_if(|(place, _)| *place == (row, word)).map(|(_, name)| name);
            tags.append_value((0..words.value_length(row) as usize).map(&mut tag));
        }
        Ok(Predictions::new().column("prediction", Arc::new(tags.finish())))
    }
}

fn lists<'a>(samples: &'a Samples, column: &str) -> Result<&'a ListArray> {
    samples.column(column)?.as_list_opt().ok_or_else(|| {
        Error::user(format!("column {column:?} holds no lists; give a list of words and one of labels, in JSON Lines or Parquet"))
    })
}
