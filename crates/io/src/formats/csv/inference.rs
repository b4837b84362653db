//! Infers each column's type from counts of what its cells could be.
//!
//! A column has the type of at least half of its values, so a stray word is a bad row with a name and
//! does not turn the column into text.

use arrow::datatypes::{DataType, TimeUnit};

use super::cells::{LONGEST_VALUE, Number, boolean, number, plain_integer};
use super::dates::timestamp;
use crate::errors::excerpt;
use crate::formats::common::is_missing;
use crate::options::{DateOrder, ReadOptions};
use crate::{Error, Result};

const MARKS: [u8; 2] = [b'.', b','];
const ORDERS: [DateOrder; 2] = [DateOrder::DayFirst, DateOrder::MonthFirst];

/// How many cells of a column could be of each type. A pair has a count for each of [`MARKS`] or [`ORDERS`].
#[derive(Clone, Default)]
pub(super) struct Counts {
    present: u64,
    numbers: [u64; 2],
    floats: [u64; 2],
    huge: u64,
    booleans: u64,
    dates: [u64; 2],
    times: u64,
    /// A cell that has a value in both conventions, and not the same.
    ambiguous: Option<String>,
    /// Whether such a cell has a point, as 1.234 does.
    ambiguous_point: bool,
    /// The numbers that have a comma, and those of them that could be lists of ids too.
    commas: u64,
    lists: u64,
    /// One such list, with its count of commas and the length of its last item; and whether others differ in those.
    list: Option<(String, (usize, usize))>,
    lists_differ: bool,
    /// The most digits in the first and in the last item of such a list.
    item_digits: [usize; 2],
    /// The first block with a cell that is only text.
    pub(super) first_text: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Empty,
    Integer,
    Float,
    Boolean,
    Date(DateOrder),
    Time(DateOrder),
    Text,
}

impl Kind {
    pub(super) fn data_type(self) -> DataType {
        match self {
            Self::Empty => DataType::Null,
            Self::Integer => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Date(_) => DataType::Date32,
            Self::Time(_) => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Text => DataType::Utf8,
        }
    }
}

fn add(totals: &mut [u64; 2], counts: [u64; 2]) {
    *totals = [totals[0] + counts[0], totals[1] + counts[1]];
}

impl Counts {
    #[inline]
    pub(super) fn add(&mut self, cell: &[u8]) {
        if plain_integer(cell).is_some() {
            self.present += 1;
            add(&mut self.numbers, [1, 1]);
        } else if !is_missing(cell) {
            self.present += 1;
            self.add_other(cell);
        }
    }

    fn add_other(&mut self, cell: &[u8]) {
        let could_be_number = cell.len() < LONGEST_VALUE
            && cell.last().is_some_and(|last| last.is_ascii_digit() || b".,fFyY".contains(last));
        let numbers = MARKS.map(|mark| could_be_number.then(|| number(cell, mark)).flatten());
        let differ = if numbers != [None; 2] {
            add(&mut self.numbers, numbers.map(|one| one.is_some().into()));
            add(&mut self.floats, numbers.map(|one| matches!(one, Some(Number::Float(_))).into()));
            self.huge += u64::from(matches!(numbers[0], Some(Number::Huge(_))));
            let differ = matches!(numbers, [Some(left), Some(right)] if left != right);
            self.ambiguous_point |= differ && cell.contains(&b'.');
            self.add_commas(cell);
            differ
        } else {
            let mut timestamps = ORDERS.map(|order| timestamp(cell, order));
            // 1.2.2024 has its day first, unless the options say otherwise.
            if timestamps[0].is_some() && cell.iter().take(3).any(|&byte| byte == b'.') {
                timestamps[1] = None;
            }
            add(&mut self.dates, timestamps.map(|one| one.is_some().into()));
            self.times += u64::from(matches!(timestamps[0].or(timestamps[1]), Some((_, true))));
            self.booleans += u64::from(boolean(cell).is_some());
            if timestamps == [None; 2] && boolean(cell).is_none() {
                self.first_text = Some(0);
            }
            matches!(timestamps, [Some(left), Some(right)] if left != right)
        };
        if differ && self.ambiguous.is_none() {
            self.ambiguous = Some(excerpt(&String::from_utf8_lossy(cell)));
        }
    }

    fn add_commas(&mut self, cell: &[u8]) {
        let items = || cell.split(|&byte| byte == b',');
        let is_id =
            |item: &[u8]| matches!(item, [b'0'] | [b'1'..=b'9', ..]) && item.iter().all(u8::is_ascii_digit);
        if cell.contains(&b',') {
            self.commas += 1;
            if items().all(is_id) {
                self.lists += 1;
                let shape = (items().count(), items().next_back().map_or(0, <[u8]>::len));
                self.add_item_digits([items().next().map_or(0, <[u8]>::len), shape.1]);
                self.lists_differ |=
                    self.list.get_or_insert_with(|| (excerpt(&String::from_utf8_lossy(cell)), shape)).1
                        != shape;
            }
        }
    }

    fn add_item_digits(&mut self, digits: [usize; 2]) {
        self.item_digits = [0, 1].map(|at| self.item_digits[at].max(digits[at]));
    }

