//! One array of a store, with the names of its dimensions, as Arrow values.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, StringArray, new_empty_array};
use arrow::datatypes::{DataType, TimeUnit};
use zarrs::array::data_type::NumpyDateTime64DataType;
use zarrs::array::{Array, ArrayBytes, ArrayMetadata, ArraySubset};
use zarrs::metadata_ext::data_type::NumpyTimeUnit;
use zarrs::plugin::ExtensionName;

use super::conventions::Conventions;
use super::store::Store;
use crate::formats::common::Cell;
use crate::{Error, Result};

pub(super) struct Variable {
    pub(super) name: String,
    /// The name of each dimension, if all have one.
    pub(super) dimensions: Option<Vec<String>>,
    array: Array<Store>,
    /// The type of the stored values and how to decode them, or else why that cannot be done.
    encoding: Result<(DataType, Conventions)>,
}

fn stored_type(array: &Array<Store>) -> Result<DataType> {
    let name = array.data_type().name_v3().unwrap_or_default();
    let time = array
        .data_type()
        .downcast_ref::<NumpyDateTime64DataType>()
        .filter(|time| time.scale_factor.get() == 1);
    Ok(match (&*name, time.map(|time| time.unit)) {
        ("bool", _) => DataType::Boolean,
        ("int8", _) => DataType::Int8,
        ("int16", _) => DataType::Int16,
        ("int32", _) => DataType::Int32,
        ("int64", _) => DataType::Int64,
        ("uint8", _) => DataType::UInt8,
        ("uint16", _) => DataType::UInt16,
        ("uint32", _) => DataType::UInt32,
        ("uint64", _) => DataType::UInt64,
        ("float16", _) => DataType::Float16,
        ("float32", _) => DataType::Float32,
        ("float64", _) => DataType::Float64,
        ("string" | "fixed_length_utf32", _) => DataType::Utf8,
        ("bytes" | "variable_length_bytes", _) => DataType::Binary,
        (_, Some(NumpyTimeUnit::Day)) => DataType::Date32,
        (_, Some(NumpyTimeUnit::Second)) => DataType::Timestamp(TimeUnit::Second, None),
        (_, Some(NumpyTimeUnit::Millisecond)) => DataType::Timestamp(TimeUnit::Millisecond, None),
        (_, Some(NumpyTimeUnit::Microsecond)) => DataType::Timestamp(TimeUnit::Microsecond, None),
        (_, Some(NumpyTimeUnit::Nanosecond)) => DataType::Timestamp(TimeUnit::Nanosecond, None),
        _ => return Err(Error::data(format!("has the type {name:?}, which cannot be read; leave it out"))),
    })
}

impl Variable {
    pub(super) fn open(store: &Arc<Store>, path: &str, name: &str) -> Result<Self> {
        let array = Array::open(store.clone(), &format!("/{path}"))
            .map_err(|cause| store.explain(format!("{name:?}: {cause}")))?;
        let of_xarray = array.attributes().get("_ARRAY_DIMENSIONS");
        let dimensions = match of_xarray {
            Some(names) => serde_json::from_value::<Vec<String>>(names.clone()).ok(),
            None => array.dimension_names().clone().and_then(|names| names.into_iter().collect()),
        };
        let fill_value = match array.metadata() {
            ArrayMetadata::V2(metadata) if of_xarray.is_some() => {
                serde_json::to_value(&metadata.fill_value).ok()
            }
            _ => None,
        };
        let encoding = stored_type(&array).and_then(|stored| match stored.is_numeric() {
            true => Ok((
                stored,
                Conventions::new(array.attributes(), fill_value.and_then(|value| value.as_f64()))?,
            )),
            false => Ok((stored, Conventions::default())),
        });
        let dimensions = dimensions.filter(|names| names.len() == array.dimensionality());
        Ok(Self { name: name.to_owned(), dimensions, array, encoding })
    }

    pub(super) fn shape(&self) -> &[u64] {
        self.array.shape()
    }

    /// Returns the length of its first chunk along a dimension.
    pub(super) fn chunk_len(&self, dimension: usize) -> u64 {
        self.array.chunk_shape(&vec![0; self.shape().len()]).map_or(1, |shape| shape[dimension].get())
    }

    /// Returns the type of a decoded value.
    pub(super) fn data_type(&self) -> Result<DataType> {
        let (stored, conventions) = self
            .encoding
            .as_ref()
            .map_err(|error| error.clone().within(format!("the array {:?}", self.name)))?;
        Ok(conventions.apply(new_empty_array(stored))?.data_type().clone())
    }

    /// Returns the values within `ranges`, in C order.
    pub(super) fn read(&self, ranges: &[Range<u64>]) -> Result<ArrayRef> {
        let (stored, conventions) = self.encoding.as_ref().map_err(Error::clone)?;
        let subset = ArraySubset::new_with_ranges(ranges);
        let failed =
            |cause: &dyn std::fmt::Display| self.array.storage().explain(format!("{:?}: {cause}", self.name));
        conventions.apply(match self.array.data_type().fixed_size() {
            Some(element_bytes) => {
                let bytes: ArrayBytes =
                    self.array.retrieve_array_subset(&subset).map_err(|cause| failed(&cause))?;
                let bytes = bytes.into_fixed().map_err(|cause| failed(&cause))?.into_owned();
                let big_endian = cfg!(target_endian = "big");
                Cell { element: stored.clone(), element_bytes, big_endian, shape: Vec::new() }
                    .decode(bytes.into())?
            }
            None if *stored == DataType::Utf8 => {
                let texts: Vec<String> =
                    self.array.retrieve_array_subset(&subset).map_err(|cause| failed(&cause))?;
                Arc::new(StringArray::from(texts))
            }
            None => {
                let values: Vec<Vec<u8>> =
                    self.array.retrieve_array_subset(&subset).map_err(|cause| failed(&cause))?;
                Arc::new(BinaryArray::from_iter_values(values))
            }
        })
    }
}
