//! A table with a row for each segment and date, cut by date into training, validation and test.

use std::ops::Range;
use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use clap::{Args, Command, FromArgMatches};
use epochflow::arrow::datatypes::Date32Type;
use epochflow::data::{Nulls, Panel, Sequences};
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};

use crate::basin::{Basin, DAY, INPUTS, Layout, TARGETS, Variable};
use crate::graph;

const TEMPERATURE: [&str; 2] = ["temp_c", "seg_tave_water"];

#[derive(Args, PartialEq)]
#[command(about = None, long_about = None, next_help_heading = "A long table")]
pub struct LongTable {
    /// An npz with the distances between the segments, and their names in rowcolnames
    #[arg(long, value_name = "FILE")]
    distances: Option<PathBuf>,

    /// Its array to use
    #[arg(long, value_name = "NAME", default_value = "updown")]
    distance_kind: String,

    /// The first date of the test, such as 2005-09-14. Nothing from then on is used before it
    #[arg(long, value_name = "DATE")]
    pub split_date: Option<NaiveDate>,

    /// The last days before that, which decide when to stop; by default a fifth of them
    #[arg(long, value_name = "N")]
    validation_days: Option<usize>,

    /// The days in a sample
    #[arg(long, value_name = "DAYS", default_value_t = 365)]
    window: usize,

    /// The days between the starts of training samples; by default half a window
    #[arg(long, value_name = "DAYS")]
    stride: Option<usize>,

    /// The column of the segments
    #[arg(long, value_name = "COLUMN", default_value = "seg_id_nat")]
    segment: String,

    /// The column of the dates
    #[arg(long, value_name = "COLUMN", default_value = "date")]
    date: String,

    /// The drivers. A pattern leaves out the targets and the simulated columns
    #[arg(long, value_name = "COLUMNS", default_value = "seg_*")]
    inputs: String,

    /// What is observed, with gaps
    #[arg(long, value_name = "COLUMNS", default_value = TEMPERATURE[0], value_delimiter = ',')]
    targets: Vec<String>,

    /// A process model's value for each target, to pretrain on; by default seg_tave_water for temp_c
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    simulated: Vec<String>,
}

impl LongTable {
    /// A prepared file has its own split, windows and graph, so giving others is a mistake.
    pub fn refuse_with(&self, prepared: &Path) -> Result<()> {
        let defaults =
            Self::from_arg_matches(&Self::augment_args(Command::new("river")).get_matches_from(["river"]));
        if !defaults.is_ok_and(|defaults| defaults == *self) {
            return Err(Error::user(format!(
                "{prepared:?} has its own split, columns, windows and graph; leave out the flags for a long table"
            )));
        }
        Ok(())
    }

    /// Reads the table and cuts it into windows. `distances` are for a table that comes with its own.
    pub fn read(
        &self,
        source: Source,
        distances: Option<Tensor>,
        flags: &Flags,
        pretrains: bool,
    ) -> Result<Basin> {
        let simulated = self.simulated_columns(pretrains)?;
        let panel = self.pivot(source, if pretrains { &simulated } else { &[] }, flags)?;
        let days = panel.values.size()[1] as usize;
        let split = self.split(&panel, days, flags)?;
        let trained = self.training_days(split)?;

        let names = self.input_names(&panel, &simulated)?;
        let inputs = columns(&panel, &names, true)?;
        let observed =
            if flags.predict { inputs.narrow(2, 0, 1) } else { columns(&panel, &self.targets, false)? };
        let layout = Layout {
            segment_column: self.segment.clone(),
            date_column: self.date.clone(),
            segments: panel.keys.clone(),
            adjacency: self.adjacency(&panel, distances)?,
            inputs: variables(&names, &inputs, trained, flags)?,
            targets: variables(&self.targets, &observed, trained, flags)?,
        };

        let day = (Tensor::arange(days as i64, (Kind::Float, Device::Cpu)) + f64::from(panel.first_day))
            .view([1, -1, 1]);
        let windows_with = |targets: &Tensor| {
            Sequences::new(&[(INPUTS, &inputs), (TARGETS, targets), (DAY, &day)], self.window)
        };
        let windows = windows_with(&observed)?;
        let stride = self.stride.unwrap_or(self.window.div_ceil(2));
        let pretraining = if pretrains {
            let values = columns(&panel, &simulated, false)?;
            // This refuses a column with no value.
            variables(&simulated, &values, trained, flags)?;
            Some(windows_with(&values)?.for_training(0..split, stride)?)
        } else {
            None
        };
        let validated = if flags.trains() { trained..split } else { 0..0 };
        let scored = |days, what| self.scored(&windows, &observed, days, what, flags);
        Ok(Basin {
            layout,
            pretraining,
            training: windows.for_training(0..trained.max(1), stride)?,
            validation: scored(validated, "validation; change --validation-days")?,
            test: scored(split..days, "the test; check --split-date")?,
        })
    }

    fn simulated_columns(&self, pretrains: bool) -> Result<Vec<String>> {
        let is_usual = self.simulated.is_empty() && self.targets == [TEMPERATURE[0]];
        let simulated = if is_usual { vec![TEMPERATURE[1].to_owned()] } else { self.simulated.clone() };
        if pretrains && simulated.len() != self.targets.len() {
            return Err(Error::user(
                "--simulated needs a column for each of --targets; give those, or --pretrain-steps 0",
            ));
        }
        Ok(simulated)
    }

