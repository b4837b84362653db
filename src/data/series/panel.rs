//! Pivots a long table of daily values into a grid.

use std::collections::{BTreeSet, HashMap};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::{sort, take};
use arrow::datatypes::{DataType, Field, Float32Type, Schema, TimeUnit, TimestampSecondType};
use epochflow_io::columns;
use epochflow_io::schema::cast_strictly;
use tch::Tensor;

use crate::data::arrays::{NULL, cast_numbers};
use crate::data::samples::Samples;
use crate::data::source::Source;
use crate::{Error, Result};

/// A grid with more cells than this for each row of its table is taken for a mistyped date.
const SPARSEST: usize = 1000;
const DAY_SECONDS: i64 = 24 * 60 * 60;

/// Daily series of several places, such as river segments or shops, in memory.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "pivot_table")]
pub struct Panel {
    /// The places, in ascending order.
    pub keys: ArrayRef,
    /// The earliest date, in days since 1970 as Arrow counts them.
    pub first_day: i32,
    /// The names of the columns.
    pub columns: Vec<String>,
    /// A tensor of `[keys, days, columns]`, with every day from the first to the last. NaN stands for a null
    /// or a missing row.
    pub values: Tensor,
}

impl Panel {
    /// Reads a table with at most one row for each `key` and `date`, in any order. `columns` are names or
    /// patterns.
    pub fn pivot(source: Source, key: &str, date: &str, columns: &[&str]) -> Result<Self> {
        let (table, manifest) =
            source.columns([key, date].iter().chain(columns).copied()).load_with_manifest()?;
        Self::from_table(&table, key, date).map_err(|error| manifest.locate(error))
    }

    fn from_table(table: &Samples, key: &str, date: &str) -> Result<Self> {
        let (keys, key_indices) = distinct(table, key)?;
        let dates = days(table, date)?;
        let by_date = || (0..table.len()).map(|row| (dates[row], row));
        let ((first_day, first), (last_day, last)) =
            by_date().min().zip(by_date().max()).expect("a table has rows");
        let days = last_day.abs_diff(first_day) as usize + 1;
        if keys.len() * days > SPARSEST * table.len() {
            let problem = format!(
                "{} rows for {} places span {days} days, from row {first} to this one; check column {date:?}",
                table.len(),
                keys.len()
            );
            return Err(table.error(last, problem));
        }
        let cells: Vec<_> = key_indices
            .iter()
            .zip(&dates)
            .map(|(index, day)| index * days + day.abs_diff(first_day) as usize)
            .collect();
        let mut taken = vec![false; keys.len() * days];
        if let Some(row) = cells.iter().position(|&cell| std::mem::replace(&mut taken[cell], true)) {
            return Err(table
                .error(row, format!("an earlier row has the same {key:?} and {date:?}; keep one of them")));
        }

        let schema = table.records().schema_ref();
        let mut chosen: BTreeSet<_> = (0..schema.fields().len()).collect();
        for own in [key, date] {
            columns::find(schema, own)?.map(|at| chosen.remove(&at));
        }
        let mut values = vec![f32::NAN; taken.len() * chosen.len()];
        for (index, &at) in chosen.iter().enumerate() {
            let column = table.records().column(at);
            if column.logical_null_count() < column.len() {
                let floats = cast_numbers(schema.field(at).name(), column, &DataType::Float32)?;
                for (cell, value) in cells.iter().zip(floats.as_primitive::<Float32Type>()) {
                    values[cell * chosen.len() + index] = value.unwrap_or(f32::NAN);
                }
            }
        }
        Ok(Self {
            values: Tensor::f_from_slice(&values)?
                .f_view([keys.len(), days, chosen.len()].map(|len| len as i64))?,
            columns: chosen.into_iter().map(|at| schema.field(at).name().clone()).collect(),
            keys,
            first_day,
        })
    }

    /// Returns the indices in [`columns`](Self::columns) of a name, a pattern, or several separated by
    /// commas. Case does not count.
    pub fn find(&self, columns: &str) -> Result<Vec<usize>> {
        let fields = self.columns.iter().map(|name| Field::new(name.to_lowercase(), DataType::Float32, true));
        columns::select(&Schema::new(fields.collect::<Vec<_>>()), &columns.to_lowercase())
    }
}

/// Returns a column's distinct values in ascending order, and each row's index among them.
fn distinct(table: &Samples, column: &str) -> Result<(ArrayRef, Vec<usize>)> {
    let groups = table.groups(column)?;
    let rows: HashMap<_, _> = groups.iter().zip(0_u64..).collect();
    let keys =
        sort(&take(table.column(column)?, &UInt64Array::from_iter_values(rows.into_values()), None)?, None)?;
    let keys = if keys.data_type().is_floating() { cast_strictly(&keys, &DataType::Int64)? } else { keys };
    let sorted = RecordBatch::try_from_iter([(column, keys.clone())])?;
    let indices: HashMap<_, _> =
        table.slice(0, keys.len()).replace_records(sorted)?.groups(column)?.into_iter().zip(0..).collect();
    Ok((keys, groups.iter().map(|group| indices[group]).collect()))
}

fn days(table: &Samples, column: &str) -> Result<Vec<i32>> {
    let dates = table.column(column)?;
    let unfit = |cause| {
        Error::data(format!("column {column:?} does not hold dates ({cause}); write them as 2024-01-31"))
    };
    if dates.data_type().is_numeric() {
        return Err(unfit(Error::data(format!("it is {}", dates.data_type()))));
    }
    let seconds = cast_strictly(dates, &DataType::Timestamp(TimeUnit::Second, None)).map_err(unfit)?;
    let day = |(row, seconds): (usize, Option<i64>)| match seconds
        .map(|seconds| (i32::try_from(seconds / DAY_SECONDS), seconds % DAY_SECONDS))
    {
        Some((Ok(day), 0)) => Ok(day),
        // Midnight in another zone may lie in the day before.
        Some(_) => Err(table
            .error(row, format!("column {column:?} has a time of day or a time zone; write plain dates"))),
        None => Err(table.error(row, format!("column {column:?} {NULL}"))),
    };
    seconds.as_primitive::<TimestampSecondType>().iter().enumerate().map(day).collect()
}
