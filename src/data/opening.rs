//! Opens a source's files in parallel, and finds the columns that they have in common.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use rayon::prelude::*;

use super::constants::{Catalogue, Constants};
use super::formats::{self, Format, InMemory, Own, Stored};
use super::limits::NESTING;
use super::listing::{Listing, Unit};
use super::schema::{canonical, depth, widen};
use super::source::Location;
use super::storage::Spill;
use super::{Source, columns};
use crate::order::Key;
use crate::panics::catch;
use crate::{Error, Result};

/// Opening a remote file is mostly waiting.
const REMOTE_THREADS: usize = 16;
/// Decoders recurse through a schema before its depth can be checked.
const STACK_BYTES: usize = 64 << 20;

/// One file, or one table of the user's.
pub(super) struct Opened {
    pub(super) path: String,
    /// The path without the mount point.
    pub(super) relative: String,
    stamp: String,
    pub(super) stored: Arc<dyn Stored>,
    pub(super) format: String,
    pub(super) constants: Constants,
    /// Of the content, and of what the path says about the rows.
    pub(super) fingerprint: u64,
}

pub(super) struct Found {
    /// Those that have rows, in the order of their paths. An error names its file.
    pub(super) files: Vec<Result<Arc<Opened>>>,
    pub(super) warnings: Vec<String>,
}

/// Files that are among `known` and have not changed are not opened again. `wanted` sees relative paths.
pub(super) fn open<'a>(
    source: &Source,
    known: impl Iterator<Item = &'a Arc<Opened>>,
    wanted: impl Fn(&str) -> bool + Sync,
) -> Result<Found> {
    let own = |path: String, stored: Arc<dyn Stored>| {
        let (stamp, format, constants) = (String::new(), "Arrow in memory".to_owned(), Constants::default());
        Ok(Arc::new(Opened {
            relative: path.clone(),
            path,
            stamp,
            fingerprint: stored.fingerprint(),
            stored,
            format,
            constants,
        }))
    };
    let (mut files, mut warnings): (Vec<_>, _) = match &source.location {
        Location::Memory(batches) => {
            let batches = batches.iter().enumerate();
            (
                batches
                    .map(|(at, batch)| {
                        own(format!("batch {at} in memory"), Arc::new(InMemory(batch.clone())))
                    })
                    .collect(),
                Vec::new(),
            )
        }
        Location::Tables(tables) => (
            tables.0.iter().map(|table| own(table.name(), Arc::new(Own(table.clone())))).collect(),
            Vec::new(),
        ),
        Location::Files(paths) => {
            let (known, spill) = (
                known.map(|file| ((&file.path, file.stamp.clone()), file)).collect::<HashMap<_, _>>(),
                Arc::<Spill>::default(),
            );
            let Listing { units, warnings } = Listing::new(paths, source, &spill)?;
            let threads =
                if units.iter().any(|unit| unit.0[0].blob.is_remote()) { REMOTE_THREADS } else { 0 };
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .stack_size(STACK_BYTES)
                .thread_name(|_| "opener".to_owned());
            let open = |unit: &Unit| {
                let (path, stamp) =
                    (&unit.0[0].path, unit.0.iter().map(|entry| &entry.stamp[..]).collect::<String>());
                let fresh = || {
                    open_file(unit, stamp.clone(), source, &spill)
                        .map(Arc::new)
                        .map_err(|error| error.within(format!("{path:?}")))
                };
                known.get(&(path, stamp.clone())).map_or_else(fresh, |&file| Ok(file.clone()))
            };
            let pool = pool.build().map_err(std::io::Error::other)?;
            (
                pool.install(|| {
                    units.par_iter().filter(|unit| wanted(unit.0[0].relative())).map(open).collect()
                }),
                warnings,
            )
        }
    };
    // Spark writes files with no rows, and their columns do not matter.
    let is_empty = |file: &mut Result<Arc<Opened>>| {
        file.as_ref().is_ok_and(|file| file.stored.groups(&[]).iter().all(|group| group.rows == 0))
    };
    for file in files.extract_if(.., is_empty).flatten() {
        // Any stray line of text passes for a header.
        let is_part = file.path.rsplit('/').next().is_some_and(|name| name.starts_with("part-"));
        if file.format.contains("csv") && !is_part {
            warnings.push(format!("{:?} has no rows, read as CSV", file.path));
        }
    }
    Ok(Found { files, warnings })
}

