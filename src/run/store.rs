//! Checkpoints on disk: a folder each, which appears whole or not at all.
//!
//! | file | content |
//! |---|---|
//! | `index.json` | `format`, the `terms` that a resume must keep, and the `state` of the run |
//! | `weights.safetensors`, `optimizer.safetensors` | the tensors, whole, whatever the worker count |
//! | `checksums.json` | the XXH3-64 hash of each of those |

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::terms::Terms;
use crate::operators::{Checkpoint, State};
use crate::{Error, Result};

const FORMAT: u64 = 1;
const FILES: [&str; 3] = ["index.json", "weights.safetensors", "optimizer.safetensors"];
const CHECKSUMS: &str = "checksums.json";
const UNFINISHED: &str = ".unfinished";

#[derive(Serialize, Deserialize)]
struct Index {
    format: u64,
    terms: Terms,
    state: State,
}

/// A checkpoint, with the terms of the run that saved it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) terms: Terms,
    pub(super) checkpoint: Checkpoint,
}

#[derive(Clone)]
pub(super) struct Store(pub(super) PathBuf);

impl Store {
    /// The newest checkpoint that is whole. Any that are passed over are named in `warnings`.
    pub(super) fn newest(&self, warnings: &mut Vec<String>) -> Result<Option<Saved>> {
        let mut damaged = Vec::new();
        for (_, folder) in self.list()?.into_iter().rev() {
            match read_checked(&folder) {
                Ok(contents) => {
                    warnings.extend(damaged.iter().map(|one| format!("{one}, so it is passed over")));
                    return decode(contents).map(Some).map_err(|error| error.within(format!("{folder:?}")));
                }
                Err(cause)
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound
                    ) =>
                {
                    damaged.push(format!("the checkpoint {folder:?} is damaged ({cause})"));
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

    /// Adds a checkpoint, and only then removes those beyond the newest `keep`.
    pub(super) fn save(&self, Saved { terms, checkpoint }: Saved, keep: usize) -> Result<()> {
        let (unfinished, steps) = (self.0.join(UNFINISHED), checkpoint.state.steps);
        let index = serde_json::to_vec(&Index { format: FORMAT, terms, state: checkpoint.state })
            .map_err(io::Error::from)?;
        let contents = [&index[..], &checkpoint.weights, &checkpoint.optimizer];
        let sums: BTreeMap<_, _> = FILES.into_iter().zip(contents.map(checksum)).collect();
        let sums = serde_json::to_vec_pretty(&sums).map_err(io::Error::from)?;

        let folder = self.0.join(format!("step-{steps:012}"));
        let write = || {
            let _ = fs::remove_dir_all(&unfinished);
            fs::create_dir_all(&unfinished)?;
            for (name, content) in FILES.into_iter().zip(contents).chain([(CHECKSUMS, &sums[..])]) {
                let mut file = File::create(unfinished.join(name))?;
                file.write_all(content).and_then(|()| file.sync_all())?;
            }
            File::open(&unfinished)?.sync_all()?;
            fs::rename(&unfinished, &folder)?;
            [self.0.clone(), self.0.join("..")]
                .iter()
                .try_for_each(|directory| File::open(directory)?.sync_all())
        };
        write().map_err(|cause| {
            let _ = fs::remove_dir_all(&unfinished);
            Error::file("write", &folder, cause)
        })?;
        self.list()?.into_values().rev().skip(keep).try_for_each(|old| self.remove(&old))
    }

    /// Removes the checkpoints after `steps`, which are those that were passed over.
    pub(super) fn discard_after(&self, steps: u64) -> Result<()> {
        self.list()?.split_off(&(steps + 1)).into_values().try_for_each(|later| self.remove(&later))
    }

    /// By way of another name, so that a kill leaves no half of a checkpoint.
    fn remove(&self, folder: &Path) -> Result<()> {
        let unfinished = self.0.join(UNFINISHED);
        let _ = fs::remove_dir_all(&unfinished);
        fs::rename(folder, &unfinished)
            .and_then(|()| fs::remove_dir_all(&unfinished))
            .map_err(|cause| Error::file("remove", folder, cause))
    }

    fn list(&self) -> Result<BTreeMap<u64, PathBuf>> {
        super::directory::numbered(&self.0, "")
    }
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

fn read_checked(folder: &Path) -> io::Result<[Vec<u8>; 3]> {
    let sums: BTreeMap<String, String> = serde_json::from_slice(&fs::read(folder.join(CHECKSUMS))?)?;
    let [index, weights, optimizer] = FILES.map(|name| {
        let content = fs::read(folder.join(name))?;
        if sums.get(name) != Some(&checksum(&content)) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{name} does not match its checksum"),
            ));
        }
        Ok(content)
    });
    Ok([index?, weights?, optimizer?])
}

fn decode([index, weights, optimizer]: [Vec<u8>; 3]) -> Result<Saved> {
    let index: serde_json::Value = serde_json::from_slice(&index).map_err(Error::data)?;
    if index["format"] != FORMAT {
        return Err(Error::data(format!(
            "has format {}, and this build reads {FORMAT}; use a newer epochflow",
            index["format"]
        )));
    }
    let Index { terms, state, .. } = serde_json::from_value(index).map_err(Error::data)?;
    Ok(Saved {
        terms,
        checkpoint: Checkpoint { state, weights: weights.into(), optimizer: optimizer.into() },
    })
}
