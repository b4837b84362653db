//! WebDataset's shards: tar files in which neighbouring members with one stem are a row, with a column for each extension.

use std::collections::{BTreeMap, HashSet};
use std::io::{Cursor, Read, Seek};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use tar::{Archive, EntryType};

use crate::errors::{damaged, excerpt};
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::limits::{COLUMNS, RECORD_BYTES};
use crate::listing::is_image;
use crate::options::ReadOptions;
use crate::storage::Blob;
use crate::{Error, Result};

/// A block ends with the first row that takes it to this size. It shapes the sample order, so it must not change.
const BLOCK_BYTES: u64 = 4 << 20;
const TAR_BLOCK: u64 = 512;
const KEY: &str = "__key__";
/// These extensions have the types that the webdataset library decodes them to. All others are bytes.
const NUMBERS: [&str; 7] = ["cls", "cls2", "class", "count", "index", "inx", "id"];
const TEXTS: [&str; 5] = ["txt", "text", "transcript", "json", "jsn"];
/// The names that image folders have stand for a row's image and its `cls`, if they are asked for.
const IMAGE: &str = "image";
const LABEL: &str = "label";

pub(super) fn has_magic(head: &[u8]) -> bool {
    head.get(257..263).is_some_and(|magic| [b"ustar\0", b"ustar "].iter().any(|known| magic == *known))
}

pub(super) struct Shard {
    blob: Blob,
    schema: SchemaRef,
    /// The bytes and the row count of each block.
    blocks: Vec<(Range<u64>, u64)>,
    fingerprint: u64,
}

struct Row {
    key: String,
    /// Each member's extension in lower case, and where its bytes are.
    members: Vec<(String, Range<u64>)>,
}

impl Row {
    fn end(&self) -> u64 {
        self.members.last().map_or(0, |(_, bytes)| bytes.end.next_multiple_of(TAR_BLOCK))
    }

    fn member(&self, column: &str) -> Option<Range<usize>> {
        let stands_for = |extension: &str| match column {
            IMAGE => is_image_extension(extension),
            _ => column == LABEL && extension == "cls",
        };
        let exact = self.members.iter().find(|(extension, _)| extension == column);
        let (_, bytes) =
            exact.or_else(|| self.members.iter().find(|(extension, _)| stands_for(extension)))?;
        Some(bytes.start as usize..bytes.end as usize)
    }
}

fn is_image_extension(extension: &str) -> bool {
    !extension.contains('.') && is_image(&format!(".{extension}"))
}

fn broken(cause: impl std::fmt::Display) -> Error {
    damaged("tar", cause)
}

/// Hands each row to `take`, and returns where the last member ends.
fn for_each_row(input: impl Read + Seek, mut take: impl FnMut(Row) -> Result<()>) -> Result<u64> {
    let mut current = None::<Row>;
    let mut end = 0;
    for entry in Archive::new(input).entries_with_seek().map_err(broken)? {
        let entry = entry.map_err(broken)?;
        let bytes = entry.raw_file_position()..entry.raw_file_position().saturating_add(entry.size());
        end = bytes.end;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let (folder, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
        let top = path.split('/').next().unwrap_or_default();
        let is_metadata = top == "__MACOSX" || (top.starts_with("__") && top.ends_with("__"));
        let Some((stem, extension)) =
            name.split_once('.').filter(|(stem, _)| !stem.is_empty() && !is_metadata)
        else {
            continue;
        };
        match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous if entry.size() <= RECORD_BYTES => {}
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            _ => {
                return Err(Error::data(format!(
                    "{path:?} in it is a link, or no plain file of up to {} MiB; write it with tar --dereference --hard-dereference",
                    RECORD_BYTES >> 20
                )));
            }
        }
        let key = format!("{folder}{stem}");
        current.take_if(|row| row.key != key).map(&mut take).transpose()?;
        let row = current.get_or_insert(Row { key, members: Vec::new() });
        let extension = extension.to_lowercase();
        if row.members.iter().any(|(known, _)| *known == extension) {
            return Err(Error::data(format!(
                "{path:?} is in it twice in a row; give each sample a key of its own"
            )));
        }
        row.members.push((extension, bytes));
    }
    current.map(take).transpose()?;
    Ok(end)
}

