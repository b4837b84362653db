//! Manifests that follow their files: rebuilding one from a checkpoint's records, and making the next one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::assembly::Member;
use super::blocks::{File, Manifest};
use super::opening::{self, OpenFile, OpenFiles};
use super::record::{FileRecord, identity};
use crate::Result;
use crate::data::source::Source;

/// Returns a member for each record, and the files that match no record.
fn match_up(records: &[FileRecord], files: Vec<Arc<OpenFile>>) -> (Vec<Member>, Vec<Arc<OpenFile>>) {
    let mut by_identity = HashMap::<_, Vec<_>>::new();
    files
        .iter()
        .enumerate()
        .rev()
        .for_each(|(at, file)| by_identity.entry(identity(file)).or_default().push(at));
    let mut files: Vec<_> = files.into_iter().map(Some).collect();
    let members = records.iter().map(|record| {
        let found =
            by_identity.get_mut(&(record.relative.clone(), record.fingerprint.clone())).and_then(Vec::pop);
        match found.and_then(|at| files[at].take()) {
            Some(file) => Member::Known(file, record.first_sample_id),
            None => Member::Gone(Box::new(record.clone())),
        }
    });
    (members.collect(), files.into_iter().flatten().collect())
}

impl Manifest {
    /// Rebuilds the manifest that had these `records`. Other files are left alone, and missing ones cannot be
    /// read.
    pub(crate) fn replay(
        source: &Source,
        before: Option<&Self>,
        records: &[FileRecord],
        next_id: u64,
    ) -> Result<Self> {
        let wanted: BTreeSet<_> = records.iter().map(|record| &record.relative[..]).collect();
        let found = opening::open(source, before.into_iter().flat_map(Self::opened), |relative| {
            wanted.contains(relative)
        })?;
        // A file that is being written again counts as gone, but one that the network withholds does not.
        let files = found
            .files
            .into_iter()
            .filter(|file| !file.as_ref().is_err_and(|error| error.exit_status() == 2));
        let manifest =
            Self::assemble(source, match_up(records, files.collect::<Result<_>>()?).0, next_id, Vec::new())?;
        Ok(manifest.of_versions(found.table_versions))
    }

    /// Returns a manifest of the files as they are now, if they have changed. A new one that does not fit is
    /// left out, with a warning.
    pub(crate) fn rescan(&self, warnings: &mut Vec<String>) -> Result<Option<Self>> {
        let source = self.next_source();
        let records: Vec<_> = self.records().collect();
        let mut leave_out = |error| warnings.push(format!("a file is left out for now: {error}"));
        let OpenFiles { files: found, table_versions, .. } = opening::open(&source, self.opened(), |_| true)?;
        let (mut members, mut new) = match_up(
            &records,
            found.into_iter().filter_map(|file| file.map_err(&mut leave_out).ok()).collect(),
        );
        members.retain(|member| !matches!(member, Member::Gone(_)));
        if let Some(Member::Known(model, _)) = members.first() {
            let beside = |file: &Arc<OpenFile>| {
                let pair = Self::assemble(
                    &source,
                    [model, file].map(|one| Member::New(one.clone())).into(),
                    0,
                    Vec::new(),
                )?;
                // Its rows may have another width, which the schema does not show.
                pair.try_block(pair.blocks.len() as u32 - 1)
            };
            new.retain(|file| beside(file).map_err(&mut leave_out).is_ok());
        }
        // A file that was written again with the same content must be read through its new handle.
        let is_same = |(member, old): (&Member, &Arc<OpenFile>)| match member {
            Member::Known(file, _) => Arc::ptr_eq(file, old),
            _ => false,
        };
        if new.is_empty()
            && members.len() == records.len()
            && self.opened().count() == records.len()
            && members.iter().zip(self.opened()).all(is_same)
        {
            return Ok(None);
        }
        members.extend(new.into_iter().map(Member::New));
        Ok(Some(Self::assemble(&source, members, self.next_id, Vec::new())?.of_versions(table_versions)))
    }

    fn of_versions(mut self, table_versions: BTreeMap<String, u64>) -> Self {
        self.table_versions = table_versions;
        self
    }

    /// Returns its source, with the labels of the image folders and the columns fixed, and with no table's version pinned.
    pub(crate) fn next_source(&self) -> Source {
        let mut source = self.source.clone();
        source.training_schema.classes = source.training_schema.classes.or(self.classes());
        source.training_schema.set_columns(
            self.schema.fields().iter().map(|field| (field.name().clone(), field.data_type().clone())),
        );
        source.training_schema.class_names = self.class_names.clone();
        source.pinned.iter_mut().for_each(|pinned| pinned.table_versions.clear());
        source
    }

    pub(crate) fn column_names(&self) -> Vec<String> {
        self.schema.fields().iter().map(|field| field.name().clone()).collect()
    }

    pub(crate) fn first_gone(&self) -> Option<&str> {
        self.files.iter().find_map(File::gone_path)
    }

    /// Returns the path of a file that is gone, if one of `blocks` is in one.
    pub(crate) fn gone_among(&self, mut blocks: impl Iterator<Item = u32>) -> Option<&str> {
        blocks.find_map(|block| self.files[self.blocks[block as usize].file].gone_path())
    }
}
