//! Infers a column's type from counts of its values.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields};
use serde_json::Value;

/// How often one column, field or list item held each kind of value.
#[derive(Default)]
pub(super) struct Shape {
    booleans: u64,
    integers: u64,
    floats: u64,
    texts: u64,
    lists: u64,
    pub(super) objects: u64,
    items: Option<Box<Shape>>,
    /// The fields of its objects, each with the order in which it was first seen.
    fields: HashMap<String, (usize, Shape)>,
}

/// Python writes these bare, which is not JSON. They are read as if they were in quotes.
pub(super) const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

impl Shape {
    /// Counts `value`, and returns the number of values in it.
    pub(super) fn add(&mut self, value: &Value) -> u64 {
        match value {
            Value::Null => {}
            Value::Bool(_) => self.booleans += 1,
            Value::Number(number) if number.is_i64() => self.integers += 1,
            Value::Number(_) => self.floats += 1,
            Value::String(text) if NOT_FINITE.contains(&&text[..]) => self.floats += u64::from(text != "NaN"),
            Value::String(_) => self.texts += 1,
            Value::Array(items) => {
                self.lists += 1;
                let shape = self.items.get_or_insert_default();
                return items.iter().map(|item| shape.add(item)).sum();
            }
            Value::Object(fields) => {
                self.objects += 1;
                return fields.iter().map(|(name, value)| self.field(name).add(value)).sum();
            }
        }
        1
    }

    fn field(&mut self, name: &str) -> &mut Self {
        if !self.fields.contains_key(name) {
            self.fields.insert(name.to_owned(), (self.fields.len(), Self::default()));
        }
        &mut self.fields.get_mut(name).expect("it was just put there").1
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.booleans += other.booleans;
        self.integers += other.integers;
        self.floats += other.floats;
        self.texts += other.texts;
        self.lists += other.lists;
        self.objects += other.objects;
        if let Some(items) = &other.items {
            self.items.get_or_insert_default().merge(items);
        }
        other.in_order().into_iter().for_each(|(name, shape)| self.field(name).merge(shape));
    }

    fn in_order(&self) -> Vec<(&String, &Self)> {
        let mut fields: Vec<_> = self.fields.iter().collect();
        fields.sort_by_key(|(_, (order, _))| *order);
        fields.into_iter().map(|(name, (_, shape))| (name, shape)).collect()
    }

    pub(super) fn size(&self) -> usize {
        1 + self
            .items
            .iter()
            .map(|items| items.size())
            .chain(self.fields.values().map(|(_, shape)| shape.size()))
            .sum::<usize>()
    }

    pub(super) fn fields(&self) -> Fields {
        self.in_order().into_iter().map(|(name, shape)| Field::new(name, shape.data_type(), true)).collect()
    }

    /// Returns the type of the most common kind. Of equal counts, the later kind wins.
    fn data_type(&self) -> DataType {
        let counts = [self.texts, self.booleans, self.integers + self.floats, self.objects, self.lists];
        match (0..counts.len()).max_by_key(|&at| counts[at]).filter(|&at| counts[at] > 0) {
            Some(0) => DataType::Utf8,
            Some(1) => DataType::Boolean,
            Some(2) if self.floats == 0 => DataType::Int64,
            Some(2) => DataType::Float64,
            Some(3) if !self.fields.is_empty() => DataType::Struct(self.fields()),
            Some(4) => DataType::new_list(
                self.items.as_ref().map_or(DataType::Null, |items| items.data_type()),
                true,
            ),
            _ => DataType::Null,
        }
    }
}
