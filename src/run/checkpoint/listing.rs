//! The list of the training files. It is saved once, under its own hash, for all checkpoints that share it.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Result;
use crate::data::{FileRecord, Manifest};
use crate::run::directory::{Checksum, Hasher, LISTINGS, RunDirectory};
use crate::whole_file::Synced;

/// Where a checkpoint's list is. It is read only to say what has changed, or to follow files.
#[derive(Clone)]
pub(in crate::run) enum Listing {
    File { path: PathBuf, hash: String },
    InIndex(Arc<[FileRecord]>),
}

/// Returns a listing's name within the run directory.
pub(super) fn name(hash: &str) -> String {
    format!("{LISTINGS}/{hash}.jsonl")
}

pub(super) fn is_whole(path: &Path, hash: &str) -> bool {
    File::open(path).and_then(Checksum::of).is_ok_and(|found| found.xxh3 == hash)
}

/// Writes the manifest's listing unless it is there and whole, and returns its hash.
pub(super) fn save(directory: &RunDirectory, manifest: &Manifest) -> Result<String> {
    let write = |file: &mut dyn Write| -> io::Result<()> {
        manifest.records().try_for_each(|record| {
            serde_json::to_writer(&mut *file, &record)?;
            file.write_all(b"\n")
        })
    };
    let mut hasher = Hasher::default();
    write(&mut hasher)?;
    let hash = hasher.checksum().xxh3;
    if !is_whole(&directory.join(name(&hash))?, &hash) {
        directory.write(&name(&hash), Synced::Now, write)?;
        File::open(directory.join(LISTINGS)?)?.sync_all()?;
    }
    Ok(hash)
}

impl Listing {
    pub(super) fn in_file(run: &Path, hash: &str) -> Self {
        Self::File { path: run.join(name(hash)), hash: hash.to_owned() }
    }

    /// Returns `None` if the file is missing or damaged.
    pub(in crate::run) fn read(&self) -> Option<Vec<FileRecord>> {
        match self {
            Self::InIndex(records) => Some(records.to_vec()),
            Self::File { path, hash } => {
                let file = BufReader::new(File::open(path).ok().filter(|_| is_whole(path, hash))?);
                serde_json::Deserializer::from_reader(file).into_iter().collect::<Result<_, _>>().ok()
            }
        }
    }

    /// Says how the files of `now` differ from these.
    pub(super) fn describe_change(&self, now: &Manifest) -> String {
        let Some(before) = self.read() else {
            return format!("the files or columns have changed, and their list in {LISTINGS:?} is lost");
        };
        let changes = FileRecord::changes(&before, &now.records().collect::<Vec<_>>());
        match changes.len() {
            0 => "the columns to read, or the way to read them, have changed".to_owned(),
            1..=3 => {
                format!("{} (--follow-files takes such changes in at the next epoch)", changes.join(" and "))
            }
            count => format!(
                "{}, and {} more files have changed (--follow-files takes such changes in)",
                changes[..2].join(", "),
                count - 2
            ),
        }
    }
}
