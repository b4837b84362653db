//! Cuts the files into blocks, and numbers their rows.
//!
//! A sample's id is its row number across the manifest. Files that are added later take ids after
//! the highest ever issued, so there may be gaps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use epochflow_io::limits::{BLOCKS, DECODED_BYTES};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::cache::Cache;
use super::opening::{self, OpenFile};
use super::path_columns::PathSchema;
use super::projection::{ColumnInput, Projection, common_columns};
use super::record::{FileRecord, fingerprint};
use super::rules::{self, Rule};
use super::{class_names, warnings};
use crate::data::source::{Pinned, Source};
use crate::order::{BlockIndex, Key};
use crate::{Error, Result};

/// The listing of so many files has taken memory that is worth giving back.
const MANY_FILES: usize = 10_000;

pub(crate) struct Manifest {
    pub(crate) source: Source,
    pub(crate) schema: SchemaRef,
    pub(super) files: Vec<File>,
    pub(super) blocks: Vec<Block>,
    /// The decoded size of each file.
    pub(super) file_bytes: Vec<u64>,
    /// The block after each source's last, if this is a mixture.
    pub(super) source_ends: Vec<u32>,
    pub(super) rules: Vec<Rule>,
    pub(super) path_schema: PathSchema,
    pub(in crate::data) cache: Cache,
    rows: u64,
    bytes: u64,
    /// The first sample id that has never been issued.
    pub(crate) next_id: u64,
    pub(crate) warnings: Vec<String>,
    pub(super) table_versions: BTreeMap<String, u64>,
    pub(super) class_names: BTreeMap<String, Vec<String>>,
}

pub(super) enum File {
    Present(Arc<OpenFile>, Arc<Projection>),
    /// It was removed during an epoch that began with it.
    Gone(Box<FileRecord>),
}

impl File {
    pub(super) fn content(&self) -> Option<(&Arc<OpenFile>, &Projection)> {
        if let Self::Present(opened, projection) = self { Some((opened, projection)) } else { None }
    }

    pub(super) fn gone_path(&self) -> Option<&str> {
        if let Self::Gone(record) = self { Some(&record.path) } else { None }
    }
}

