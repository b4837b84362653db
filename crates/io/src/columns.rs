//! Finding columns by name or pattern. A name that no column has exactly matches one that differs
//! only in case and in spaces around it.

use std::cell::{Cell, OnceCell};
use std::collections::{HashMap, HashSet};

use arrow::datatypes::Schema;
use glob::{MatchOptions, Pattern};

use crate::errors::excerpt;
use crate::{Error, Result};

/// Returns a name in lower case, without the spaces around it.
pub fn folded(name: &str) -> impl Iterator<Item = char> {
    name.trim().chars().flat_map(char::to_lowercase)
}

pub fn alike(left: &str, right: &str) -> bool {
    folded(left).eq(folded(right))
}

/// Finds columns in one schema, in a time that does not grow with it once there are many to find.
pub struct Finder<'a> {
    schema: &'a Schema,
    searches: Cell<usize>,
    by_folded_name: OnceCell<HashMap<String, Vec<usize>>>,
}

impl<'a> Finder<'a> {
    /// So many searches cost about as much as building the index.
    const SEARCHES_WITHOUT_INDEX: usize = 16;

    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, searches: Cell::new(0), by_folded_name: OnceCell::new() }
    }

    pub fn find(&self, name: &str) -> Result<Option<usize>> {
        let found = if self.searches.replace(self.searches.get() + 1) < Self::SEARCHES_WITHOUT_INDEX {
            let exact = self.matching(|known| known == name);
            if exact.is_empty() { self.matching(|known| alike(known, name)) } else { exact }
        } else {
            let similar = self.index().get(&folded(name).collect::<String>()).cloned().unwrap_or_default();
            let exact: Vec<_> =
                similar.iter().copied().filter(|&at| self.schema.field(at).name() == name).collect();
            if exact.is_empty() { similar } else { exact }
        };
        match found[..] {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            _ => Err(Error::data(format!("two columns are called {name:?}; rename one"))),
        }
    }

    /// Returns the columns that `wanted` names: a name, a pattern, or several separated by commas.
    pub fn select(&self, wanted: &str) -> Result<Vec<usize>> {
        if let Some(only) = self.find(wanted)? {
            return Ok(vec![only]);
        }
        if wanted.contains(',') {
            let parts: Result<Vec<_>> = wanted.split(',').map(|part| self.select(part.trim())).collect();
            return Ok(parts?.concat());
        }
        let pattern = pattern(wanted).ok_or_else(|| missing(self.schema, wanted))?;
        let mut found = [true, false].into_iter().map(|case_sensitive| {
            self.matching(|name| {
                pattern.matches_with(name.trim(), MatchOptions { case_sensitive, ..MatchOptions::new() })
            })
        });
        found.find(|found| !found.is_empty()).ok_or_else(|| missing(self.schema, wanted))
    }

    /// Works like [`select`](Self::select), but with `may_lack` it passes over the names that no column has.
    pub fn select_present(&self, wanted: &str, may_lack: bool) -> Result<Vec<usize>> {
        match self.select(wanted) {
            Err(_) if may_lack => {
                Ok(wanted.split(',').flat_map(|part| self.select(part.trim()).unwrap_or_default()).collect())
            }
            found => found,
        }
    }

    fn matching(&self, matches: impl Fn(&str) -> bool) -> Vec<usize> {
        let fields = self.schema.fields().iter().enumerate();
        fields.filter(|(_, field)| matches(field.name())).map(|(at, _)| at).collect()
    }

    fn index(&self) -> &HashMap<String, Vec<usize>> {
        self.by_folded_name.get_or_init(|| {
            let mut index = HashMap::<_, Vec<_>>::new();
            for (at, field) in self.schema.fields().iter().enumerate() {
                index.entry(folded(field.name()).collect()).or_default().push(at);
            }
            index
        })
    }
}

pub(crate) fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

fn pattern(text: &str) -> Option<Pattern> {
    is_pattern(text).then(|| Pattern::new(text).ok())?
}

pub fn find(schema: &Schema, name: &str) -> Result<Option<usize>> {
    Finder::new(schema).find(name)
}

pub fn select(schema: &Schema, wanted: &str) -> Result<Vec<usize>> {
    Finder::new(schema).select(wanted)
}

/// The names that [`select`] could give for any of several arguments.
pub struct NameSet {
    folded: HashSet<String>,
    patterns: Vec<Pattern>,
}

impl NameSet {
    pub fn new(wanted: &[String]) -> Self {
        let parts = || wanted.iter().flat_map(|one| one.split(',').chain([&one[..]]));
        Self {
            folded: parts().map(|part| folded(part).collect()).collect(),
            patterns: parts().filter_map(|part| pattern(part.trim())).collect(),
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        let loosely = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
        (!self.folded.is_empty() && self.folded.contains(&folded(name).collect::<String>()))
            || self.patterns.iter().any(|pattern| pattern.matches_with(name, loosely))
    }
}

pub fn missing(schema: &Schema, wanted: &str) -> Error {
    const SHOWN: usize = 12;
    let fields = schema.fields();
    let mut names: Vec<_> = fields.iter().take(SHOWN).map(|field| excerpt(field.name())).collect();
    if fields.len() > SHOWN {
        names.push(format!("and {} more", fields.len() - SHOWN));
    }
    let known =
        if names.is_empty() { String::new() } else { format!("; the columns are {}", names.join(", ")) };
    Error::data(format!("there is no column {wanted:?}{known}"))
}
