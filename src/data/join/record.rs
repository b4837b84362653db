//! What a run records of a join, so that a resume notices another table.

use serde::{Deserialize, Serialize};

use super::settings::Join;
use crate::data::manifest::{FileRecord, Manifest};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JoinRecord {
    pub(crate) settings: String,
    pub(crate) fingerprint: String,
    files: Vec<FileRecord>,
}

impl JoinRecord {
    pub(crate) fn new(join: &Join, manifest: &Manifest) -> Self {
        Self {
            settings: join.describe(),
            fingerprint: format!("{:016x}", manifest.fingerprint()),
            files: manifest.records().collect(),
        }
    }

    /// Says how `now` differs, if it does.
    pub(crate) fn change_to(&self, now: &Self) -> Option<String> {
        if self.settings != now.settings {
            return Some(format!("the join was ({}) and is now ({})", self.settings, now.settings));
        }
        (self.fingerprint != now.fingerprint).then(|| match &FileRecord::changes(&self.files, &now.files)[..]
        {
            [] => "its columns have changed".to_owned(),
            [only] => only.clone(),
            [first, rest @ ..] => format!("{first}, and {} more of its files have changed", rest.len()),
        })
    }
}
