//! A folder's own record of which of its files are data: the state of Hugging Face's `save_to_disk`, the log of a Spark
//! stream, and the commit files of Databricks. The other files hold rows that were cached, retried or replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use epochflow_core::wording::counted;
use memchr::memmem;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::file::{FoundBy, ListedFile};
use super::names::STREAM_LOG;
use crate::errors::damaged;
use crate::limits::RECORD_BYTES;
use crate::{Error, Result};

const STATE: &str = "state.json";
const SPLITS: &str = "dataset_dict.json";
const INFO: &str = "dataset_info.json";
const STARTED: &str = "_started_";
const COMMITTED: &str = "_committed_";

pub(super) fn is_record(name: &str) -> bool {
    [STATE, STREAM_LOG].contains(&name) || name.starts_with(STARTED) || name.starts_with(COMMITTED)
}

/// What the records in one folder say.
#[derive(Default)]
struct Record {
    /// The names of the files that are data.
    listed: BTreeSet<String>,
    /// Whether no other file is, in the folders below too.
    is_complete: bool,
    /// Otherwise these are left out, and so are the files of these transactions that are not listed.
    removed: BTreeSet<String>,
    transactions: BTreeSet<String>,
    /// The record's path, for messages.
    path: String,
}

impl Record {
    fn excludes(&self, name: &str) -> bool {
        let transaction = name.split_once("-tid-").and_then(|(_, rest)| rest.split('-').next());
        let is_covered = self.is_complete || transaction.is_some_and(|id| self.transactions.contains(id));
        self.removed.contains(name) || (is_covered && !self.listed.contains(name))
    }
}

fn parse<T: DeserializeOwned>(file: &ListedFile) -> Result<serde_json::Result<T>> {
    Ok(serde_json::from_slice(&file.blob.read_up_to(0, RECORD_BYTES)?))
}

fn unreadable(file: &ListedFile, cause: impl std::fmt::Display) -> Error {
    damaged("the record of its folder's files", cause).within(format!("{:?}", file.path))
}

/// Returns the files of a saved data set, or `None` if this is another file of that name.
fn saved_files(state: &ListedFile) -> Result<Option<BTreeSet<String>>> {
    #[derive(Deserialize)]
    struct State {
        _data_files: Vec<Entry>,
        _indices_data_files: Option<Vec<Entry>>,
    }
    #[derive(Deserialize)]
    struct Entry {
        filename: String,
    }
    match parse(state)? {
        Ok(State { _indices_data_files: Some(indices), .. }) if !indices.is_empty() => {
            Err(Error::data(format!(
                "{:?} selects rows by an index; load the data set, call flatten_indices, and save it again",
                state.path
            )))
        }
        Ok(State { _data_files: files, .. }) => {
            Ok(Some(files.into_iter().map(|file| file.filename).collect()))
        }
        Err(cause) if memmem::find(&state.blob.read_up_to(0, 4096)?, b"_data_files").is_some() => {
            Err(unreadable(state, cause))
        }
        Err(_) => Ok(None),
    }
}

/// Returns the files that a stream has committed. A compacted batch repeats all that came before it.
fn streamed_files(log: &[&ListedFile]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Entry {
        path: String,
        action: String,
    }
    let number = |file: &ListedFile| file.name().trim_end_matches(".compact").parse::<u64>().ok();
    let batches: BTreeMap<_, _> = log.iter().filter_map(|file| Some((number(file)?, file))).collect();
    let compacted =
        batches.iter().rfind(|(_, file)| file.name().ends_with(".compact")).map_or(0, |(at, _)| *at);
    let mut names = BTreeSet::new();
    for (_, batch) in batches.range(compacted..) {
        let bytes = batch.blob.read(0..batch.blob.len())?;
        let entries = bytes.strip_prefix(b"v1").ok_or_else(|| unreadable(batch, "it is not of version 1"))?;
        for entry in serde_json::Deserializer::from_slice(entries).into_iter() {
            let Entry { path, action } = entry.map_err(|cause| unreadable(batch, cause))?;
            let name = path.rsplit('/').next().unwrap_or_default();
            if action == "add" {
                names.insert(name.to_owned())
            } else {
                names.remove(name)
            };
        }
    }
    Ok(names)
}

fn add_commit(record: &mut Record, file: &ListedFile) -> Result<()> {
    #[derive(Deserialize)]
    struct Commit {
        added: Vec<String>,
        removed: Vec<String>,
    }
    record
        .transactions
        .insert(file.name().trim_start_matches(STARTED).trim_start_matches(COMMITTED).to_owned());
    if file.name().starts_with(COMMITTED) && file.blob.len() > 0 {
        let Commit { added, removed } = parse(file)?.map_err(|cause| unreadable(file, cause))?;
        record.listed.extend(added);
        record.removed.extend(removed);
    }
    Ok(())
}

