//! A store's arrays as one table.
//!
//! The rows run along the arrays' first dimension. If xarray has written the store, they also run along each other
//! dimension that has coordinates, as in `to_dataframe`. Any further ones are lists.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};

use super::store::Store;
use super::variable::Variable;
use crate::columns::NameSet;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::limits::{DECODED_BYTES, NESTING};
use crate::listing::FileGroup;
use crate::nesting::nest;
use crate::options::ReadOptions;
use crate::schema::usual_bytes;
use crate::{Error, Result};

/// A row group has whole chunks, of at least this size together. It shapes the sample order, so it must not change.
const GROUP_BYTES: u64 = 2 << 20;

pub(crate) struct ZarrTable {
    columns: Vec<Column>,
    schema: SchemaRef,
    /// The length of each dimension that the rows run along.
    extents: Vec<u64>,
    /// The length of a row group along the first of those.
    group_len: u64,
    fingerprint: u64,
}

struct Column {
    variable: Variable,
    /// Which of the rows' dimensions each of its own is, if any.
    axes: Vec<Option<usize>>,
}

impl Column {
    fn cell_shape(&self) -> Vec<i64> {
        self.axes
            .iter()
            .zip(self.variable.shape())
            .filter(|(axis, _)| axis.is_none())
            .map(|(_, &len)| len as i64)
            .collect()
    }

    fn data_type(&self) -> Result<DataType> {
        let shape = self.cell_shape();
        let values = shape.iter().try_fold(1_u64, |all, &len| all.checked_mul(len as u64));
        if shape.len() > NESTING || !values.is_some_and(|values| (1..DECODED_BYTES).contains(&values)) {
            return Err(Error::data(format!(
                "a row of {:?} would have the shape {shape:?}; leave it out",
                self.variable.name
            )));
        }
        Ok(shape.iter().rev().fold(self.variable.data_type()?, |item, &len| {
            DataType::new_fixed_size_list(item, len as i32, true)
        }))
    }

    /// Reads the rows of a table whose dimensions have these `extents`.
    fn read(&self, rows: Range<u64>, extents: &[u64]) -> Result<ArrayRef> {
        let inner: u64 = extents[1..].iter().product();
        let outer = rows.start / inner..rows.end.div_ceil(inner);
        let shape = self.variable.shape();
        let ranges: Vec<_> = self
            .axes
            .iter()
            .zip(shape)
            .map(|(axis, &len)| if *axis == Some(0) { outer.clone() } else { 0..len })
            .collect();
        let values = self.variable.read(&ranges)?;
        if inner == 1 && self.axes[0] == Some(0) {
            return nest(values, &self.cell_shape());
        }
        let mut row_strides = vec![0; extents.len()];
        let mut cell = vec![0];
        let mut stride = 1;
        for (axis, range) in self.axes.iter().zip(&ranges).rev() {
            match axis {
                Some(axis) => row_strides[*axis] = stride,
                None => {
                    cell = range
                        .clone()
                        .flat_map(|at| cell.iter().map(move |offset| at * stride + offset))
                        .collect()
                }
            }
            stride *= range.end - range.start;
        }
        let start_of = |row: u64| {
            let (rest, start) = extents
                .iter()
                .zip(&row_strides)
                .skip(1)
                .rev()
                .fold((row, 0), |(rest, start), (len, stride)| (rest / len, start + rest % len * stride));
            start + (rest - outer.start) * row_strides[0]
        };
        let indices = rows.map(start_of).flat_map(|start| cell.iter().map(move |offset| start + offset));
        nest(take(&values, &UInt64Array::from_iter_values(indices), None)?, &self.cell_shape())
    }
}

/// Returns the names of the dimensions that the rows run along, or `None` if they have no names.
fn row_dimensions(all: &[Variable], is_wanted: impl Fn(&Variable) -> bool) -> Option<Vec<String>> {
    let is_coordinate_of = |one: &Variable, name: &String| {
        one.name.rsplit('/').next() == Some(name)
            && one.dimensions.as_deref() == Some(std::slice::from_ref(name))
    };
    let wanted = all.iter().filter(|one| is_wanted(one));
    let mut dimensions: Vec<_> = wanted.map(|one| one.dimensions.as_ref()).collect::<Option<_>>()?;
    dimensions.sort_by_key(|names| std::cmp::Reverse(names.len()));
    let mut rows = vec![dimensions.first()?.first()?.clone()];
    for name in dimensions.into_iter().flatten() {
        if !rows.contains(name) && all.iter().any(|one| is_coordinate_of(one, name)) {
            rows.push(name.clone());
        }
    }
    Some(rows)
}

