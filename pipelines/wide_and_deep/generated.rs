//! Generated clicks with Outbrain's columns. Each display has one click, drawn from the softmax of a planted score.

use std::ops::Range;
use std::sync::Arc;

use epochflow::Rng;
use epochflow::arrow::array::{ArrayRef, FixedSizeListArray, Float32Array, Int64Array, RecordBatch};
use epochflow::arrow::datatypes::{DataType, Field, SchemaRef};
use epochflow::data::Table;
use epochflow::prelude::*;

use crate::feature_file::{FeatureFile, Training};

/// The column of the true score.
pub const PLANTED: &str = "planted";
/// Where each of eight displays ends, in a pattern that repeats. They have from 2 to 10 ads.
const ENDS: [u64; 8] = [4, 10, 12, 22, 25, 31, 35, 40];
const CHOICES: [(&str, u64); 5] = [
    ("event_hour", 6),
    ("event_platform", 3),
    ("event_weekend", 2),
    ("traffic_source", 3),
    ("user_has_already_viewed_doc", 2),
];

/// Returns the settings to use in place of the feature file's, which are for 60 million rows.
pub fn training() -> Training {
    Training {
        global_batch_size: Some(1024),
        eval_batch_size: Some(4096),
        num_epochs: Some(3),
        deep_learning_rate: Some(0.3),
        ..Training::default()
    }
}

pub struct Clicks {
    columns: Vec<String>,
    /// Tells the training set from the held-out one.
    part: u64,
    rows: u64,
}

impl Clicks {
    pub fn training(outbrain: &FeatureFile) -> Source {
        Self::source(outbrain, 0, 500_000)
    }

    pub fn held_out(outbrain: &FeatureFile, least_rows: u64) -> Source {
        Self::source(outbrain, 1, least_rows.max(100_000).next_multiple_of(ENDS[7]))
    }

    fn source(outbrain: &FeatureFile, part: u64, rows: u64) -> Source {
        let columns = outbrain.columns(false).into_iter().chain([PLANTED.to_owned()]).collect();
        Source::tables([Self { columns, part, rows }])
    }

    /// The columns of the page that the ads are on have one value for a whole display.
    fn rng(&self, column: &str, row: u64) -> Rng {
        let is_page = column.contains("event") && !column.contains("_ad_") || column == "traffic_source";
        let name = crc32c::crc32c(column.as_bytes());
        let number = if is_page { display(row).0 } else { row };
        Rng::keyed(&[self.part, name.into(), number])
    }

    /// Ids have a long tail: a third of them are above 50,000.
    fn ids(&self, column: &str, row: u64) -> impl Iterator<Item = i64> {
        let mut rng = self.rng(column, row);
        let choices = CHOICES.iter().find(|(name, _)| *name == column);
        (0..width(column)).map(move |_| match choices {
            Some(&(_, count)) => rng.below(count) as i64,
            None => ((1.0 - rng.uniform()).powi(-10) % 1e15) as i64,
        })
    }

    fn number(&self, column: &str, row: u64) -> f64 {
        self.rng(column, row).uniform()
    }

    /// Returns the true score. Some of it is linear in the features, and some needs the hidden layers.
    fn planted(&self, row: u64) -> f64 {
        let first = |column| self.ids(column, row).next().unwrap_or(0);
        let effect =
            |which: u64, id: i64| if id < 30 { Rng::keyed(&[which, id as u64]).normal() } else { 0.0 };
        let topics: f64 = self.ids("doc_ad_topic_id", row).map(|id| effect(0, id)).sum();
        let centred = |column| self.number(column, row) - 0.5;
        let platform = first("event_platform") as f64 - 1.0;
        effect(1, first("ad_id")) + 0.7 * effect(2, first("ad_advertiser")) + 0.4 * topics
            - 0.5 * first("user_has_already_viewed_doc") as f64
            + 2.0 * centred("pop_ad_id_log_01scaled")
            + 3.0 * platform * centred("user_doc_ad_sim_topics_log_01scaled")
    }

    /// The largest score plus Gumbel noise is a draw from the softmax.
    fn is_clicked(&self, row: u64, clicked: &mut Option<(Range<u64>, u64)>) -> bool {
        let (_, ads) = display(row);
        if clicked.as_ref().is_none_or(|(known, _)| *known != ads) {
            let noisy = ads.clone().map(|ad| (self.planted(ad) - (-self.number("noise", ad).ln()).ln(), ad));
            *clicked = noisy.max_by(|left, right| left.0.total_cmp(&right.0)).map(|(_, ad)| (ads, ad));
        }
        clicked.as_ref().is_some_and(|(_, ad)| *ad == row)
    }

    fn column(&self, name: &str, rows: Range<u64>) -> Result<ArrayRef> {
        let wholes = |value: &mut dyn FnMut(u64) -> i64| {
            Arc::new(Int64Array::from_iter_values(rows.clone().map(value)))
        };
        let floats = |value: &dyn Fn(u64) -> f64| {
            Arc::new(Float32Array::from_iter_values(rows.clone().map(|row| value(row) as f32)))
        };
        let mut clicked = None;
        Ok(match name {
            "label" => wholes(&mut |row| self.is_clicked(row, &mut clicked).into()),
            "display_id" => wholes(&mut |row| display(row).0 as i64),
            "is_leak" if self.part == 0 => wholes(&mut |_| -1),
            "is_leak" => wholes(&mut |row| {
                (self.number(name, row) < 0.04 && self.is_clicked(row, &mut clicked)).into()
            }),
            PLANTED => floats(&|row| self.planted(row)),
            _ if name.ends_with("_conf") || name.ends_with("scaled") => floats(&|row| self.number(name, row)),
            _ => {
                let ids = Arc::new(Int64Array::from_iter_values(rows.flat_map(|row| self.ids(name, row))));
                match width(name) {
                    1 => ids,
                    width => Arc::new(FixedSizeListArray::try_new(
                        Arc::new(Field::new_list_field(DataType::Int64, true)),
                        width,
                        ids,
                        None,
                    )?),
                }
            }
        })
    }
}

/// Returns the number of a row's display, and all of the display's rows.
fn display(row: u64) -> (u64, Range<u64>) {
    let repeat = row / ENDS[7];
    let at = ENDS.partition_point(|&end| end <= row % ENDS[7]);
    let start = at.checked_sub(1).map_or(0, |before| ENDS[before]);
    (8 * repeat + at as u64, repeat * ENDS[7] + start..repeat * ENDS[7] + ENDS[at])
}

fn width(column: &str) -> i32 {
    match column.rsplit('_').nth(1) {
        Some("entity") => 6,
        Some("topic" | "category") => 3,
        _ => 1,
    }
}

impl Table for Clicks {
    fn name(&self) -> String {
        "generated clicks".to_owned()
    }

    fn schema(&self) -> SchemaRef {
        let names: Vec<_> = self.columns.iter().map(String::as_str).collect();
        self.read(0..0, &names).expect("no rows cannot fail").schema()
    }

    fn rows(&self) -> u64 {
        self.rows
    }

    fn fingerprint(&self) -> u64 {
        self.part
    }

    fn read(&self, rows: Range<u64>, columns: &[&str]) -> Result<RecordBatch> {
        let arrays = columns.iter().map(|name| Ok((name, self.column(name, rows.clone())?)));
        Ok(RecordBatch::try_from_iter(arrays.collect::<Result<Vec<_>>>()?)?)
    }
}
