//! What a source says about its columns' nulls, widths and classes, applied to each block.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, Scalar, StringArray, UInt32Array,
};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_null, take};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};

use super::nesting::{items, rows_with_nulls, widths};
use super::reader::Flaws;
use super::schema::{cast_strictly, item_type, with_item_type};
use super::tensors::{NULL, convert, not_classes, size, wrong_width};
use super::{Source, columns, vectors};
use crate::{Error, Result};

/// What a null becomes, in a column or in its lists.
///
/// With no rule, a null reaches the stages as it is, and is an error once a tensor is made of it.
/// It also parses from `error`, `skip`, `nan` or a value to fill with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Nulls {
    /// Its row is a [bad row](Source::skip_bad_rows).
    Error,
    /// Its row is left out, however many there are. The audit counts those as dropped.
    Skip,
    /// NaN. A column of whole numbers becomes one of floats.
    Nan,
    /// A value in the column's type. Make it with [`fill`](Self::fill).
    #[non_exhaustive]
    Fill(String),
}

impl Nulls {
    /// A number or a word to fill with.
    pub fn fill(value: impl Display) -> Self {
        Self::Fill(value.to_string())
    }
}

impl FromStr for Nulls {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match &text.to_lowercase()[..] {
            "error" => Self::Error,
            "skip" => Self::Skip,
            "nan" => Self::Nan,
            _ => Self::fill(text.strip_prefix("fill:").unwrap_or(text)),
        })
    }
}

#[derive(Clone, Debug)]
pub(super) enum Demand {
    Nulls(Nulls),
    Width(i64),
    Classes(i64),
}

/// One column's.
#[derive(Clone, Default)]
pub(super) struct Rule {
    /// One value, of the type at the bottom of the column's lists.
    filler: Option<ArrayRef>,
    skips: bool,
    refuses: bool,
    width: Option<usize>,
    classes: Option<usize>,
}

/// The rule of each of `fields`, whose types change where NaN needs that.
pub(super) fn resolve(source: &Source, fields: &mut [Field]) -> Result<Vec<Rule>> {
    let (schema, mut rules) = (Schema::new(fields.to_vec()), vec![Rule::default(); fields.len()]);
    for (wanted, demand) in &source.demands {
        let chosen = match (columns::select_present(&schema, wanted, source.may_lack_columns), demand) {
            (Ok(chosen), _) => chosen,
            // An expectation of a column that is not read has nothing to check.
            (Err(_), Demand::Width(_) | Demand::Classes(_)) => continue,
            (Err(error), _) => return Err(error.within("--nulls")),
        };
        for &at in &chosen {
            let (rule, field) = (&mut rules[at], &mut fields[at]);
            match demand {
                Demand::Width(width) => {
                    let width = size("a width", *width)?;
                    (rule.refuses, rule.width) = (true, Some(width).filter(|_| chosen.len() == 1))
                }
                Demand::Classes(count) => {
                    let count = size("a count of classes", *count)?;
                    (rule.refuses, rule.width, rule.classes) = (true, Some(1), Some(count))
                }
                Demand::Nulls(Nulls::Error) => (rule.refuses, rule.skips, rule.filler) = (true, false, None),
                Demand::Nulls(Nulls::Skip) => (rule.skips, rule.filler) = (true, None),
                Demand::Nulls(nulls) => match filler(nulls, field) {
                    Some(filler) => (rule.skips, rule.filler) = (false, Some(filler)),
                    // A pattern is for the columns that can take the value.
                    None if chosen.len() > 1 => {}
                    None => {
                        let (name, data_type) = (field.name(), field.data_type());
                        return Err(Error::settings(format!(
                            "column {name:?} is {data_type}, and cannot take {nulls:?}; choose another rule in --nulls"
                        )));
                    }
                },
            }
        }
    }
    Ok(rules)
}

fn filler(nulls: &Nulls, field: &mut Field) -> Option<ArrayRef> {
    let (text, item) =
        (if let Nulls::Fill(text) = nulls { &text[..] } else { "NaN" }, item_type(field.data_type()));
    let is_number = item.is_numeric() || matches!(item, DataType::Boolean | DataType::Null);
    let parsed = |to: &DataType| cast_strictly(&StringArray::from(vec![text]), to).ok();
    let exact = (is_number || *nulls != Nulls::Nan)
        .then(|| parsed(item))
        .flatten()
        .filter(|_| *item != DataType::Null);
    let filler = exact
        .or_else(|| is_number.then(|| parsed(&DataType::Float64))?)
        .or_else(|| (*item == DataType::Null).then(|| parsed(&DataType::Utf8))?)?;
    field.set_data_type(with_item_type(field.data_type(), filler.data_type().clone()));
    Some(filler)
}

