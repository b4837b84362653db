//! Turns distances along the river into the weights of the graph, as river-dl does.

use std::collections::HashMap;
use std::path::Path;

use epochflow::arrow::array::{ArrayRef, AsArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::DataType;
use epochflow::prelude::*;
use epochflow::tch::Kind;

const NAMES: &str = "rowcolnames";

pub fn texts(values: &ArrayRef) -> Result<Vec<String>> {
    Ok(cast(values, &DataType::Utf8)?
        .as_string::<i32>()
        .iter()
        .map(|text| text.unwrap_or_default().to_owned())
        .collect())
}

/// Reads the distances among `segments`, from the array `kind` of an npz whose `rowcolnames` names its rows.
pub fn read_distances(path: &Path, kind: &str, segments: &ArrayRef) -> Result<Tensor> {
    let file = Source::files([path]).columns([NAMES, kind]).load()?;
    let names = texts(file.column(NAMES)?)?;
    let distances = file.tensor(kind)?;
    let places: HashMap<_, _> = names.iter().zip(0_i64..).collect();
    if distances.size() != [places.len() as i64; 2] || distances.isnan().any().int64_value(&[]) == 1 {
        return Err(Error::user(format!(
            "{path:?}: {kind:?} has the shape {:?} for {} different names; give a square matrix with no NaN, and each name once",
            distances.size(),
            places.len()
        )));
    }
    let place = |segment: &String| {
        places.get(segment).copied().ok_or_else(|| {
            Error::user(format!("{path:?} has no segment {segment:?}; its names are like {:?}, so check --distances and --segment", names[0]))
        })
    };
    let chosen = Tensor::from_slice(&texts(segments)?.iter().map(place).collect::<Result<Vec<_>>>()?);
    Ok(distances.index_select(0, &chosen).index_select(1, &chosen))
}

/// Each distance that is neither 0 nor infinite is negated, standardized among those, and put through
/// the sigmoid. Each segment gets a weight of 1 for itself, and then each row sums to 1.
pub fn adjacency(distances: &Tensor) -> Result<Vec<f32>> {
    let nearness = -distances.to_kind(Kind::Double);
    let linked = nearness.isfinite().logical_and(&nearness.ne(0.0));
    let links = nearness.masked_select(&linked);
    // With equal distances or none, nothing is left to standardize.
    let standardized = ((&nearness - links.mean(None)) / links.std(false)).nan_to_num(0.0, 0.0, 0.0);
    let weights = standardized.sigmoid() * linked
        + Tensor::eye(distances.size()[0], (Kind::Double, distances.device()));
    Ok((&weights / weights.sum_dim_intlist(1, true, None)).to_kind(Kind::Float).view([-1]).try_into()?)
}
