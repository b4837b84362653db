//! Fetches what the run directory lacks, or has only damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::objects::{Mirror, complete, in_checkpoint, sample_step};
use crate::run::checkpoint::format::{
    CHECKSUMS, Checksums, OpenCheckpoint, Saved, file_names, folder_name, is_damage,
};
use crate::run::checkpoint::listing::{self, Listing};
use crate::run::directory::{
    Checksum, LOGS, LogChecksums, RUN, SAMPLE_INDEX, SAMPLES, SampleFile, numbered, sample_file,
};
use crate::whole_file::Synced;
use crate::{Error, Result};

/// The name of a file until it is known to be whole.
pub(super) const UNFINISHED: &str = ".download";

impl Mirror {
    /// Fetches each checkpoint that is damaged here, and those that are missing unless ours go further.
    pub(in crate::run) fn fetch_checkpoints(&mut self, warnings: &mut Vec<String>) -> Result<()> {
        let mut local = BTreeMap::new();
        for (steps, folder) in self.local.list()? {
            // One that the disk cannot read is no better than a damaged one.
            let damage = OpenCheckpoint::open(&folder).and_then(OpenCheckpoint::verified).err();
            let damage = damage.map(|cause| format!("the checkpoint {folder:?} is damaged ({cause})"));
            local.insert(steps, damage);
        }
        let ours = local.iter().rev().find_map(|(&steps, damage)| damage.is_none().then_some(steps));
        let theirs = complete(&self.objects);
        let is_ahead = ours.as_ref() > theirs.last();

        for &steps in &theirs {
            let damage = match local.get(&steps) {
                Some(Some(damage)) => Some(damage),
                None if !is_ahead => None,
                _ => continue,
            };
            let is_whole = match self.checkpoints.get(&steps) {
                Some(checksums) => {
                    self.fetch_checkpoint(steps, checksums).map_err(|error| self.name_store(error))?
                }
                None => false,
            };
            if !is_whole {
                self.checkpoints.remove(&steps);
                self.spoiled.insert(steps);
                warnings.push(format!("the store's checkpoint {} is damaged", folder_name(steps)));
            } else if let Some(damage) = damage {
                warnings.push(format!("{damage}, so it is fetched from the store"));
            } else {
                self.fetched.insert(steps);
            }
        }
        if !theirs.is_empty() && self.local.list()?.is_empty() {
            let error = Error::data("all its checkpoints are damaged; restore one, or choose another store");
            return Err(self.name_store(error));
        }
        Ok(())
    }

    /// Returns whether the store's copy was whole.
    fn fetch_checkpoint(&self, steps: u64, checksums: &Checksums) -> Result<bool> {
        self.local.install(steps, |folder| {
            let files = file_names(checksums).map(|file| (file, self.object_of(steps, file, checksums)));
            for (file, object) in files.chain([(CHECKSUMS, in_checkpoint(steps, CHECKSUMS))]) {
                if !self.download(&object, &folder.join(file))? {
                    return Ok(false);
                }
            }
            match OpenCheckpoint::open(folder).and_then(OpenCheckpoint::verified) {
                Err(cause) if !is_damage(&cause) => Err(Error::file("read", folder, cause)),
                checked => Ok(checked.is_ok()),
            }
        })
    }

    /// Fetches what is needed to compare this start with the checkpoint that it would go on from.
    pub(in crate::run) fn fetch_description(&self, saved: &Saved) -> Result<()> {
        self.fetching(|| {
            if !self.local.run.join(RUN)?.exists() {
                self.fetch_if(RUN, |_| Ok(true))?;
            }
            if let Listing::File { path, hash } = &saved.listing
                && !listing::is_whole(path, hash)
            {
                self.fetch_if(&listing::name(hash), |path| Ok(listing::is_whole(path, hash)))?;
            }
            Ok(())
        })
    }

    /// Fetches the logs of the checkpoint of `steps`, where ours do not match it.
    pub(in crate::run) fn fetch_logs(
        &self,
        steps: u64,
        logs: &LogChecksums,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let is_behind = self.fetched.contains(&steps);
        let mut mended = Vec::new();
        self.fetching(|| {
            for name in LOGS {
                mended.extend(match logs.get(name) {
                    Some(log) => self.fetch_log(name, &log.checksum)?,
                    None => self.fetch_without_checksum(name, is_behind)?,
                });
            }
            self.fetch_samples(logs, is_behind).map(|files| mended.extend(files))
        })?;
        // The files of a directory that was behind the store were only old.
        if !is_behind {
            warnings.extend(
                mended.iter().map(|path| format!("{path:?} is damaged, so it is fetched from the store")),
            );
        }
        Ok(())
    }

