//! Checkpoints on disk: a folder each, which appears whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::format::{
    CHECKSUMS, Checksums, INDEX, LISTING, OpenCheckpoint, Saved, folder_name, is_damage, read_checksums,
};
use crate::nn::Piece;
use crate::run::directory::{
    CHECKPOINTS, Checksum, Hasher, LISTINGS, LogChecksums, MODEL, RunDirectory, numbered,
};
use crate::{Error, Result};

const UNFINISHED: &str = ".unfinished";
/// This suffix marks a checkpoint while another of the same step takes its place.
const REPLACED: &str = ".replaced";
/// A link to the checkpoint that is never pruned.
const BEST: &str = "best";

/// What goes into one file of a checkpoint.
pub(super) enum Content {
    Pieces(Vec<Piece>),
    /// The file with this hash in the checkpoint that is being replaced.
    Unchanged(String),
}

/// The directory of a run's checkpoints.
#[derive(Clone)]
pub(in crate::run) struct Store {
    pub(super) run: RunDirectory,
}

impl Store {
    pub(in crate::run) fn new(run: &RunDirectory) -> Self {
        Self { run: run.clone() }
    }

    /// Returns the newest checkpoint that is whole. Any that are passed over are named in `warnings`.
    pub(in crate::run) fn newest(&self, warnings: &mut Vec<String>) -> Result<Option<(PathBuf, Saved)>> {
        let mut damaged = Vec::new();
        for (_, folder) in self.list()?.into_iter().rev() {
            match OpenCheckpoint::open(&folder).and_then(OpenCheckpoint::verified) {
                Ok(whole) => {
                    warnings.extend(damaged.iter().map(|one| format!("{one}, so it is passed over")));
                    let saved = whole.decode(&self.run.join("")?);
                    let saved = saved.map_err(|error| error.within(format!("{folder:?}")))?;
                    return Ok(Some((folder, saved)));
                }
                Err(cause) if is_damage(&cause) => {
                    let is_best = fs::read_link(self.path(BEST)?).is_ok_and(|best| folder.ends_with(best));
                    let best = if is_best { "best " } else { "" };
                    damaged.push(format!("the {best}checkpoint {folder:?} is damaged ({cause})"));
                }
                Err(cause) => return Err(Error::file("read", &folder, cause)),
            }
        }
        match damaged.first() {
            Some(newest) => Err(Error::data(format!(
                "{newest}, and no other is whole; restore one, or choose another --out"
            ))),
            None => Ok(None),
        }
    }

    /// Writes the checkpoint of `steps`, and returns its folder and its checksums.
    pub(super) fn save(
        &self,
        steps: u64,
        files: Vec<(&str, Content)>,
        listing: &str,
    ) -> Result<(PathBuf, Checksums)> {
        let folder = self.path(&folder_name(steps))?;
        let mut checksums = Checksums::from([(LISTING.to_owned(), listing.to_owned())]);
        self.install(steps, |unfinished| {
            let write = || -> io::Result<()> {
                for (name, content) in files {
                    let hash = write_file(&unfinished.join(name), content, &folder.join(name))?;
                    checksums.insert(name.to_owned(), hash);
                }
                let content = Content::Pieces(vec![serde_json::to_vec_pretty(&checksums)?.into()]);
                write_file(&unfinished.join(CHECKSUMS), content, &folder).map(drop)
            };
            write().map(|()| true).map_err(|cause| Error::file("write", &folder, cause))
        })?;
        Ok((folder, checksums))
    }

    /// Makes a folder the checkpoint of `steps`, if `fill` says that it has put a whole one there.
    pub(super) fn install(&self, steps: u64, fill: impl FnOnce(&Path) -> Result<bool>) -> Result<bool> {
        let folder = self.path(&folder_name(steps))?;
        let failed = |cause| Error::file("write", &folder, cause);
        let unfinished = folder.with_file_name(UNFINISHED);
        let _ = fs::remove_dir_all(&unfinished);
        let is_whole = fs::create_dir_all(&unfinished).map_err(failed).and_then(|()| fill(&unfinished));
        self.run.check()?;
        if !matches!(is_whole, Ok(true)) {
            let _ = fs::remove_dir_all(&unfinished);
            // An empty directory would pass for a run.
            let _ = fs::remove_dir(folder.with_file_name(""));
            return is_whole;
        }
        let rename = || {
            File::open(&unfinished)?.sync_all()?;
            self.run.check().map_err(io::Error::other)?;
            if folder.exists() {
                let replaced = folder.with_extension(&REPLACED[1..]);
                let _ = fs::remove_dir_all(&replaced);
                fs::rename(&folder, replaced)?;
            }
            fs::rename(&unfinished, &folder)?;
            folder.ancestors().skip(1).take(2).try_for_each(|above| File::open(above)?.sync_all())
        };
        let renamed = rename().map_err(failed);
        self.run.check().and(renamed).map(|()| true)
    }

