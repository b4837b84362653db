//! Checkpoints on disk: a folder each, which appears whole or not at all.
//!
//! | file | content |
//! |---|---|
//! | `index.json` | `format`, `terms` (a [`ResumeConfig`]), `state` (a [`DataflowState`]) and `course` (a [`DriverState`]) |
//! | `kept.safetensors` | the weights that the phase is to end with, if a callback has kept any |
//! | `weights.safetensors`, `optimizer.safetensors` | the tensors, whole, whatever the worker count |
//! | `checksums.json` | the XXH3-64 hash of each of those |

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::resume_config::ResumeConfig;
use crate::run::directory::numbered;
use crate::state::{Checkpoint, DataflowState, DriverState, Snapshot};
use crate::{Error, Result};

const FORMAT: u64 = 1;
const FILES: [&str; 3] = ["index.json", "weights.safetensors", "optimizer.safetensors"];
const KEPT: &str = "kept.safetensors";
pub(super) const CHECKSUMS: &str = "checksums.json";
const UNFINISHED: &str = ".unfinished";
/// This suffix marks a checkpoint while another of the same step takes its place.
const REPLACED: &str = ".replaced";
/// A link to the checkpoint that is never pruned.
const BEST: &str = "best";

#[derive(Serialize, Deserialize)]
struct Index {
    format: u64,
    #[serde(rename = "terms")]
    config: ResumeConfig,
    state: DataflowState,
    #[serde(rename = "course")]
    driver: DriverState,
}

/// A checkpoint, with the settings of the run that saved it.
pub(in crate::run) struct Saved {
    pub(in crate::run) config: ResumeConfig,
    pub(in crate::run) driver: DriverState,
    pub(in crate::run) kept_weights: Option<Bytes>,
    pub(in crate::run) checkpoint: Checkpoint,
}

/// The directory of a run's checkpoints.
pub(in crate::run) struct Store(PathBuf);

impl Store {
    pub(in crate::run) fn new(directory: PathBuf) -> Self {
        Self(directory)
    }

