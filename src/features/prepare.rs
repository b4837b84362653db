//! The fit pass that learns the features' scales and vocabularies.

use arrow::array::RecordBatch;

use super::feature::{Feature, Features, Kind, Scale};
use crate::data::{Fit, column_of};
use crate::{Pipeline, Result, Samples};

impl Features {
    /// Adds the [fit pass](Pipeline::fit) that learns the scales and vocabularies, if there are any.
    pub fn prepare(&self, pipeline: Pipeline) -> Pipeline {
        // A list such as 101,205 would pass for a number.
        let lists = self.0.iter().filter(|feature| !feature.separators.is_empty());
        let pipeline = pipeline.with_code_columns(lists.map(|feature| feature.column.clone()));
        if !self.0.iter().any(Feature::is_fitted) {
            return pipeline;
        }
        let fitted = self.0.iter().filter(|feature| feature.is_fitted());
        let fit = fitted.fold(Fit::default(), |fit, feature| {
            let column = feature.fitted_column();
            match feature.kind {
                Kind::Learnt { least_count, most_words } => {
                    fit.index_common(&column, least_count, most_words)
                }
                Kind::Numeric { scale: Some(Scale::Rescale), .. } => fit.rescale(&column),
                _ => fit.standardize(&column),
            }
        });
        let features = self.clone();
        pipeline.map(move |samples| features.with_fitted_columns(samples)).fit(fit)
    }

    /// Adds each fitted feature's own column, for the fit pass to learn from and to change.
    fn with_fitted_columns(&self, samples: &Samples) -> Result<RecordBatch> {
        let mut samples = samples.clone();
        for feature in self.0.iter().filter(|feature| feature.is_fitted()) {
            let column = match feature.kind {
                Kind::Numeric { width, log2, .. } => column_of(&feature.numbers(&samples, width, log2)?)?,
                _ => feature.words(&samples)?,
            };
            samples = samples.replace_records(samples.records_with(&feature.fitted_column(), column)?)?;
        }
        Ok(samples.records().clone())
    }
}
