//! Dates and timestamps. chrono parses the date, and Arrow the time of day.

use arrow::compute::kernels::cast_utils::{string_to_datetime, string_to_time_nanoseconds};
use chrono::format::{Fixed, Item, Numeric, Pad, Parsed, parse};
use chrono::{Month, NaiveDate, NaiveTime, Utc};

use crate::options::DateOrder;

pub(super) const MICROS_IN_DAY: i64 = 86_400_000_000;

/// chrono's `%Y`, `%m`, `%b` and `%d`.
const YEAR: Item = Item::Numeric(Numeric::Year, Pad::None);
const MONTH: Item = Item::Numeric(Numeric::Month, Pad::None);
const MONTH_NAME: Item = Item::Fixed(Fixed::ShortMonthName);
const DAY: Item = Item::Numeric(Numeric::Day, Pad::None);

/// Returns microseconds since 1970, in UTC if `cell` has an offset, and whether it has a time of day.
pub(super) fn timestamp(cell: &[u8], order: DateOrder) -> Option<(i64, bool)> {
    let text = str::from_utf8(cell).ok().filter(|text| (8..48).contains(&text.len()))?;
    let midnight = |day: NaiveDate| day.and_time(NaiveTime::MIN).and_utc().timestamp_micros();
    let Some(colon) = text.find(':') else { return Some((midnight(date(text, order)?), false)) };
    let gap = text[..colon].rfind([' ', 'T'])?;
    let day = date(&text[..gap], order)?;
    let time = &text[gap + 1..];
    let micros = match string_to_time_nanoseconds(time) {
        Ok(nanos) => midnight(day) + nanos / 1000,
        Err(_) => {
            string_to_datetime(&Utc, &format!("{day}T{}", time.replace(" UTC", "Z"))).ok()?.timestamp_micros()
        }
    };
    Some((micros, true))
}

/// Parses three fields with any punctuation between them. Their lengths choose the one format that is tried.
///
/// chrono alone would also take a year of two digits, and fields with nothing between them.
fn date(text: &str, order: DateOrder) -> Option<NaiveDate> {
    let mut fields = text.split(['-', '/', '.', ' ', ',']).filter(|field| !field.is_empty());
    let [Some(first), Some(second), Some(third), None] = std::array::from_fn(|_| fields.next()) else {
        return None;
    };
    let fields = [abbreviate_month(first)?, abbreviate_month(second)?, abbreviate_month(third)?];
    let format = match (fields.map(str::len), order) {
        ([4, ..=2, ..=2], _) => &[YEAR, MONTH, DAY],
        ([4, 3, ..=2], _) => &[YEAR, MONTH_NAME, DAY],
        ([3, ..=2, 4], _) => &[MONTH_NAME, DAY, YEAR],
        ([..=2, 3, 4], _) => &[DAY, MONTH_NAME, YEAR],
        ([..=2, ..=2, 4], DateOrder::DayFirst) => &[DAY, MONTH, YEAR],
        ([..=2, ..=2, 4], DateOrder::MonthFirst) => &[MONTH, DAY, YEAR],
        _ => return None,
    };
    let mut parsed = Parsed::new();
    for (field, item) in fields.into_iter().zip(format) {
        parse(&mut parsed, field, std::iter::once(item)).ok()?;
    }
    parsed.to_naive_date().ok()
}

/// Cuts a month's name to three letters, since chrono refuses spellings such as "Sept". Digits stay as they
/// are, and anything else gives `None`.
fn abbreviate_month(field: &str) -> Option<&str> {
    if field.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(field);
    }
    let short = field.get(..3)?;
    let name = short.parse::<Month>().ok()?.name();
    name.get(..field.len())?.eq_ignore_ascii_case(field).then_some(short)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn punctuation_and_month_names_are_loose_but_fields_are_not() {
        for text in
            ["2024-9-5", "2024. 09. 05.", "5 Sept 2024", "Sep. 5, 2024", "2024-SEPTEMBER-05", "5/9 2024"]
        {
            assert_eq!(date(text, DateOrder::DayFirst), NaiveDate::from_ymd_opt(2024, 9, 5), "{text}");
        }
        for text in
            ["05/09/24", "20240905", "2024-0905", "5 Sepx 2024", "2024-02-30", "1.2.2024.5", "5-009-2024"]
        {
            assert_eq!(date(text, DateOrder::DayFirst), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(3000))]

        #[test]
        fn dates_come_back_in_each_spelling(days in 0..40_000_i64, seconds in 0..86_400_i64, style in 0..8_usize) {
            let spellings = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%-d.%-m.%Y", "%-d %b %Y", "%B %-d, %Y", "%d-%b-%Y", "%-m/%-d/%Y"];
            let order = if style == 7 { DateOrder::MonthFirst } else { DateOrder::DayFirst };
            let time = chrono::DateTime::from_timestamp(days * 86_400 + seconds, 0).unwrap();
            let spelled = |rest: &str| timestamp(time.format(&format!("{}{rest}", spellings[style])).to_string().as_bytes(), order);
            prop_assert_eq!(spelled(""), Some((days * MICROS_IN_DAY, false)));
            for rest in [" %H:%M:%S", "T%H:%M:%SZ", " %I:%M:%S %p", " %H:%M:%S+00:00"] {
                prop_assert_eq!(spelled(rest), Some((time.timestamp_micros(), true)));
            }
        }
    }
}