pub(super) struct Block {
    pub(super) file: usize,
    pub(super) group: usize,
    /// The block's first row, counted within its row group.
    pub(super) first_row: u64,
    pub(super) ids: Range<u64>,
}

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

    /// Returns what makes the same source give these rows again.
    pub(crate) fn pinned(&self) -> Pinned {
        Pinned {
            rules: u32::from(!self.source.as_first_release()),
            table_versions: self.table_versions.clone(),
        }
    }

    pub(crate) fn rows(&self) -> u64 {
        self.rows
    }

    /// Returns the decoded size of an average row, as the files' metadata gives it.
    pub(crate) fn row_bytes(&self) -> u64 {
        self.bytes.div_ceil(self.rows().max(1)).max(1)
    }

    pub(crate) fn block_count(&self) -> u32 {
        self.blocks.len() as u32
    }

    pub(crate) fn block_rows(&self) -> Vec<u64> {
        self.blocks.iter().map(|block| block.ids.end - block.ids.start).collect()
    }

    pub(crate) fn ids(&self, block: u32) -> Range<u64> {
        self.blocks[block as usize].ids.clone()
    }

    pub(crate) fn block_index(&self) -> BlockIndex {
        BlockIndex::new(self.blocks.iter().map(|block| block.ids.end).collect())
    }

    /// Returns the names of the image folders in the order of their labels, or `None` if there are no image
    /// files.
    pub(crate) fn classes(&self) -> Option<Vec<String>> {
        self.opened().any(|file| file.path_columns.image.is_some()).then(|| self.path_schema.classes.clone())
    }

    /// Returns a warning if this training data shares files with `held_out`.
    pub(crate) fn overlap(&self, held_out: &Self) -> Option<String> {
        warnings::overlap(self.opened(), held_out.opened())
    }

    /// Whether reading may leave rows out.
    pub(crate) fn may_drop_rows(&self) -> bool {
        self.source.most_bad_rows() > 0 || self.rules.iter().any(Rule::skips)
    }

    /// Whether a read mostly waits for the network.
    pub(crate) fn is_remote(&self) -> bool {
        self.opened().any(|file| file.is_remote())
    }

    pub(super) fn opened(&self) -> impl Iterator<Item = &Arc<OpenFile>> {
        self.files.iter().filter_map(|file| Some(file.content()?.0))
    }

    /// Returns each file's format, with how it is read.
    pub(crate) fn formats(&self) -> impl Iterator<Item = (&str, Option<String>)> {
        self.opened().map(|file| (&file.format[..], file.fragment.details()))
    }

    /// Names the file and the rows in it, counted from 0, of some ids within one file.
    pub(crate) fn name_rows(&self, ids: Range<u64>) -> String {
        let Some(block) = self
            .blocks
            .get(self.blocks.partition_point(|block| block.ids.end <= ids.start))
            .filter(|block| block.ids.start <= ids.start)
        else {
            return format!("sample {}", ids.start);
        };
        let first_sample_id =
            self.blocks[self.blocks.partition_point(|other| other.file < block.file)].ids.start;
        let path = match &self.files[block.file] {
            File::Present(opened, _) => &opened.path,
            File::Gone(record) => &record.path[..],
        };
        match (ids.start - first_sample_id, ids.end - 1 - first_sample_id) {
            (first, last) if first == last => format!("{path:?}, row {first}"),
            (first, last) => format!("{path:?}, rows {first} to {last}"),
        }
    }

    /// Puts the file and row into an error about a sample.
    pub(crate) fn locate(&self, error: Error) -> Error {
        error.name_row(|id| self.name_rows(id..id + 1))
    }

    /// Returns the error for the bad row that is one too many.
    pub(crate) fn refuse_bad_row(&self, id: u64, problem: &str) -> Error {
        let advice = match self.source.most_bad_rows() {
            0 => "--skip-bad-rows would leave such rows out".to_owned(),
            most => format!("that is more bad rows than --skip-bad-rows {most} allows"),
        };
        Error::data(format!("{}: {problem} ({advice})", self.name_rows(id..id + 1)))
    }

    /// Returns a hash of the contents and the layout, which ignores where the files are.
    pub(crate) fn fingerprint(&self) -> u64 {
        let key = self.schema.fields().iter().fold(Key::new(0), |key, field| key.named(field.name()));
        let key = self.files.iter().fold(key, |key, file| match file {
            File::Present(opened, _) => key.named(&fingerprint(opened)),
            File::Gone(record) => key.named(&record.fingerprint),
        });
        self.blocks.iter().map(|block| block.ids.end).fold(key, Key::with).bits()
    }

    /// Makes the records one at a time, since keeping them would double the memory for each file.
    pub(crate) fn records(&self) -> impl Iterator<Item = FileRecord> {
        self.blocks.chunk_by(|left, right| left.file == right.file).map(|blocks| {
            match &self.files[blocks[0].file] {
                File::Present(opened, _) => {
                    let rows = blocks.iter().map(|block| block.ids.end - block.ids.start);
                    FileRecord::new(
                        opened,
                        blocks[0].ids.start,
                        rows.collect(),
                        self.file_bytes[blocks[0].file],
                    )
                }
                File::Gone(record) => FileRecord::clone(record),
            }
        })
    }
}

/// The form in `run.json`. The files are written one at a time, since there may be millions.
impl Serialize for Manifest {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Fields<'a> {
            rows: u64,
            blocks: usize,
            columns: Vec<Value>,
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            class_names: &'a BTreeMap<String, Vec<String>>,
            reading: Pinned,
            #[serde(serialize_with = "files")]
            files: &'a Manifest,
        }
        fn files<S: Serializer>(manifest: &Manifest, output: S) -> Result<S::Ok, S::Error> {
            output.collect_seq(manifest.records().map(|record| record.to_json()))
        }
        let fields = self.schema.fields().iter();
        let columns = fields.map(|one| json!({"name": one.name(), "type": one.data_type().to_string()}));
        Fields {
            rows: self.rows(),
            blocks: self.blocks.len(),
            columns: columns.collect(),
            class_names: &self.class_names,
            reading: self.pinned(),
            files: self,
        }
        .serialize(output)
    }
}
