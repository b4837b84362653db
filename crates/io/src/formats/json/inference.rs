//! Infers a column's type from counts of its values.

use arrow::datatypes::{DataType, Field, Fields};
use serde::de::{MapAccess, SeqAccess};

use super::keys::Keys;
use super::values::{Feed, NOT_FINITE, Scalar, Sink, Skip};
use crate::limits::COLUMNS;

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
    /// The keys of its objects, and the shape of each.
    keys: Keys,
    fields: Vec<Shape>,
}

#[derive(Default)]
pub(super) struct Totals {
    pub(super) scalars: u64,
    fields: usize,
}

/// Counts a value in a shape.
pub(super) struct Counter<'a>(pub(super) &'a mut Shape, pub(super) &'a mut Totals);

impl Sink for Counter<'_> {
    fn scalar(self, value: Scalar) {
        let Self(shape, totals) = self;
        totals.scalars += 1;
        match value {
            Scalar::Null => {}
            Scalar::Boolean(_) => shape.booleans += 1,
            Scalar::Number(number) if number.is_i64() => shape.integers += 1,
            Scalar::Number(_) => shape.floats += 1,
            Scalar::Text(text) if NOT_FINITE.contains(&text) => shape.floats += u64::from(text != "NaN"),
            Scalar::Text(_) => shape.texts += 1,
        }
    }

    fn list<'de, A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let Self(shape, totals) = self;
        shape.lists += 1;
        let item = shape.items.get_or_insert_default();
        while items.next_element_seed(Feed(Counter(item, totals)))?.is_some() {}
        Ok(())
    }

    fn object<'de, A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Self(shape, totals) = self;
        shape.objects += 1;
        let mut key = String::new();
        let mut next = 0;
        while entries.next_key_seed(Feed(&mut key))?.is_some() {
            // One field too many is enough to have the file refused.
            if totals.fields > COLUMNS {
                entries.next_value_seed(Feed(Skip))?;
                continue;
            }
            let known = shape.fields.len();
            let at = shape.field(&key, next);
            next = at + 1;
            totals.fields += shape.fields.len() - known;
            entries.next_value_seed(Feed(Counter(&mut shape.fields[at], totals)))?;
        }
        Ok(())
    }
}

impl Shape {
    /// Returns the index of a field, which it adds if that is new.
    fn field(&mut self, key: &str, guess: usize) -> usize {
        self.keys.find(key, guess).unwrap_or_else(|| {
            self.fields.push(Self::default());
            self.keys.push(key)
        })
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
        for (guess, (key, shape)) in other.keys.iter().zip(&other.fields).enumerate() {
            let at = self.field(key, guess);
            self.fields[at].merge(shape);
        }
    }

    /// Counts the fields at all levels.
    pub(super) fn size(&self) -> usize {
        let fields = self.fields.iter().map(|shape| 1 + shape.size());
        fields.chain(self.items.iter().map(|items| items.size())).sum()
    }

    pub(super) fn fields(&self) -> Fields {
        self.keys
            .iter()
            .zip(&self.fields)
            .map(|(name, shape)| Field::new(name, shape.data_type(), true))
            .collect()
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
