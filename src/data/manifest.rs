//! The manifest: the files in order, their rows, and the blocks that they are read in.
//!
//! A sample's id is its row number across the manifest.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{Schema, SchemaRef};
use serde_json::{Value, json};

use super::listing::Listing;
use super::source::{Location, Source};
use super::table::{Cursor, Pinned, Table};
use super::{columns, idx, memory::InMemory, parquet::Parquet};
use crate::plan::Key;
use crate::{Error, Result};

/// A larger row group is split. Both limits shape the sample order, so they must not change.
const BLOCK_BYTES: u64 = 4 << 20;
const BLOCK_ROWS: u64 = 1 << 16;
/// About 60 TB of data. A damaged footer must not make us list more.
const MOST_BLOCKS: u64 = 1 << 24;

pub(crate) struct Manifest {
    schema: SchemaRef,
    files: Vec<File>,
    blocks: Vec<Block>,
    bytes: u64,
    pub(crate) warnings: Vec<String>,
}

struct File {
    name: String,
    table: Box<dyn Table>,
    /// Where the manifest's columns are in this file.
    columns: Vec<usize>,
    ids: Range<u64>,
}

struct Block {
    file: usize,
    group: usize,
    /// Counted within the group.
    first_row: u64,
    ids: Range<u64>,
}

impl Manifest {
    /// Lists and checks every file, without reading rows.
    pub(crate) fn open(source: &Source) -> Result<Self> {
        let mut tables: Vec<(String, Box<dyn Table>)> = Vec::new();
        let mut warnings = Vec::new();
        match &source.location {
            Location::Memory(batches) => {
                for (index, batch) in batches.iter().enumerate() {
                    tables.push((format!("batch {index} in memory"), Box::new(InMemory(batch.clone()))));
                }
            }
            Location::Files(paths) => {
                let listing = Listing::new(paths, source.held_out)?;
                for path in &listing.files {
                    let table = open_file(path).map_err(|error| error.within(format!("{path:?}")))?;
                    tables.push((path.to_string_lossy().into_owned(), table));
                }
                warnings = listing.warnings;
            }
        }
        // Spark writes files with no rows, and their columns do not matter.
        tables.retain(|(_, table)| table.groups(&[]).iter().any(|group| group.rows > 0));
        let schema = match tables.first() {
            Some((name, table)) => wanted_schema(&table.schema(), source.columns.as_deref())
                .map_err(|error| error.within(format!("{name:?}{}", lacking(name, &table.schema()))))?,
            None => Schema::empty(),
        };
        let mut manifest =
            Self { schema: Arc::new(schema), files: Vec::new(), blocks: Vec::new(), bytes: 0, warnings };
        for (name, table) in tables {
            manifest.add(&name, table).map_err(|error| error.within(format!("{name:?}")))?;
        }
        Ok(manifest)
    }

    fn add(&mut self, name: &str, table: Box<dyn Table>) -> Result<()> {
        let columns = self.find_columns(&table.schema())?;
        let first_id = self.rows();
        for (group, size) in table.groups(&columns).into_iter().enumerate() {
            let parts = size.bytes.div_ceil(BLOCK_BYTES).max(size.rows.div_ceil(BLOCK_ROWS));
            if parts > MOST_BLOCKS - self.blocks.len() as u64 {
                return Err(Error::data(format!(
                    "its {} rows take the data past {MOST_BLOCKS} blocks; check that it is not damaged",
                    size.rows
                )));
            }
            let block_rows = size.rows.div_ceil(parts.max(1)).max(1);
            for first_row in (0..size.rows).step_by(block_rows as usize) {
                let ids = self.rows()..self.rows() + block_rows.min(size.rows - first_row);
                self.blocks.push(Block { file: self.files.len(), group, first_row, ids });
            }
            self.bytes += size.bytes;
        }
        self.files.push(File { name: name.to_owned(), table, columns, ids: first_id..self.rows() });
        Ok(())
    }

    fn find_columns(&self, stored: &Schema) -> Result<Vec<usize>> {
        let by_name = positions(stored);
        let find = |wanted: &arrow::datatypes::FieldRef| {
            let name = wanted.name();
            let at = *by_name.get(name.as_str()).ok_or_else(|| columns::missing(stored, name))?;
            let found = columns::canonical(name, stored.field(at).data_type());
            if found != **wanted {
                return Err(Error::data(format!(
                    "column {name:?} is {}, but {} in {:?}; write them with one type",
                    found.data_type(),
                    wanted.data_type(),
                    self.files.first().map_or("the first file", |file| &file.name),
                )));
            }
            Ok(at)
        };
        self.schema.fields().iter().map(find).collect()
    }

    pub(crate) fn rows(&self) -> u64 {
        self.blocks.last().map_or(0, |block| block.ids.end)
    }

    /// The decoded size of an average row, as the files' metadata gives it.
    pub(crate) fn row_bytes(&self) -> u64 {
        self.bytes.div_ceil(self.rows().max(1)).max(1)
    }

    pub(crate) fn block_rows(&self) -> Vec<u64> {
        self.blocks.iter().map(|block| block.ids.end - block.ids.start).collect()
    }

    pub(crate) fn ids(&self, block: u32) -> Range<u64> {
        self.blocks[block as usize].ids.clone()
    }

    pub(crate) fn block_of(&self, id: u64) -> u32 {
        self.blocks.partition_point(|block| block.ids.end <= id) as u32
    }

