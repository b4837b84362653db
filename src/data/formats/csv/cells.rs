//! The spellings of numbers, truth values, dates and missing values.

use arrow::compute::kernels::cast_utils::{string_to_datetime, string_to_time_nanoseconds};
use chrono::{NaiveDate, NaiveTime, Utc};

use super::DateOrder;

pub(super) const MICROS_IN_DAY: i64 = 86_400_000_000;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Number {
    Whole(i64),
    /// Whole, but beyond 64 bits: more likely a name than an amount.
    Huge(f64),
    Real(f64),
}

impl Number {
    pub(super) fn whole(self) -> Option<i64> {
        if let Self::Whole(value) = self { Some(value) } else { None }
    }

    /// `None` for a whole number that would be rounded, and for NaN.
    pub(super) fn real(self) -> Option<f64> {
        match self {
            Self::Whole(value) => Some(value as f64).filter(|&real| real as i64 == value),
            Self::Huge(value) | Self::Real(value) => Some(value).filter(|value| !value.is_nan()),
        }
    }
}

/// In a column of anything but text, where `NA` may be Namibia.
pub(in crate::data::formats) fn is_missing(cell: &[u8]) -> bool {
    const MARKS: [&str; 14] =
        ["", "na", "n/a", "nan", "-nan", "nat", "null", "none", "<na>", "#n/a", "\\n", "?", "-", "."];
    cell.len() <= 4 && MARKS.iter().any(|mark| cell.eq_ignore_ascii_case(mark.as_bytes()))
}

pub(super) fn boolean(cell: &[u8]) -> Option<bool> {
    [false, true].into_iter().find(|&value| cell.eq_ignore_ascii_case(if value { b"true" } else { b"false" }))
}

/// The common case, which is the same in every convention.
#[inline]
pub(super) fn plain_whole(cell: &[u8]) -> Option<i64> {
    let digits = cell.strip_prefix(b"-").unwrap_or(cell);
    let add = |value: i64, byte: &u8| byte.is_ascii_digit().then(|| value * 10 + i64::from(byte - b'0'));
    let value = (1..=18).contains(&digits.len()).then(|| digits.iter().try_fold(0, add))??;
    Some(if digits.len() < cell.len() { -value } else { value })
}

/// `decimal` is a point or a comma. The other, a space or an apostrophe may part thousands.
pub(super) fn number(cell: &[u8], decimal: u8) -> Option<Number> {
    let plain = |text: &str| match (text.parse(), text.parse()) {
        (Ok(whole), _) => Some(Number::Whole(whole)),
        (_, Ok(huge)) if text.bytes().skip(1).all(|byte| byte.is_ascii_digit()) && text.len() > 18 => {
            Some(Number::Huge(huge))
        }
        (_, real) => real.ok().map(Number::Real),
    };
    // Windows-1252 has its no-break space here.
    let text = std::str::from_utf8(cell)
        .map_or_else(|_| cell.iter().map(|&byte| char::from(byte)).collect(), std::borrow::Cow::from);
    if let Some(found) = (decimal == b'.' || !cell.contains(&b'.')).then(|| plain(&text)).flatten() {
        return Some(found);
    }
    let (sign, unsigned) =
        text.strip_prefix(['-', '−']).map_or(("", text.trim_start_matches('+')), |rest| ("-", rest));
    let (whole, fraction) = unsigned
        .split_once(char::from(decimal))
        .map_or((unsigned, None), |(whole, rest)| (whole, Some(rest)));
    let mark = whole.chars().find(|one| ".,' ’\u{a0}\u{202f}".contains(*one)).unwrap_or('.');
    let mut groups = whole.split(mark);
    let first = groups.next()?;
    let grouped =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|group| group.len() == 3);
    if (whole.contains(mark) && !grouped)
        || !unsigned.starts_with(|one: char| one.is_ascii_digit() || one == char::from(decimal))
    {
        return None;
    }
    plain(&format!(
        "{sign}{}{}{}",
        whole.replace(mark, ""),
        fraction.map_or("", |_| "."),
        fraction.unwrap_or("")
    ))
}