    fn fetching(&self, fetch: impl FnOnce() -> Result<()>) -> Result<()> {
        let fetched = fetch().map_err(|error| self.name_store(error));
        let _ = fs::remove_file(self.local.run.join(UNFINISHED)?);
        fetched
    }

    /// Mends a log from the store's copy. Either may be the shorter one, so each in turn is continued with the other.
    fn fetch_log(&self, name: &str, checksum: &Checksum) -> Result<Option<PathBuf>> {
        let path = self.local.run.join(name)?;
        let theirs = self.local.run.join(UNFINISHED)?;
        if checksum.matches(&path)? || !self.download(name, &theirs)? {
            return Ok(None);
        }
        let failed = |cause| Error::file("write", &path, cause);
        File::options().append(true).create(true).open(&path).map_err(failed)?;
        let joined = |first: &Path, second: &Path| -> io::Result<_> {
            let first = File::open(first)?;
            let mut second = File::open(second)?;
            second.seek(SeekFrom::Start(first.metadata()?.len()))?;
            Ok(first.chain(second).take(checksum.bytes))
        };
        let write = |first, second| {
            let mut content = joined(first, second).map_err(failed)?;
            self.local.run.write(name, Synced::Now, |file| io::copy(&mut content, file).map(drop))
        };
        for (first, second) in [(&theirs, &path), (&path, &theirs)] {
            if joined(first, second).and_then(Checksum::of).map_err(failed)? == *checksum {
                return write(first, second).map(|()| Some(path.clone()));
            }
        }
        // Neither is whole. The store's part was checked when it went there, so the next upload must not lose it.
        if fs::metadata(&path).map_err(failed)?.len() > 0 {
            self.local.run.keep_damaged(name)?;
        }
        write(&theirs, &path).map(|()| None)
    }

    /// Format 1 has no checksums of its logs, so only their lengths can show damage.
    fn fetch_without_checksum(&self, name: &str, is_behind: bool) -> Result<Option<PathBuf>> {
        let ours = fs::metadata(self.local.run.join(name)?).map_or(0, |about| about.len());
        let is_wanted = is_behind || self.objects.get(name).is_some_and(|&theirs| theirs > ours);
        if is_wanted { self.fetch_if(name, |_| Ok(true)) } else { Ok(None) }
    }

    fn fetch_samples(&self, logs: &LogChecksums, is_behind: bool) -> Result<Vec<PathBuf>> {
        let run = &self.local.run;
        let mut mended = Vec::new();
        let mut wanted = BTreeSet::new();
        if let Some(index) = logs.get(SAMPLE_INDEX) {
            let lines = File::open(run.join(SAMPLE_INDEX)?).map(|file| file.take(index.checksum.bytes));
            for SampleFile { step, checksum } in lines.and_then(SampleFile::read_all).unwrap_or_default() {
                wanted.insert(step);
                if !checksum.matches(&run.join(sample_file(step))?).unwrap_or(false) {
                    mended.extend(self.fetch_if(&sample_file(step), |path| checksum.matches(path))?);
                }
            }
        } else {
            for name in self.names_in(SAMPLES) {
                wanted.extend(sample_step(&name));
                mended.extend(self.fetch_without_checksum(&name, is_behind)?);
            }
        }
        // Another host has taken these steps again, and cut its files elsewhere.
        for (step, path) in numbered(&run.join(SAMPLES)?, ".parquet")? {
            if is_behind && !wanted.contains(&step) && !self.objects.contains_key(&sample_file(step)) {
                fs::remove_file(&path).map_err(|cause| Error::file("remove", &path, cause))?;
            }
        }
        Ok(mended)
    }

    /// Replaces a file with the store's, if there is one and it passes `is_whole`. Then returns its path.
    fn fetch_if(&self, name: &str, is_whole: impl FnOnce(&Path) -> Result<bool>) -> Result<Option<PathBuf>> {
        let unfinished = self.local.run.join(UNFINISHED)?;
        if !(self.download(name, &unfinished)? && is_whole(&unfinished)?) {
            return Ok(None);
        }
        let path = self.local.run.make_room_for(name)?;
        fs::rename(&unfinished, &path).map_err(|cause| Error::file("write", &path, cause))?;
        Ok(Some(path))
    }

    /// Returns false if the store has no such object.
    pub(super) fn download(&self, name: &str, path: &Path) -> Result<bool> {
        let Some(&len) = self.objects.get(name) else { return Ok(false) };
        let failed = |cause| Error::file("write", path, cause);
        let file = File::create(path).map_err(failed)?;
        self.bucket.get(name, len, &file)?;
        file.sync_all().map(|()| true).map_err(failed)
    }
}
