//! Reads the sample log. Each file is read once, if the steps are asked for in order.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::Result;
use crate::cli::lines::damaged;
use crate::run::directory::{SAMPLE_INDEX, SAMPLE_SOURCES, SAMPLES, SampleFile, numbered, sample_file};

#[derive(Clone)]
pub(super) struct Row {
    step: u64,
    pub(super) position: u64,
    pub(super) id: u64,
    /// The source rows of a sample that is packed, repeated or made by a stage, each with its first token and its count of tokens.
    pub(super) sources: Box<[[u64; 3]]>,
}

pub(super) struct SampleLog {
    /// The files by their first steps. One that is known to be damaged has no path.
    files: BTreeMap<u64, Option<PathBuf>>,
    /// The first step of the file that was read last, and its rows.
    last: Option<(u64, Vec<Row>)>,
}

impl SampleLog {
    /// Checks the files against their index, if they have one that is not damaged itself.
    pub(super) fn open(run: &Path, damaged_logs: &[String]) -> Result<Self> {
        // A run that is going on writes a file before it lists it.
        let index = File::open(run.join(SAMPLE_INDEX)).and_then(SampleFile::read_all).unwrap_or_default();
        let found = numbered(&run.join(SAMPLES), ".parquet")?;
        let mut files: BTreeMap<_, _> = found.into_iter().map(|(step, path)| (step, Some(path))).collect();
        // With all of its files gone, the log has been removed on purpose.
        let is_checked = !files.is_empty() && damaged_logs.iter().all(|name| name != SAMPLE_INDEX);
        for SampleFile { step, checksum } in index.into_iter().filter(|_| is_checked) {
            if !checksum.matches(&run.join(sample_file(step)))? {
                files.insert(step, None);
            }
        }
        Ok(Self { files, last: None })
    }

    /// Returns the names of the damaged files that may have rows of these steps.
    pub(super) fn damaged(&self, first: u64, last: u64) -> BTreeSet<String> {
        let files = self.files.range(self.file_of(first)..=last.max(first));
        files.filter(|(_, path)| path.is_none()).map(|(step, _)| sample_file(*step)).collect()
    }

    pub(super) fn rows(&mut self, first: u64, last: u64) -> Result<Vec<Row>> {
        let mut found = Vec::new();
        for (&step, path) in self.files.range(self.file_of(first)..=last.max(first)) {
            let Some(path) = path else { continue };
            let (_, rows) = match &mut self.last {
                Some(last) if last.0 == step => last,
                last => last.insert((step, read(path).map_err(|cause| damaged(format!("{path:?}"), cause))?)),
            };
            let start = rows.partition_point(|row| row.step < first);
            found.extend(rows[start..].iter().take_while(|row| row.step <= last).cloned());
        }
        Ok(found)
    }

    fn file_of(&self, step: u64) -> u64 {
        self.files.range(..=step).next_back().map_or(0, |(first, _)| *first)
    }
}

fn read(path: &Path) -> Result<Vec<Row>, Box<dyn Error>> {
    let mut rows = Vec::new();
    for records in ParquetRecordBatchReader::try_new(File::open(path)?, 1 << 16)? {
        let records = records?;
        let column = |name| records.column_by_name(name)?.as_primitive_opt::<UInt64Type>();
        let [Some(step), Some(position), Some(id)] = ["step", "position", "sample_id"].map(column) else {
            return Err("it lacks a column".into());
        };
        for row in 0..records.num_rows() {
            let list = |name| {
                Some(
                    records
                        .column_by_name(name)?
                        .as_list_opt::<i32>()?
                        .value(row)
                        .as_primitive_opt::<UInt64Type>()?
                        .values()
                        .to_vec(),
                )
            };
            let [source_rows, starts, counts] = SAMPLE_SOURCES.map(|name| list(name).unwrap_or_default());
            let sources = source_rows
                .into_iter()
                .zip(starts)
                .zip(counts)
                .map(|((row, start), count)| [row, start, count]);
            rows.push(Row {
                step: step.value(row),
                position: position.value(row),
                id: id.value(row),
                sources: sources.collect(),
            });
        }
    }
    rows.sort_by_key(|row| row.step);
    Ok(rows)
}
