//! `epochflow inspect`: data as a run would see it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use clap::Args;
use indicatif::HumanBytes;

use super::check::{self, COLUMNS_SHOWN};
use super::output::say;
use crate::data::{Manifest, Reader};
use crate::operators::Plan;
use crate::wording::counted;
use crate::{Reading, Result, Source};

const CHARACTERS_SHOWN: usize = 48;

#[derive(Args)]
pub(super) struct Arguments {
    /// Files, directories, globs or URLs
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// The columns that a run would read; by default all
    #[arg(long, value_name = "COLUMNS")]
    columns: Vec<String>,

    /// The buffer to judge; by default the one that a run would take
    #[arg(long, value_name = "ROWS")]
    shuffle_buffer: Option<u64>,

    /// Also show the first rows
    #[arg(long, value_name = "N", default_value_t = 0)]
    head: usize,

    /// Also read every row and decode every image, and show the bad ones, and each column's nulls and sum
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    reading: Reading,
}

impl Arguments {
    pub(super) fn run(&self) -> Result<()> {
        let source = self.reading.apply_to(Source::files(&self.paths)).cache_bytes(0);
        let source = if self.columns.is_empty() { source } else { source.columns(&self.columns) };
        let allowed = source.most_bad_rows();
        let mut plan = Plan::new(if self.check { source.skip_bad_rows(u64::MAX) } else { source })?;
        if let Some(rows) = self.shuffle_buffer {
            plan = plan.shuffle_buffer(rows);
        }
        plan.manifest.warnings.iter().for_each(|warning| say(format!("warning: {warning}")));
        describe(&plan.manifest);
        judge_shuffle(&plan);
        self.show_head(&plan.manifest)?;
        if self.check { check::all_rows(&plan.manifest, allowed) } else { Ok(()) }
    }

    fn show_head(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let mut reader = Reader::new(manifest.clone());
        let mut to_show = self.head;
        for block in 0..manifest.block_count() {
            if to_show == 0 {
                break;
            }
            let rows = reader.read(block)?;
            let records = check::good_rows(&rows.records, &rows.rejected)?;
            let shown = to_show.min(records.num_rows());
            (0..shown).try_for_each(|row| show_row(&records, row))?;
            to_show -= shown;
            if let Some((&row, problem)) =
                rows.rejected.bad.first_key_value().filter(|_| manifest.source.most_bad_rows() == 0)
            {
                return Err(manifest.refuse_bad_row(manifest.ids(block).start + row as u64, problem));
            }
        }
        Ok(())
    }
}

fn describe(manifest: &Manifest) {
    let mut formats = BTreeMap::<_, u64>::new();
    manifest.formats().for_each(|format| *formats.entry(format).or_default() += 1);
    for ((format, details), files) in formats {
        let details = details.map(|details| format!(" ({details})")).unwrap_or_default();
        say(format!("format: {format}, {}{details}", counted(files, "file")));
    }
    let blocks = manifest.block_rows();
    let size = HumanBytes(manifest.rows().saturating_mul(manifest.row_bytes()));
    say(format!("rows: {}, about {size} decoded", manifest.rows()));
    say(format!(
        "blocks: {}, of {} to {} rows",
        blocks.len(),
        blocks.iter().min().unwrap_or(&0),
        blocks.iter().max().unwrap_or(&0)
    ));
    if let Some(classes) = manifest.classes().filter(|classes| !classes.is_empty()) {
        say(format!(
            "classes: {}, from label 0 on: {}",
            classes.len(),
            classes[..classes.len().min(COLUMNS_SHOWN)].join(", ")
        ));
    }
    let fields = manifest.schema.fields();
    say(format!("columns: {}", fields.len()));
    for (at, field) in fields.iter().enumerate() {
        if fields.len() <= COLUMNS_SHOWN || !(COLUMNS_SHOWN / 2..fields.len() - 5).contains(&at) {
            say(format!("  {}: {}", field.name(), field.data_type()));
        } else if at == COLUMNS_SHOWN / 2 {
            say("  …");
        }
    }
}

fn judge_shuffle(plan: &Plan) {
    let order = plan.order();
    let blocks = plan.manifest.block_rows();
    let windows = order.windows(&blocks, 0).len();
    let verdict = match order.buffer_that_mixes(&blocks) {
        _ if order.buffer_rows == 0 => "keeps file order".to_owned(),
        _ if windows <= 1 => "holds all the data, which is a uniform shuffle".to_owned(),
        needed => {
            let mixing = needed.map_or("enough to mix data that is sorted on disk".to_owned(), |needed| {
                format!("so rows that are sorted on disk will stay together; --shuffle-buffer {needed} would mix them")
            });
            format!(
                "makes {windows} windows of about {:.1} blocks, {mixing}",
                blocks.len() as f64 / windows as f64
            )
        }
    };
    let memory =
        HumanBytes((2 * order.buffer_rows).min(plan.rows()).saturating_mul(plan.manifest.row_bytes()));
    say(format!("shuffle: a buffer of {} rows (about {memory} in memory) {verdict}", order.buffer_rows));
}

fn show_row(records: &RecordBatch, row: usize) -> Result<()> {
    let options = FormatOptions::new().with_null("null");
    let cells = records.schema_ref().fields().iter().zip(records.columns()).take(COLUMNS_SHOWN).map(
        |(field, column)| {
            let value = ArrayFormatter::try_new(column, &options)?.value(row).to_string();
            let end = value.char_indices().nth(CHARACTERS_SHOWN).map(|(end, _)| end);
            Ok(format!("{}={}", field.name(), end.map_or(value.clone(), |end| format!("{}…", &value[..end]))))
        },
    );
    say(format!("row: {}", cells.collect::<Result<Vec<_>>>()?.join(" | ")));
    Ok(())
}
