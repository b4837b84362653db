//! The warnings that a manifest gives about its files.

use super::opening::OpenFile;
use super::path_columns::PathSchema;
use crate::data::source::Source;

/// The most warnings of one kind about single files.
const WARNINGS_SHOWN: usize = 3;

/// Joins the warnings of the listing, of each file, and about the classes.
pub(super) fn collect(
    listing: Vec<String>,
    files: &[&OpenFile],
    path_schema: &PathSchema,
    source: &Source,
) -> Vec<String> {
    [shortened(listing), file_warnings(files), class_warnings(path_schema, source)].concat()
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
    if ["train", "test"].iter().all(|set| path_schema.classes.iter().any(|class| class == set)) {
        warnings.push(String::from(
            "the folders \"train\" and \"test\" are taken for classes; give the one that holds the classes",
        ));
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
