//! Finds one type for a column that files store in different types, and converts to it without loss.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, FieldRef, Fields, Schema};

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
        (Timestamp(unit, zone), Timestamp(other, other_zone)) if zone.is_some() == other_zone.is_some() => {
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
        // Objects may leave out a key that has no value, but two that have no key in common are not of one kind.
        (Struct(fields), Struct(others))
            if fields.is_empty() || fields.iter().any(|one| others.find(one.name()).is_some()) =>
        {
            let widened = fields.iter().map(|one| match others.find(one.name()) {
                Some((_, other)) => {
                    Some(Field::new(one.name(), widen(one.data_type(), other.data_type())?, true).into())
                }
                None => Some(one.clone()),
            });
            let added = others.iter().filter(|other| fields.find(other.name()).is_none()).cloned().map(Some);
            widened.chain(added).collect::<Option<Fields>>().map(Struct)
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
    match (array.data_type(), to) {
        (Struct(_), Struct(fields)) => {
            let object = array.as_struct();
            let column = |field: &FieldRef| match object.column_by_name(field.name()) {
                Some(values) => convert(values, field.data_type()),
                None => Ok(new_null_array(field.data_type(), array.len())),
            };
            let columns = fields.iter().map(column).collect::<Result<_>>()?;
            return Ok(Arc::new(StructArray::try_new_with_length(
                fields.clone(),
                columns,
                array.logical_nulls(),
                array.len(),
            )?));
        }
        (List(own) | LargeList(own) | FixedSizeList(own, _), List(item))
            if matches!(item_type(to), Struct(_)) =>
        {
            let (_, offsets, values, nulls) =
                cast_strictly(array, &List(own.clone()))?.as_list::<i32>().clone().into_parts();
            return Ok(Arc::new(ListArray::try_new(
                item.clone(),
                offsets,
                convert(&values, item.data_type())?,
                nulls,
            )?));
        }
        _ => {}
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

/// Returns the name of an extension type in `field` whose stored values are not what it means, or might not be.
pub fn misleading_extension(field: &Field) -> Option<String> {
    const AS_STORED: [&str; 9] = [
        "arrow.bool8",
        "arrow.json",
        "arrow.uuid",
        "arrow.fixed_shape_tensor",
        "arrow.variable_shape_tensor",
        "pandas.interval",
        "datasets.features.features.Array",
        "ray.data.arrow_tensor",
        "ray.data.arrow_variable_shaped_tensor",
    ];
    let metadata =
        field.extension_type_metadata().and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
    let order = metadata.as_ref().and_then(|metadata| metadata["permutation"].as_array());
    match (field.extension_type_name(), field.data_type()) {
        (Some(name), _)
            if order.is_some_and(|order| order.iter().zip(0..).any(|(axis, at): (_, u64)| *axis != at)) =>
        {
            Some(format!("{name} with permuted dimensions"))
        }
        (Some(name), _) if !AS_STORED.iter().any(|known| name.starts_with(known)) => Some(name.to_owned()),
        (_, List(item) | LargeList(item) | FixedSizeList(item, _)) => misleading_extension(item),
        (_, Struct(fields)) => fields.iter().find_map(|field| misleading_extension(field)),
        _ => None,
    }
}

/// The key of a schema's metadata under which Hugging Face's `datasets` describes the columns.
pub(crate) const HUGGING_FACE: &str = "huggingface";

/// Returns the names of the classes of each column that is a `ClassLabel`, or a list of them.
pub fn class_names(schema: &Schema) -> BTreeMap<String, Vec<String>> {
    let metadata = schema.metadata().get(HUGGING_FACE).and_then(|text| serde_json::from_str(text).ok());
    let metadata: serde_json::Value = metadata.unwrap_or_default();
    let names = |(column, feature): (&String, &serde_json::Value)| {
        let feature =
            [feature, &feature["feature"]].into_iter().find(|feature| feature["_type"] == "ClassLabel")?;
        Some((column.clone(), serde_json::from_value(feature["names"].clone()).ok()?))
    };
    metadata["info"]["features"].as_object().into_iter().flatten().filter_map(names).collect()
}
