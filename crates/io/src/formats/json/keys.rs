//! Numbers the keys of objects in the order in which they were first seen.

use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Keys {
    in_order: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, usize>,
}

impl Keys {
    /// Most objects have their keys in one order, so a `guess` of the one after the last spares the hash.
    pub(super) fn find(&self, key: &str, guess: usize) -> Option<usize> {
        match self.in_order.get(guess) {
            Some(known) if **known == *key => Some(guess),
            _ => self.numbers.get(key).copied(),
        }
    }

    /// Numbers a key that is new.
    pub(super) fn push(&mut self, key: &str) -> usize {
        let key = Arc::<str>::from(key);
        self.numbers.insert(key.clone(), self.in_order.len());
        self.in_order.push(key);
        self.in_order.len() - 1
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        self.in_order.iter().map(|key| &**key)
    }
}

impl<'a> FromIterator<&'a str> for Keys {
    fn from_iter<I: IntoIterator<Item = &'a str>>(keys: I) -> Self {
        let in_order: Vec<_> = keys.into_iter().map(Arc::from).collect();
        Self { numbers: in_order.iter().cloned().zip(0..).collect(), in_order }
    }
}