fn folder_of(file: &ListedFile) -> &Path {
    Path::new(file.directory())
}

fn find_records<'a>(files: impl Iterator<Item = &'a ListedFile>) -> Result<BTreeMap<&'a Path, Record>> {
    let mut records = BTreeMap::<_, Record>::new();
    let mut logs = BTreeMap::<_, Vec<_>>::new();
    let complete =
        |listed, path: &str| Record { listed, is_complete: true, path: path.to_owned(), ..Record::default() };
    for file in files {
        if file.name() == STATE {
            records.extend(saved_files(file)?.map(|listed| (folder_of(file), complete(listed, &file.path))));
        } else if file.name().starts_with(STARTED) || file.name().starts_with(COMMITTED) {
            let record = records.entry(folder_of(file)).or_default();
            record.path = format!("{}{COMMITTED}*", file.directory());
            add_commit(record, file)?;
        } else if folder_of(file).ends_with(STREAM_LOG) {
            logs.entry(folder_of(file)).or_default().push(file);
        }
    }
    for (folder, log) in logs {
        records.insert(
            folder.parent().unwrap_or(folder),
            complete(streamed_files(&log)?, &folder.to_string_lossy()),
        );
    }
    Ok(records)
}

/// Refuses a saved `DatasetDict` of several splits, and returns whether the file is the list of a single one.
fn is_only_split(file: &ListedFile) -> Result<bool> {
    #[derive(Deserialize)]
    struct Splits {
        splits: Vec<String>,
    }
    match (file.name() == SPLITS).then(|| parse(file)).transpose()? {
        Some(Ok(Splits { splits })) if splits.len() > 1 => Err(Error::data(format!(
            "{:?} holds the splits {splits:?}; give the folder of one, such as {:?}",
            file.directory(),
            format!("{}{}", file.directory(), splits[0])
        ))),
        found => Ok(matches!(found, Some(Ok(_)))),
    }
}

/// Leaves out of `files` what the records among them and among `hidden` do not list, and returns warnings. A file that the
/// user has named stays, and so does every file unless the records `decide`.
pub(super) fn apply(files: &mut Vec<ListedFile>, hidden: &[ListedFile], decide: bool) -> Result<Vec<String>> {
    let records = find_records(files.iter().chain(hidden))?;
    let mut stays = Vec::with_capacity(files.len());
    let mut unlisted = BTreeMap::<_, Vec<_>>::new();
    let mut present = BTreeMap::<_, BTreeSet<_>>::new();
    for file in files.iter() {
        let Some((folder, record)) =
            folder_of(file).ancestors().find_map(|folder| records.get_key_value(folder))
        else {
            stays.push(!is_only_split(file)?);
            continue;
        };
        if file.found_by == FoundBy::Directory
            && Path::new(file.relative()).iter().count()
                > folder_of(file).iter().count() - folder.iter().count()
        {
            present.entry(folder).or_default().insert(file.name());
        }
        let is_metadata = [STATE, INFO].contains(&file.name());
        let is_left_out =
            record.excludes(file.name()) && ((decide && file.found_by != FoundBy::Name) || is_metadata);
        if record.excludes(file.name()) && !is_metadata {
            unlisted.entry((&record.path, is_left_out)).or_default().push(&file.path);
        }
        stays.push(!is_left_out);
    }

    let mut warnings = Vec::new();
    for (folder, names) in present {
        let Record { listed, removed, path, .. } = &records[folder];
        if let Some(name) = listed.difference(removed).find(|name| !names.contains(&name[..])) {
            let problem = format!("{path:?} lists {name:?}, which is not there");
            if path.ends_with(STATE) {
                return Err(Error::data(format!("{problem}; copy the whole folder again")));
            }
            // Old files of a table are often deleted on purpose.
            warnings.push(format!("{problem}, so its rows are missing"));
        }
    }
    for ((record, is_left_out), paths) in unlisted {
        let fate = if is_left_out { "left out" } else { "read all the same, which may repeat rows" };
        let files = counted(paths.len() as u64, "file");
        warnings.push(format!("{record:?} does not list {files} such as {:?}; those are {fate}", paths[0]));
    }
    let mut stays = stays.into_iter();
    files.retain(|_| stays.next() == Some(true));
    Ok(warnings)
}
