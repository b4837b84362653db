//! Feature columns: from a table's numbers, ids and words to the inputs of a model.
//!
//! ```
//! use epochflow::features::{DeepInput, Features, Wide};
//! use epochflow::prelude::*;
//!
//! let features: Features = r#"
//!     age = { kind = "numeric", scale = "standardize" }
//!     decade = { kind = "bucketized", column = "age", boundaries = [20, 30, 40, 50, 60] }
//!     city = { kind = "hashed", buckets = 1000, embedding = 8 }
//!     city_by_decade = { kind = "crossed", keys = ["city", "decade"], buckets = 5000, deep = false }
//! "#.parse()?;
//! let trainer = features.prepare(Pipeline::read("people.csv")).train(
//!     move |vars| {
//!         let (wide, input) = (Wide::new(vars / "wide", &features)?, DeepInput::new(vars / "input", &features)?);
//!         let (head, features) = (Dense::new(vars / "head", input.width(), 1)?, features.clone());
//!         Ok(move |batch: &MicroBatch| {
//!             let values = features.encode(batch)?;
//!             let logits = wide.forward(&values, batch)? + head.forward(&input.forward(&values, batch)?)?;
//!             Loss::binary_cross_entropy(&logits, &batch.floats("label", 1)?)
//!         })
//!     },
//!     Adagrad::new(0.1),
//! );
//! # Ok::<(), Error>(())
//! ```
//!
//! `docs/features.md` lists the kinds and their settings.

mod description;
mod encode;
mod hash;
mod label;
mod layers;
mod word;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use serde::Deserialize;

pub use self::encode::Encoded;
pub use self::label::Label;
pub use self::layers::{DeepInput, Wide};
use crate::data::{FEATURE, Fit};
use crate::{Error, Pipeline, Result};

/// A model's features, in the order of their names. It parses from TOML, or deserializes within a file of your own.
#[derive(Clone, Debug)]
pub struct Features(Arc<[Feature]>);

#[derive(Debug)]
struct Feature {
    name: String,
    column: String,
    kind: Kind,
    /// Each of these parts a text into several values.
    separators: Vec<u8>,
    embedding: Option<(i64, Combiner)>,
    wide: bool,
    deep: bool,
}

#[derive(Debug)]
enum Kind {
    Numeric {
        width: usize,
        log2: Option<f64>,
        scale: Option<Scale>,
    },
    Bucketized(Vec<f32>),
    Identity(u64),
    Hashed(u64),
    /// With the indices from 1 on.
    Listed(BTreeMap<Vec<u8>, i64>),
    Learnt {
        least_count: u64,
        most_words: usize,
    },
    Crossed {
        keys: Vec<String>,
        buckets: u64,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scale {
    Standardize,
    Rescale,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Combiner {
    Mean,
    Sum,
}

impl Features {
    /// The columns that they read, for [`Source::columns`](crate::Source::columns).
    pub fn columns(&self) -> Vec<String> {
        let columns = self.0.iter().flat_map(|feature| match &feature.kind {
            Kind::Crossed { keys, .. } => {
                keys.iter().filter(|key| self.find(key).is_none()).cloned().collect()
            }
            _ => vec![feature.column.clone()],
        });
        columns.collect()
    }

    /// Adds the [fit pass](Pipeline::fit) that learns the scales and vocabularies, if there are any.
    pub fn prepare(&self, pipeline: Pipeline) -> Pipeline {
        let fits = self.0.iter().filter(|feature| feature.is_fitted());
        let fit = fits.fold(None, |fit: Option<Fit>, feature| {
            let (fit, column) = (fit.unwrap_or_default(), feature.fitted_column());
            Some(match feature.kind {
                Kind::Learnt { least_count, most_words } => {
                    fit.index_common(&column, least_count, most_words)
                }
                Kind::Numeric { scale: Some(Scale::Rescale), .. } => fit.rescale(&column),
                _ => fit.standardize(&column),
            })
        });
        let features = self.clone();
        match fit {
            Some(fit) => pipeline.map(move |samples| features.with_fitted_columns(samples)).fit(fit),
            None => pipeline,
        }
    }

    fn find(&self, name: &str) -> Option<&Feature> {
        self.0.iter().find(|feature| feature.name == name)
    }
}

impl Feature {
    fn is_fitted(&self) -> bool {
        matches!(self.kind, Kind::Learnt { .. } | Kind::Numeric { scale: Some(_), .. })
    }

    /// The copy that the fit pass changes, since other features may want the column as it is.
    fn fitted_column(&self) -> String {
        format!("{FEATURE}{}", self.name)
    }
}

impl FromStr for Features {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        toml::from_str(text).map_err(Error::settings)
    }
}
