//! Applies what a source says about its columns' nulls, widths and classes to each block.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, Scalar, StringArray, UInt32Array,
};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_null, take};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};
use epochflow_io::columns::{Finder, NameSet};
use epochflow_io::nesting::{items, nan_to_null, rows_with_nulls, widths};
use epochflow_io::schema::{cast_strictly, item_type, with_item_type};

use crate::data::arrays::{
    NULL, RejectedRows, cast_numbers, checked_size, not_classes, vectors, wrong_width,
};
use crate::data::source::{Constraint, Nulls, Source};
use crate::{Error, Result};

/// The rule for one column.
#[derive(Clone, Default)]
pub(super) struct Rule {
    /// The value that replaces a null, in the type at the bottom of the column's lists.
    filler: Option<ArrayRef>,
    skips: bool,
    refuses: bool,
    /// Whether a NaN counts as a null, as it does in a text file. That holds where there is a rule for nulls.
    covers_nan: bool,
    width: Option<usize>,
    classes: Option<usize>,
}

/// Returns the rule for each of `fields`, and changes their types where NaN needs that.
pub(super) fn resolve(source: &Source, fields: &mut [Field]) -> Result<Vec<Rule>> {
    let schema = Schema::new(fields.to_vec());
    let mut rules = vec![Rule::default(); fields.len()];
    let finder = Finder::new(&schema);
    for (wanted, constraint) in &source.constraints {
        let is_missing = |part: &&str| finder.select(part.trim()).is_err();
        let is_known = || wanted.split(',').filter(is_missing).all(|part| is_trained(source, part));
        let may_lack = source.may_lack_columns && (!matches!(constraint, Constraint::Nulls(_)) || is_known());
        let chosen = match (finder.select_present(wanted, may_lack), constraint) {
            (Ok(chosen), _) => chosen,
            // An expectation of a column that is not read has nothing to check.
            (Err(_), Constraint::Width(_) | Constraint::Classes(_)) => continue,
            (Err(error), _) => return Err(error.within("--nulls")),
        };
        for &at in &chosen {
            rules[at].add(constraint, &mut fields[at], chosen.len() == 1)?;
            if let Constraint::Nulls(nulls) = constraint {
                rules[at].covers_nan = *nulls != Nulls::Nan && !source.as_first_release();
            }
        }
    }
    Ok(rules)
}

/// Returns whether `wanted` may name a column of training, such as a label, which data to predict for lacks.
fn is_trained(source: &Source, wanted: &str) -> bool {
    let names = NameSet::new(&[wanted.to_owned()]);
    match (&source.training_schema.columns[..], &source.columns) {
        ([], None) => true,
        ([], Some(read)) => {
            NameSet::new(read).contains(wanted.trim())
                || read.iter().flat_map(|one| one.split(',')).any(|one| names.contains(one.trim()))
        }
        (trained, _) => trained.iter().any(|name| names.contains(name)),
    }
}

fn filler(nulls: &Nulls, field: &mut Field) -> Option<ArrayRef> {
    let text = if let Nulls::Fill(text) = nulls { &text[..] } else { "NaN" };
    let item = item_type(field.data_type());
    let is_number = item.is_numeric() || matches!(item, DataType::Boolean | DataType::Null);
    let parsed = |to: &DataType| cast_strictly(&StringArray::from(vec![text]), to).ok();
    let may_fit = *item != DataType::Null && (is_number || *nulls != Nulls::Nan);
    let exact = if may_fit { parsed(item) } else { None };
    let filler = exact
        .or_else(|| is_number.then(|| parsed(&DataType::Float64))?)
        .or_else(|| (*item == DataType::Null).then(|| parsed(&DataType::Utf8))?)?;
    field.set_data_type(with_item_type(field.data_type(), filler.data_type().clone()));
    Some(filler)
}

