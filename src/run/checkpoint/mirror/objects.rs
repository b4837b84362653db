//! What the store holds, and whose it is.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read};

use crate::data::Bucket;
use crate::run::checkpoint::format::{CHECKSUMS, Checksums, folder_name};
use crate::run::checkpoint::store::Store;
use crate::run::directory::{CHECKPOINTS, LISTINGS, LOGS, LogChecksums, MODEL, RUN, SAMPLES};
use crate::whole_file::Synced;
use crate::{Error, ErrorKind, Result};

/// This file holds a random number, so that the store and a run directory are known to hold the same run.
pub(super) const RUN_ID: &str = "run.id";
/// This object holds a random number from the start that may write to the store.
const START_ID: &str = "start.id";

pub(in crate::run) struct Mirror {
    url: String,
    pub(super) bucket: Bucket,
    pub(super) local: Store,
    /// The size of each object of ours.
    pub(super) objects: BTreeMap<String, u64>,
    /// The checkpoints that are complete there, and not known to be damaged.
    pub(super) checkpoints: BTreeMap<u64, Checksums>,
    /// The store's start id when it was opened, and ours once we have written that.
    start_id: Option<Vec<u8>>,
    pub(super) has_uploaded: bool,
    /// The checkpoints that were fetched because the run directory lacked them.
    pub(super) fetched: BTreeSet<u64>,
    /// The checkpoints that were fetched and found damaged, so none of their objects can be used again.
    pub(super) spoiled: BTreeSet<u64>,
    /// How far each log has been uploaded.
    pub(super) uploaded_logs: LogChecksums,
    /// What was found damaged here after the start, and has been warned of.
    pub(super) damaged: BTreeSet<String>,
}

/// Returns the steps of the checkpoint that a name lies in.
pub(super) fn checkpoint_of(name: &str) -> Option<u64> {
    let (folder, file) = name.strip_prefix(CHECKPOINTS)?.strip_prefix("/step-")?.split_once('/')?;
    folder.parse().ok().filter(|_| !file.contains('/'))
}

/// Returns the first step in a file of the sample log.
pub(super) fn sample_step(name: &str) -> Option<u64> {
    name.strip_prefix(SAMPLES)?.strip_prefix("/step-")?.strip_suffix(".parquet")?.parse().ok()
}

pub(super) fn listing_hash(name: &str) -> Option<&str> {
    let hash = name.strip_prefix(LISTINGS)?.strip_prefix('/')?.strip_suffix(".jsonl")?;
    u64::from_str_radix(hash, 16).is_ok().then_some(hash)
}

pub(super) fn in_checkpoint(steps: u64, file: &str) -> String {
    format!("{CHECKPOINTS}/{}/{file}", folder_name(steps))
}

/// Returns the name of a checkpoint's file that has this hash, such as `weights.HASH.safetensors`.
pub(super) fn with_hash(steps: u64, file: &str, checksums: &Checksums) -> String {
    let hash = checksums.get(file).map_or("", String::as_str);
    in_checkpoint(steps, &file.replacen('.', &format!(".{hash}."), 1))
}

fn is_ours(name: &str) -> bool {
    [RUN_ID, RUN].contains(&name)
        || LOGS.contains(&name)
        || sample_step(name).or(checkpoint_of(name)).is_some()
        || listing_hash(name).is_some()
}

/// Returns the steps of the checkpoints whose upload has ended.
pub(super) fn complete(objects: &BTreeMap<String, u64>) -> BTreeSet<u64> {
    objects.keys().filter(|name| name.ends_with(CHECKSUMS)).filter_map(|name| checkpoint_of(name)).collect()
}

fn random_id() -> Result<Vec<u8>> {
    Ok(format!("{:016x}\n", getrandom::u64().map_err(io::Error::from)?).into_bytes())
}