impl Shard {
    pub(super) fn open(blob: Blob, options: &ReadOptions) -> Result<Self> {
        let mut blocks = Vec::<(Range<u64>, u64)>::new();
        let mut extensions = BTreeMap::new();
        let mut keys = HashSet::new();
        let end = for_each_row(blob.stream(), |row| {
            let extensions_in_row = || row.members.iter().map(|(extension, _)| extension);
            let images: Vec<_> =
                extensions_in_row().filter(|extension| is_image_extension(extension)).collect();
            if images.len() > 1 && options.names_column(IMAGE) && !extensions_in_row().any(|own| own == IMAGE)
            {
                return Err(Error::data(format!(
                    "{:?} has the images {images:?}; name one of those columns in the place of \"image\"",
                    row.key
                )));
            }
            for (extension, _) in &row.members {
                let next = extensions.len();
                extensions.entry(extension.clone()).or_insert(next);
            }
            match blocks.last_mut() {
                Some((bytes, rows)) if bytes.end - bytes.start < BLOCK_BYTES => {
                    (bytes.end, *rows) = (row.end(), *rows + 1)
                }
                last => {
                    let start = last.map_or(0, |(bytes, _)| bytes.end);
                    blocks.push((start..row.end(), 1));
                }
            }
            match keys.replace(row.key) {
                Some(key) => Err(Error::data(format!(
                    "the members of {key:?} do not stand together, so they would be two rows; write it with tar --sort=name"
                ))),
                None if extensions.len() > COLUMNS => {
                    Err(broken(format!("it has over {COLUMNS} extensions")))
                }
                None => Ok(()),
            }
        })?;
        if end.saturating_add(TAR_BLOCK) > blob.len() - blob.len() % TAR_BLOCK {
            return Err(broken("it has no end marker, so it is cut short"));
        }
        let rest = blob.read_up_to(end.next_multiple_of(TAR_BLOCK), 1 << 20)?;
        if rest
            .windows(2 * TAR_BLOCK as usize)
            .step_by(TAR_BLOCK as usize)
            .any(|pair| pair[..512] == [0; 512] && has_magic(&pair[512..]))
        {
            return Err(broken("another archive follows its end marker"));
        }

        let mut names: Vec<_> = extensions.keys().map(String::as_str).collect();
        names.sort_by_key(|name| extensions[*name]);
        let has_image = names.iter().any(|name| is_image_extension(name));
        let aliases = [(IMAGE, has_image), (LABEL, extensions.contains_key("cls"))].into_iter();
        names.extend(
            aliases
                .filter(|(name, is_there)| {
                    *is_there && options.names_column(name) && !extensions.contains_key(*name)
                })
                .map(|(name, _)| name),
        );
        let as_text = options.all_text_columns();
        let field = |name: &str| match name {
            _ if name == KEY || TEXTS.contains(&name) || as_text.contains(name) => {
                Field::new(name, DataType::Utf8, true)
            }
            _ if name == LABEL || NUMBERS.contains(&name) => Field::new(name, DataType::Int64, true),
            _ => Field::new(name, DataType::Binary, true),
        };
        let schema = Arc::new(Schema::new([KEY].into_iter().chain(names).map(field).collect::<Fields>()));
        Ok(Self { fingerprint: blob.fingerprint()?, blob, schema, blocks })
    }
}

/// Converts a column's members. One that `parse` refuses becomes a null and a bad row.
fn parsed<'a, T>(
    cells: impl Iterator<Item = Option<&'a [u8]>>,
    parse: impl Fn(&'a str) -> Option<T>,
    mut refuse: impl FnMut(usize, &[u8]),
) -> Vec<Option<T>> {
    let convert = |(row, cell): (usize, Option<&'a [u8]>)| {
        let value = str::from_utf8(cell?).ok().and_then(&parse);
        if value.is_none() {
            refuse(row, cell?);
        }
        value
    };
    cells.enumerate().map(convert).collect()
}

impl Fragment for Shard {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, _: &[usize]) -> Vec<RowGroup> {
        self.blocks
            .iter()
            .map(|(bytes, rows)| RowGroup { rows: *rows, bytes: bytes.end - bytes.start, divisible: false })
            .collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let bytes = self.blob.read(self.blocks[group].0.clone())?;
        let mut rows = Vec::new();
        for_each_row(Cursor::new(&bytes), |row| {
            rows.push(row);
            Ok(())
        })?;
        let mut decoded = Decoded::default();
        for field in columns.iter().map(|&at| self.schema.field(at)) {
            let cells = rows.iter().map(|row| bytes.get(row.member(field.name())?));
            let refuse = |row: usize, cell: &[u8]| {
                let cell = excerpt(&String::from_utf8_lossy(cell));
                let problem = format!(
                    "{:?}, column {:?} is {cell}, which is no {}; mend it, or for words give --text",
                    rows[row].key,
                    field.name(),
                    field.data_type()
                );
                decoded.bad.entry(row).or_insert(problem);
            };
            let array: ArrayRef = match field.data_type() {
                _ if field.name() == KEY => {
                    Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row.key)))
                }
                DataType::Int64 => {
                    Arc::new(Int64Array::from(parsed(cells, |text| text.trim().parse().ok(), refuse)))
                }
                DataType::Utf8 => Arc::new(StringArray::from(parsed(cells, Some, refuse))),
                _ => Arc::new(BinaryArray::from_iter(cells)),
            };
            decoded.columns.push(array);
        }
        Ok(decoded)
    }

    fn details(&self) -> Option<String> {
        Some(
            "the members that agree up to a name's first dot are a row; folders of classes must be unpacked"
                .to_owned(),
        )
    }

    fn has_optional_columns(&self) -> bool {
        true
    }

    /// The system caches a local file, and there is nothing to decode.
    fn is_worth_caching(&self) -> bool {
        self.blob.is_remote()
    }
}