impl Rule {
    /// Adds a constraint on `field`. `is_alone` says that the constraint names no other column.
    fn add(&mut self, constraint: &Constraint, field: &mut Field, is_alone: bool) -> Result<()> {
        match constraint {
            Constraint::Width(width) => {
                self.refuses = true;
                self.width = is_alone.then_some(checked_size("a width", *width)?);
            }
            Constraint::Classes(count) => {
                self.refuses = true;
                self.width = Some(1);
                self.classes = Some(checked_size("a count of classes", *count)?);
            }
            Constraint::Nulls(Nulls::Error) => {
                self.refuses = true;
                self.skips = false;
                self.filler = None;
            }
            Constraint::Nulls(Nulls::Skip) => {
                self.skips = true;
                self.filler = None;
            }
            Constraint::Nulls(nulls) => match filler(nulls, field) {
                Some(filler) => {
                    self.skips = false;
                    self.filler = Some(filler);
                }
                // A pattern is for the columns that can take the value.
                None if !is_alone => {}
                None => {
                    return Err(Error::settings(format!(
                        "column {:?} is {}, and cannot take {nulls:?}; choose another rule in --nulls",
                        field.name(),
                        field.data_type()
                    )));
                }
            },
        }
        Ok(())
    }

    pub(super) fn skips(&self) -> bool {
        self.skips
    }

    pub(super) fn apply(
        &self,
        name: &str,
        mut array: ArrayRef,
        rejected: &mut RejectedRows,
    ) -> Result<ArrayRef> {
        if self.covers_nan {
            array = nan_to_null(&array)?;
        }
        if let Some(filler) = &self.filler
            && !rows_with_nulls(&array).is_empty()
        {
            array = fill(&array, filler, self.width)?;
        }
        let nulls = if self.skips || self.refuses { rows_with_nulls(&array) } else { Vec::new() };
        if self.skips {
            rejected.skipped.extend(nulls.iter().filter(|row| !rejected.bad.contains_key(row)));
        }
        let mut refuse = |row: usize, problem: &str| {
            if !rejected.skipped.contains(&row) {
                rejected.bad.entry(row).or_insert_with(|| format!("column {name:?} {problem}"));
            }
        };
        nulls.into_iter().for_each(|row| refuse(row, NULL));

        if let Some(width) = self.width {
            check_widths(&array, width, &mut refuse);
        }
        if let Some(count) = self.classes {
            check_classes(name, &array, count, &mut refuse)?;
        }
        Ok(array)
    }
}

/// Whether a row's values can be counted as they are. Binary values may be images, whose width shows only
/// when they are decoded.
fn is_plain(array: &ArrayRef) -> bool {
    !matches!(array.data_type(), DataType::Binary | DataType::FixedSizeBinary(_) | DataType::Struct(_))
}

fn check_widths(array: &ArrayRef, width: usize, mut refuse: impl FnMut(usize, &str)) {
    let found = vectors::widths(array)
        .or_else(|| is_plain(array).then(|| widths(array).into_iter().map(Ok).collect()));
    for (row, found) in found.into_iter().flatten().enumerate() {
        match found {
            Ok(found) if found == width => {}
            Ok(found) => refuse(row, &wrong_width(found, width)),
            Err(problem) => refuse(row, &problem),
        }
    }
}

fn check_classes(
    name: &str,
    array: &ArrayRef,
    count: usize,
    mut refuse: impl FnMut(usize, &str),
) -> Result<()> {
    if !is_plain(array) || *item_type(array.data_type()) == DataType::Null {
        return Ok(());
    }
    let (values, lengths) = items(array).unwrap_or_else(|| (array.clone(), vec![1; array.len()]));
    if values.data_type().is_nested() {
        return Ok(());
    }
    let rows: Vec<_> =
        lengths.iter().enumerate().flat_map(|(row, &length)| std::iter::repeat_n(row, length)).collect();
    let values = cast_numbers(name, &values, &DataType::Float64)?;
    for (index, problem) in not_classes(values.as_primitive::<Float64Type>().values(), count) {
        refuse(rows[index], &problem);
    }
    Ok(())
}

/// Replaces the nulls by `filler`. A list that is null as a whole is filled only if its length is known.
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
    match whole {
        Some(whole) if filled.null_count() > 0 => Ok(zip(&is_null(&filled)?, &Scalar::new(whole), &filled)?),
        _ => Ok(filled),
    }
}
