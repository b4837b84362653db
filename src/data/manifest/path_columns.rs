//! Columns that a file's path gives: Hive's `name=value` directories, and an image's class.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use epochflow_io::listing::{FoundBy, ListedFile};
use epochflow_io::options::ReadOptions;
use epochflow_io::schema::cast_strictly;
use percent_encoding::percent_decode_str;

use crate::data::source::Source;
use crate::{Error, Result};

const NO_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

/// The columns that one file's path gives.
#[derive(Default)]
pub(super) struct PathColumns {
    pub(super) partitions: Box<[(String, Option<String>)]>,
    pub(super) image: Option<ImagePath>,
}

/// An image's path, and the places of its parts. There may be millions, so the text is shared.
pub(super) struct ImagePath {
    path: Arc<str>,
    class: Range<u32>,
    relative: u32,
}

impl ImagePath {
    fn class(&self) -> &str {
        &self.path[self.class.start as usize..self.class.end as usize]
    }

    /// Returns the path below the directory that the user gave.
    pub(super) fn relative(&self) -> &str {
        &self.path[self.relative as usize..]
    }
}

impl PathColumns {
    /// Parses a file's path. As in Spark, only the directories below the given one count, and those that
    /// `options` name as columns.
    pub(super) fn of(file: &ListedFile, is_image: bool, options: &ReadOptions) -> Self {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let directories: Vec<_> = file.path.rsplit('/').skip(1).collect();
        let partitions = directories.iter().enumerate().rev().filter_map(|(up, directory)| {
            let (name, value) = directory.split_once('=').filter(|(name, _)| !name.is_empty())?;
            let name = decode(name);
            (up + 1 < file.depth || options.names_column(&name))
                .then(|| (name, (value != NO_VALUE).then(|| decode(value))))
        });
        // As in torchvision, folders within a class's folder belong to it.
        let up = if file.found_by == FoundBy::Directory { file.depth.saturating_sub(2) } else { 0 };
        let end = file.path.rmatch_indices('/').nth(up).map_or(0, |(slash, _)| slash);
        let class = (end - directories.get(up).map_or(0, |class| class.len())) as u32..end as u32;
        let relative = (file.path.len() - file.relative().len()) as u32;
        Self {
            partitions: partitions.collect(),
            image: is_image.then(|| ImagePath { path: file.path.clone(), class, relative }),
        }
    }

    /// Returns whether the two differ in nothing but an image's own path.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.partitions == other.partitions
            && self.image.as_ref().map(ImagePath::class) == other.image.as_ref().map(ImagePath::class)
    }

    pub(super) fn names(&self, schema: &PathSchema) -> impl Iterator<Item = &str> {
        let label = (!schema.lacks_labels).then_some("label");
        let of_image = self.image.iter().flat_map(move |_| label.into_iter().chain(["class", "path"]));
        self.partitions.iter().map(|(name, _)| &name[..]).chain(of_image)
    }
}

/// The types and classes that all files' path columns have in common.
#[derive(Default)]
pub(super) struct PathSchema {
    types: BTreeMap<String, DataType>,
    /// The image folders in the order of their labels. It is empty if the folders are named by their labels.
    pub(super) classes: Vec<String>,
    /// Images to predict on may lie in any folder, and then have no `label`.
    lacks_labels: bool,
}

impl PathSchema {
    pub(super) fn new<'a>(all: impl Iterator<Item = &'a PathColumns> + Clone, source: &Source) -> Self {
        let mut values = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, value) in all.clone().flat_map(|path_columns| &path_columns.partitions) {
            values.entry(name).or_default().extend(value.as_deref());
        }
        let types = values.into_iter().map(|(name, values)| {
            let is_number =
                |value: &&str| value.parse::<f64>().is_ok_and(|number| number.abs() < 2_f64.powi(53));
            let data_type = match () {
                () if values.iter().all(|value| value.parse::<i64>().is_ok()) => DataType::Int64,
                () if values.iter().all(is_number) => DataType::Float64,
                () if values.iter().all(|value| value.parse::<chrono::NaiveDate>().is_ok()) => {
                    DataType::Date32
                }
                () => DataType::Utf8,
            };
            (name.clone(), data_type)
        });
        let folders: BTreeSet<_> =
            all.flat_map(|path_columns| &path_columns.image).map(ImagePath::class).collect();
        let is_named = folders
            .iter()
            .any(|folder| folder.parse::<u32>().is_err() || (folder.starts_with('0') && folder.len() > 1));
        let earlier = &source.training_schema.earlier_classes;
        let are_known = !folders.is_empty()
            && folders.iter().all(|folder| earlier.binary_search_by(|known| known[..].cmp(folder)).is_ok());
        let classes = source.training_schema.classes.clone().unwrap_or_else(|| match () {
            () if are_known => earlier.clone(),
            () if is_named => folders.iter().copied().map(str::to_owned).collect(),
            () => Vec::new(),
        });
        let mut schema = Self { types: types.collect(), classes, lacks_labels: false };
        schema.lacks_labels =
            source.may_lack_columns && folders.iter().any(|folder| schema.label(folder).is_err());
        schema
    }

    pub(super) fn data_type(&self, name: &str) -> DataType {
        self.types.get(name).cloned().unwrap_or(if name == "label" {
            DataType::Int64
        } else {
            DataType::Utf8
        })
    }

    /// Repeats the value of the path column `name` for `rows` rows, in the type `to`.
    pub(super) fn column(
        &self,
        path_columns: &PathColumns,
        name: &str,
        to: &DataType,
        rows: usize,
    ) -> Result<ArrayRef> {
        let partition = path_columns
            .partitions
            .iter()
            .rfind(|(known, _)| known == name)
            .map(|(_, value)| Ok(value.clone()));
        let value = partition.unwrap_or_else(|| {
            let image = path_columns.image.as_ref().expect("it is among the names");
            match name {
                "label" => self.label(image.class()),
                "class" => Ok(image.class().to_owned()),
                _ => Ok(image.relative().to_owned()),
            }
            .map(Some)
        });
        Ok(take(
            &cast_strictly(&StringArray::from(vec![value?]), to)?,
            &UInt32Array::from(vec![0; rows]),
            None,
        )?)
    }

    fn label(&self, class: &str) -> Result<String> {
        let label = if self.classes.is_empty() {
            class.parse().ok()
        } else {
            self.classes.binary_search_by(|known| known[..].cmp(class)).ok()
        };
        let unknown = || {
            Error::data(format!(
                "its folder {class:?} is no class of the training data; move it or leave it out"
            ))
        };
        label.map(|label: usize| label.to_string()).ok_or_else(unknown)
    }
}
