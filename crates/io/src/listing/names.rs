//! What the names of files and directories say.

use crate::Error;

/// The table formats whose files include superseded rows. Each has the folder that marks such a table, and an
/// ending of the names in that folder.
pub(super) const LAKES: [(&str, &str, &str); 3] =
    [("a Delta", "_delta_log", ""), ("an Iceberg", "metadata", ".metadata.json"), ("a Hudi", ".hoodie", "")];

pub(super) fn lake_refusal(table: &str, kind: &str) -> Error {
    Error::data(format!(
        "{table:?} is {kind} table, whose files include superseded rows; export it to plain Parquet"
    ))
}

/// Whether `name` is a marker, a checksum or unfinished output by Spark's rule, or another system's temporary
/// file.
pub(super) fn is_leftover(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('='))
        || name.starts_with("~$")
        || ["._COPYING_", "_$folder$", ".tmp", ".bak", ".crdownload", "~"]
            .iter()
            .any(|ending| name.ends_with(ending))
        || ["Thumbs.db", "desktop.ini"].contains(&name)
}

/// Whether the file is written for people, as a README is. Among documents, other Markdown files are data.
pub(super) fn is_note(name: &str, among_documents: bool) -> bool {
    let name = name.to_lowercase();
    let (stem, extension) = name.split_once('.').unwrap_or((&name, "txt"));
    let is_about_data = ["readme", "license", "licence", "notice"].contains(&stem);
    (extension == "md" && !among_documents) || (["md", "txt"].contains(&extension) && is_about_data)
}

pub(super) fn is_image(name: &str) -> bool {
    name.rsplit_once('.')
        .is_some_and(|(_, ending)| ["png", "jpg", "jpeg"].contains(&&ending.to_lowercase()[..]))
}

pub(super) fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Returns the names that the label file of an IDX image file may have.
pub(super) fn label_files(images: &str) -> Vec<String> {
    let Some((before, after)) = images.rsplit_once("images").filter(|(_, after)| after.contains("idx3"))
    else {
        return Vec::new();
    };
    let labels = format!("{before}labels{}", after.replacen("idx3", "idx1", 1));
    let otherwise = labels.strip_suffix(".gz").map_or_else(|| format!("{labels}.gz"), str::to_owned);
    vec![labels, otherwise]
}
