//! Cuts the files into blocks, and numbers their rows.
//!
//! A sample's id is its row number across the manifest. Files that are added later take ids after
//! the highest ever issued, so there may be gaps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::Schema;
use epochflow_io::limits::{BLOCKS, DECODED_BYTES};

use super::blocks::{Block, File, Manifest};
use super::cache::Cache;
use super::opening::{self, OpenFile};
use super::path_columns::PathSchema;
use super::projection::{ColumnInput, Projection, common_columns};
use super::record::FileRecord;
use super::rules::{self};
use super::{class_names, warnings};
use crate::data::source::Source;
use crate::{Error, Result};

/// The listing of so many files has taken memory that is worth giving back.
const MANY_FILES: usize = 10_000;

/// A file for a manifest. One with a record keeps that record's ids, and comes before all with none.
pub(super) enum Member {
    New(Arc<OpenFile>),
    /// A file, and its first id.
    Known(Arc<OpenFile>, u64),
    Gone(Box<FileRecord>),
}

impl Member {
    fn opened(&self) -> Option<&OpenFile> {
        match self {
            Self::New(opened) | Self::Known(opened, _) => Some(opened),
            Self::Gone(_) => None,
        }
    }
}

impl Manifest {
    /// Lists and checks every file. Only formats with no index are read through.
    pub(crate) fn open(source: &Source) -> Result<Self> {
        source.check()?;
        let mut members = Vec::new();
        let mut warnings = Vec::new();
        let mut file_ends = Vec::new();
        let mut table_versions = BTreeMap::new();
        for part in source.parts() {
            let found = opening::open(&part, [].into_iter(), |_| true)?;
            found.files.into_iter().try_for_each(|file| file.map(|file| members.push(Member::New(file))))?;
            warnings.extend(found.warnings);
            table_versions.extend(found.table_versions);
            file_ends.push(members.len());
        }
        let mut manifest = Self::assemble(source, members, 0, warnings)?;
        manifest.table_versions = table_versions;
        if source.shares().is_some() {
            let end = |files: usize| manifest.blocks.partition_point(|block| block.file < files) as u32;
            manifest.source_ends = file_ends.into_iter().map(end).collect();
        }
        if manifest.files.len() >= MANY_FILES {
            crate::device::release_freed_memory();
        }
        Ok(manifest)
    }

    pub(super) fn assemble(
        source: &Source,
        members: Vec<Member>,
        next_id: u64,
        warnings: Vec<String>,
    ) -> Result<Self> {
        let present: Vec<_> = members.iter().filter_map(Member::opened).collect();
        let path_schema = PathSchema::new(present.iter().map(|file| &file.path_columns), source);
        let (mut fields, projections) = common_columns(&present, source, &path_schema)?;
        let class_names = class_names::common(&present, &fields, source)?;
        let of_columns = warnings::of_columns(&present, &projections, &fields, source)?;
        let rules = if present.is_empty() { Vec::new() } else { rules::resolve(source, &mut fields)? };
        let warnings = [warnings::collect(warnings, &present, &path_schema, source), of_columns].concat();

        let mut manifest = Self {
            source: source.clone(),
            schema: Arc::new(Schema::new(fields)),
            files: Vec::with_capacity(members.len()),
            blocks: Vec::with_capacity(members.len()),
            file_bytes: Vec::with_capacity(members.len()),
            source_ends: Vec::new(),
            rules,
            path_schema,
            cache: Cache::new(source.budget.clone(), 0),
            rows: 0,
            bytes: 0,
            next_id,
            warnings,
            table_versions: BTreeMap::new(),
            class_names,
        };
        let mut projections = projections.into_iter();
        let mut blocks_to_check = Vec::new();
        for member in members {
            let (opened, first_id) = match member {
                Member::New(opened) => (opened, manifest.next_id),
                Member::Known(opened, first_id) => (opened, first_id),
                Member::Gone(record) => {
                    manifest.add_gone(record);
                    continue;
                }
            };
            let projection = projections.next().expect("each file that is present has one");
            let path = opened.path.clone();
            blocks_to_check.extend(
                manifest
                    .add(opened, projection, first_id)
                    .map_err(|error| error.within(format!("{path:?}")))?,
            );
        }
        manifest.cache = Cache::new(source.budget.clone(), manifest.blocks.len());
        // A bad row is better refused now than in the middle of an epoch.
        blocks_to_check.into_iter().try_for_each(|block| manifest.try_block(block))?;
        Ok(manifest)
    }

    /// Refuses a block's first bad row, unless those may be skipped.
    pub(super) fn try_block(&self, block: u32) -> Result<()> {
        if self.source.most_bad_rows() > 0 {
            return Ok(());
        }
        let first = self.decode(block, &mut None)?.rejected.bad.pop_first();
        first.map_or(Ok(()), |(row, problem)| {
            Err(self.refuse_bad_row(self.ids(block).start + row as u64, &problem))
        })
    }

    /// Appends a file. Returns a block of it that may have a bad row.
    fn add(
        &mut self,
        opened: Arc<OpenFile>,
        projection: Arc<Projection>,
        first_id: u64,
    ) -> Result<Option<u32>> {
        let to_check = opened.fragment.check(&projection.stored)?;
        let first_block = self.blocks.len();
        let mut id = first_id;
        let mut bytes = 0_u64;
        let before = self.files.last().and_then(File::content);
        let is_checked = before.is_some_and(|(before, _)| before.path_columns.is_like(&opened.path_columns));
        for (field, input) in self.schema.fields().iter().zip(&projection.inputs).filter(|_| !is_checked) {
            if let ColumnInput::Path(name) = input {
                self.path_schema.column(&opened.path_columns, name, field.data_type(), 1)?;
            }
        }
        for (group, size) in opened.fragment.row_groups(&projection.stored).into_iter().enumerate() {
            let block_rows = size.block_rows();
            if size.rows.div_ceil(block_rows) > BLOCKS.saturating_sub(self.blocks.len() as u64) {
                return Err(Error::data(format!(
                    "its {} rows take the data past {BLOCKS} blocks; check that it is not damaged",
                    size.rows
                )));
            } else if size.bytes / size.rows.div_ceil(block_rows).max(1) > DECODED_BYTES {
                return Err(Error::data(format!(
                    "{block_rows} of its rows would take over {} GiB; read fewer columns",
                    DECODED_BYTES >> 30
                )));
            }
            for first_row in (0..size.rows).step_by(block_rows as usize) {
                let ids = id..id + block_rows.min(size.rows - first_row);
                id = ids.end;
                self.blocks.push(Block { file: self.files.len(), group, first_row, ids });
            }
            bytes = bytes.saturating_add(size.bytes);
        }
        self.bytes = self.bytes.saturating_add(bytes);
        self.file_bytes.push(bytes);
        let blocks = &self.blocks[first_block..];
        let to_check =
            blocks.iter().position(|block| Some(block.group) == to_check).map(|at| (first_block + at) as u32);
        self.push(first_id..id, File::Present(opened, projection));
        Ok(to_check)
    }

    fn add_gone(&mut self, record: Box<FileRecord>) {
        let mut id = record.first_sample_id;
        for &rows in &record.blocks {
            self.blocks.push(Block { file: self.files.len(), group: 0, first_row: 0, ids: id..id + rows });
            id += rows;
        }
        self.file_bytes.push(record.bytes);
        self.push(record.first_sample_id..id, File::Gone(record));
    }

    fn push(&mut self, ids: Range<u64>, file: File) {
        self.rows += ids.end - ids.start;
        self.next_id = self.next_id.max(ids.end);
        self.files.push(file);
    }
}