/// Microseconds since 1970, in UTC if it has an offset, and whether it has a time of day.
pub(super) fn moment(cell: &[u8], order: DateOrder) -> Option<(i64, bool)> {
    let text = std::str::from_utf8(cell).ok().filter(|text| (8..48).contains(&text.len()))?;
    let (date, time) = match text.find(':') {
        Some(colon) => {
            let at = text[..colon].rfind([' ', 'T'])?;
            (&text[..at], Some(&text[at + 1..]))
        }
        None => (text, None),
    };
    let day = day(date, order)?;
    let midnight = day.and_time(NaiveTime::MIN).and_utc().timestamp_micros();
    let Some(time) = time else { return Some((midnight, false)) };
    let with_offset = || {
        Some(
            string_to_datetime(&Utc, &format!("{day}T{}", time.replace(" UTC", "Z")))
                .ok()?
                .timestamp_micros(),
        )
    };
    Some((
        string_to_time_nanoseconds(time).ok().map(|nanos| midnight + nanos / 1000).or_else(with_offset)?,
        true,
    ))
}

fn day(text: &str, order: DateOrder) -> Option<NaiveDate> {
    let mut parts = text.split(['-', '/', '.', ' ', ',']).filter(|part| !part.is_empty());
    let ([Some(a), Some(b), Some(c)], None) = ([parts.next(), parts.next(), parts.next()], parts.next())
    else {
        return None;
    };
    let named = |name: &str| {
        let begins = |month: &&str| {
            name.len() >= 3 && month.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
        };
        MONTHS.iter().position(begins).map(|at| at as u32 + 1)
    };
    let small = |part: &str| part.parse::<u32>().ok().filter(|_| part.len() <= 2);
    let (year, month, day) = match (named(a), named(b)) {
        (None, month) if a.len() == 4 => (a, month.or(small(b))?, c),
        (Some(month), _) => (c, month, b),
        (_, Some(month)) => (c, month, a),
        _ if order == DateOrder::DayFirst => (c, small(b)?, a),
        _ => (c, small(a)?, b),
    };
    NaiveDate::from_ymd_opt(year.parse().ok().filter(|_| year.len() == 4)?, month, small(day)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::data::seeded(3000))]

        #[test]
        fn numbers_come_back_in_each_convention(cents in -99_999_999_999..99_999_999_999_i64, style in 0..5_usize) {
            let (group, decimal) = [("", '.'), (",", '.'), (".", ','), ("\u{a0}", ','), ("", ',')][style];
            let digits: Vec<_> = (cents.abs() / 100).to_string().chars().collect();
            let groups: Vec<String> = digits.rchunks(3).rev().map(|group| group.iter().collect()).collect();
            let text = format!("{}{}{decimal}{:02}", if cents < 0 { "-" } else { "" }, groups.join(group), cents.abs() % 100);
            prop_assert_eq!(number(text.as_bytes(), decimal as u8), Some(Number::Real(cents as f64 / 100.0)));
            prop_assert_eq!(plain_whole(cents.to_string().as_bytes()), Some(cents));
        }

        #[test]
        fn dates_come_back_in_each_spelling(days in 0..40_000_i64, seconds in 0..86_400_i64, style in 0..8_usize) {
            let spellings = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%-d.%-m.%Y", "%-d %b %Y", "%B %-d, %Y", "%d-%b-%Y", "%-m/%-d/%Y"];
            let order = if style == 7 { DateOrder::MonthFirst } else { DateOrder::DayFirst };
            let time = chrono::DateTime::from_timestamp(days * 86_400 + seconds, 0).unwrap();
            let spelled = |rest: &str| moment(time.format(&format!("{}{rest}", spellings[style])).to_string().as_bytes(), order);
            prop_assert_eq!(spelled(""), Some((days * MICROS_IN_DAY, false)));
            for rest in [" %H:%M:%S", "T%H:%M:%SZ", " %I:%M:%S %p", " %H:%M:%S+00:00"] {
                prop_assert_eq!(spelled(rest), Some((time.timestamp_micros(), true)));
            }
        }

        #[test]
        fn a_number_has_a_digit_and_nothing_panics(text in "[0-9.,+eE:T/ é−-]{0,24}") {
            let _ = moment(text.as_bytes(), DateOrder::DayFirst);
            let is_number = [b'.', b','].iter().any(|&decimal| number(text.as_bytes(), decimal).is_some());
            prop_assert!(!is_number || (text.contains(|one: char| one.is_ascii_digit()) && !text.contains([':', '/', 'T', 'é'])));
        }
    }
}
