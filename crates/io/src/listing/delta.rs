//! The files of one version of a Delta table, which delta_kernel finds in the table's log.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use delta_kernel::engine::arrow_conversion::TryIntoArrow;
use delta_kernel::object_store::ObjectStore;
use delta_kernel::object_store::local::LocalFileSystem;
use delta_kernel::scan::Scan;
use delta_kernel::scan::state::ScanFile;
use delta_kernel::{Engine, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use epochflow_core::error::without_secrets;
use epochflow_core::order::Key;
use percent_encoding::percent_decode_str;
use url::Url;

use super::companions::{FileGroup, GroupKind};
use super::file::{ListedFile, hash};
use super::table_file::{TableColumn, TableFile};
use crate::errors::catch_decoder_panic;
use crate::schema::canonical;
use crate::{Error, Result};

pub(super) struct Table {
    engine: Box<dyn Engine>,
    root: Url,
}

pub(super) struct Snapshot<'a> {
    table: &'a Table,
    state: SnapshotRef,
}

fn unreadable(cause: impl Display) -> Error {
    let cause = without_secrets(&cause.to_string());
    Error::data(format!(
        "its Delta log cannot be read ({cause}); check the version, or export the table to plain Parquet"
    ))
}

impl Table {
    pub(super) fn local(path: &Path) -> Result<Self> {
        let folder = std::fs::canonicalize(path).map_err(|cause| Error::file("read", path, cause))?;
        let root = Url::from_directory_path(folder).expect("the path is absolute");
        Ok(Self::new(Arc::new(LocalFileSystem::new()), root))
    }

    pub(super) fn remote(store: Arc<dyn ObjectStore>, url: &str) -> Result<Self> {
        Ok(Self::new(store, Url::parse(&format!("{}/", url.trim_end_matches('/'))).map_err(Error::settings)?))
    }

    fn new(store: Arc<dyn ObjectStore>, root: Url) -> Self {
        Self { engine: Box::new(DefaultEngineBuilder::new(store).build()), root }
    }

    /// Takes the `given` version, or else the one that is `pinned` under the table's id, or else the newest.
    pub(super) fn snapshot(
        &self,
        given: Option<u64>,
        pinned: &BTreeMap<String, u64>,
    ) -> Result<Snapshot<'_>> {
        let at = |version: Option<u64>| {
            let newest = delta_kernel::Snapshot::builder_for(&self.root);
            let builder = version.into_iter().fold(newest, |builder, version| builder.at_version(version));
            let state = catch_decoder_panic(|| builder.build(&*self.engine).map_err(unreadable))?;
            Ok(Snapshot { table: self, state })
        };
        let first = at(given)?;
        match pinned.get(&first.table_id()) {
            Some(&version) if given.is_none() && version != first.version() => at(Some(version))
                .map_err(|error: Error| error.within(format!("the run began at its version {version}"))),
            _ => Ok(first),
        }
    }
}

impl Snapshot<'_> {
    pub(super) fn version(&self) -> u64 {
        self.state.version()
    }

    pub(super) fn table_id(&self) -> String {
        self.state.table_configuration().metadata().id().to_owned()
    }

    /// Picks this version's files from all that were `found` in the table's folder.
    pub(super) fn files(&self, found: Vec<ListedFile>) -> Result<Vec<FileGroup>> {
        let engine = &*self.table.engine;
        let scan = self.state.clone().scan_builder().build().map_err(unreadable)?;
        let columns = self.columns(&scan)?;
        let mut added = Vec::new();
        catch_decoder_panic(|| {
            for batch in scan.scan_metadata(engine).map_err(unreadable)? {
                let visited = batch.and_then(|batch| batch.visit_scan_files(Vec::new(), Vec::push));
                added.extend(visited.map_err(unreadable)?);
            }
            Ok(())
        })?;
        let found: HashMap<_, _> = found.iter().map(|file| (file.relative(), file)).collect();
        let group = |ScanFile { path, size, dv_info, partition_values, .. }| {
            let relative = percent_decode_str(path.strip_prefix(self.table.root.as_str()).unwrap_or(&path))
                .decode_utf8_lossy();
            let file = found.get(&*relative).filter(|file| file.blob.len() == size as u64).ok_or_else(|| {
                Error::data(format!(
                    "its version {} needs {:?} with {size} bytes, which is not in its folder; if that was vacuumed, give a later version",
                    self.version(),
                    without_secrets(&relative)
                ))
            })?;
            let mut deleted =
                dv_info.get_row_indexes(engine, &self.table.root).map_err(unreadable)?.unwrap_or_default();
            deleted.sort_unstable();
            let values: BTreeMap<_, _> = partition_values.iter().collect();
            let key = values.into_iter().fold(Key::new(0), |key, (name, value)| key.named(name).named(value));
            let fingerprint = deleted.iter().copied().fold(key, Key::with).bits();
            let schema: Vec<_> = columns.iter().map(|column| &column.logical).collect();
            let first =
                ListedFile { stamp: hash((file.stamp, fingerprint, schema)), ..ListedFile::clone(file) };
            let entry = TableFile {
                version: self.version(),
                columns: columns.clone(),
                partition_values,
                deleted,
                fingerprint,
            };
            Ok(FileGroup::new(first, Vec::new(), GroupKind::Delta(Arc::new(entry))))
        };
        added.into_iter().map(group).collect()
    }

    fn columns(&self, scan: &Scan) -> Result<Arc<[TableColumn]>> {
        let configuration = self.state.table_configuration();
        let partitions = configuration.metadata().partition_columns();
        let logical: Schema = scan.logical_schema().as_ref().try_into_arrow().map_err(unreadable)?;
        let stored: Schema = scan.physical_schema().as_ref().try_into_arrow().map_err(unreadable)?;
        let plain = |field: &FieldRef, name: &str| {
            Arc::new(
                field
                    .as_ref()
                    .clone()
                    .with_name(name)
                    .with_data_type(canonical(field.data_type()))
                    .with_nullable(true),
            )
        };
        let columns = logical.fields().iter().zip(scan.logical_schema().fields()).map(|(field, declared)| {
            let name = declared.physical_name(configuration.column_mapping_mode());
            TableColumn {
                logical: plain(field, field.name()),
                physical: plain(stored.fields().find(name).map_or(field, |(_, stored)| stored), name),
                is_partition: partitions.contains(field.name()),
            }
        });
        Ok(columns.collect())
    }
}
