//! Prebatched records, which hold several rows each.

use std::collections::HashMap;

use super::example::{Feature, features};
use super::framing::{self, Frame, frames};
use crate::limits::RECORD_BYTES;
use crate::storage::Blob;
use crate::{Error, Result};

/// Tells how many rows a record holds.
pub(super) struct Batching {
    pub(super) most: usize,
    /// The number of each feature's values in a row, as in the first sound record. It is empty without
    /// prebatching.
    widths: HashMap<Vec<u8>, usize>,
}

impl Batching {
    pub(super) fn find(blob: &Blob, most: Option<u64>) -> Result<Self> {
        let mut batching = Self { most: most.unwrap_or(1) as usize, widths: HashMap::new() };
        let first = framing::length(&blob.read_up_to(0, 12)?).unwrap_or(0).min(RECORD_BYTES);
        let head = blob.read_up_to(0, if most.is_some() { (3 * first).max(8 << 20) } else { 0 })?;
        let mut found = Vec::new();
        if frames(&head).any(|frame| frame.payload.is_ok_and(|payload| features(payload, &mut found).is_ok()))
        {
            let counts = found
                .iter()
                .filter_map(|feature| Some((feature.name, feature.count().ok().filter(|&count| count > 0)?)));
            // If it is the short last record, only a feature of one value a row shows its rows.
            let common = counts.clone().fold(0, |common, (_, count)| gcd(common, count));
            let rows = if common % batching.most == 0 { batching.most } else { common };
            if rows > batching.most {
                return Err(Error::data(format!(
                    "its first record seems to hold {rows} rows; check --prebatch-size"
                )));
            }
            batching.widths = counts.map(|(name, count)| (name.to_vec(), count / rows)).collect();
        }
        Ok(batching)
    }

    /// Parses a record's features into `found`, and returns its row count. The caller counts a bad record as
    /// a full one.
    pub(super) fn split<'a>(&self, frame: &Frame<'a>, found: &mut Vec<Feature<'a>>) -> Result<usize, String> {
        features(frame.payload.clone()?, found)?;
        let mut rows = None;
        for feature in found.iter() {
            let count = feature.count()?;
            let Some(width) = self.widths.get(feature.name).filter(|_| count > 0) else { continue };
            if count != *rows.get_or_insert(count / width) * width || count / width > self.most {
                let name = String::from_utf8_lossy(feature.name);
                return Err(format!(
                    "has {count} values of {name:?}, which has {width} a row in the first record"
                ));
            }
        }
        let rows = rows.unwrap_or(1);
        match found.iter().find(|feature| rows > 1 && feature.count().is_ok_and(|count| count % rows != 0)) {
            Some(odd) => Err(format!(
                "has values of {:?} that do not divide among its {rows} rows",
                String::from_utf8_lossy(odd.name)
            )),
            None => Ok(rows),
        }
    }
}

fn gcd(left: usize, right: usize) -> usize {
    if right == 0 { left } else { gcd(right, left % right) }
}