impl Rule {
    pub(super) fn skips(&self) -> bool {
        self.skips
    }

    pub(super) fn apply(&self, name: &str, mut array: ArrayRef, flaws: &mut Flaws) -> Result<ArrayRef> {
        if let Some(filler) = self.filler.as_ref().filter(|_| !rows_with_nulls(&array).is_empty()) {
            array = fill(&array, filler, self.width)?;
        }
        let nulls = if self.skips || self.refuses { rows_with_nulls(&array) } else { Vec::new() };
        if self.skips {
            flaws.skipped.extend(nulls.iter().filter(|row| !flaws.bad.contains_key(row)));
        }
        let mut refuse = |row: usize, problem: &str| {
            if !flaws.skipped.contains(&row) {
                flaws.bad.entry(row).or_insert_with(|| format!("column {name:?} {problem}"));
            }
        };
        nulls.into_iter().for_each(|row| refuse(row, NULL));

        // Other binary values may be images, whose width shows when they are decoded.
        let is_plain = !matches!(
            array.data_type(),
            DataType::Binary | DataType::FixedSizeBinary(_) | DataType::Struct(_)
        );
        let found = self.width.and_then(|_| {
            vectors::widths(&array).or_else(|| is_plain.then(|| widths(&array).into_iter().map(Ok).collect()))
        });
        for ((row, found), width) in
            found.into_iter().flatten().enumerate().zip(self.width.into_iter().cycle())
        {
            match found {
                Ok(found) if found == width => {}
                Ok(found) => refuse(row, &wrong_width(found, width)),
                Err(problem) => refuse(row, &problem),
            }
        }
        if let Some(count) =
            self.classes.filter(|_| is_plain && *item_type(array.data_type()) != DataType::Null)
        {
            let (values, lengths) = items(&array).unwrap_or_else(|| (array.clone(), vec![1; array.len()]));
            if !values.data_type().is_nested() {
                let rows: Vec<_> = lengths
                    .iter()
                    .enumerate()
                    .flat_map(|(row, &length)| std::iter::repeat_n(row, length))
                    .collect();
                let values = convert(name, &values, &DataType::Float64)?;
                not_classes(values.as_primitive::<Float64Type>().values(), count)
                    .for_each(|(place, problem)| refuse(rows[place], &problem));
            }
        }
        Ok(array)
    }
}

/// A list that is null as a whole is filled only if its length is known.
fn fill(array: &ArrayRef, filler: &ArrayRef, width: Option<usize>) -> Result<ArrayRef> {
    let repeated = |len: usize| take(filler, &UInt32Array::from(vec![0; len]), None);
    let (filled, whole): (ArrayRef, Option<ArrayRef>) = match array.data_type() {
        DataType::List(item) => {
            let (_, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            let whole = width.filter(|_| !item.data_type().is_nested()).map(|width| {
                let offsets = arrow::buffer::OffsetBuffer::from_lengths([width]);
                Ok::<ArrayRef, Error>(Arc::new(ListArray::try_new(
                    item.clone(),
                    offsets,
                    repeated(width)?,
                    None,
                )?))
            });
            (
                Arc::new(ListArray::try_new(item.clone(), offsets, fill(&values, filler, None)?, nulls)?),
                whole.transpose()?,
            )
        }
        DataType::FixedSizeList(item, len) => {
            let (.., values, nulls) = array.as_fixed_size_list().clone().into_parts();
            let blank = fill(&arrow::array::new_null_array(item.data_type(), *len as usize), filler, None)?;
            let whole = FixedSizeListArray::try_new(item.clone(), *len, blank, None)?;
            (
                Arc::new(FixedSizeListArray::try_new(
                    item.clone(),
                    *len,
                    fill(&values, filler, None)?,
                    nulls,
                )?),
                Some(Arc::new(whole)),
            )
        }
        _ => (array.clone(), Some(filler.clone())),
    };
    match whole.filter(|_| filled.null_count() > 0) {
        Some(whole) => Ok(zip(&is_null(&filled)?, &Scalar::new(whole), &filled)?),
        None => Ok(filled),
    }
}
