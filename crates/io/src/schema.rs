//! Finds one type for a column that files store in different types, and converts to it without loss.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, Fields};

use crate::nesting::items;
use crate::{Error, Result};

/// Strips a type of what writers differ in: nullability, metadata, inner names, offset width and dictionary
/// encoding.
pub fn canonical(stored: &DataType) -> DataType {
    match stored {
        Dictionary(_, values) => canonical(values),
        List(item) | LargeList(item) => DataType::new_list(canonical(item.data_type()), true),
        FixedSizeList(item, width) => {
            DataType::new_fixed_size_list(canonical(item.data_type()), *width, true)
        }
        Struct(fields) => Struct(
            fields.iter().map(|field| Field::new(field.name(), canonical(field.data_type()), true)).collect(),
        ),
        LargeUtf8 | Utf8View => Utf8,
        LargeBinary | BinaryView => Binary,
        other => other.clone(),
    }
}

/// Returns the types of the child arrays of an array of this type, in order.
pub fn children(data_type: &DataType) -> Vec<&DataType> {
    match data_type {
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item)
        | Map(item, _) => vec![item.data_type()],
        Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        RunEndEncoded(ends, values) => vec![ends.data_type(), values.data_type()],
        _ => Vec::new(),
    }
}

pub fn depth(data_type: &DataType) -> usize {
    children(data_type).into_iter().map(|child| 1 + depth(child)).max().unwrap_or(0)
}

pub fn leaves(data_type: &DataType) -> u64 {
    children(data_type).into_iter().map(leaves).sum::<u64>().max(1)
}

/// Estimates the memory of one value.
pub fn usual_bytes(data_type: &DataType) -> u64 {
    match data_type {
        FixedSizeList(item, width) => *width as u64 * usual_bytes(item.data_type()),
        other => other.primitive_width().map_or(64, |width| width as u64),
    }
}

/// Returns the type at the bottom of any lists.
pub fn item_type(data_type: &DataType) -> &DataType {
    match data_type {
        List(item) | FixedSizeList(item, _) => item_type(item.data_type()),
        other => other,
    }
}

pub fn with_item_type(data_type: &DataType, new: DataType) -> DataType {
    match data_type {
        List(item) => DataType::new_list(with_item_type(item.data_type(), new), true),
        FixedSizeList(item, width) => {
            DataType::new_fixed_size_list(with_item_type(item.data_type(), new), *width, true)
        }
        _ => new,
    }
}

/// Returns the narrowest type that holds the values of two canonical types. Where none holds all 64-bit
/// integers, [`convert`] checks each value.
pub fn widen(left: &DataType, right: &DataType) -> Option<DataType> {
    widen_in_order(left, right).or_else(|| widen_in_order(right, left))
}

/// Knows each pair of types in only one of its two orders.
fn widen_in_order(left: &DataType, right: &DataType) -> Option<DataType> {
    let bytes = |one: &DataType| one.primitive_width().unwrap_or(0);
    match (left, right) {
        _ if left == right => Some(left.clone()),
        (Null, other) => Some(other.clone()),
        (Boolean, other) if other.is_integer() || other.is_floating() => Some(other.clone()),
        _ if left.is_integer() && right.is_floating() => {
            Some(if bytes(left) <= 2 && bytes(right) <= 4 { Float32 } else { Float64 })
        }
        _ if left.is_unsigned_integer() && right.is_signed_integer() => [Int16, Int32, Int64]
            .into_iter()
            .find(|one| bytes(one) >= bytes(right).max(2 * bytes(left)).min(8)),
        _ if [DataType::is_signed_integer, DataType::is_unsigned_integer, DataType::is_floating]
            .iter()
            .any(|is| is(left) && is(right)) =>
        {
            (bytes(left) < bytes(right)).then(|| right.clone())
        }
        (Decimal128(digits, scale), Decimal128(other_digits, other_scale)) => {
            let whole = (i16::from(*digits) - i16::from(*scale))
                .max(i16::from(*other_digits) - i16::from(*other_scale));
            let scale = *scale.max(other_scale);
            Some(Decimal128(
                u8::try_from(whole + i16::from(scale)).ok().filter(|digits| *digits <= 38)?,
                scale,
            ))
        }
        (Utf8 | FixedSizeBinary(_), Binary | FixedSizeBinary(_)) => Some(Binary),
        (Date32, Timestamp(_, None)) => Some(right.clone()),
        (Timestamp(unit, zone), Timestamp(other, other_zone)) if zone == other_zone => {
            Some(Timestamp(*unit.max(other), zone.clone()))
        }
        (FixedSizeList(item, width), FixedSizeList(other, other_width)) if width == other_width => {
            Some(DataType::new_fixed_size_list(widen(item.data_type(), other.data_type())?, *width, true))
        }
        (List(item) | FixedSizeList(item, _), List(other) | FixedSizeList(other, _)) => {
            let items = (item.data_type(), other.data_type());
            (depth(items.0) == depth(items.1) || [items.0, items.1].contains(&&Null))
                .then(|| Some(DataType::new_list(widen(items.0, items.1)?, true)))?
        }
        // One TFRecord file may happen to have one value in each row.
        (single, List(item)) if !single.is_nested() && !item.data_type().is_nested() => {
            Some(DataType::new_list(widen(single, item.data_type())?, true))
        }
        (Struct(fields), Struct(others))
            if fields.iter().map(|field| field.name()).eq(others.iter().map(|field| field.name())) =>
        {
            let widened = fields.iter().zip(others).map(|(one, other)| {
                Some(Field::new(one.name(), widen(one.data_type(), other.data_type())?, true))
            });
            widened.collect::<Option<Fields>>().map(Struct)
        }
        _ => None,
    }
}

pub fn cast_strictly(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

pub fn convert(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if array.data_type() == to {
        return Ok(array.clone());
    }
    if let List(item) = to
        && !array.data_type().is_nested()
        && *array.data_type() != Null
    {
        let offsets = OffsetBuffer::from_repeated_length(1, array.len());
        let values = convert(array, item.data_type())?;
        return Ok(Arc::new(ListArray::try_new(item.clone(), offsets, values, array.logical_nulls())?));
    }
    let converted = cast_strictly(array, to)?;
    check_exact(array, &converted)?;
    Ok(converted)
}

fn check_exact(before: &ArrayRef, after: &ArrayRef) -> Result<()> {
    if let Some((before, after)) = before.as_struct_opt().zip(after.as_struct_opt()) {
        return before
            .columns()
            .iter()
            .zip(after.columns())
            .try_for_each(|(before, after)| check_exact(before, after));
    } else if let (Some((inner, _)), List(item) | FixedSizeList(item, _)) = (items(before), after.data_type())
    {
        let may_round = matches!(item_type(inner.data_type()), Int64 | UInt64 | Struct(_))
            && item_type(inner.data_type()) != item_type(item.data_type());
        return if may_round { convert(&inner, item.data_type()).map(drop) } else { Ok(()) };
    }
    let is_rounded = matches!((before.data_type(), after.data_type()), (Int64 | UInt64, Float64))
        && !cast_strictly(after, before.data_type()).is_ok_and(|back| &back == before);
    if is_rounded {
        return Err(Error::data("it has whole numbers that a float would round"));
    }
    Ok(())
}
