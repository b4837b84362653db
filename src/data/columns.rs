//! Finding columns by name or pattern, and the one form that a column's type is brought into.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use glob::Pattern;

use crate::{Error, Result};

/// The columns that `wanted` names: a name, a pattern, or several separated by commas.
pub(super) fn select(schema: &Schema, wanted: &str) -> Result<Vec<usize>> {
    let names = || schema.fields().iter().map(|field| field.name().as_str()).enumerate();
    let equal: Vec<_> = names().filter(|(_, name)| *name == wanted).map(|(at, _)| at).collect();
    match equal.len() {
        0 => {}
        1 => return Ok(equal),
        _ => return Err(Error::data(format!("two columns are called {wanted:?}; rename one"))),
    }
    if wanted.contains(',') {
        let parts: Result<Vec<_>> = wanted.split(',').map(|part| select(schema, part.trim())).collect();
        return Ok(parts?.concat());
    }
    let matching: Vec<_> = match Pattern::new(wanted) {
        Ok(pattern) => names().filter(|(_, name)| pattern.matches(name)).map(|(at, _)| at).collect(),
        Err(_) => Vec::new(),
    };
    if matching.is_empty() {
        return Err(missing(schema, wanted));
    }
    Ok(matching)
}

pub(super) fn missing(schema: &Schema, wanted: &str) -> Error {
    const SHOWN: usize = 12;
    let fields = schema.fields();
    let mut names: Vec<_> = fields.iter().take(SHOWN).map(|f| format!("{:?}", f.name())).collect();
    if fields.len() > SHOWN {
        names.push(format!("and {} more", fields.len() - SHOWN));
    }
    Error::data(format!("there is no column {wanted:?}; the columns are {}", names.join(", ")))
}

/// A field without what writers differ in: nullability, metadata, inner names, offset width and
/// dictionary encoding.
pub(super) fn canonical(name: &str, stored: &DataType) -> Field {
    let item = |item: &Field| Arc::new(canonical("item", item.data_type()));
    let data_type = match stored {
        DataType::Dictionary(_, values) => return canonical(name, values),
        DataType::List(inner) | DataType::LargeList(inner) => DataType::List(item(inner)),
        DataType::FixedSizeList(inner, width) => DataType::FixedSizeList(item(inner), *width),
        DataType::LargeUtf8 | DataType::Utf8View => DataType::Utf8,
        DataType::LargeBinary | DataType::BinaryView => DataType::Binary,
        other => other.clone(),
    };
    Field::new(name, data_type, true)
}
