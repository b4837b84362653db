//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::{Error, Result};

/// Whether the bytes must be on the disk before the file gets its name.
#[derive(Clone, Copy, PartialEq)]
pub enum Synced {
    Now,
    Later,
}

/// Writes a temporary file beside `path`, and then renames it.
pub fn write(path: &Path, bytes: &[u8], synced: Synced) -> Result<()> {
    write_with(path, synced, |file| file.write_all(bytes))
}

/// Like [`write()`], for content that is too large to hold in one piece.
pub fn write_with(
    path: &Path,
    synced: Synced,
    content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    // Readers of a directory pass over a name that starts with a dot.
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let unfinished = path.with_file_name(format!(".{name}.{}", std::process::id()));
    let written = File::create(&unfinished).and_then(|file| {
        let mut buffered = BufWriter::new(&file);
        content(&mut buffered)?;
        buffered.flush()?;
        if synced == Synced::Now {
            file.sync_all()?;
        }
        fs::rename(&unfinished, path)
    });
    written.map_err(|cause| {
        let _ = fs::remove_file(&unfinished);
        Error::file("write", path, cause)
    })
}
