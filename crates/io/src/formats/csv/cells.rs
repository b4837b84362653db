//! The spellings of numbers and truth values.

/// A cell of this many bytes is taken for text without a look.
pub(super) const LONGEST_VALUE: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Number {
    Integer(i64),
    /// An integer beyond 64 bits, which is more likely a name than an amount.
    Huge(f64),
    Float(f64),
}

impl Number {
    pub(super) fn integer(self) -> Option<i64> {
        if let Self::Integer(value) = self { Some(value) } else { None }
    }

    /// Returns `None` for an integer that would be rounded, and for NaN.
    pub(super) fn float(self) -> Option<f64> {
        match self {
            Self::Integer(value) => Some(value as f64).filter(|&real| real as i64 == value),
            Self::Huge(value) | Self::Float(value) => Some(value).filter(|value| !value.is_nan()),
        }
    }
}

pub(super) fn boolean(cell: &[u8]) -> Option<bool> {
    [false, true].into_iter().find(|&value| cell.eq_ignore_ascii_case(if value { b"true" } else { b"false" }))
}

/// Parses plain digits. That is the common case, and the same in every convention.
#[inline]
pub(super) fn plain_integer(cell: &[u8]) -> Option<i64> {
    let digits = cell.strip_prefix(b"-").unwrap_or(cell);
    let add = |value: i64, byte: &u8| byte.is_ascii_digit().then(|| value * 10 + i64::from(byte - b'0'));
    let value = (1..=18).contains(&digits.len()).then(|| digits.iter().try_fold(0, add))??;
    Some(if digits.len() < cell.len() { -value } else { value })
}

/// Parses a number whose `decimal` mark is a point or a comma. The other one, a space or an apostrophe may
/// part thousands.
pub(super) fn number(cell: &[u8], decimal: u8) -> Option<Number> {
    let plain = |text: &str| match (text.parse(), text.parse()) {
        (Ok(whole), _) => Some(Number::Integer(whole)),
        (_, Ok(huge)) if text.bytes().skip(1).all(|byte| byte.is_ascii_digit()) && text.len() > 18 => {
            Some(Number::Huge(huge))
        }
        (_, real) => real.ok().map(Number::Float),
    };
    let text = str::from_utf8(cell).ok()?;
    if let Some(found) = (decimal == b'.' || !cell.contains(&b'.')).then(|| plain(text)).flatten() {
        return Some(found);
    }
    let (sign, unsigned) =
        text.strip_prefix(['-', '−']).map_or(("", text.trim_start_matches('+')), |rest| ("-", rest));
    let (whole, fraction) = unsigned
        .split_once(char::from(decimal))
        .map_or((unsigned, None), |(whole, rest)| (whole, Some(rest)));
    let mark = whole.chars().find(|one| ".,' ’\u{a0}\u{202f}".contains(*one)).unwrap_or('.');
    let mut row_groups = whole.split(mark);
    let first = row_groups.next()?;
    let grouped =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && row_groups.all(|group| group.len() == 3);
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::formats::csv::dates::timestamp;
    use crate::options::DateOrder;

    proptest! {
        #![proptest_config(crate::testing::seeded(3000))]

        #[test]
        fn numbers_come_back_in_each_convention(cents in -99_999_999_999..99_999_999_999_i64, style in 0..5_usize) {
            let (group, decimal) = [("", '.'), (",", '.'), (".", ','), ("\u{a0}", ','), ("", ',')][style];
            let digits: Vec<_> = (cents.abs() / 100).to_string().chars().collect();
            let row_groups: Vec<String> = digits.rchunks(3).rev().map(|group| group.iter().collect()).collect();
            let text = format!("{}{}{decimal}{:02}", if cents < 0 { "-" } else { "" }, row_groups.join(group), cents.abs() % 100);
            prop_assert_eq!(number(text.as_bytes(), decimal as u8), Some(Number::Float(cents as f64 / 100.0)));
            prop_assert_eq!(plain_integer(cents.to_string().as_bytes()), Some(cents));
        }



        #[test]
        fn a_number_has_a_digit_and_nothing_panics(text in "[0-9.,+eE:T/ é−-]{0,24}") {
            let _ = timestamp(text.as_bytes(), DateOrder::DayFirst);
            let is_number = [b'.', b','].iter().any(|&decimal| number(text.as_bytes(), decimal).is_some());
            prop_assert!(!is_number || (text.contains(|one: char| one.is_ascii_digit()) && !text.contains([':', '/', 'T', 'é'])));
        }
    }
}
