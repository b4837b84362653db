//! Finding columns by name or pattern. A name that no column has exactly matches one that differs
//! only in case and in spaces around it.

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

fn matching(schema: &Schema, matches: impl Fn(&str) -> bool) -> Vec<usize> {
    schema.fields().iter().enumerate().filter(|(_, field)| matches(field.name())).map(|(at, _)| at).collect()
}

pub fn find(schema: &Schema, name: &str) -> Result<Option<usize>> {
    let exact = matching(schema, |known| known == name);
    match if exact.is_empty() { matching(schema, |known| alike(known, name)) } else { exact }[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        _ => Err(Error::data(format!("two columns are called {name:?}; rename one"))),
    }
}

/// Returns the columns that `wanted` names: a name, a pattern, or several separated by commas.
pub fn select(schema: &Schema, wanted: &str) -> Result<Vec<usize>> {
    if let Some(only) = find(schema, wanted)? {
        return Ok(vec![only]);
    }
    if wanted.contains(',') {
        let parts: Result<Vec<_>> = wanted.split(',').map(|part| select(schema, part.trim())).collect();
        return Ok(parts?.concat());
    }
    let pattern = Pattern::new(wanted).map_err(|_| missing(schema, wanted))?;
    let mut found = [true, false].into_iter().map(|case_sensitive| {
        matching(schema, |name| {
            pattern.matches_with(name.trim(), MatchOptions { case_sensitive, ..MatchOptions::new() })
        })
    });
    found.find(|found| !found.is_empty()).ok_or_else(|| missing(schema, wanted))
}

/// Works like [`select`], but with `may_lack` it passes over the names that no column has.
pub fn select_present(schema: &Schema, wanted: &str, may_lack: bool) -> Result<Vec<usize>> {
    match select(schema, wanted) {
        Err(_) if may_lack => {
            Ok(wanted.split(',').flat_map(|part| select(schema, part.trim()).unwrap_or_default()).collect())
        }
        found => found,
    }
}

/// Whether [`select`] could give `name` for one of `wanted`.
pub fn any_matches(wanted: &[String], name: &str) -> bool {
    let loosely = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    let mut parts = wanted.iter().flat_map(|one| one.split(',').chain([&one[..]]));
    parts.any(|part| {
        alike(part, name)
            || Pattern::new(part.trim()).is_ok_and(|pattern| pattern.matches_with(name, loosely))
    })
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
