//! Files on a disk.

use std::fs::{File, Metadata};
use std::hash::Hash;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use bytes::Bytes;

use super::blob::{Backend, Blob, changed};
use crate::{Error, Result};

struct Local {
    path: Box<Path>,
    stamp: Stamp,
    /// The open file, if it is held. Others are opened for each read, so that thousands of files need no
    /// descriptor each.
    held: Option<File>,
}

type Stamp = (u64, Option<SystemTime>);

fn stamp(metadata: &Metadata) -> Stamp {
    (metadata.len(), metadata.modified().ok())
}

/// Returns the file's bytes, and a value that changes when the file does. A file that is `held` stays readable
/// when it is removed.
pub(crate) fn open_local(path: &Path, metadata: &Metadata, held: bool) -> (Blob, impl Hash + use<>) {
    let local = Local {
        path: path.into(),
        stamp: stamp(metadata),
        held: held.then(|| File::open(path).ok()).flatten(),
    };
    (Blob::new(local, metadata.len()), stamp(metadata))
}

impl Backend for Local {
    fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let failed = |cause| Error::file("read", &self.path, cause);
        let opened;
        let file = match &self.held {
            Some(file) => file,
            None => {
                opened = File::open(&self.path).map_err(failed)?;
                &opened
            }
        };
        let read = |range: &Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
        };
        let found: std::io::Result<_> = ranges.iter().map(read).collect();
        if stamp(&file.metadata().map_err(failed)?) != self.stamp {
            return Err(changed());
        }
        found.map_err(failed)
    }
}
