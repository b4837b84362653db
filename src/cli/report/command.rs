//! The flags of `epochflow report`, and the file that it writes.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;

use super::page;
use super::run::Run;
use crate::cli::output::say;
use crate::run::directory::{EPOCHS, EVALUATION, EVALUATIONS, FAILURE, FILES, MODEL, RUN, STEPS};
use crate::whole_file::{self, Synced};
use crate::{Error, Result};

#[derive(Args)]
pub(in crate::cli) struct Arguments {
    /// Run directories; the first is the one that the others' speed is compared with
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,

    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
}

impl Arguments {
    pub(in crate::cli) fn run(self) -> Result<()> {
        self.check_out()?;
        let runs = self.runs.iter().zip(names(&self.runs)).enumerate();
        let runs: Vec<_> =
            runs.map(|(index, (path, name))| Run::read(path, index, name)).collect::<Result<_>>()?;
        whole_file::write(&self.out, page::page(&runs).as_bytes(), Synced::Now)?;
        for run in runs.iter().filter(|run| run.audit_has_failed()) {
            say(format!("warning: the audit of {:?} has failed; do not use this run's model", run.path));
        }
        say(format!("the report is in {:?}", self.out));
        Ok(())
    }

    /// Refuses an `--out` that must not be replaced, since the page overwrites whatever has its name.
    fn check_out(&self) -> Result<()> {
        let out = &self.out;
        let refuse =
            |why| Err(Error::settings(format!("{out:?} {why}; choose another --out, such as report.html")));
        if fs::symlink_metadata(out).is_ok_and(|about| !about.is_file()) {
            return refuse("is a directory, a link or a device");
        }
        let folder = out.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let folder = folder.canonicalize().map_err(|cause| Error::file("write", out, cause))?;
        let target = folder.join(out.file_name().unwrap_or_default());

        // No file of a run is a page, so this protects the runs that were not named too.
        let is_page = out.extension().is_some_and(|ending| ending == "html" || ending == "htm");
        if !is_page && folder.ancestors().any(|folder| folder.join(RUN).exists()) {
            return refuse(
                "is in a run directory, where the name must end in .html to spare the run's own files",
            );
        }
        let own = [RUN, STEPS, EPOCHS, EVALUATIONS, EVALUATION, FILES, FAILURE, MODEL];
        let mut own = self.runs.iter().flat_map(|run| own.map(|name| run.join(name)));
        if own.any(|file| file.canonicalize().is_ok_and(|file| file == target)) {
            return refuse("is one of a run's own files");
        }
        Ok(())
    }
}

/// Returns each directory's name, with as many of those above it as tell it from the others.
fn names(paths: &[PathBuf]) -> Vec<String> {
    // A link such as `latest` keeps its name, while `.` and `..` get one.
    let whole =
        |path: &PathBuf| path.file_name().map_or_else(|| path.canonicalize(), |_| std::path::absolute(path));
    let paths: Vec<_> = paths.iter().map(|path| whole(path).unwrap_or_else(|_| path.clone())).collect();
    let name = |path: &PathBuf| {
        let endings =
            (0..path.iter().count()).rev().map(|above| path.iter().skip(above).collect::<PathBuf>());
        let mut own =
            endings.filter(|ending| paths.iter().all(|other| other == path || !other.ends_with(ending)));
        own.next().as_ref().unwrap_or(path).to_string_lossy().into_owned()
    };
    paths.iter().map(name).collect()
}
