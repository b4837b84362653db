//! The files that each epoch had, from `files.jsonl`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::vec;

use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct FileLine {
    epoch: u64,
    phase: u64,
    change: i64,
    path: String,
    first_sample_id: u64,
    rows: u64,
}

/// The files of one epoch, which can move on to a later one.
pub(super) struct Files {
    later: Peekable<vec::IntoIter<FileLine>>,
    phase: u64,
    by_first_id: BTreeMap<u64, FileLine>,
}

impl Files {
    pub(super) fn new(lines: Vec<FileLine>) -> Self {
        Self { later: lines.into_iter().peekable(), phase: 0, by_first_id: BTreeMap::new() }
    }

    pub(super) fn advance_to(&mut self, phase: u64, epoch: u64) {
        if std::mem::replace(&mut self.phase, phase) != phase {
            self.by_first_id.clear();
        }
        while let Some(line) = self.later.next_if(|line| (line.phase, line.epoch) <= (phase, epoch)) {
            if line.phase == phase && line.change > 0 {
                self.by_first_id.insert(line.first_sample_id, line);
            } else if line.phase == phase {
                self.by_first_id.remove(&line.first_sample_id);
            }
        }
    }

    pub(super) fn find(&self, id: u64) -> Option<(&str, u64)> {
        let (first, file) = self.by_first_id.range(..=id).next_back()?;
        (id - first < file.rows).then_some((&file.path, id - first))
    }

    pub(super) fn name(&self, id: u64) -> String {
        self.find(id)
            .map_or_else(|| "made by a stage".to_owned(), |(path, row)| format!("{path:?}, row {row}"))
    }
}
