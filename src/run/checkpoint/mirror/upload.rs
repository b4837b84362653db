//! Brings the store up to the newest checkpoint on the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Mutex;

use super::download::UNFINISHED;
use super::objects::{Mirror, RUN_ID, in_checkpoint, listing_hash, sample_step, with_hash};
use crate::error::print_warning;
use crate::run::checkpoint::format::{CHECKSUMS, Checksums, LISTING, OpenCheckpoint, file_names};
use crate::run::checkpoint::listing;
use crate::run::directory::{
    CHECKPOINTS, Checksum, LISTINGS, LogChecksums, RUN, SAMPLE_INDEX, SAMPLES, SampleFile, sample_file,
};
use crate::{Error, Result};

/// The store is the backup, so it has another checkpoint if the newest turns out damaged.
const FEWEST_KEPT: usize = 2;
/// The folder for the logs that a damaged one has replaced.
const REPLACED: &str = "replaced";

/// What goes with the newest checkpoint on the disk.
#[derive(Clone)]
pub(in crate::run::checkpoint) struct Newest {
    pub(in crate::run::checkpoint) logs: LogChecksums,
    pub(in crate::run::checkpoint) best: BTreeMap<u64, u64>,
}

impl Mirror {
    /// Uploads what the store lacks, and prunes it. Returns the steps of its newest checkpoint.
    pub(in crate::run::checkpoint) fn upload(
        &mut self,
        newest: &Mutex<Newest>,
        keep: usize,
    ) -> Result<Option<u64>> {
        let mut upload = || {
            if self.has_uploaded { self.check_not_taken_over() } else { self.begin() }?;
            let (Newest { logs, best }, checkpoints) = {
                let newest = newest.lock().unwrap();
                let all = self.local.list()?.into_iter();
                (
                    newest.clone(),
                    all.map(|(steps, folder)| (steps, OpenCheckpoint::open(&folder))).collect::<Vec<_>>(),
                )
            };
            self.upload_logs(logs)?;
            self.has_uploaded = true;
            for (steps, checkpoint) in checkpoints.into_iter().rev() {
                self.upload_checkpoint(steps, checkpoint)?;
            }
            self.prune(keep.max(FEWEST_KEPT), &best)
        };
        upload().map_err(|error| self.name_store(error))?;
        Ok(self.checkpoints.keys().next_back().copied())
    }

    /// This start has just written or checked both files.
    fn begin(&mut self) -> Result<()> {
        self.take_over()?;
        [RUN_ID, RUN].into_iter().try_for_each(|name| self.put_file(name, None))
    }

    fn upload_logs(&mut self, logs: LogChecksums) -> Result<()> {
        self.upload_samples(logs[SAMPLE_INDEX].checksum.bytes)?;
        for (name, log) in &logs {
            if self.uploaded_logs.get(name) != Some(log) {
                self.check_not_taken_over()?;
                if log.was_damaged && !self.has_uploaded {
                    self.keep_stored_log(name)?;
                }
                self.put_if_whole(name, &log.checksum)?;
            }
        }
        self.uploaded_logs = logs;
        Ok(())
    }

    /// Uploads the files that the index has gained since the last time, up to `end`.
    fn upload_samples(&mut self, end: u64) -> Result<()> {
        let start = self.uploaded_logs.get(SAMPLE_INDEX).map_or(0, |log| log.checksum.bytes);
        let path = self.local.run.join(SAMPLE_INDEX)?;
        let read = File::open(&path).and_then(|mut index| {
            index.seek(SeekFrom::Start(start))?;
            SampleFile::read_all(index.take(end - start))
        });
        let files = read.map_err(|cause| Error::file("read", &path, cause))?;

        // Beyond its newest checkpoint, the store may have the files of steps that were taken back.
        let trusted = self.checkpoints.keys().next_back().copied().unwrap_or(0);
        if !self.has_uploaded {
            let listed: BTreeSet<_> = files.iter().map(|file| file.step).collect();
            for name in self.names_in(SAMPLES) {
                if sample_step(&name).is_some_and(|step| step >= trusted && !listed.contains(&step)) {
                    self.remove(&name)?;
                }
            }
        }
        for SampleFile { step, checksum } in files {
            let name = sample_file(step);
            if step >= trusted || self.objects.get(&name) != Some(&checksum.bytes) {
                self.put_if_whole(&name, &checksum)?;
            }
        }
        Ok(())
    }