impl ZarrTable {
    pub(crate) fn open(group: &FileGroup, options: &ReadOptions) -> Result<Self> {
        let store = Arc::new(Store::new(group));
        let own_name = group.first().name().trim_end_matches(".zarr");
        let wanted = options.columns.as_deref().map(NameSet::new);
        let mut variables = Vec::new();
        for path in store.arrays()? {
            let name = if path.is_empty() { own_name } else { path };
            match Variable::open(&store, path, name) {
                Ok(variable) => {
                    variables.extend(Some(variable).filter(|variable| !variable.shape().is_empty()))
                }
                Err(_) if wanted.as_ref().is_some_and(|wanted| !wanted.contains(name)) => {}
                Err(error) => return Err(error),
            }
        }
        let wanted = wanted.filter(|wanted| variables.iter().any(|one| wanted.contains(&one.name)));
        let is_wanted =
            |variable: &Variable| wanted.as_ref().is_none_or(|wanted| wanted.contains(&variable.name));
        let names = row_dimensions(&variables, is_wanted);

        let mut columns = Vec::new();
        let mut extents = vec![None::<(u64, String)>; names.as_ref().map_or(1, Vec::len)];
        for variable in variables.into_iter().filter(is_wanted) {
            let axes: Vec<_> = match names.as_ref().zip(variable.dimensions.as_ref()) {
                Some((rows, own)) => own.iter().map(|name| rows.iter().position(|row| row == name)).collect(),
                None => (0..variable.shape().len()).map(|at| (at == 0).then_some(0)).collect(),
            };
            for (axis, &len) in
                axes.iter().zip(variable.shape()).filter_map(|(axis, len)| Some(((*axis)?, len)))
            {
                let (known, first) = extents[axis].get_or_insert_with(|| (len, variable.name.clone()));
                if *known != len {
                    return Err(Error::data(format!(
                        "{first:?} has {known} rows but {:?} has {len}; read only columns that belong together",
                        variable.name
                    )));
                }
            }
            // One that runs along none of them has no value for a row.
            if axes.iter().any(Option::is_some) {
                columns.push(Column { variable, axes });
            }
        }
        let extents: Vec<_> = extents.into_iter().map(|extent| extent.map_or(1, |(len, _)| len)).collect();
        if columns.is_empty() || extents.iter().try_fold(1_u64, |all, &len| all.checked_mul(len)).is_none() {
            return Err(Error::data("is a Zarr store with no array that can be read; check the path"));
        }
        let fields =
            columns.iter().map(|column| Ok(Field::new(&column.variable.name, column.data_type()?, true)));
        let schema = Arc::new(Schema::new(fields.collect::<Result<Fields>>()?));
        let slice_bytes = schema
            .fields()
            .iter()
            .map(|field| usual_bytes(field.data_type()))
            .sum::<u64>()
            .saturating_mul(extents[1..].iter().product());
        let chunk_len = |column: &Column| {
            Some(column.variable.chunk_len(column.axes.iter().position(|axis| *axis == Some(0))?))
        };
        let largest = columns
            .iter()
            .zip(schema.fields())
            .max_by_key(|(column, field)| (column.axes.len(), usual_bytes(field.data_type())));
        let chunk = largest.and_then(|(column, _)| chunk_len(column)).unwrap_or(1);
        let group_len = GROUP_BYTES.div_ceil(slice_bytes.max(1)).next_multiple_of(chunk);
        if extents[0] / group_len > crate::limits::BLOCKS {
            return Err(Error::data(format!(
                "its {} rows take the data past the limit on blocks; check that it is not damaged",
                extents[0]
            )));
        }
        Ok(Self { columns, schema, extents, group_len, fingerprint: store.fingerprint()? })
    }

    fn rows_in_slice(&self) -> u64 {
        self.extents[1..].iter().product()
    }
}

impl Fragment for ZarrTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let row_bytes: u64 = columns.iter().map(|&at| usual_bytes(self.schema.field(at).data_type())).sum();
        let group = |start: u64| {
            let rows = self.group_len.min(self.extents[0] - start) * self.rows_in_slice();
            RowGroup { rows, bytes: rows.saturating_mul(row_bytes), divisible: true }
        };
        (0..self.extents[0]).step_by(self.group_len as usize).map(group).collect()
    }

    fn read(&self, columns: &[usize], group: usize, rows: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let first = group as u64 * self.group_len * self.rows_in_slice();
        let read = |&at: &usize| self.columns[at].read(first + rows.start..first + rows.end, &self.extents);
        columns.iter().map(read).collect::<Result<Vec<_>>>().map(Decoded::from)
    }

    fn details(&self) -> Option<String> {
        (self.extents.len() > 1).then(|| format!("a row for each point of a grid of {:?}", self.extents))
    }
}
