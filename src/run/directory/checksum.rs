//! Checksums of files, and of the start of a log that goes on growing.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher as _;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::{Error, Result};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checksum {
    pub(crate) bytes: u64,
    pub(crate) xxh3: String,
}

/// What a log held when a checkpoint was taken.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogChecksum {
    #[serde(flatten)]
    pub(crate) checksum: Checksum,
    /// An earlier resume found the log damaged, so lines may be missing or wrong although it matches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_damaged: bool,
}

/// The checksum of each log, by its name. A checkpoint of format 1 has none.
pub(crate) type LogChecksums = BTreeMap<String, LogChecksum>;

/// A line of the sample log's index.
#[derive(Serialize, Deserialize)]
pub(crate) struct SampleFile {
    /// The first step in the file.
    pub(crate) step: u64,
    #[serde(flatten)]
    pub(crate) checksum: Checksum,
}

/// Works out the checksum of what is written to it.
#[derive(Default)]
pub(crate) struct Hasher {
    bytes: u64,
    state: XxHash3_64,
}

impl Hasher {
    pub(crate) fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.state.write(bytes);
    }

    pub(crate) fn of(content: impl Read) -> io::Result<Self> {
        let mut hasher = Self::default();
        io::copy(&mut BufReader::with_capacity(1 << 18, content), &mut hasher)?;
        Ok(hasher)
    }

    pub(crate) fn checksum(&self) -> Checksum {
        Checksum { bytes: self.bytes, xxh3: format!("{:016x}", self.state.finish()) }
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Checksum {
    pub(crate) fn of(content: impl Read) -> io::Result<Self> {
        Ok(Hasher::of(content)?.checksum())
    }

    /// Returns whether the file is there, and starts with the bytes that this is the checksum of.
    pub(crate) fn matches(&self, path: &Path) -> Result<bool> {
        match File::open(path).and_then(|file| Self::of(file.take(self.bytes))) {
            Ok(found) => Ok(found == *self),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(cause) => Err(Error::file("read", path, cause)),
        }
    }
}

impl SampleFile {
    /// Reads lines of the index, and passes over any that are damaged.
    pub(crate) fn read_all(index: impl Read) -> io::Result<Vec<Self>> {
        let lines = BufReader::new(index).split(b'\n');
        lines.filter_map(|line| line.map(|line| serde_json::from_slice(&line).ok()).transpose()).collect()
    }
}