    /// Reads the inputs and `simulated`, and the targets too unless the program only predicts.
    fn pivot(&self, source: Source, simulated: &[String], flags: &Flags) -> Result<Panel> {
        let targets = if flags.predict { &[] } else { &self.targets[..] };
        let with_gaps = targets.iter().chain(simulated);
        let wanted: Vec<_> =
            [&self.inputs].into_iter().chain(with_gaps.clone()).map(String::as_str).collect();
        // A gap in those columns means "not known", whatever --nulls says of all columns.
        let source =
            with_gaps.fold(flags.reading.apply_to(source), |source, name| source.nulls(name, Nulls::Nan));
        Panel::pivot(source, &self.segment, &self.date, &wanted)
    }

    /// Returns how many of the days before `split` are not for validation.
    fn training_days(&self, split: usize) -> Result<usize> {
        match split.checked_sub(self.validation_days.unwrap_or(split / 5)) {
            Some(days) if days > 0 || split == 0 => Ok(days),
            _ => {
                Err(Error::user(format!("only {split} days come before the split; lower --validation-days")))
            }
        }
    }

    /// Returns the input columns sorted by name, so that the order of a file's columns does not matter.
    fn input_names(&self, panel: &Panel, simulated: &[String]) -> Result<Vec<String>> {
        let is_named = |name: &&String| self.inputs.split(',').any(|input| input.trim() == *name);
        if let Some(target) = self.targets.iter().find(is_named) {
            return Err(Error::user(format!("{target:?} is a target; leave it out of --inputs")));
        }
        let others = self.targets.iter().chain(simulated.iter().filter(|name| !is_named(name)));
        let others: Vec<_> = others.flat_map(|name| panel.find(name)).flatten().collect();
        let inputs = panel.find(&self.inputs)?.into_iter().filter(|at| !others.contains(at));
        let mut names: Vec<_> = inputs.map(|at| panel.columns[at].trim().to_lowercase()).collect();
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// Returns the graph's weights, from `--distances` or else from the table's `own` distances.
    fn adjacency(&self, panel: &Panel, own: Option<Tensor>) -> Result<Option<Vec<f32>>> {
        let distances = match &self.distances {
            Some(path) => Some(graph::read_distances(path, &self.distance_kind, &panel.keys)?),
            None => own,
        };
        distances.as_ref().map(graph::adjacency).transpose()
    }

    /// Returns the windows that score `days`, or `None` if there are no days. `what` names them in an error.
    fn scored(
        &self,
        windows: &Sequences,
        observed: &Tensor,
        days: Range<usize>,
        what: &str,
        flags: &Flags,
    ) -> Result<Option<Source>> {
        if days.is_empty() {
            return Ok(None);
        }
        let period = observed.narrow(1, days.start as i64, days.len() as i64).select(2, 0);
        if !flags.predict && Variable::of("", &period).is_none() {
            return Err(Error::user(format!(
                "column {:?} has no value in the {} days of {what}",
                self.targets[0],
                days.len()
            )));
        }
        windows.for_scoring(days, self.window.div_ceil(2)).map(Some)
    }

    /// Returns the first day of the test. With no date, training takes all days, and so do scoring and
    /// predicting.
    fn split(&self, panel: &Panel, days: usize, flags: &Flags) -> Result<usize> {
        let trains = flags.trains();
        let Some(date) = self.split_date else { return Ok(if trains { days } else { 0 }) };
        match i64::from(Date32Type::from_naive_date(date)) - i64::from(panel.first_day) {
            ..=0 if !trains => Ok(0),
            day if (1..days as i64).contains(&day) => Ok(day as usize),
            _ => Err(Error::user(format!(
                "--split-date is {date}; choose one after {}, up to {}",
                date_of(panel, 0),
                date_of(panel, days as i64 - 1)
            ))),
        }
    }
}

/// Measures each variable's scale over the first `days` days.
fn variables(names: &[String], values: &Tensor, days: usize, flags: &Flags) -> Result<Vec<Variable>> {
    if !flags.trains() {
        // The saved model has the scales.
        return Ok(names.iter().map(|name| Variable::new(name, 0.0, 1.0)).collect());
    }
    let variable = |(name, at): (&String, i64)| {
        Variable::of(name, &values.select(2, at).narrow(1, 0, days as i64)).ok_or_else(|| {
            Error::user(format!(
                "column {name:?} has no value in the {days} days of training; check --split-date"
            ))
        })
    };
    names.iter().zip(0..).map(variable).collect()
}

fn date_of(panel: &Panel, day: i64) -> String {
    Date32Type::to_naive_date_opt(panel.first_day + day as i32).unwrap_or_default().to_string()
}

/// Returns the named columns as `[segments, days, names]`. If they must be `whole`, a gap is an error.
fn columns(panel: &Panel, names: &[String], whole: bool) -> Result<Tensor> {
    let places = names.iter().map(|name| panel.find(name)).collect::<Result<Vec<_>>>()?.concat();
    if places.is_empty() || places.len() != names.len() {
        return Err(Error::user(
            "name at least one input besides the targets, and each target and simulated column in full",
        ));
    }
    let values = panel
        .values
        .index_select(2, &Tensor::from_slice(&places.iter().map(|&at| at as i64).collect::<Vec<_>>()));
    let bad = if whole { values.isfinite().logical_not() } else { values.isinf() }.nonzero();
    if bad.numel() > 0 {
        let [segment, day, column] = [0, 1, 2].map(|axis| bad.int64_value(&[0, axis]));
        return Err(Error::user(format!(
            "column {:?} has no finite value for segment {:?} on {} (gaps in all: {}); add the rows, \
             fill empty cells with --nulls COLUMN=VALUE, or leave the column out of --inputs",
            names[column as usize],
            graph::texts(&panel.keys)?[segment as usize],
            date_of(panel, day),
            bad.size()[0]
        )));
    }
    Ok(values)
}
