//! A model's features, once their description has been checked.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use crate::data::FEATURE;

/// A model's features, in the order of their names. It parses from TOML, or deserializes within a file of your own.
#[derive(Clone, Debug)]
#[doc(alias("feature_column", "FeatureSpace"))]
pub struct Features(pub(super) Arc<[Feature]>);

#[derive(Debug)]
pub(super) struct Feature {
    pub(super) name: String,
    pub(super) column: String,
    pub(super) kind: Kind,
    /// The bytes at which a text is split into several values.
    pub(super) separators: Vec<u8>,
    /// The embedding's width, and how a row's vectors are combined.
    pub(super) embedding: Option<(i64, Combiner)>,
    pub(super) wide: bool,
    pub(super) deep: bool,
}

#[derive(Debug)]
pub(super) enum Kind {
    Numeric {
        width: usize,
        log2: Option<f64>,
        scale: Option<Scale>,
    },
    Bucketized(Vec<f32>),
    Identity(u64),
    Hashed(u64),
    /// A given vocabulary, which maps words to indices from 1 on.
    Listed(BTreeMap<Vec<u8>, i64>),
    /// A vocabulary that the fit pass learns.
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
pub(super) enum Scale {
    Standardize,
    Rescale,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Combiner {
    Mean,
    Sum,
}

impl Features {
    /// Returns the columns that the features read, for [`Source::columns`](crate::Source::columns).
    pub fn columns(&self) -> Vec<String> {
        let columns = self.0.iter().flat_map(|feature| match &feature.kind {
            Kind::Crossed { keys, .. } => {
                keys.iter().filter(|key| self.find(key).is_none()).cloned().collect()
            }
            _ => vec![feature.column.clone()],
        });
        columns.collect()
    }

    pub(super) fn find(&self, name: &str) -> Option<&Feature> {
        self.0.iter().find(|feature| feature.name == name)
    }
}

impl Feature {
    pub(super) fn is_fitted(&self) -> bool {
        matches!(self.kind, Kind::Learnt { .. } | Kind::Numeric { scale: Some(_), .. })
    }

    /// Returns the name of the copy that the fit pass changes. Other features may need the column as it is.
    pub(super) fn fitted_column(&self) -> String {
        format!("{FEATURE}{}", self.name)
    }
}
