//! What can be said about CSV files, where guessing is not enough.

use clap::ValueEnum;

/// How CSV files are written. What is not set is told from each file, or else refused as ambiguous.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Csv {
    pub(crate) separator: Option<char>,
    pub(crate) header: Option<bool>,
    pub(crate) names: Option<Vec<String>>,
    pub(crate) skip_lines: Option<usize>,
    pub(crate) decimal: Option<char>,
    pub(crate) dates: Option<DateOrder>,
    pub(crate) missing: Vec<String>,
}

/// What comes first in a date such as 01/02/2024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum DateOrder {
    /// The first of February
    DayFirst,
    /// The second of January
    MonthFirst,
}

impl Csv {
    /// Nothing is set.
    pub fn new() -> Self {
        Self::default()
    }

    /// An ASCII character. A comma, a semicolon, a tab and `|` are found by themselves.
    pub fn separator(self, separator: char) -> Self {
        Self { separator: Some(separator), ..self }
    }

    /// Whether the first row holds names.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    /// The names of the columns, in place of a header's or of `column0`, `column1` and so on.
    pub fn column_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The lines above the table.
    pub fn skip_lines(self, lines: usize) -> Self {
        Self { skip_lines: Some(lines), ..self }
    }

    /// A point or a comma. The other may part thousands.
    pub fn decimal(self, mark: char) -> Self {
        Self { decimal: Some(mark), ..self }
    }

    /// For dates that end with the year.
    pub fn dates(self, order: DateOrder) -> Self {
        Self { dates: Some(order), ..self }
    }

    /// More marks of a missing value, such as `-999`. These hold in columns of text too.
    pub fn missing(self, marks: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { missing: marks.into_iter().map(Into::into).collect(), ..self }
    }
}