    pub(super) fn merge(&mut self, other: Self, block: usize) {
        self.present += other.present;
        add(&mut self.numbers, other.numbers);
        add(&mut self.floats, other.floats);
        add(&mut self.dates, other.dates);
        self.huge += other.huge;
        self.commas += other.commas;
        self.lists += other.lists;
        self.add_item_digits(other.item_digits);
        self.lists_differ |= other.lists_differ
            || self.list.as_ref().zip(other.list.as_ref()).is_some_and(|(own, other)| own.1 != other.1);
        self.list = self.list.take().or(other.list);
        self.booleans += other.booleans;
        self.times += other.times;
        self.ambiguous = self.ambiguous.take().or(other.ambiguous);
        self.ambiguous_point |= other.ambiguous_point;
        self.first_text = self.first_text.or(other.first_text.map(|_| block));
    }

    fn holds(&self, count: u64) -> bool {
        count > 0 && 2 * count >= self.present
    }

    fn holds_numbers(&self) -> bool {
        self.holds(self.numbers[0].max(self.numbers[1]))
    }
}

/// What all columns of a file have in common, as far as the options or its cells tell.
pub(super) struct Conventions {
    decimal: Option<usize>,
    decimal_is_given: bool,
    order: Option<usize>,
    semicolons: bool,
    /// Whether the options, the separator or a cell such as 3,05 show that a comma may stand within a number.
    has_commas_in_numbers: bool,
}

impl Conventions {
    pub(super) fn find(columns: &[Counts], read_options: &ReadOptions, separator: u8) -> Result<Self> {
        let options = &read_options.csv;
        let vote = |counts: &mut dyn Iterator<Item = [u64; 2]>| {
            let [first, second] = counts.fold([0; 2], |[left, right], one| [left + one[0], right + one[1]]);
            (first != second).then_some(usize::from(second > first))
        };
        let given = |mark: char| {
            MARKS
                .iter()
                .position(|&known| char::from(known) == mark)
                .ok_or_else(|| Error::settings("--decimal must be a point or a comma"))
        };
        let numbers =
            &mut columns.iter().filter(|column| column.holds_numbers()).map(|column| column.numbers);
        let dates = &mut columns
            .iter()
            .filter(|column| column.holds(column.dates[0].max(column.dates[1])))
            .map(|column| column.dates);
        Ok(Self {
            decimal: options.decimal.map(given).transpose()?.or(vote(numbers)),
            order: options.dates.map(|order| usize::from(order == ORDERS[1])).or(vote(dates)),
            decimal_is_given: options.decimal.is_some(),
            semicolons: separator == b';',
            has_commas_in_numbers: read_options.as_first_release
                || options.decimal.is_some()
                || separator == b';'
                || columns.iter().any(|column| column.holds_numbers() && column.commas > column.lists),
        })
    }

    pub(super) fn decimal(&self) -> u8 {
        MARKS[self.decimal.unwrap_or(0)]
    }

    /// Returns a cell of a column whose numbers look like lists of ids of several lengths.
    pub(super) fn might_be_list<'a>(&self, counts: &'a Counts) -> Option<&'a String> {
        let vary = counts.lists_differ || counts.commas < counts.present;
        counts.list.as_ref().filter(|_| vary && !self.has_commas_in_numbers).map(|(cell, _)| cell)
    }

    /// Returns a column's type. If the column is ambiguous, it also says why, and how to settle that.
    pub(super) fn kind(&self, counts: &Counts) -> (Kind, Option<String>) {
        let ambiguity = |unsure: bool, advice: &str| {
            counts
                .ambiguous
                .as_ref()
                .filter(|_| unsure)
                .map(|cell| format!("has {cell}, which can be read in two ways; {advice}"))
        };
        let decimal = self.decimal.unwrap_or(0);
        let order = self.order.unwrap_or(0);
        if counts.present == 0 {
            (Kind::Empty, None)
        } else if counts.holds_numbers() && (counts.huge == 0 || counts.floats[decimal] > 0) {
            // Outside files with semicolons, 1.234 has a decimal point, and a stray 3,5 does not make it 1234.
            let unsure = match self.decimal {
                None => self.semicolons || counts.ambiguous.as_ref().is_some_and(|cell| cell.contains(',')),
                Some(mark) => {
                    MARKS[mark] == b','
                        && counts.ambiguous_point
                        && !self.semicolons
                        && !self.decimal_is_given
                }
            };
            (
                if counts.floats[decimal] > 0 { Kind::Float } else { Kind::Integer },
                ambiguity(unsure, "give --decimal . or --decimal ,").or_else(|| {
                    // Ids are of one range, where a number's fraction is often shorter than its whole part.
                    let is_likely = self.decimal() == b',' && counts.item_digits[1] >= counts.item_digits[0];
                    let cell = self.might_be_list(counts).filter(|_| is_likely)?;
                    Some(format!("has {cell}, which may be a number or a list of ids; give --decimal , or name it in --text"))
                }),
            )
        } else if counts.holds(counts.booleans) {
            (Kind::Boolean, None)
        } else if counts.holds(counts.dates[0].max(counts.dates[1])) {
            let kind = if counts.times > 0 { Kind::Time(ORDERS[order]) } else { Kind::Date(ORDERS[order]) };
            (kind, ambiguity(self.order.is_none(), "give --dates day-first or --dates month-first"))
        } else {
            (Kind::Text, None)
        }
    }
}
