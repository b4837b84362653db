//! The attributes by which xarray encodes values, after the CF conventions: missing values, scales and times.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, DurationMicrosecondType, Float64Type, Int64Type, TimestampMicrosecondType};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{NaiveDate, NaiveTime};
use serde_json::{Map, Value};

use crate::formats::csv::iso_timestamp;
use crate::schema::cast_strictly;
use crate::{Error, Result};

const MICROS: [(&str, f64); 7] = [
    ("day", 864e8),
    ("hour", 36e8),
    ("minute", 6e7),
    ("second", 1e6),
    ("millisecond", 1e3),
    ("microsecond", 1.0),
    ("nanosecond", 1e-3),
];

#[derive(Default)]
pub(super) struct Conventions {
    missing: Vec<f64>,
    /// A factor and an offset.
    scale: Option<(f64, f64)>,
    /// The microseconds in a unit, and the time of 0 unless the values are durations.
    time: Option<(f64, Option<i64>)>,
}

/// Version 3 has no NaN in its attributes, so xarray writes a float's bytes.
fn number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| Some(f64::from_le_bytes(STANDARD.decode(value.as_str()?).ok()?.try_into().ok()?)))
}

/// Returns the microseconds in a unit, and for points in time the time of 0. xarray marks durations by their `dtype`.
fn time(units: &str, calendar: &str, dtype: &str) -> Result<Option<(f64, Option<i64>)>> {
    let (unit, origin) = match units.split_once(" since ") {
        Some((unit, origin)) if origin.contains(|one: char| one.is_ascii_digit()) => {
            (unit, Some(origin.trim()))
        }
        _ if dtype.starts_with("timedelta64") => (units, None),
        _ => return Ok(None),
    };
    let refuse = |problem: &str| {
        Error::data(format!("has times in {units:?}, {problem}; leave it out, or write it otherwise"))
    };
    let micros = MICROS
        .iter()
        .find(|(name, _)| unit.trim().trim_end_matches('s') == *name)
        .ok_or_else(|| refuse("whose unit has no fixed length"))?
        .1;
    let Some(origin) = origin else { return Ok(Some((micros, None))) };
    // Midnight has many spellings, such as 00:00:0.0.
    let day = origin
        .split_once(' ')
        .filter(|(_, time)| time.trim_matches(['0', ':', '.']).is_empty())
        .map_or(origin, |(day, _)| day);
    let origin = iso_timestamp(day).ok_or_else(|| refuse("whose origin is no date that can be read"))?;
    let is_after_reform = NaiveDate::from_ymd_opt(1582, 10, 15)
        .is_some_and(|day| origin >= day.and_time(NaiveTime::MIN).and_utc().timestamp_micros());
    if calendar != "proleptic_gregorian"
        && !(is_after_reform && ["standard", "gregorian"].contains(&calendar))
    {
        return Err(refuse(&format!(
            "in the calendar {calendar:?}, which is not Gregorian from that origin on"
        )));
    }
    Ok(Some((micros, Some(origin))))
}

impl Conventions {
    /// `fill_value` is that of an array of version 2 from xarray, which marks missing values by it.
    pub(super) fn new(attributes: &Map<String, Value>, fill_value: Option<f64>) -> Result<Self> {
        let marks = ["_FillValue", "missing_value"].iter().filter_map(|name| attributes.get(*name));
        let marks =
            marks.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        let [factor, offset] =
            ["scale_factor", "add_offset"].map(|name| attributes.get(name).and_then(Value::as_f64));
        let text = |name: &str| attributes.get(name).and_then(Value::as_str);
        if attributes.contains_key("_Unsigned") {
            return Err(Error::data("has the attribute _Unsigned; write it in an unsigned type"));
        }
        Ok(Self {
            missing: marks.filter_map(number).chain(fill_value).filter(|mark| !mark.is_nan()).collect(),
            scale: factor.or(offset).map(|_| (factor.unwrap_or(1.0), offset.unwrap_or(0.0))),
            time: time(
                text("units").unwrap_or_default(),
                &text("calendar").unwrap_or("standard").to_lowercase(),
                text("dtype").unwrap_or_default(),
            )?,
        })
    }

    pub(super) fn apply(&self, mut values: ArrayRef) -> Result<ArrayRef> {
        let doubles = |values: &ArrayRef| {
            cast(values, &DataType::Float64).map(|cast| cast.as_primitive::<Float64Type>().clone())
        };
        if !self.missing.is_empty() {
            let is_narrow = *values.data_type() == DataType::Float32;
            let is_mark = |value: f64| {
                self.missing
                    .iter()
                    .any(|&mark| value == if is_narrow { f64::from(mark as f32) } else { mark })
            };
            values = nullif(&values, &BooleanArray::from_unary(&doubles(&values)?, is_mark))?;
        }
        if let Some((factor, offset)) = self.scale {
            values = Arc::new(doubles(&values)?.unary::<_, Float64Type>(|value| value * factor + offset));
        }
        let Some((unit, origin)) = self.time else { return Ok(values) };
        // NumPy's "not a time" is the lowest whole number.
        let elapsed = if values.data_type().is_integer() {
            let counts = cast_strictly(&values, &DataType::Int64)?;
            counts.as_primitive::<Int64Type>().unary_opt::<_, Int64Type>(|count| match count {
                i64::MIN => None,
                _ if unit < 1.0 => Some(count.div_euclid(1000)),
                _ => count.checked_mul(unit as i64),
            })
        } else {
            doubles(&values)?.unary_opt(|count| count.is_finite().then(|| (count * unit).round() as i64))
        };
        let Some(origin) = origin else {
            return Ok(Arc::new(elapsed.reinterpret_cast::<DurationMicrosecondType>()));
        };
        let times = elapsed.unary_opt::<_, TimestampMicrosecondType>(|elapsed| elapsed.checked_add(origin));
        Ok(Arc::new(times))
    }
}
