//! Lists a source's files, and opens them in parallel.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use epochflow_io::errors::catch_decoder_panic;
use epochflow_io::formats::{self, OpenedFragment};
use epochflow_io::fragment::Fragment;
use epochflow_io::listing::{FileGroup, Listing};
use epochflow_io::options::{Format, ReadOptions};
use epochflow_io::storage::Spill;
use epochflow_io::table::{InMemory, UserTable};
use rayon::prelude::*;

use super::path_columns::{ImagePath, PathColumns, PathSchema};
use crate::data::source::{Location, Source};
use crate::order::Key;
use crate::{Error, Result};

/// Opening a remote file is mostly waiting.
const REMOTE_THREADS: usize = 16;
/// Decoders recurse through a schema before its depth can be checked.
const STACK_BYTES: usize = 64 << 20;

/// One file, or one table of the user's.
pub(super) struct OpenFile {
    pub(super) path: Arc<str>,
    /// The length of the path's mount point.
    mount_point: usize,
    stamp: u64,
    /// A number that is the same for all names of one file, and 0 for a table in memory.
    pub(super) identity: u64,
    pub(super) fragment: Arc<dyn Fragment>,
    pub(super) format: Cow<'static, str>,
    pub(super) path_columns: PathColumns,
    /// A hash of the content, and of what the path says about the rows.
    pub(super) fingerprint: u64,
}

#[derive(Default)]
pub(super) struct OpenFiles {
    /// The files that have rows, in the order of their paths. An error names its file.
    pub(super) files: Vec<Result<Arc<OpenFile>>>,
    pub(super) warnings: Vec<String>,
    pub(super) table_versions: BTreeMap<String, u64>,
}

/// Opens the files whose relative paths are `wanted`. Those that are `known` and have not changed are not
/// opened again.
pub(super) fn open<'a>(
    source: &Source,
    known: impl Iterator<Item = &'a Arc<OpenFile>>,
    wanted: impl Fn(&str) -> bool + Sync,
) -> Result<OpenFiles> {
    let without_warnings = |files| OpenFiles { files, ..OpenFiles::default() };
    let OpenFiles { mut files, mut warnings, table_versions } = match &source.location {
        Location::Files(paths) => open_files(paths, source, known, wanted)?,
        Location::Memory(batches) => {
            let batches = batches.iter().map(|batch| InMemory(batch.clone())).enumerate();
            without_warnings(
                batches.map(|(at, batch)| Ok(in_memory(format!("batch {at} in memory"), batch))).collect(),
            )
        }
        Location::Tables(tables) => without_warnings(
            tables.0.iter().map(|table| Ok(in_memory(table.name(), UserTable(table.clone())))).collect(),
        ),
        Location::Mixture(..) => unreachable!("a mixture's sources are opened one by one"),
    };
    // Spark writes files with no rows, and their columns do not matter.
    let is_empty = |file: &mut Result<Arc<OpenFile>>| {
        file.as_ref().is_ok_and(|file| file.fragment.row_groups(&[]).iter().all(|group| group.rows == 0))
    };
    for file in files.extract_if(.., is_empty).flatten() {
        // Any stray line of text passes for a header.
        let is_part = file.path.rsplit('/').next().is_some_and(|name| name.starts_with("part-"));
        if file.format.contains("csv") && !is_part {
            warnings.push(format!("{:?} has no rows, read as CSV", file.path));
        }
    }
    Ok(OpenFiles { files, warnings, table_versions })
}

fn in_memory(name: String, fragment: impl Fragment + 'static) -> Arc<OpenFile> {
    Arc::new(OpenFile {
        path: name.into(),
        mount_point: 0,
        stamp: 0,
        identity: 0,
        fingerprint: fragment.fingerprint(),
        fragment: Arc::new(fragment),
        format: "Arrow in memory".into(),
        path_columns: PathColumns::default(),
    })
}

fn open_files<'a>(
    paths: &[PathBuf],
    source: &Source,
    known: impl Iterator<Item = &'a Arc<OpenFile>>,
    wanted: impl Fn(&str) -> bool + Sync,
) -> Result<OpenFiles> {
    let known: HashMap<_, _> = known.map(|file| ((&file.path, file.stamp), file)).collect();
    let spill = Arc::<Spill>::default();
    let options = source.read_options();
    let Listing { groups, warnings, table_versions } = Listing::new(paths, &source.list_options(), &spill)?;
    let threads = if groups.iter().any(FileGroup::is_remote) { REMOTE_THREADS } else { 0 };
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(STACK_BYTES)
        .thread_name(|_| "opener".to_owned())
        .build()
        .map_err(std::io::Error::other)?;
    let open = |group: &FileGroup| {
        let path = &group.first().path;
        match known.get(&(path, group.stamp())) {
            Some(&file) => Ok(file.clone()),
            None => open_file(group, &options, &spill)
                .map(Arc::new)
                .map_err(|error| error.within(format!("{path:?}"))),
        }
    };
    let files = pool
        .install(|| groups.par_iter().filter(|group| wanted(group.first().relative())).map(open).collect());
    Ok(OpenFiles { files, warnings, table_versions })
}

fn open_file(group: &FileGroup, options: &ReadOptions, spill: &Arc<Spill>) -> Result<OpenFile> {
    let file = group.first();
    let OpenedFragment { fragment, format, description } =
        catch_decoder_panic(|| formats::open(group, options, spill))?;
    let path_columns =
        format.map(|format| PathColumns::of(file, format == Format::Image, options)).unwrap_or_default();
    let from_path = path_columns.partitions.iter().map(|(_, value)| value.as_deref().unwrap_or_default());
    let from_path = from_path.chain(path_columns.image.iter().map(ImagePath::relative));
    let fingerprint = from_path.fold(Key::new(fragment.fingerprint()), Key::named).bits();
    Ok(OpenFile {
        path: file.path.clone(),
        mount_point: file.path.len() - file.relative().len(),
        stamp: group.stamp(),
        identity: file.identity(),
        fragment,
        format: description,
        path_columns,
        fingerprint,
    })
}

impl OpenFile {
    pub(super) fn is_remote(&self) -> bool {
        self.path.contains("://")
    }

    /// Returns the path without the mount point.
    pub(super) fn relative(&self) -> &str {
        &self.path[self.mount_point..]
    }

    /// Returns the stored columns, and then the path's columns that have other names.
    pub(super) fn schema(&self, path_schema: &PathSchema) -> SchemaRef {
        let stored = self.fragment.schema();
        let mut fields = stored.fields().to_vec();
        for name in self.path_columns.names(path_schema) {
            if !fields.iter().any(|field| field.name() == name) {
                fields.push(Arc::new(Field::new(name, path_schema.data_type(name), true)));
            }
        }
        if fields.len() == stored.fields().len() { stored } else { Arc::new(Schema::new(fields)) }
    }

    /// Adds to an error how the file is read, which may be why a column is missing.
    pub(super) fn explain(&self, error: Error) -> Error {
        let details = self
            .fragment
            .details()
            .into_iter()
            .chain(self.fragment.warnings().into_iter().map(|warning| format!("it {warning}")));
        error.within(format!(
            "{:?}{}",
            self.path,
            details.map(|details| format!(" ({details})")).collect::<String>()
        ))
    }
}