    /// The file and the rows in it, counted from 0, of some ids within one file.
    pub(crate) fn name_rows(&self, ids: Range<u64>) -> String {
        let Some(block) = self.blocks.get(self.block_of(ids.start) as usize) else {
            return format!("sample {}", ids.start);
        };
        let file = &self.files[block.file];
        match (ids.start - file.ids.start, ids.end - 1 - file.ids.start) {
            (first, last) if first == last => format!("{:?}, row {first}", file.name),
            (first, last) => format!("{:?}, rows {first} to {last}", file.name),
        }
    }

    /// Puts the file and row into an error about a sample.
    pub(crate) fn locate(&self, error: Error) -> Error {
        error.name_row(|id| self.name_rows(id..id + 1))
    }

    /// A hash of the contents and the layout, which ignores where the files are.
    pub(crate) fn fingerprint(&self) -> u64 {
        let names = self.schema.fields().iter().map(|field| field.name());
        let key = names.fold(Key::new(0), |key, name| key.named(name));
        let contents = self.files.iter().map(|file| file.table.fingerprint());
        contents.chain(self.blocks.iter().map(|block| block.ids.end)).fold(key, Key::with).bits()
    }

    /// Each file's path and fingerprint.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.files.iter().map(|file| (&file.name[..], file.table.fingerprint()))
    }

    pub(crate) fn to_json(&self) -> Value {
        let files = self.files.iter().map(|file| {
            json!({
                "path": file.name,
                "first_sample_id": file.ids.start,
                "rows": file.ids.end - file.ids.start,
                "fingerprint": format!("{:016x}", file.table.fingerprint()),
            })
        });
        let columns = self.schema.fields().iter();
        let columns = columns.map(|one| json!({"name": one.name(), "type": one.data_type().to_string()}));
        json!({
            "rows": self.rows(),
            "blocks": self.blocks.len(),
            "columns": columns.collect::<Vec<_>>(),
            "files": files.collect::<Vec<_>>(),
        })
    }
}

fn open_file(path: &Path) -> Result<Box<dyn Table>> {
    let mut magic = Vec::new();
    Pinned::new(path)?.1.take(4).read_to_end(&mut magic)?;
    match &magic[..] {
        [] => Err(Error::data("the file is empty; write it again or remove it")),
        b"PAR1" => Ok(Box::new(Parquet::open(path)?)),
        _ if magic.starts_with(&idx::GZIP_MAGIC) || idx::value_type(&magic).is_some() => {
            Ok(Box::new(idx::Idx::open(path)?))
        }
        _ => Err(Error::data("is neither Parquet nor IDX; convert it to one of those or leave it out")),
    }
}

/// Why a file may lack a column that the user expects.
fn lacking(path: &str, schema: &Schema) -> &'static str {
    if Path::new(path).parent().is_some_and(|directory| directory.to_string_lossy().contains('=')) {
        " (a directory's name=value gives no column)"
    } else if path.contains("idx3") && schema.fields().len() == 1 {
        " (no file named with labels-idx1 is beside it)"
    } else {
        ""
    }
}

fn positions(schema: &Schema) -> HashMap<&str, usize> {
    schema.fields().iter().enumerate().map(|(at, field)| (field.name().as_str(), at)).collect()
}

/// The wanted columns in the first file's order.
fn wanted_schema(first: &Schema, wanted: Option<&[String]>) -> Result<Schema> {
    let mut chosen = match wanted {
        Some(wanted) => {
            let each = wanted.iter().map(|one| columns::select(first, one));
            each.collect::<Result<Vec<_>>>()?.concat()
        }
        None => (0..first.fields().len()).collect(),
    };
    if chosen.is_empty() {
        return Err(Error::settings("no column is chosen; name at least one"));
    }
    chosen.sort_unstable();
    chosen.dedup();
    let fields = chosen.into_iter().map(|at| first.field(at));
    let fields: Vec<_> = fields.map(|one| columns::canonical(one.name(), one.data_type())).collect();
    let schema = Schema::new(fields);
    if positions(&schema).len() < schema.fields().len() {
        return Err(Error::data("two columns have the same name; rename one"));
    }
    Ok(schema)
}

/// Reads blocks on one thread.
pub(crate) struct Reader {
    manifest: Arc<Manifest>,
    cursor: Cursor,
}

impl Reader {
    pub(crate) fn new(manifest: Arc<Manifest>) -> Self {
        Self { manifest, cursor: None }
    }

    /// The block's rows under the manifest's schema.
    pub(crate) fn read(&mut self, block: u32) -> Result<RecordBatch> {
        let manifest = &self.manifest;
        let block = &manifest.blocks[block as usize];
        let file = &manifest.files[block.file];
        let rows = block.ids.end - block.ids.start;
        let range = block.first_row..block.first_row + rows;
        file.table
            .read(&file.columns, block.group, range, &mut self.cursor)
            .and_then(|stored| conform(&stored, &manifest.schema, rows))
            .map_err(|error| error.within(manifest.name_rows(block.ids.clone())))
    }
}

fn conform(stored: &RecordBatch, schema: &SchemaRef, rows: u64) -> Result<RecordBatch> {
    if stored.num_rows() as u64 != rows {
        return Err(Error::data(format!(
            "{} rows were there to read; replace the file or leave it out",
            stored.num_rows()
        )));
    }
    let by_name = positions(stored.schema_ref());
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let columns = schema.fields().iter().map(|field| {
        cast_with_options(stored.column(by_name[field.name().as_str()]), field.data_type(), &strict)
    });
    let options = RecordBatchOptions::new().with_row_count(Some(stored.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)?)
}
