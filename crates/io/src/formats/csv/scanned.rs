//! The scan of a whole file, under the way to quote that fits all of it.

use super::dialect::Dialect;
use super::layout::Layout;
use super::summary::Summary;
use crate::formats::common::Text;
use crate::options::ReadOptions;
use crate::{Error, Result};

pub(super) struct Scanned {
    pub(super) text: Text,
    pub(super) layout: Layout,
    pub(super) summary: Summary,
    pub(super) fingerprint: u64,
}

impl Scanned {
    /// The first lines suggest a dialect. If that stumbles over a quote anywhere, the file is scanned under the other
    /// ways to quote, and one that fits every record takes its place.
    pub(super) fn of(mut text: Text, options: &ReadOptions) -> Result<Self> {
        // The layout shows in a few rows, however long they are.
        let first_lines = text.first_lines((options.csv.skip_lines.unwrap_or(0) as u64).saturating_add(3))?;
        let scan = |chosen| Self::under(text.clone(), &first_lines, options, chosen);
        let first = scan(None)?;
        if options.as_first_release {
            return Ok(first);
        }
        let guessed = first.layout.dialect;
        if first.summary.doubtful_with_quotes > 0 {
            // Only text with tabs is often written with no quoting.
            let unquoted = (guessed.separator == b'\t' && options.csv.quoting.is_none())
                .then_some(Dialect { quotes: false, ..guessed });
            let others = guessed.variants(&options.csv).chain(unquoted).filter(|other| *other != guessed);
            if let Some(mut fitting) =
                others.filter_map(|other| scan(Some(other)).ok()).find(|other| other.summary.doubtful == 0)
            {
                // Both ways fit such rows, so the user is still told of them.
                fitting.summary.merged_rows = first.summary.merged_rows;
                return Ok(fitting);
            }
        }
        let Summary { rows, malformed, .. } = first.summary;
        if malformed > 1
            && 2 * malformed > rows
            && Dialect::given(&options.csv)?.is_none()
            && options.format.is_none()
        {
            return Err(Error::data(format!(
                "is no table, since {malformed} of its {rows} rows do not have the {} fields of its first; for plain text give \
                 --format lines, and otherwise --separator or --skip-lines",
                first.layout.width
            )));
        }
        Ok(first)
    }

    fn under(
        mut text: Text,
        first_lines: &[u8],
        options: &ReadOptions,
        chosen: Option<Dialect>,
    ) -> Result<Self> {
        let layout = Layout::find(first_lines, options, chosen)?;
        text.skip(&first_lines[..layout.start]);
        let mut summary = Summary::empty(layout.width);
        let fingerprint = text.scan(
            |bytes| layout.dialect.whole_records(bytes),
            |bytes| Summary::of_block(bytes, &layout, &options.csv.missing),
            |block, found| {
                summary.merge(found, block);
                Ok(())
            },
        )?;
        Ok(Self { text, layout, summary, fingerprint })
    }
}