impl Mirror {
    /// Opens the store, and refuses one that holds another run. It changes nothing there.
    pub(in crate::run) fn open(url: &str, local: &Store, resumes: bool) -> Result<Self> {
        let open = || {
            let bucket = Bucket::open(url)?;
            let mut objects = bucket.list()?;
            objects.retain(|name, _| is_ours(name));
            let mut checkpoints = BTreeMap::new();
            for steps in complete(&objects) {
                let checksums = bucket.read(&in_checkpoint(steps, CHECKSUMS))?.unwrap_or_default();
                checkpoints.extend(serde_json::from_slice(&checksums).map(|checksums| (steps, checksums)));
            }
            let mirror = Self {
                url: url.to_owned(),
                start_id: bucket.read(START_ID)?,
                bucket,
                local: local.clone(),
                objects,
                checkpoints,
                has_uploaded: false,
                fetched: BTreeSet::new(),
                spoiled: BTreeSet::new(),
                uploaded_logs: LogChecksums::new(),
                damaged: BTreeSet::new(),
            };
            mirror.check_run(resumes).map(|()| mirror)
        };
        open().map_err(|error: Error| error.within(format!("--checkpoint-store {url:?}")))
    }

    /// Makes sure that the store and the run directory hold the same run, and gives the directory its id.
    fn check_run(&self, resumes: bool) -> Result<()> {
        let run = &self.local.run;
        let ours = fs::read(run.join(RUN_ID)?).ok();
        let id = if complete(&self.objects).is_empty() {
            ours.clone()
        } else if !resumes {
            return Err(Error::settings(
                "it holds a run already; give --resume to go on with it, or choose another",
            ));
        } else {
            let theirs = self.bucket.read(RUN_ID)?;
            if theirs != ours && (!self.local.list()?.is_empty() || run.join(MODEL)?.exists()) {
                return Err(Error::settings(format!(
                    "it holds another run than {:?}; give that run's store, or another --out",
                    run.join("")?.components().as_path()
                )));
            }
            theirs
        };
        if id.is_some() && id == ours {
            return Ok(());
        }
        let id = id.map_or_else(random_id, Ok)?;
        run.write(RUN_ID, Synced::Now, |file| file.write_all(&id))
    }

    /// Takes the store over from any earlier start. That start ends at its next upload.
    pub(super) fn take_over(&mut self) -> Result<()> {
        if self.bucket.read(START_ID)? != self.start_id
            || complete(&self.bucket.list()?) != complete(&self.objects)
        {
            return Err(Error::new(
                ErrorKind::Io,
                "another start is writing to it; stop that one, and start again",
            ));
        }
        let id = random_id()?;
        self.bucket.put(START_ID, &id[..])?;
        self.start_id = Some(id);
        Ok(())
    }

    pub(super) fn check_not_taken_over(&self) -> Result<()> {
        if self.bucket.read(START_ID)? == self.start_id {
            return Ok(());
        }
        Err(Error::settings(
            "it was emptied, or a later start has taken it over, so this run ends and writes nothing more there",
        ))
    }

    /// Returns the object that holds a file of a checkpoint. Format 1 has no hashes in its names.
    pub(super) fn object_of(&self, steps: u64, file: &str, checksums: &Checksums) -> String {
        let hashed = with_hash(steps, file, checksums);
        let is_stored =
            self.checkpoints.get(&steps).is_some_and(|stored| stored.get(file) == checksums.get(file));
        let plain =
            Some(in_checkpoint(steps, file)).filter(|plain| is_stored && self.objects.contains_key(plain));
        plain.filter(|_| !self.objects.contains_key(&hashed)).unwrap_or(hashed)
    }

    pub(super) fn put(&mut self, name: &str, content: impl Read, len: u64) -> Result<()> {
        self.bucket.put(name, content.take(len))?;
        self.objects.insert(name.to_owned(), len);
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &str) -> Result<()> {
        self.objects.remove(name);
        self.bucket.remove(name)
    }

    /// Returns the names of the objects in one of the store's folders.
    pub(super) fn names_in(&self, folder: &str) -> Vec<String> {
        let prefix = format!("{folder}/");
        let names = self.objects.range(prefix.clone()..).map(|(name, _)| name);
        names.take_while(|name| name.starts_with(&prefix)).cloned().collect()
    }

    pub(super) fn name_store(&self, error: Error) -> Error {
        error.within(format!("--checkpoint-store {:?}", self.url))
    }
}
