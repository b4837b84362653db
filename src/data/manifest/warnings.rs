//! The warnings that a manifest gives about its files.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use epochflow_io::columns::NameSet;
use epochflow_io::schema::misleading_extension;

use super::opening::OpenFile;
use super::path_columns::PathSchema;
use super::projection::{ColumnInput, Projection};
use crate::data::source::Source;
use crate::wording::counted;
use crate::{Error, Result};

/// The most warnings of one kind about single files.
const WARNINGS_SHOWN: usize = 3;

/// Joins the warnings of the listing, of each file, and about the classes.
pub(super) fn collect(
    listing: Vec<String>,
    files: &[&OpenFile],
    path_schema: &PathSchema,
    source: &Source,
) -> Vec<String> {
    [shortened(listing), file_warnings(files), shortened(copies(files)), class_warnings(path_schema, source)]
        .concat()
}

fn rows(file: &OpenFile) -> u64 {
    file.fragment.row_groups(&[]).iter().map(|group| group.rows).sum()
}

/// Returns what tells a file's rows from all others. An image is not read until it is needed, so only its path tells.
fn content(file: &OpenFile) -> u64 {
    if file.path_columns.image.is_some() { file.identity } else { file.fingerprint }
}

/// Warns of files with the same content, and of those with as many rows under one name in two formats.
fn copies(files: &[&OpenFile]) -> Vec<String> {
    let mut by_content = HashMap::new();
    let mut by_stem = HashMap::<_, &OpenFile>::new();
    let mut warnings = Vec::new();
    for &file in files.iter().filter(|file| file.identity != 0 && file.path_columns.image.is_none()) {
        let name = file.path.rfind('/').map_or(0, |at| at + 1);
        let stem = &file.path[..file.path[name..].find('.').map_or(file.path.len(), |len| name + len)];
        let twin = by_stem
            .insert(stem, file)
            .filter(|other| other.format != file.format && rows(other) == rows(file));
        let other = by_content.insert(content(file), file).or(twin);
        warnings.extend(other.map(|other| {
            format!("{:?} and {:?} look like copies of one table, and both are read", other.path, file.path)
        }));
    }
    warnings
}

/// Warns if any of the held-out files is among the training files, or a copy of one.
pub(super) fn overlap<'a>(
    training: impl Iterator<Item = &'a Arc<OpenFile>>,
    held_out: impl Iterator<Item = &'a Arc<OpenFile>>,
) -> Option<String> {
    let contents: HashSet<_> = held_out.filter(|file| file.identity != 0).map(|file| content(file)).collect();
    let mut shared = training.filter(|file| contents.contains(&content(file)));
    let first = shared.next()?;
    Some(format!(
        "the training data has {} of the held-out data, such as {:?}, so the evaluation is on rows that were trained",
        counted(1 + shared.count(), "file"),
        first.path
    ))
}

/// Warns of columns that may not mean what they seem to. It refuses an extension type if the columns were chosen.
pub(super) fn of_columns(
    files: &[&OpenFile],
    projections: &[Arc<Projection>],
    fields: &[Field],
    source: &Source,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (file, projection) in files.iter().zip(projections) {
        let schema = file.fragment.schema();
        for field in projection.stored.iter().map(|&at| schema.field(at)) {
            let Some(name) = misleading_extension(field) else { continue };
            let problem = format!(
                "{:?}: column {:?} has the extension type {name}, whose meaning is not in its stored values",
                file.path,
                field.name()
            );
            if source.columns.is_some() && !source.as_first_release() {
                return Err(Error::data(format!("{problem}; write it in a plain type, or leave it out")));
            }
            warnings.push(format!("{problem}; it is read as it is stored"));
        }
        let absent =
            fields.iter().zip(&projection.inputs).find(|(_, input)| matches!(input, ColumnInput::Absent));
        warnings.extend(absent.map(|(field, _)| {
            format!("{:?} has {:?} in no row, so it is null there", file.path, field.name())
        }));
    }
    let numbers = NameSet::new(&source.training_schema.numbers);
    let texts = fields.iter().filter(|field| {
        source.held_out && *field.data_type() == DataType::Utf8 && numbers.contains(field.name())
    });
    warnings.extend(texts.map(|field| {
        format!("column {:?} has text in the held-out data and numbers in training, where 007 has become 7; name it in --text", field.name())
    }));
    Ok(shortened(warnings))
}

fn file_warnings(files: &[&OpenFile]) -> Vec<String> {
    let each = files
        .iter()
        .flat_map(|file| file.fragment.warnings().into_iter().map(|text| format!("{:?} {text}", file.path)));
    shortened(each.collect())
}

/// Warns of image folders that hint at a path one level too high or too low.
fn class_warnings(path_schema: &PathSchema, source: &Source) -> Vec<String> {
    let mut warnings = Vec::new();
    // Images to predict on may lie in any folder.
    if source.may_lack_columns {
        return warnings;
    }
    if ["train", "test"].iter().all(|set| path_schema.classes.iter().any(|class| class == set)) {
        warnings.push(String::from(
            "the folders \"train\" and \"test\" are taken for classes; give the one that holds the classes",
        ));
    }
    let earlier = &source.training_schema.earlier_classes;
    if let Some(new) =
        path_schema.classes.iter().find(|class| !earlier.is_empty() && earlier.binary_search(class).is_err())
        && source.training_schema.classes.is_none()
    {
        warnings.push(format!("the model has not learnt the class {new:?}, so all classes are numbered anew, and its head's rows stand for others"));
    }
    if let [only] = &path_schema.classes[..]
        && source.training_schema.classes.is_none()
    {
        warnings.push(format!("all images have the class {only:?}, so the label 0; for more, give the folder that holds the classes"));
    }
    warnings
}

fn shortened(mut warnings: Vec<String>) -> Vec<String> {
    if let more @ 2.. = warnings.len().saturating_sub(WARNINGS_SHOWN) {
        warnings.truncate(WARNINGS_SHOWN);
        warnings.push(format!("there are {more} more such warnings about files"));
    }
    warnings
}
