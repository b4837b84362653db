//! What can be said about CSV files, where guessing is not enough.

use epochflow_io::options::{CsvOptions, DateOrder};

/// How CSV files are written. What is not set is detected in each file, or else refused as ambiguous.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Csv(pub(super) CsvOptions);

impl Csv {
    /// Starts with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the separator, an ASCII character. A comma, a semicolon, a tab and `|` are detected without it.
    pub fn separator(self, separator: char) -> Self {
        Self(CsvOptions { separator: Some(separator), delimiter: None, ..self.0 })
    }

    /// Sets a separator of up to 8 bytes, such as `::`. A space or `blanks` stands for any run of spaces and tabs.
    pub fn delimiter(self, text: &str) -> Self {
        Self(CsvOptions { delimiter: Some(text.to_owned()), ..self.0 })
    }

    /// Says whether quotes enclose fields. Otherwise they are letters.
    #[doc(alias = "QUOTE_NONE")]
    pub fn quoting(self, quoting: bool) -> Self {
        Self(CsvOptions { quoting: Some(quoting), ..self.0 })
    }

    /// Says whether a backslash escapes a quote or a backslash within quotes, as in Spark's files.
    #[doc(alias = "escapechar")]
    pub fn backslash_escapes(self, escapes: bool) -> Self {
        Self(CsvOptions { backslash_escapes: Some(escapes), ..self.0 })
    }

    /// Says whether the first row holds names.
    pub fn header(self, header: bool) -> Self {
        Self(CsvOptions { header: Some(header), ..self.0 })
    }

    /// Names the columns, in place of a header's names or of `column0`, `column1` and so on.
    pub fn column_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(CsvOptions { names: Some(names.into_iter().map(Into::into).collect()), ..self.0 })
    }

    /// Sets the number of lines above the table.
    pub fn skip_lines(self, lines: usize) -> Self {
        Self(CsvOptions { skip_lines: Some(lines), ..self.0 })
    }

    /// Sets the decimal mark, a point or a comma. The other one may part thousands.
    pub fn decimal(self, mark: char) -> Self {
        Self(CsvOptions { decimal: Some(mark), ..self.0 })
    }

    /// Sets the order of day and month in dates that end with the year.
    pub fn dates(self, order: DateOrder) -> Self {
        Self(CsvOptions { dates: Some(order), ..self.0 })
    }

    /// Sets further marks of a missing value, such as `-999`. These hold in columns of text too.
    #[doc(alias = "na_values")]
    pub fn missing(self, marks: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(CsvOptions { missing: marks.into_iter().map(Into::into).collect(), ..self.0 })
    }
}