    fn upload_checkpoint(&mut self, steps: u64, checkpoint: io::Result<OpenCheckpoint>) -> Result<()> {
        let folder = in_checkpoint(steps, "");
        let is_stored = |ours: &OpenCheckpoint| {
            self.checkpoints.get(&steps) == Some(&ours.checksums)
                && ours.files.iter().all(|(name, file)| self.has(steps, name, file, &ours.checksums))
        };
        if self.damaged.contains(&folder) || checkpoint.as_ref().is_ok_and(is_stored) {
            return Ok(());
        }
        let OpenCheckpoint { checksums, files } = match checkpoint.and_then(OpenCheckpoint::verified) {
            Ok(whole) => whole,
            Err(_) => return self.warn_of_damage(&folder),
        };
        // A listing that has been pruned belongs to a checkpoint that a newer one is about to replace.
        if let Some(hash) = checksums.get(LISTING)
            && let name = listing::name(hash)
            && !self.objects.contains_key(&name)
            && listing::is_whole(&self.local.run.join(&name)?, hash)
        {
            self.put_file(&name, None)?;
        }
        for (name, file) in files {
            if !self.has(steps, name, &file, &checksums) {
                self.put(&with_hash(steps, name, &checksums), &file, file.metadata()?.len())?;
            }
        }
        let encoded = serde_json::to_vec_pretty(&checksums).map_err(io::Error::from)?;
        self.check_not_taken_over()?;
        self.put(&in_checkpoint(steps, CHECKSUMS), &encoded[..], encoded.len() as u64)?;
        self.checkpoints.insert(steps, checksums);
        self.spoiled.remove(&steps);
        Ok(())
    }

    fn has(&self, steps: u64, name: &str, file: &File, checksums: &Checksums) -> bool {
        let stored = self.objects.get(&self.object_of(steps, name, checksums));
        !self.spoiled.contains(&steps) && file.metadata().is_ok_and(|about| stored == Some(&about.len()))
    }

    /// Copies the store's log aside if ours, which has lost lines to damage, does not begin with it.
    fn keep_stored_log(&mut self, name: &str) -> Result<()> {
        let path = self.local.run.join(UNFINISHED)?;
        if self.download(name, &path)? {
            let stored = Checksum::of(File::open(&path)?)?;
            if !stored.matches(&self.local.run.join(name)?)? {
                let copy = format!("{REPLACED}/{}-{name}", stored.xxh3);
                self.bucket.put(&copy, File::open(&path)?)?;
                print_warning(&format!(
                    "{name} was damaged here, so the store's copy is kept there as {copy}"
                ));
            }
            let _ = fs::remove_file(path);
        }
        Ok(())
    }

    /// The store is pruned by what it holds itself, so that a checkpoint that is lost here stays there.
    fn prune(&mut self, keep: usize, best: &BTreeMap<u64, u64>) -> Result<()> {
        let kept: BTreeSet<_> =
            self.checkpoints.keys().rev().take(keep).chain(best.values()).copied().collect();
        self.checkpoints.retain(|steps, _| kept.contains(steps));
        let mut old = self.names_in(CHECKPOINTS);
        let in_use: BTreeSet<_> = self
            .checkpoints
            .iter()
            .flat_map(|(&steps, checksums)| {
                let files = file_names(checksums).map(|file| self.object_of(steps, file, checksums));
                files.chain([in_checkpoint(steps, CHECKSUMS)]).collect::<Vec<_>>()
            })
            .collect();
        old.retain(|name| !in_use.contains(name));
        old.sort_by_key(|name| !name.ends_with(CHECKSUMS));

        let used: Vec<_> = self.checkpoints.values().filter_map(|checksums| checksums.get(LISTING)).collect();
        let is_unused =
            |name: &String| listing_hash(name).is_some_and(|hash| used.iter().all(|used| *used != hash));
        old.extend(self.names_in(LISTINGS).into_iter().filter(is_unused));
        if !old.is_empty() {
            self.check_not_taken_over()?;
        }
        old.iter().try_for_each(|name| self.remove(name))
    }

    fn put_if_whole(&mut self, name: &str, checksum: &Checksum) -> Result<()> {
        if checksum.matches(&self.local.run.join(name)?).unwrap_or(false) {
            self.put_file(name, Some(checksum.bytes))
        } else {
            self.warn_of_damage(name)
        }
    }

    /// Uploads a file of the run directory, or its first `len` bytes.
    fn put_file(&mut self, name: &str, len: Option<u64>) -> Result<()> {
        let path = self.local.run.join(name)?;
        let file = File::open(&path).map_err(|cause| Error::file("read", &path, cause))?;
        self.put(name, &file, len.unwrap_or(file.metadata()?.len()))
    }

    fn warn_of_damage(&mut self, name: &str) -> Result<()> {
        if self.damaged.insert(name.to_owned()) {
            let path = self.local.run.join(name)?;
            print_warning(&format!("{path:?} is damaged, so it is not copied to the store; check the disk"));
        }
        Ok(())
    }
}
