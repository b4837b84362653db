//! river-dl's `prepped.npz`, whose arrays are scaled, and have a row for each window and segment.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use epochflow::arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use epochflow::arrow::compute::{cast, take};
use epochflow::arrow::datatypes::{DataType, Date32Type};
use epochflow::data::Sequences;
use epochflow::prelude::*;
use epochflow::tch::Kind;

use crate::basin::{Basin, DAY, INPUTS, Layout, TARGETS, Variable};
use crate::graph::texts;

struct Prepared<'a> {
    path: &'a Path,
    /// The names of the file's arrays, except those that are None.
    names: HashSet<String>,
}

pub fn read(path: &Path, pretrains: bool) -> Result<Basin> {
    let file = Prepared::open(path)?;
    if pretrains && !file.names.contains("y_pre_trn") {
        return Err(Error::user(format!(
            "{path:?} has no y_pre_trn to pretrain on; give --pretrain-steps 0"
        )));
    }
    let firsts = file.segments("trn")?;
    let segments = firsts.slice(0, texts(&firsts)?.iter().collect::<HashSet<_>>().len());
    let adjacency = if file.names.contains("dist_matrix") { Some(file.floats("dist_matrix")?) } else { None };
    if let Some(shape) =
        adjacency.as_ref().map(Tensor::size).filter(|shape| *shape != [segments.len() as i64; 2])
    {
        return Err(
            file.refuse(format!("dist_matrix has the shape {shape:?} for {} segments", segments.len()))
        );
    }
    let layout = Layout {
        segment_column: "seg_id_nat".to_owned(),
        date_column: "date".to_owned(),
        segments,
        adjacency: adjacency.map(|matrix| matrix.reshape([-1]).try_into()).transpose()?,
        inputs: file.variables("x_vars", "x")?,
        targets: file.variables("y_obs_vars", "y")?,
    };
    let scored = |part| {
        if file.names.contains(&format!("x_{part}")) {
            file.scored(part, &layout).map(Some)
        } else {
            Ok(None)
        }
    };
    // Pretraining does not use `y_pre_full`, which covers the dates of the test too.
    let pretraining = if pretrains { Some(file.windows("trn", "y_pre_trn", &layout, None)?) } else { None };
    let training = file.windows("trn", "y_obs_trn", &layout, None)?;
    Ok(Basin { pretraining, training, validation: scored("val")?, test: scored("tst")?, layout })
}