fn open_file(unit: &Unit, stamp: String, source: &Source, spill: &Arc<Spill>) -> Result<Opened> {
    let (entry, (stored, format, described)) = (&unit.0[0], decoding(|| formats::open(unit, source, spill))?);
    let constants = Constants::of(entry, format == Format::Image, source);
    let said = constants.partitions.iter().map(|(_, value)| value.as_deref().unwrap_or_default());
    let said = said.chain(constants.image.iter().map(|(_, path)| &path[..]));
    let fingerprint = said.fold(Key::new(stored.fingerprint()), Key::named).bits();
    Ok(Opened {
        path: entry.path.clone(),
        relative: entry.relative().to_owned(),
        stamp,
        stored,
        format: described,
        constants,
        fingerprint,
    })
}

/// Decoders may panic on a damaged file.
pub(super) fn decoding<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(|| Ok(work()))
        .map_err(|panic| Error::data(format!("it is damaged ({panic}); replace the file or leave it out")))?
}

/// Where the common columns are in one file.
#[derive(PartialEq)]
pub(super) struct Places {
    /// The stored columns to read, in rising order.
    pub(super) stored: Vec<usize>,
    pub(super) origins: Vec<Origin>,
}

#[derive(PartialEq)]
pub(super) enum Origin {
    /// Among those that are read.
    Stored(usize),
    Constant(String),
}

impl Opened {
    /// The stored columns, and then the constants that have other names.
    fn schema(&self, catalogue: &Catalogue) -> SchemaRef {
        let stored = self.stored.schema();
        let mut fields = stored.fields().to_vec();
        for name in self.constants.names() {
            if !fields.iter().any(|field| field.name() == name) {
                fields.push(Arc::new(Field::new(name, catalogue.data_type(name), true)));
            }
        }
        if fields.len() == stored.fields().len() { stored } else { Arc::new(Schema::new(fields)) }
    }

    /// With how the file is read, which may be why a column is missing.
    fn explain(&self, error: Error) -> Error {
        let details = self
            .stored
            .details()
            .into_iter()
            .chain(self.stored.warnings().into_iter().map(|warning| format!("it {warning}")));
        error.within(format!(
            "{:?}{}",
            self.path,
            details.map(|details| format!(" ({details})")).collect::<String>()
        ))
    }
}

