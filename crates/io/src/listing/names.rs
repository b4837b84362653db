//! What the names of files and directories say.

use crate::Error;

/// The table formats whose files include superseded rows. Each has the folder that marks such a table, and an
/// ending of the names in that folder.
pub(super) const LAKES: [(&str, &str, &str); 3] =
    [("a Delta", DELTA_LOG, ""), ("an Iceberg", "metadata", ".metadata.json"), ("a Hudi", ".hoodie", "")];
pub(super) const DELTA_LOG: &str = "_delta_log";
pub(super) const STREAM_LOG: &str = "_spark_metadata";
/// Spark and Hadoop write unfinished output here.
const UNFINISHED: &str = "_temporary";

pub(crate) const COMPRESSED: [&str; 5] = ["gz", "zst", "bz2", "xz", "zip"];
/// Those that cannot be decoded are listed too, so that each is a bad row and does not stop its whole folder.
const IMAGES: [&str; 15] = [
    "png", "jpg", "jpeg", "jfif", "webp", "bmp", "gif", "tif", "tiff", "heic", "heif", "avif", "jxl", "ppm",
    "pgm",
];
const SIDECARS: [&str; 8] = ["csv", "tsv", "txt", "json", "xml", "yaml", "mat", "html"];
const TABLES: [&str; 14] = [
    "parquet",
    "arrow",
    "feather",
    "csv",
    "tsv",
    "jsonl",
    "ndjson",
    "tfrecord",
    "tfrecords",
    "npy",
    "npz",
    "avro",
    "tar",
    "txt",
];

pub(super) fn lake_refusal(table: &str, kind: &str) -> Error {
    let advice = match kind {
        "a Delta" => {
            "give exactly that folder, so that its log decides what is read, and choose rows with a filter stage"
        }
        _ => "export it to plain Parquet",
    };
    Error::data(format!("{table:?} is {kind} table, whose files include superseded rows; {advice}"))
}

/// Whether `name` is a marker, a checksum or unfinished output by Spark's rule, or another system's temporary
/// file.
pub(super) fn is_leftover(name: &str) -> bool {
    is_temporary(name) || (name.starts_with('_') && !name.contains('='))
}

/// The same rule for an image and its folders, where an underscore means nothing: cameras write `_DSC0001.JPG`.
pub(super) fn is_temporary(name: &str) -> bool {
    name.starts_with('.')
        || name.starts_with("~$")
        || ["._COPYING_", "_$folder$", ".tmp", ".bak", ".crdownload", "~"]
            .iter()
            .any(|ending| name.ends_with(ending))
        || ["Thumbs.db", "desktop.ini", "Icon\r", "__MACOSX", UNFINISHED].contains(&name)
}

/// Whether a file that a name leaves out would pass for data. `relative` is its path below what was given.
pub(super) fn looks_like_data(relative: &str) -> bool {
    let mut parts = relative.rsplit('/');
    let name = parts.next().unwrap_or_default().to_lowercase();
    let ending = name.rsplit('.').find(|part| !COMPRESSED.contains(part)).unwrap_or_default();
    (is_image(&name) || TABLES.contains(&ending))
        && !name.starts_with("._")
        && !parts.any(|folder| is_temporary(folder) || [DELTA_LOG, STREAM_LOG].contains(&folder))
}

/// Returns which part of a data set a path's words speak of. The last such word decides.
pub(super) fn split_of(relative: &str) -> Option<&'static str> {
    let splits = [
        ("training", &["train", "training"][..]),
        ("test", &["test", "testing", "t10k"]),
        ("validation", &["val", "valid", "validation", "dev", "eval"]),
    ];
    let mut words = relative.rsplit(|one: char| !one.is_ascii_alphanumeric());
    words.find_map(|word| {
        let word = word.trim_end_matches(|one: char| one.is_ascii_digit());
        splits
            .iter()
            .find(|(_, names)| names.iter().any(|name| word.eq_ignore_ascii_case(name)))
            .map(|(split, _)| *split)
    })
}

/// Whether a file among images is of a kind that holds none, such as a list of their labels.
pub(super) fn is_sidecar(name: &str) -> bool {
    name.rsplit_once('.')
        .is_some_and(|(_, ending)| SIDECARS.iter().any(|known| ending.eq_ignore_ascii_case(known)))
}

/// Whether the file is written for people, as a README is. Among documents, other Markdown files are data.
pub(super) fn is_note(name: &str, among_documents: bool) -> bool {
    let name = name.to_lowercase();
    let (stem, extension) = name.split_once('.').unwrap_or((&name, "txt"));
    let is_about_data = ["readme", "license", "licence", "notice"].contains(&stem);
    (extension == "md" && !among_documents) || (["md", "txt"].contains(&extension) && is_about_data)
}

pub(crate) fn is_image(name: &str) -> bool {
    name.rsplit_once('.')
        .is_some_and(|(_, ending)| IMAGES.iter().any(|image| ending.eq_ignore_ascii_case(image)))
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
