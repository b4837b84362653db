//! Objects, prefixes and patterns behind a URL.

use std::path::Path;

use epochflow_core::error::without_secrets;
use glob::{MatchOptions, Pattern};

use super::file::{FoundBy, ListedFile, hash, identity};
use super::folder_records::is_record;
use super::names::{DELTA_LOG, LAKES, is_leftover, label_files, lake_refusal};
use crate::columns::is_pattern;
use crate::storage::{Blob, Stores};
use crate::{Error, Result};

/// Splits a URL into its scheme with its bucket or host, and the rest.
pub(super) fn split_origin(url: &str) -> (&str, &str) {
    let host = url.find("://").map_or(0, |at| at + 3);
    url.split_at(url[host..].find('/').map_or(url.len(), |at| host + at))
}

pub(super) fn list(stores: &mut Stores, url: &str) -> Result<Vec<ListedFile>> {
    let (origin, key) = split_origin(url);
    let key = key.trim_matches('/');
    let is_web = origin.starts_with("http");
    let entry = |(key, blob, stamp): (String, Blob, String), depth, found_by| {
        let url = format!("{origin}/{key}");
        ListedFile {
            path: without_secrets(&url).into(),
            depth,
            found_by,
            blob,
            stamp: hash(stamp),
            identity: identity(url),
        }
    };
    if is_web && (key.is_empty() || url.ends_with('/')) {
        return Err(Error::settings("a folder cannot be listed over HTTP; give each file's URL"));
    }

    let may_be_file = is_web || !(key.is_empty() || is_pattern(key) || url.ends_with('/'));
    let file = if may_be_file { stores.file(origin, key, !is_web)? } else { None };
    if let Some(file) = file.filter(|(_, blob, _)| is_web || blob.len() > 0) {
        let (folder, name) = key.split_at(key.rfind('/').map_or(0, |at| at + 1));
        let mut labels =
            label_files(name).into_iter().map(|name| stores.file(origin, &format!("{folder}{name}"), false));
        let labels = labels.find_map(Result::transpose).transpose()?;
        return Ok([file].into_iter().chain(labels).map(|file| entry(file, 1, FoundBy::Name)).collect());
    } else if is_web {
        return Err(Error::data("it is not there; check the URL"));
    }

    let fixed: Vec<_> =
        key.split('/').filter(|part| !part.is_empty()).take_while(|part| !is_pattern(part)).collect();
    let mut found = stores.list(origin, &fixed.join("/"))?;
    if found.is_empty() && may_be_file {
        // With nothing below the key, a denial was about the object itself.
        stores.file(origin, key, false)?;
    }
    let is_table = found.iter().any(|(key, ..)| key.split('/').nth(fixed.len()) == Some(DELTA_LOG));
    if !is_table || is_pattern(key) {
        refuse_lakes(stores, origin, &fixed, found.iter().map(|(key, ..)| &key[..]))?;
    }
    let pattern = is_pattern(key).then(|| Pattern::new(key)).transpose();
    let pattern =
        pattern.map_err(|cause| Error::settings(format!("it is not a valid pattern: {}", cause.msg)))?;
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let mut files = Vec::new();
    for file in found.drain(..) {
        let below: Vec<_> = file.0.split('/').skip(fixed.len()).collect();
        let found_by = match &pattern {
            None => FoundBy::Directory,
            Some(pattern)
                if Path::new(&file.0).ancestors().any(|path| pattern.matches_path_with(path, options)) =>
            {
                FoundBy::Pattern
            }
            Some(_) if below.iter().any(|name| is_record(name)) => FoundBy::Neighbour,
            Some(_) => continue,
        };
        // Some tools mark a folder with an empty object. The listing drops the slash that ends such a key, so
        // nothing is found under the name that it gives.
        let is_named_as_file = below.last().is_some_and(|name| name.contains('.') && !name.contains('='));
        if file.1.len() > 0
            || below.last().is_some_and(|name| is_leftover(name) && is_record(name))
            || (is_named_as_file && stores.file(origin, &file.0, true)?.is_some())
        {
            let depth = below.len().max(1);
            files.push(entry(file, depth, found_by));
        }
    }
    Ok(files)
}

/// Looks for a Delta, Iceberg or Hudi table below the prefix, and in the folders above it.
fn refuse_lakes<'a>(
    stores: &mut Stores,
    origin: &str,
    prefix: &[&str],
    keys: impl Iterator<Item = &'a str> + Clone,
) -> Result<()> {
    for (kind, folder, ending) in LAKES {
        let marker = format!("/{folder}/");
        let mut marked = keys.clone().filter(|key| key.ends_with(ending)).map(|key| format!("/{key}"));
        let below = marked.find_map(|key| Some(key[..key.find(&marker)?].to_owned()));
        let mut above = (0..prefix.len())
            .map(|len| prefix[..len].iter().map(|part| format!("/{part}")).collect::<String>());
        if let Some(table) =
            below.or_else(|| above.find(|table| stores.has(origin, &format!("{table}{marker}"), ending)))
        {
            return Err(lake_refusal(&format!("{origin}{table}"), kind));
        }
    }
    Ok(())
}
