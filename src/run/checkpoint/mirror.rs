//! A copy of the run's checkpoints and logs in an object store, so that the run outlives process 0's disk.
//!
//! A checkpoint there is whole once its checksums are, and those go last. The logs go first, so they
//! always reach at least as far.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::store::CHECKSUMS;
use crate::data::Bucket;
use crate::run::directory::{CHECKPOINTS, EPOCHS, EVALUATIONS, FILES, RUN, SAMPLES, STEPS, numbered};
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

/// This file holds a random number, so that the store and a run directory are known to hold the same run.
const IDENTITY: &str = "run.id";
const LOGS: [&str; 6] = [IDENTITY, RUN, STEPS, EPOCHS, EVALUATIONS, FILES];

pub(in crate::run) struct Mirror {
    url: String,
    bucket: Bucket,
    run: PathBuf,
    /// What the store has of ours, each with the size and time of its local copy if that is the same.
    stored: BTreeMap<String, Option<(u64, SystemTime)>>,
}

/// Returns the steps of the checkpoint that a name lies in.
fn checkpoint_of(name: &str) -> Option<u64> {
    let (folder, file) = name.strip_prefix(CHECKPOINTS)?.strip_prefix("/step-")?.split_once('/')?;
    folder.parse().ok().filter(|_| !file.contains('/'))
}

fn is_ours(name: &str) -> bool {
    let is_sample = name
        .strip_prefix(SAMPLES)
        .and_then(|rest| rest.strip_prefix("/step-"))
        .is_some_and(|rest| !rest.contains('/'));
    LOGS.contains(&name) || is_sample || checkpoint_of(name).is_some()
}

/// The order of uploads: the logs, and then the checkpoints from the oldest on, each ending with its checksums.
fn order(name: &str) -> (Option<u64>, bool) {
    (checkpoint_of(name), name.ends_with(CHECKSUMS))
}

fn newest<'a>(names: impl Iterator<Item = &'a String>) -> Option<u64> {
    names.filter(|name| name.ends_with(CHECKSUMS)).filter_map(|name| checkpoint_of(name)).max()
}

impl Mirror {
    /// Fills the run directory from the store, if that has the newer checkpoint.
    pub(in crate::run) fn open(url: &str, run: &Path, resumes: bool) -> Result<Self> {
        let open = || {
            let bucket = Bucket::open(url)?;
            let mut remote = bucket.list()?;
            remote.retain(|name, _| is_ours(name));
            let stored = remote.keys().map(|name| (name.clone(), None)).collect();
            let mut mirror = Self { url: url.to_owned(), bucket, run: run.to_owned(), stored };
            let theirs = newest(remote.keys());
            let ours = newest(mirror.local()?.iter());
            if theirs.is_some() && !resumes {
                return Err(Error::settings(
                    "it holds a run already; give --resume to go on with it, or choose another",
                ));
            }
            let mut identity = Vec::new();
            let own = run.join(IDENTITY);
            remote
                .get(IDENTITY)
                .map_or(Ok(()), |&len| mirror.bucket.get(IDENTITY, len.min(64), &mut identity))?;
            if theirs.is_some() && ours.is_some() && fs::read(&own).ok() != Some(identity) {
                return Err(Error::settings(format!(
                    "it holds another run than {run:?}; give that run's store, or another --out"
                )));
            }
            if theirs > ours {
                mirror.fetch(&remote)?;
            } else if !own.exists() {
                let fresh = format!("{:016x}\n", getrandom::u64().map_err(std::io::Error::from)?);
                whole_file::write(&own, fresh.as_bytes(), Synced::Now)?;
            }
            Ok(mirror)
        };
        open().map_err(|error: Error| error.within(format!("--checkpoint-store {url:?}")))
    }

    /// Makes the store's copy that of the run directory.
    pub(in crate::run) fn update(&mut self) -> Result<()> {
        let mut update = || {
            let local = self.local()?;
            let wanted: BTreeSet<_> = local.iter().collect();
            let mut extra: Vec<_> =
                self.stored.keys().filter(|name| !wanted.contains(name)).cloned().collect();
            extra.sort_by_key(|name| (checkpoint_of(name), !name.ends_with(CHECKSUMS)));
            // Samples of steps that were taken back must be gone before a later checkpoint is there.
            let (samples, checkpoints) =
                extra.split_at(extra.partition_point(|name| checkpoint_of(name).is_none()));
            samples.iter().try_for_each(|name| self.remove(name))?;
            local.iter().try_for_each(|name| self.send(name))?;
            checkpoints.iter().try_for_each(|name| self.remove(name))
        };
        update().map_err(|error| error.within(format!("--checkpoint-store {:?}", self.url)))
    }

    fn local(&self) -> Result<Vec<String>> {
        let mut paths: Vec<_> =
            LOGS.iter().map(|name| self.run.join(name)).filter(|path| path.exists()).collect();
        paths.extend(numbered(&self.run.join(SAMPLES), ".parquet")?.into_values());
        for folder in numbered(&self.run.join(CHECKPOINTS), "")?.into_values() {
            let files = fs::read_dir(&folder).map_err(|cause| Error::file("list", &folder, cause))?;
            paths.extend(files.flatten().map(|file| file.path()).filter(|path| path.is_file()));
        }
        let mut names: Vec<_> = paths
            .iter()
            .filter_map(|path| Some(path.strip_prefix(&self.run).ok()?.to_str()?.to_owned()))
            .collect();
        names.sort_by_key(|name| order(name));
        Ok(names)
    }

    fn fetch(&mut self, remote: &BTreeMap<String, u64>) -> Result<()> {
        let whole: Vec<_> =
            remote.keys().filter(|name| name.ends_with(CHECKSUMS)).map(|name| checkpoint_of(name)).collect();
        let mut names: Vec<_> = remote
            .keys()
            .filter(|name| checkpoint_of(name).is_none() || whole.contains(&checkpoint_of(name)))
            .collect();
        names.sort_by_key(|name| order(name));
        for stale in
            self.local()?.iter().filter(|name| name.starts_with(SAMPLES) && !remote.contains_key(*name))
        {
            fs::remove_file(self.run.join(stale))?;
        }
        for name in names {
            let path = self.run.join(name);
            let unfinished = self.run.join(".download");
            let unwritable = |cause| Error::file("write", &path, cause);
            let file = fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| File::create(&unfinished))
                .map_err(unwritable)?;
            self.bucket.get(name, remote[name], &file)?;
            file.sync_all().and_then(|()| fs::rename(&unfinished, &path)).map_err(unwritable)?;
            self.stored.insert(name.clone(), Some(stamp(&file)?));
        }
        Ok(())
    }

    fn send(&mut self, name: &str) -> Result<()> {
        let path = self.run.join(name);
        let file = File::open(&path).map_err(|cause| Error::file("read", &path, cause))?;
        let now = Some(stamp(&file)?);
        if self.stored.insert(name.to_owned(), now) == Some(now) {
            Ok(())
        } else {
            self.bucket.put(name, file)
        }
    }

    fn remove(&mut self, name: &str) -> Result<()> {
        self.stored.remove(name);
        self.bucket.remove(name)
    }
}

fn stamp(file: &File) -> Result<(u64, SystemTime)> {
    let about = file.metadata()?;
    Ok((about.len(), about.modified()?))
}