    /// Returns the newest checkpoint that is whole. Any that are passed over are named in `warnings`.
    pub(in crate::run) fn newest(&self, warnings: &mut Vec<String>) -> Result<Option<(PathBuf, Saved)>> {
        let mut damaged = Vec::new();
        for (_, folder) in self.list()?.into_iter().rev() {
            match read_checked(&folder) {
                Ok(contents) => {
                    warnings.extend(damaged.iter().map(|one| format!("{one}, so it is passed over")));
                    let saved = decode(contents).map_err(|error| error.within(format!("{folder:?}")))?;
                    return Ok(Some((folder, saved)));
                }
                Err(cause)
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound
                    ) =>
                {
                    let is_best = fs::read_link(self.0.join(BEST)).is_ok_and(|best| folder.ends_with(best));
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

    /// Adds a checkpoint, and only then removes those beyond the newest `keep` and the best.
    pub(in crate::run) fn save(
        &self,
        snapshot: Snapshot,
        config: ResumeConfig,
        driver: DriverState,
        kept_weights: Option<Bytes>,
        keep: usize,
    ) -> Result<PathBuf> {
        let steps = snapshot.state.train.steps;
        let best = driver.best.clone();
        let index = serde_json::to_vec(&Index { format: FORMAT, config, state: snapshot.state, driver })
            .map_err(io::Error::from)?;
        let contents = [vec![index.into()], snapshot.weights, snapshot.optimizer];
        let files = FILES
            .into_iter()
            .zip(contents)
            .chain(kept_weights.map(|kept_weights| (KEPT, vec![kept_weights])))
            .collect();

        let folder = self.0.join(name(steps));
        self.write(&folder, files).map_err(|cause| {
            let _ = fs::remove_dir_all(self.0.join(UNFINISHED));
            Error::file("write", &folder, cause)
        })?;
        self.link_best(&best)?;
        let old = numbered(&self.0, "")?
            .into_iter()
            .rev()
            .skip(keep)
            .filter(|(steps, _)| !best.values().any(|best| best == steps));
        old.chain(numbered(&self.0, REPLACED)?).try_for_each(|(_, old)| self.remove(&old))?;
        Ok(folder)
    }

    /// Removes the checkpoints that were passed over for the one in `folder`.
    pub(in crate::run) fn go_back_to(&self, folder: &Path, best: &BTreeMap<u64, u64>) -> Result<()> {
        let all = self.list()?;
        all.iter()
            .rev()
            .take_while(|(_, later)| later != folder)
            .try_for_each(|(_, later)| self.remove(later))?;
        if folder.extension().is_some() {
            fs::rename(folder, folder.with_extension(""))
                .map_err(|cause| Error::file("write", folder, cause))?;
        }
        self.link_best(best)
    }

    fn write(&self, folder: &Path, mut files: Vec<(&str, Vec<Bytes>)>) -> io::Result<()> {
        let sums: BTreeMap<_, _> = files.iter().map(|(name, content)| (name, checksum(content))).collect();
        files.push((CHECKSUMS, vec![serde_json::to_vec_pretty(&sums)?.into()]));
        let unfinished = self.0.join(UNFINISHED);
        let _ = fs::remove_dir_all(&unfinished);
        fs::create_dir_all(&unfinished)?;
        for (name, content) in files {
            let mut file = File::create(unfinished.join(name))?;
            content.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.sync_all())?;
        }
        File::open(&unfinished)?.sync_all()?;
        if folder.exists() {
            let replaced = folder.with_extension(&REPLACED[1..]);
            let _ = fs::remove_dir_all(&replaced);
            fs::rename(folder, replaced)?;
        }
        fs::rename(&unfinished, folder)?;
        [self.0.clone(), self.0.join("..")].iter().try_for_each(|directory| File::open(directory)?.sync_all())
    }

    fn link_best(&self, best: &BTreeMap<u64, u64>) -> Result<()> {
        let link = self.0.join(BEST);
        let unfinished = self.0.join(".best");
        let target = best
            .values()
            .next_back()
            .copied()
            .map(name)
            .map(PathBuf::from)
            .filter(|target| self.0.join(target).exists());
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
        let unfinished = self.0.join(UNFINISHED);
        let _ = fs::remove_dir_all(&unfinished);
        fs::rename(folder, &unfinished)
            .and_then(|()| fs::remove_dir_all(&unfinished))
            .map_err(|cause| Error::file("remove", folder, cause))
    }

    /// Lists the checkpoints, the oldest first.
    fn list(&self) -> Result<Vec<(u64, PathBuf)>> {
        let mut all: Vec<_> =
            numbered(&self.0, REPLACED)?.into_iter().chain(numbered(&self.0, "")?).collect();
        all.sort_by_key(|(steps, _)| *steps);
        Ok(all)
    }
}

fn name(steps: u64) -> String {
    format!("step-{steps:012}")
}

fn checksum(parts: &[impl AsRef<[u8]>]) -> String {
    let mut hasher = XxHash3_64::new();
    parts.iter().for_each(|part| hasher.write(part.as_ref()));
    format!("{:016x}", hasher.finish())
}

/// The contents of [`FILES`], and of [`KEPT`].
type Contents = ([Vec<u8>; 3], Option<Vec<u8>>);

fn read_checked(folder: &Path) -> io::Result<Contents> {
    let sums: BTreeMap<String, String> = serde_json::from_slice(&fs::read(folder.join(CHECKSUMS))?)?;
    let read = |name: &str| {
        let content = fs::read(folder.join(name))?;
        if sums.get(name) != Some(&checksum(&[&content])) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{name} does not match its checksum"),
            ));
        }
        Ok(content)
    };
    let [index, weights, optimizer] = FILES.map(read);
    Ok(([index?, weights?, optimizer?], sums.contains_key(KEPT).then(|| read(KEPT)).transpose()?))
}

fn decode(([index, weights, optimizer], kept_weights): Contents) -> Result<Saved> {
    let index: serde_json::Value = serde_json::from_slice(&index).map_err(Error::data)?;
    if index["format"] != FORMAT {
        return Err(Error::data(format!(
            "has format {}, and this build reads {FORMAT}; use a newer epochflow",
            index["format"]
        )));
    }
    let Index { config, state, driver, .. } = serde_json::from_value(index).map_err(Error::data)?;
    Ok(Saved {
        config,
        driver,
        kept_weights: kept_weights.map(Bytes::from),
        checkpoint: Checkpoint { state, weights: weights.into(), optimizer: optimizer.into() },
    })
}
