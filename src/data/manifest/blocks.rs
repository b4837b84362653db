//! The files and blocks of a manifest, and what is asked of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::cache::Cache;
use super::opening::OpenFile;
use super::path_columns::PathSchema;
use super::projection::Projection;
use super::record::{FileRecord, fingerprint};
use super::rules::Rule;
use super::warnings;
use crate::data::source::{Pinned, Source};
use crate::order::{BlockIndex, Key};
use crate::{Error, Result};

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
    pub(super) rows: u64,
    pub(super) bytes: u64,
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

impl Manifest {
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
