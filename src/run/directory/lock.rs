//! A run directory that this process has locked.
//!
//! A path may come to name another directory, if someone deletes or moves this one and starts a new run. So
//! each path is handed out only after a check that the lock file there is still ours.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::files::{DAMAGED, FAILURE};
use crate::device::CrashNote;
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

const LOCK: &str = ".lock";

#[derive(Clone)]
pub(in crate::run) struct RunDirectory {
    path: PathBuf,
    /// The open file also keeps the system from giving its inode to another. It is `None` once unlocked.
    lock: Arc<Mutex<Option<Lock>>>,
}

struct Lock(File);

/// Closing would not be enough, since a child that another thread is starting has the file open for a moment.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl RunDirectory {
    /// Locks the directory, and creates it if need be. The system lets go of the lock however the process ends.
    pub(in crate::run) fn lock(path: &Path, patience: Duration) -> Result<Self> {
        let deadline = Instant::now() + patience;
        fs::create_dir_all(path).map_err(|cause| Error::file("create", path, cause))?;
        let file = File::create(path.join(LOCK)).map_err(|cause| Error::file("write in", path, cause))?;
        // Any other error is a network file system without locks, and a run there is better than none.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if Instant::now() >= deadline {
                return Err(Error::settings(format!(
                    "another run is writing {path:?}; stop it, or choose another --out"
                )));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(Self { path: path.to_owned(), lock: Arc::new(Mutex::new(Some(Lock(file)))) })
    }

    /// Lets go of the lock although a stuck thread may have a handle. That thread can then write no more.
    pub(in crate::run) fn unlock(&self) {
        self.lock.lock().unwrap().take();
    }

    /// Fails unless the path still names the directory that was locked.
    pub(in crate::run) fn check(&self) -> Result<()> {
        let identity = |about: fs::Metadata| (about.dev(), about.ino());
        let ours = self.lock.lock().unwrap().as_ref().and_then(|lock| lock.0.metadata().ok()).map(identity);
        match fs::metadata(self.path.join(LOCK)).map(identity) {
            Ok(found) if ours == Some(found) => Ok(()),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::file("write in", &self.path, cause))
            }
            _ => Err(Error::settings(format!(
                "{:?} was deleted or moved while this run was writing it, so the run ends and writes \
                 nothing more; to go on with a moved run, give its new place as --out, and --resume",
                self.path
            ))),
        }
    }

    /// Returns the path of an entry. Use it at once, and ask again after any long work.
    pub(in crate::run) fn join(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        self.check().map(|()| self.path.join(name))
    }

    /// Like [`join`](Self::join), but also creates the folders above the entry.
    pub(in crate::run) fn make_room_for(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.join(name)?;
        let folder = path.with_file_name("");
        fs::create_dir_all(&folder).map_err(|cause| Error::file("create", &folder, cause))?;
        Ok(path)
    }

    /// Writes a file, whole or not at all.
    pub(in crate::run) fn write(
        &self,
        name: &str,
        synced: Synced,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let written = whole_file::write_with(&self.make_room_for(name)?, synced, content);
        self.check().and(written)
    }

    /// Returns a name in `damaged` that is not taken.
    pub(in crate::run) fn name_for_damaged(&self, name: &str) -> String {
        let mut copies = (1_u64..).map(|number| format!("{DAMAGED}/{number}-{name}"));
        copies.find(|copy| !self.path.join(copy).exists()).expect("the numbers do not end")
    }

    /// Copies a damaged log to a new file in `damaged`, and returns that file's path.
    pub(in crate::run) fn keep_damaged(&self, name: &str) -> Result<PathBuf> {
        let copy = self.name_for_damaged(name);
        let original = self.join(name)?;
        self.write(&copy, Synced::Now, |file| io::copy(&mut File::open(original)?, file).map(drop))?;
        self.join(copy)
    }

    /// Has a crash write its cause into the directory, for as long as the result lives.
    pub(in crate::run) fn note_crashes(&self) -> Result<CrashNote> {
        let directory = File::open(&self.path).map_err(|cause| Error::file("read", &self.path, cause))?;
        self.check().map(|()| CrashNote::new(directory, FAILURE))
    }

    /// Writes the error into the directory, if that is still ours and the disk allows.
    pub(in crate::run) fn note_failure(&self, error: &Error) {
        let _ = self.write(FAILURE, Synced::Later, |file| writeln!(file, "{error}"));
    }
}
