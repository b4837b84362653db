//! A generated river network: water relaxes towards the air and flows downstream, and a tenth of it is observed.

use std::f64::consts::TAU;
use std::sync::Arc;

use chrono::NaiveDate;
use epochflow::Rng;
use epochflow::arrow::array::{ArrayRef, Date32Array, Float32Array, Int64Array, RecordBatch};
use epochflow::arrow::datatypes::Date32Type;
use epochflow::prelude::*;

const DAYS: usize = 6 * 365;
const FIRST_DATE: NaiveDate = NaiveDate::from_ymd_opt(2001, 1, 1).unwrap();
pub const SPLIT_DATE: NaiveDate = NaiveDate::from_ymd_opt(2006, 1, 1).unwrap();
const COLUMNS: [&str; 10] = [
    "seg_tave_air",
    "seg_rain",
    "seg_sun",
    "seg_wind",
    "seg_shade",
    "seg_spring",
    "seg_slope",
    "seg_length",
    "seg_tave_water",
    "temp_c",
];

struct Segment {
    /// The segment that this one flows into. It is an earlier one, except for the mouth.
    downstream: usize,
    shade: f64,
    /// The fraction of groundwater, which the process model does not know of.
    spring: f64,
    slope: f64,
    length: f64,
}

/// Returns the long table, and the distances as river-dl's `updown` has them.
pub fn basin(count: usize) -> Result<(Source, Tensor)> {
    let mut rng = Rng::keyed(&[count as u64]);
    let segment = |at: usize| Segment {
        downstream: at.saturating_sub(1 + rng.below(4) as usize),
        shade: rng.uniform(),
        spring: 0.4 * rng.uniform(),
        slope: 0.02 * rng.uniform(),
        length: 2000.0 + 8000.0 * rng.uniform(),
    };
    let segments: Vec<_> = (0..count).map(segment).collect();
    let rows = simulate(&segments, &mut rng);
    Ok((long_table(&rows, count)?, distances(&segments)))
}

/// Returns the distance between each two segments: positive downstream, and infinite if no water passes.
fn distances(segments: &[Segment]) -> Tensor {
    let count = segments.len();
    let mut distances = vec![f64::INFINITY; count * count];
    for from in 0..count {
        let mut to = from;
        let mut distance = 0.0;
        distances[from * count + from] = 0.0;
        while to > 0 {
            distance += segments[to].length;
            to = segments[to].downstream;
            distances[from * count + to] = distance;
            distances[to * count + from] = -distance;
        }
    }
    Tensor::from_slice(&distances).view([count as i64; 2])
}

/// Returns the values of [`COLUMNS`] for each day and segment.
fn simulate(segments: &[Segment], rng: &mut Rng) -> Vec<[f32; COLUMNS.len()]> {
    let count = segments.len();
    let mut rows = Vec::new();
    let mut water = vec![4.0; count];
    let mut simulated = vec![4.0; count];
    let mut spell = 0.0;
    for day in 0..DAYS {
        let season = -(TAU * (day as f64 - 15.0) / 365.0).cos();
        spell = 0.8 * spell + 2.0 * rng.normal();
        let rain = (rng.normal() - 0.5).max(0.0);
        let wind = rng.uniform();
        let sun = (1.0 + 0.6 * season) / (1.0 + rain);
        let before = water.clone();
        for (at, Segment { downstream, .. }) in segments.iter().enumerate().skip(1) {
            water[*downstream] += 0.1 * (before[at] - before[*downstream]);
        }
        for (at, &Segment { shade, spring, slope, length, .. }) in segments.iter().enumerate() {
            let air = 11.0 + 12.0 * season + spell - 100.0 * slope + 0.5 * rng.normal();
            let level = (1.0 - spring) * (air + 3.0 * sun * (1.0 - shade)).max(0.0) + spring * 10.0;
            water[at] += (0.15 + 0.1 * wind) * (level - water[at]);
            simulated[at] += 0.3 * (air.max(0.0) - simulated[at]);
            let observed = if rng.uniform() < 0.1 { water[at] + 0.3 * rng.normal() } else { f64::NAN };
            rows.push(
                [air, rain, sun, wind, shade, spring, slope, length, simulated[at], observed]
                    .map(|value| value as f32),
            );
        }
    }
    rows
}

fn long_table(rows: &[[f32; COLUMNS.len()]], count: usize) -> Result<Source> {
    let first = Date32Type::from_naive_date(FIRST_DATE);
    let mut columns: Vec<(&str, ArrayRef)> = vec![
        (
            "seg_id_nat",
            Arc::new(Int64Array::from_iter_values((0..rows.len()).map(|row| (row % count) as i64))),
        ),
        (
            "date",
            Arc::new(Date32Array::from_iter_values((0..rows.len()).map(|row| first + (row / count) as i32))),
        ),
    ];
    let column =
        |at: usize| Arc::new(Float32Array::from_iter_values(rows.iter().map(|row| row[at]))) as ArrayRef;
    columns.extend(COLUMNS.into_iter().enumerate().map(|(at, name)| (name, column(at))));
    Ok(Source::batches([RecordBatch::try_from_iter(columns)?]))
}
