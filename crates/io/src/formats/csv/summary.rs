//! What the scan of a CSV file counts, block by block.

use super::inference::Counts;
use super::layout::Layout;

#[derive(Default)]
pub(super) struct Summary {
    /// What the cells of each field could be.
    pub(super) fields: Vec<Counts>,
    /// The first block with a record that is no row of the table.
    pub(super) first_malformed: Option<usize>,
    /// The number of lines that have only separators.
    pub(super) valueless_lines: u64,
    /// The number of rows whose quotes span what looks like further rows.
    pub(super) merged_rows: u64,
    pub(super) rows: u64,
    /// The number of records that are no row of the table.
    pub(super) malformed: u64,
    /// The number of records that are malformed, merged or have a stray quote, and of those that have any quote.
    pub(super) doubtful: u64,
    pub(super) doubtful_with_quotes: u64,
}

impl Summary {
    pub(super) fn empty(width: usize) -> Self {
        Self { fields: vec![Counts::default(); width], ..Self::default() }
    }

    /// Returns a block's row count and its summary. `missing` are the user's marks of a missing value.
    pub(super) fn of_block(bytes: &[u8], layout: &Layout, missing: &[String]) -> (u64, Self) {
        let mut summary = Self::empty(layout.width);
        let mut records = layout.dialect.records(bytes);
        while records.advance() {
            summary.rows += 1;
            let is_merged = records.may_hide_rows();
            let is_malformed = layout.malformed(&records).is_some();
            summary.merged_rows += u64::from(is_merged);
            if is_merged || is_malformed || records.stray_quote {
                summary.doubtful += 1;
                summary.doubtful_with_quotes += u64::from(bytes[records.start..records.end].contains(&b'"'));
            }
            if is_malformed {
                summary.malformed += 1;
                summary.first_malformed = Some(0);
                continue;
            }
            for (counts, field) in summary.fields.iter_mut().zip(&records.fields) {
                let cell = field.raw.trim_ascii();
                if !missing.iter().any(|mark| mark.as_bytes() == cell) {
                    counts.add(cell);
                }
            }
        }
        summary.valueless_lines = records.valueless;
        (summary.rows, summary)
    }

    /// Adds the summary of the block with the index `block`.
    pub(super) fn merge(&mut self, other: Self, block: usize) {
        self.fields.iter_mut().zip(other.fields).for_each(|(counts, other)| counts.merge(other, block));
        self.first_malformed = self.first_malformed.or(other.first_malformed.map(|_| block));
        self.valueless_lines += other.valueless_lines;
        self.merged_rows += other.merged_rows;
        self.rows += other.rows;
        self.malformed += other.malformed;
        self.doubtful += other.doubtful;
        self.doubtful_with_quotes += other.doubtful_with_quotes;
    }
}
