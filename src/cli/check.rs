//! `epochflow inspect --check`: reads every row and decodes every image, to find what training would.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use epochflow_io::nesting::{nan_to_null, rows_with_nulls};
use rayon::prelude::*;

use super::output::say;
use crate::data::{Manifest, Reader, RejectedRows, check_images, holds_images, sum_of_numbers};
use crate::{Error, Result};

pub(super) const COLUMNS_SHOWN: usize = 60;
const BAD_ROWS_SHOWN: u64 = 20;
/// So many blocks are checked side by side for each core. Only their findings are kept.
const BLOCKS_AT_ONCE: usize = 16;

#[derive(Clone, Default)]
struct ColumnTotals {
    /// The rows with a null, and the other rows with a NaN.
    nulls: usize,
    nans: usize,
    sum: Option<f64>,
}

struct BlockFindings {
    rejected: RejectedRows,
    /// Each has its row.
    warnings: Vec<(&'static str, usize)>,
    columns: Vec<ColumnTotals>,
}

pub(super) fn good_rows(records: &RecordBatch, rejected: &RejectedRows) -> Result<RecordBatch> {
    let stays = rejected.mask(records.num_rows());
    Ok(stays.map_or(Ok(records.clone()), |stays| filter_record_batch(records, &stays))?)
}

fn check_block(reader: &mut Reader, block: u32, is_image: &[bool]) -> Result<BlockFindings> {
    let rows = reader.read(block)?;
    let mut rejected = rows.rejected.clone();
    let mut warnings = Vec::new();
    for ((field, column), is_image) in
        rows.records.schema_ref().fields().iter().zip(rows.records.columns()).zip(is_image)
    {
        if *is_image || holds_images(column) {
            let findings = check_images(field.name(), column);
            warnings.extend(findings.warnings);
            // A null may be an image that a row need not have, and is counted with the nulls.
            let is_new = |row: &usize| {
                column.is_valid(*row)
                    && !rows.rejected.skipped.contains(row)
                    && !rows.rejected.bad.contains_key(row)
            };
            rejected.bad.extend(findings.rejected.bad.into_iter().filter(|(row, _)| is_new(row)));
        }
    }
    let records = good_rows(&rows.records, &rejected)?;
    let columns = records.columns().iter().map(|column| {
        let nulls = rows_with_nulls(column).len();
        Ok(ColumnTotals {
            nulls,
            nans: rows_with_nulls(&nan_to_null(column)?).len() - nulls,
            sum: sum_of_numbers(column),
        })
    });
    Ok(BlockFindings { rejected, warnings, columns: columns.collect::<Result<_>>()? })
}

/// Fails if more rows are bad than are `allowed`.
pub(super) fn all_rows(manifest: &Arc<Manifest>, allowed: u64) -> Result<()> {
    let blocks: Vec<_> = (0..manifest.block_count()).collect();
    // A block may have no good image at all, so the first and the last block speak for their columns too.
    let has_image_files = manifest.classes().is_some();
    let mut is_image: Vec<_> =
        manifest.schema.fields().iter().map(|field| has_image_files && field.name() == "image").collect();
    for &block in blocks.first().into_iter().chain(blocks.last()) {
        let rows = Reader::new(manifest.clone()).read(block)?;
        is_image
            .iter_mut()
            .zip(rows.records.columns())
            .for_each(|(is_image, column)| *is_image |= holds_images(column));
    }
    let mut bad = 0;
    let mut skipped = 0;
    let mut warned = BTreeSet::new();
    let mut totals = vec![ColumnTotals::default(); manifest.schema.fields().len()];
    for blocks in blocks.chunks(BLOCKS_AT_ONCE * rayon::current_num_threads()) {
        let check = |reader: &mut Reader, &block: &u32| check_block(reader, block, &is_image);
        let found: Vec<_> = blocks.par_iter().map_init(|| Reader::new(manifest.clone()), check).collect();
        for (&block, findings) in blocks.iter().zip(found) {
            let BlockFindings { rejected, warnings, columns } = findings?;
            let name = |row: usize| {
                manifest.name_rows(
                    manifest.ids(block).start + row as u64..manifest.ids(block).start + row as u64 + 1,
                )
            };
            for (warning, row) in warnings.into_iter().filter(|(warning, _)| warned.insert(*warning)) {
                say(format!("warning: {}, like perhaps others, {warning}", name(row)));
            }
            for (row, problem) in rejected.bad {
                bad += 1;
                if bad <= BAD_ROWS_SHOWN {
                    say(format!("bad: {}: {problem}", name(row)));
                }
            }
            skipped += rejected.skipped.len();
            for (total, more) in totals.iter_mut().zip(columns) {
                total.nulls += more.nulls;
                total.nans += more.nans;
                total.sum = more.sum.map(|more| total.sum.unwrap_or(0.0) + more);
            }
        }
    }
    say(format!("checked: {bad} bad rows, and {skipped} that --nulls leaves out"));
    if totals.iter().any(|totals| totals.nulls > 0) {
        say("a run stops at a null in a column that its model takes, unless --nulls has a rule for it"
            .to_owned());
    }
    let columns = manifest.schema.fields().iter().zip(totals).enumerate();
    for (_, (field, totals)) in columns
        .filter(|(at, (_, totals))| *at < COLUMNS_SHOWN || totals.nulls + totals.nans > 0)
        .take(2 * COLUMNS_SHOWN)
    {
        let nans = if totals.nans > 0 {
            format!(", {} NaN, for which --nulls has rules too", totals.nans)
        } else {
            String::new()
        };
        let sum = totals.sum.map(|sum| format!(", sum {sum}")).unwrap_or_default();
        say(format!("  {}: {} nulls{sum}{nans}", field.name(), totals.nulls));
    }
    if bad > allowed {
        return Err(Error::data(format!(
            "a run would stop at these bad rows; mend them, or give --skip-bad-rows {bad}"
        )));
    }
    Ok(())
}