impl<'a> Prepared<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let unreadable = |cause: &dyn Display| {
            Error::user(format!("cannot read {path:?} as an npz: {cause}; check the path"))
        };
        let file = File::open(path).map_err(|cause| unreadable(&cause))?;
        let mut archive = zip::ZipArchive::new(file).map_err(|cause| unreadable(&cause))?;
        let mut names = HashSet::new();
        for at in 0..archive.len() {
            let member = archive.by_index(at).map_err(|cause| unreadable(&cause))?;
            let mut header = Vec::new();
            let name = member.name().map_err(|cause| unreadable(&cause))?.trim_end_matches(".npy").to_owned();
            member.take(32).read_to_end(&mut header).map_err(|cause| unreadable(&cause))?;
            // NumPy stores None as an array of objects.
            if !header.windows(4).any(|text| text == b"'|O'") {
                names.insert(name);
            }
        }
        Ok(Self { path, names })
    }

    fn refuse(&self, problem: String) -> Error {
        Error::user(format!(
            "{:?}: {problem}; prepare it with river-dl's prep_all_data, or give the long table",
            self.path
        ))
    }

    fn load(&self, name: &str) -> Result<Samples> {
        Source::files([self.path]).columns([name]).load()
    }

    fn floats(&self, name: &str) -> Result<Tensor> {
        Ok(self.load(name)?.tensor(name)?.to_kind(Kind::Float))
    }

    /// Returns the values of an array `[rows, days, 1]`, and the number of days.
    fn coordinates(&self, name: &str) -> Result<(ArrayRef, usize)> {
        let rows = self.load(name)?;
        let mut values = rows.column(name)?.clone();
        while let Some(lists) = values.as_fixed_size_list_opt() {
            values = lists.values().clone();
        }
        let length = values.len() / rows.len();
        Ok((values, length.max(1)))
    }

    /// Returns the segment of each row.
    fn segments(&self, part: &str) -> Result<ArrayRef> {
        let (ids, length) = self.coordinates(&format!("ids_{part}"))?;
        Ok(take(&ids, &UInt32Array::from_iter_values((0..ids.len() as u32).step_by(length)), None)?)
    }

    fn variables(&self, names: &str, prefix: &str) -> Result<Vec<Variable>> {
        let names = texts(self.load(names)?.column(names)?)?;
        let means = self.floats(&format!("{prefix}_mean"))?;
        let deviations = self.floats(&format!("{prefix}_std"))?;
        if [&means, &deviations].iter().any(|values| values.size() != [names.len() as i64]) {
            return Err(
                self.refuse(format!("{prefix}_mean and {prefix}_std do not go with the variables {names:?}"))
            );
        }
        Ok(names
            .iter()
            .zip(0..)
            .map(|(name, at)| Variable::new(name, means.double_value(&[at]), deviations.double_value(&[at])))
            .collect())
    }

    /// Returns an array as `[segments, windows × days, variables]` in the variables' units, and a window's
    /// length.
    fn series(&self, name: &str, variables: &[Variable], layout: &Layout) -> Result<(Tensor, i64)> {
        let values = self.floats(name)?;
        let segments = layout.segments.len() as i64;
        let width = variables.len() as i64;
        let length = match values.size()[..] {
            [rows, length, own] if rows % segments == 0 && own == width && length > 0 => length,
            ref shape => {
                return Err(self.refuse(format!(
                    "{name} has the shape {shape:?} for {segments} segments and {width} variables"
                )));
            }
        };
        let of = |field: fn(&Variable) -> f32| {
            Tensor::from_slice(&variables.iter().map(field).collect::<Vec<_>>())
        };
        let values = values * of(|variable| variable.deviation) + of(|variable| variable.mean);
        Ok((
            values.view([-1, segments, length, width]).transpose(0, 1).reshape([segments, -1, width]),
            length,
        ))
    }

    /// Returns the file's own windows. `days` has an entry for each day of each window.
    fn windows(&self, part: &str, targets: &str, layout: &Layout, days: Option<Vec<f32>>) -> Result<Source> {
        let firsts = texts(&self.segments(part)?)?;
        if !texts(&layout.segments)?.iter().cycle().zip(&firsts).all(|(expected, found)| expected == found) {
            return Err(self.refuse(format!("ids_{part} does not repeat the segments in one order")));
        }
        let (inputs, length) = self.series(&format!("x_{part}"), &layout.inputs, layout)?;
        let targets = self.series(targets, &layout.targets, layout)?.0;
        let steps = inputs.size()[1] as usize;
        let day = Tensor::from_slice(&days.unwrap_or(vec![0.0; steps])).view([1, -1, 1]);
        Sequences::new(&[(INPUTS, &inputs), (TARGETS, &targets), (DAY, &day)], length as usize)?
            .for_training(0..steps, length as usize)
    }

    /// Returns the windows for scoring. Where they overlap, a date counts in the first, which has the most
    /// days before it. Padding never counts.
    fn scored(&self, part: &str, layout: &Layout) -> Result<Source> {
        let (times, length) = self.coordinates(&format!("times_{part}"))?;
        let padded = format!("padded_{part}");
        let padded = if self.names.contains(&padded) {
            Some(Vec::<f32>::try_from(self.floats(&padded)?.reshape([-1]))?)
        } else {
            None
        };
        let dates = cast(&times, &DataType::Date32)?;
        let mut seen = HashSet::new();
        let places =
            (0..dates.len()).step_by(length * layout.segments.len()).flat_map(|first| first..first + length);
        let day = |at: usize| {
            let is_real =
                dates.is_valid(at) && padded.as_ref().is_none_or(|padded| padded.get(at) == Some(&0.0));
            let day = dates.as_primitive::<Date32Type>().value(at);
            if is_real && seen.insert(day) { day as f32 } else { f32::NAN }
        };
        let targets = format!("y_obs_{part}");
        if Variable::of("", &self.floats(&targets)?).is_some_and(|scaled| scaled.mean.abs() > 4.0) {
            return Err(self.refuse(format!(
                "{targets} is not scaled by y_mean and y_std, as in river-dl's early versions"
            )));
        }
        self.windows(part, &targets, layout, Some(places.map(day).collect()))
    }
}
