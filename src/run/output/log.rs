//! One log: a file of JSON Lines, each written as it happens, which a resume takes back to its checkpoint.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use crate::run::directory::{Hasher, LogChecksum, LogChecksums, RunDirectory};
use crate::whole_file::Synced;
use crate::{Error, Result};

pub(super) struct Log {
    name: &'static str,
    pub(super) path: PathBuf,
    file: File,
    hasher: Hasher,
    was_damaged: bool,
}

/// What is common to the logs that one start opens.
pub(super) struct LogOpener<'a> {
    pub(super) directory: &'a RunDirectory,
    /// The checksums in the checkpoint that the run goes on from.
    pub(super) checksums: &'a LogChecksums,
    pub(super) warnings: &'a mut Vec<String>,
}

impl LogOpener<'_> {
    /// Opens a log, and cuts off what an earlier start wrote after the checkpoint.
    ///
    /// Where no checksum vouches for the log, `belongs` decides on each line, given its index. `lines` is
    /// the number that should be left, and serves only for a checkpoint without checksums.
    pub(super) fn open(
        &mut self,
        name: &'static str,
        lines: Option<u64>,
        belongs: impl Fn(u64, &Value) -> bool,
    ) -> Result<Log> {
        let path = self.directory.join(name)?;
        let failed = |cause| Error::file("write", &path, cause);
        let open = || File::options().read(true).append(true).create(true).open(&path).map_err(failed);
        let mut file = open()?;
        let saved = self.checksums.get(name);

        let mut hasher = Hasher::default();
        let is_whole = if let Some(LogChecksum { checksum, .. }) = saved {
            hasher = Hasher::of((&file).take(checksum.bytes)).map_err(failed)?;
            hasher.checksum() == *checksum
        } else {
            let kept = filter_lines(&file, u64::MAX, &belongs, &mut hasher).map_err(failed)?;
            lines.is_none_or(|lines| kept == lines) && hasher.checksum().matches(&path)?
        };

        if is_whole {
            file.set_len(hasher.checksum().bytes).map_err(failed)?;
        } else if file.metadata().map_err(failed)?.len() == 0 {
            self.warnings.push(format!("{path:?} is missing or empty, so it begins with this start"));
        } else {
            let original = self.directory.keep_damaged(name)?;
            let end = saved.map_or(u64::MAX, |saved| saved.checksum.bytes);
            self.directory
                .write(name, Synced::Now, |target| filter_lines(&file, end, &belongs, target).map(drop))?;
            file = open()?;
            hasher = Hasher::of(&file).map_err(failed)?;
            self.warnings.push(format!(
                "{path:?} is damaged, which does not affect the model; it goes on with the lines that can \
                 be read, and the original is kept as {original:?}"
            ));
        }
        let was_damaged = !is_whole || saved.is_some_and(|saved| saved.was_damaged);
        Ok(Log { name, path, file, hasher, was_damaged })
    }
}

/// Copies the whole lines that start before `end`, can be read, and belong. Returns their number.
fn filter_lines(
    mut file: &File,
    end: u64,
    belongs: impl Fn(u64, &Value) -> bool,
    target: &mut dyn Write,
) -> io::Result<u64> {
    file.rewind()?;
    let mut reader = BufReader::new(file);
    let mut line = Vec::new();
    let mut start = 0;
    let mut kept = 0;
    for index in 0.. {
        line.clear();
        if start >= end || reader.read_until(b'\n', &mut line)? == 0 || !line.ends_with(b"\n") {
            break;
        }
        start += line.len() as u64;
        if serde_json::from_slice(&line).is_ok_and(|line| belongs(index, &line)) {
            target.write_all(&line)?;
            kept += 1;
        }
    }
    Ok(kept)
}

impl Log {
    pub(super) fn append(&mut self, line: &impl Serialize) -> Result<()> {
        self.append_all([line])
    }

    /// Writes many lines with few system calls.
    pub(super) fn append_all(&mut self, lines: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        let mut lines = lines.into_iter().peekable();
        let mut bytes = Vec::new();
        while let Some(line) = lines.next() {
            serde_json::to_writer(&mut bytes, &line).map_err(io::Error::from)?;
            bytes.push(b'\n');
            if lines.peek().is_none() || bytes.len() >= 1 << 16 {
                self.file.write_all(&bytes).map_err(|cause| Error::file("write", &self.path, cause))?;
                self.hasher.add(&bytes);
                bytes.clear();
            }
        }
        Ok(())
    }

    pub(super) fn checksum(&self) -> (String, LogChecksum) {
        let checksum = self.hasher.checksum();
        (self.name.to_owned(), LogChecksum { checksum, was_damaged: self.was_damaged })
    }
}