    /// Removes the checkpoints beyond the newest `keep` and the best, and the listings that only they had.
    pub(super) fn prune(&self, keep: usize, best: &BTreeMap<u64, u64>) -> Result<()> {
        self.link_best(best)?;
        let all = numbered(&self.path("")?, "")?;
        let old =
            all.into_iter().rev().skip(keep).filter(|(steps, _)| !best.values().any(|best| best == steps));
        old.chain(numbered(&self.path("")?, REPLACED)?).try_for_each(|(_, old)| self.remove(&old))?;

        let listings = self.run.join(LISTINGS)?;
        let listings: Vec<_> = fs::read_dir(listings).into_iter().flatten().flatten().collect();
        if listings.len() > 1 {
            let checksums = self.list()?.into_iter().flat_map(|(_, folder)| read_checksums(&folder));
            let used: BTreeSet<_> = checksums.filter_map(|mut checksums| checksums.remove(LISTING)).collect();
            for path in listings.iter().map(fs::DirEntry::path) {
                if !path.file_stem().is_some_and(|hash| used.contains(&*hash.to_string_lossy())) {
                    let _ = fs::remove_file(path);
                }
            }
        }
        Ok(())
    }

    /// Moves aside the checkpoints that were passed over for the one in `folder`, since some of their files may
    /// be whole. A saved model goes with the newest, as this start would replace it, perhaps by an earlier one.
    pub(in crate::run) fn go_back_to(
        &self,
        folder: &Path,
        best: &BTreeMap<u64, u64>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let all = self.list()?;
        for (steps, later) in all.iter().rev().take_while(|(_, later)| later != folder) {
            let kept = self.run.make_room_for(self.run.name_for_damaged(&folder_name(*steps)))?;
            let model = self.run.join(MODEL)?;
            let moved = fs::rename(later, &kept)
                .and_then(|()| if model.exists() { fs::rename(&model, kept.join(MODEL)) } else { Ok(()) });
            moved.map_err(|cause| Error::file("write", &kept, cause))?;
            warnings.push(format!("the damaged checkpoint, and any saved model, is now in {kept:?}"));
        }
        if folder.extension().is_some() {
            fs::rename(folder, folder.with_extension(""))
                .map_err(|cause| Error::file("write", folder, cause))?;
        }
        self.link_best(best)
    }

    /// Lists the checkpoints, the oldest first.
    pub(super) fn list(&self) -> Result<Vec<(u64, PathBuf)>> {
        list(&self.path("")?)
    }

    fn link_best(&self, best: &BTreeMap<u64, u64>) -> Result<()> {
        let link = self.path(BEST)?;
        let unfinished = self.path(".best")?;
        let target = best
            .values()
            .next_back()
            .copied()
            .map(folder_name)
            .map(PathBuf::from)
            .filter(|target| link.with_file_name(target).exists());
        if fs::read_link(&link).ok() == target {
            return Ok(());
        }
        let _ = fs::remove_file(&unfinished);
        // A copy of the run may have a folder in the link's place.
        if link.is_dir() && !link.is_symlink() {
            if target.is_none() {
                return Ok(());
            }
            self.remove(&link)?;
        }
        match target {
            Some(target) => symlink(target, &unfinished).and_then(|()| fs::rename(&unfinished, &link)),
            None => fs::remove_file(&link),
        }
        .map_err(|cause| Error::file("write", &link, cause))
    }

    /// Renames the folder before it is removed, so that a kill leaves no half of a checkpoint.
    fn remove(&self, folder: &Path) -> Result<()> {
        let unfinished = self.path(UNFINISHED)?;
        let _ = fs::remove_dir_all(&unfinished);
        fs::rename(folder, &unfinished)
            .and_then(|()| fs::remove_dir_all(&unfinished))
            .map_err(|cause| Error::file("remove", folder, cause))
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(self.run.join(CHECKPOINTS)?.join(name))
    }
}

fn list(directory: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let mut all: Vec<_> =
        numbered(directory, REPLACED)?.into_iter().chain(numbered(directory, "")?).collect();
    all.sort_by_key(|(steps, _)| *steps);
    Ok(all)
}

/// Writes and syncs a file, and returns its hash. `earlier` is the file that it is to replace.
fn write_file(path: &Path, content: Content, earlier: &Path) -> io::Result<String> {
    match content {
        Content::Pieces(pieces) => {
            let mut file = File::create(path)?;
            let mut hasher = Hasher::default();
            for piece in pieces {
                let bytes = piece.read()?;
                file.write_all(&bytes)?;
                hasher.add(&bytes);
            }
            file.sync_all().map(|()| hasher.checksum().xxh3)
        }
        Content::Unchanged(hash) => {
            // Not every file system has hard links.
            if fs::hard_link(earlier, path).is_err() {
                fs::copy(earlier, path)?;
                File::open(path)?.sync_all()?;
            }
            Ok(hash)
        }
    }
}

/// Returns what the newest checkpoint with a whole index notes of the logs. The run may be writing meanwhile.
pub(crate) fn newest_log_checksums(run: &Path) -> Result<LogChecksums> {
    #[derive(Deserialize)]
    struct Index {
        #[serde(default)]
        logs: LogChecksums,
    }
    let read = |(_, folder): (u64, PathBuf)| {
        let index = fs::read(folder.join(INDEX)).ok()?;
        let is_whole = read_checksums(&folder).ok()?.get(INDEX) == Some(&Checksum::of(&index[..]).ok()?.xxh3);
        serde_json::from_slice(&index).ok().filter(|_| is_whole).map(|Index { logs }| logs)
    };
    Ok(list(&run.join(CHECKPOINTS))?.into_iter().rev().find_map(read).unwrap_or_default())
}