/// The wanted columns in the order of the training data's first file, each in a type that holds all files' values.
pub(super) fn common_columns(
    files: &[&Opened],
    source: &Source,
    catalogue: &Catalogue,
) -> Result<(Vec<Field>, Vec<Arc<Places>>)> {
    let Some(first) = files.first() else { return Ok(Default::default()) };
    let leading = first.schema(catalogue);
    let names = wanted_names(&leading, source).map_err(|error| first.explain(error))?;
    // Each with the file that it comes from.
    let mut types = vec![(DataType::Null, &first.path); names.len()];
    let (mut all, mut last) = (Vec::<Arc<Places>>::new(), None::<(SchemaRef, usize)>);
    for file in files {
        let (schema, stored) = (file.schema(catalogue), file.stored.schema().fields().len());
        if last.as_ref().is_some_and(|last| (last.0.fields(), last.1) == (schema.fields(), stored)) {
            all.push(all[all.len() - 1].clone());
            continue;
        }
        let find =
            |name: &String| columns::find(&schema, name)?.ok_or_else(|| columns::missing(&schema, name));
        let found =
            names.iter().map(find).collect::<Result<Vec<_>>>().map_err(|error| file.explain(error))?;
        let is_extra = |name: &&String| {
            source.columns.as_ref().is_some_and(|wanted| columns::any_matches(wanted, name))
                && matches!(columns::find(&leading, name), Ok(None))
        };
        if let Some(extra) = schema.fields().iter().map(|field| field.name()).find(is_extra) {
            return Err(Error::data(format!(
                "{:?}: column {extra:?} is asked for by a pattern, and {:?} lacks it; name the columns that all files have",
                file.path, first.path
            )));
        }
        for ((name, (so_far, origin)), &at) in names.iter().zip(&mut types).zip(&found) {
            let own = schema.field(at).data_type();
            let refuse = |problem: String| Error::data(format!("{:?}: column {name:?} {problem}", file.path));
            if depth(own) > NESTING {
                return Err(refuse(format!("has over {NESTING} levels; leave it out")));
            }
            let own = if columns::any_matches(&source.text, name) { DataType::Utf8 } else { canonical(own) };
            let conflict = || {
                refuse(format!(
                    "is {own}, but {so_far} in {origin:?}; write them with one type, or name it in --text"
                ))
            };
            let wider = widen(so_far, &own).ok_or_else(conflict)?;
            if wider != *so_far {
                (*so_far, *origin) = (wider, &file.path);
            }
        }
        let mut read: Vec<_> = found.iter().copied().filter(|&at| at < stored).collect();
        read.sort_unstable();
        read.dedup();
        let origin = |at: &usize| {
            read.binary_search(at)
                .map_or_else(|_| Origin::Constant(schema.field(*at).name().clone()), Origin::Stored)
        };
        all.push(Arc::new(Places { origins: found.iter().map(origin).collect(), stored: read }));
        last = Some((schema, stored));
    }
    Ok((
        names
            .into_iter()
            .zip(types)
            .map(|(name, (data_type, _))| Field::new(name, data_type, true))
            .collect(),
        all,
    ))
}

/// A column that is asked for by name takes that spelling.
fn wanted_names(first: &Schema, source: &Source) -> Result<Vec<String>> {
    let mut chosen = match &source.columns {
        Some(wanted) => {
            let select = |one: &String| columns::select_present(first, one, source.may_lack_columns);
            wanted.iter().map(select).collect::<Result<Vec<_>>>()?.concat()
        }
        None => (0..first.fields().len()).collect(),
    };
    if chosen.is_empty() {
        let absent = source.columns.iter().flatten().next().map(|wanted| columns::missing(first, wanted));
        return Err(absent.unwrap_or_else(|| Error::settings("no column is chosen; name at least one")));
    }
    chosen.sort_unstable();
    chosen.dedup();
    // A pattern takes its columns in order, so a model must find them in the one that it was trained on.
    let plain = |name: &str| columns::folded(name).collect::<String>();
    let trained = || source.lineage.columns.iter();
    let exact: HashMap<_, _> = trained().zip(0..).collect();
    let loose: HashMap<_, _> = trained().map(|name| plain(name)).zip(0..).collect();
    let rank = |name: &String| exact.get(name).or_else(|| loose.get(&plain(name))).copied();
    chosen.sort_by_cached_key(|&at| rank(first.field(at).name()).unwrap_or(usize::MAX));
    let mut names: HashMap<_, _> = chosen.iter().map(|&at| (at, &first.field(at).name()[..])).collect();
    for name in source.columns.iter().flatten().flat_map(|one| one.split(',')).map(str::trim) {
        if let Some(spelling) = columns::find(first, name)?.and_then(|at| names.get_mut(&at)) {
            *spelling = name;
        }
    }
    Ok(chosen.iter().map(|at| names[at].to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_only_in_case_keep_their_trained_places() {
        let file = Schema::new(["a", "X", "A"].map(|name| Field::new(name, DataType::Int64, true)).to_vec());
        let mut source = Source::from("any");
        source.lineage.columns = ["A", "x", "a"].map(String::from).into();
        assert_eq!(wanted_names(&file, &source).unwrap(), ["A", "X", "a"]);
    }
}
