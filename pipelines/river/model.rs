//! A recurrent layer with a linear head for each target. It takes and gives values in their own units.

use std::sync::Arc;

use clap::{Args, ValueEnum};
use epochflow::arrow::array::{ArrayRef, Date32Array, Float32Array, RecordBatch, UInt32Array};
use epochflow::arrow::compute::take;
use epochflow::data::Sequences;
use epochflow::metrics::{Nse, Rmse};
use epochflow::nn::{Lstm, Meter};
use epochflow::prelude::*;

use crate::basin::{DAY, INPUTS, Layout, TARGETS, Variable};

const PREDICTED: &str = "predicted";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Cell {
    /// Each segment alone
    Lstm,
    /// The recurrent graph network, in which segments pass messages
    Rgcn,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Model")]
pub struct Shape {
    /// By default rgcn if there are distances
    #[arg(long, value_enum)]
    pub model: Option<Cell>,

    /// The size of the state
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    hidden: u16,

    /// The share of the inputs that is dropped
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    dropout: f64,

    /// The share of the state's update that is dropped
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    recurrent_dropout: f64,

    /// Each target's weight in the loss; by default 1
    #[arg(long, value_name = "X,X", value_delimiter = ',')]
    target_weights: Vec<f64>,
}

pub struct River {
    /// Each variable's mean and deviation.
    input_scales: Vec<Tensor>,
    dropout: Dropout,
    cell: Lstm,
    dense: Dense,
    targets: Vec<Target>,
}

struct Target {
    name: String,
    scale: Tensor,
    weight: f64,
    meters: [Meter; 2],
}

impl Shape {
    fn cell(&self, vars: &Vars, layout: &Layout) -> Result<Lstm> {
        let inputs = layout.inputs.len() as i64;
        let hidden = self.hidden.into();
        match (self.model, &layout.adjacency) {
            (Some(Cell::Lstm), _) | (None, None) => Lstm::new(vars / "lstm", inputs, hidden),
            (_, Some(weights)) => {
                let adjacency = Tensor::from_slice(weights).view([layout.segments.len() as i64; 2]);
                Lstm::over_graph(vars.clone(), inputs, hidden, &adjacency)
            }
            (_, None) => Err(Error::user("--model rgcn needs a graph; give --distances")),
        }
    }
}

impl River {
    pub fn new(vars: &Vars, shape: &Shape, layout: &Layout) -> Result<Self> {
        let cell = shape.cell(vars, layout)?;
        let weights = &shape.target_weights;
        if ![0, layout.targets.len()].contains(&weights.len())
            || weights.iter().any(|weight| !(0.0..f64::INFINITY).contains(weight))
        {
            return Err(Error::user(format!(
                "--target-weights is {weights:?}; give one from 0 up for each target"
            )));
        }
        // The scales are saved under the variables' names, so that other data is scaled as the training data
        // was.
        let scale = |role: &str, Variable { name, mean, deviation }: &Variable| {
            (vars / role).buffer(
                &name.trim().to_lowercase().replace('.', "_"),
                Tensor::from_slice(&[*mean, *deviation]),
            )
        };
        let target = |(at, variable): (usize, &Variable)| {
            let suffix =
                if at == 0 { String::new() } else { format!("_{}", variable.name.replace('.', "_")) };
            Target {
                name: variable.name.clone(),
                scale: scale("target_scale", variable),
                weight: weights.get(at).copied().unwrap_or(1.0),
                meters: [
                    vars.metric(&format!("rmse{suffix}"), Rmse),
                    vars.metric(&format!("nse{suffix}"), Nse),
                ],
            }
        };
        Ok(Self {
            input_scales: layout.inputs.iter().map(|variable| scale("input_scale", variable)).collect(),
            dropout: Dropout::new(vars / "dropout", shape.dropout)?,
            cell: cell.recurrent_dropout(Dropout::new(vars / "recurrent_dropout", shape.recurrent_dropout)?),
            dense: Dense::new(vars / "dense", shape.hidden.into(), layout.targets.len() as i64)?,
            targets: layout.targets.iter().enumerate().map(target).collect(),
        })
    }

    /// Returns each target's prediction as `[windows, segments, days]`, in the target's own units.
    fn forward(&self, batch: &MicroBatch) -> Result<Vec<Tensor>> {
        let scales = Tensor::stack(&self.input_scales, 1);
        let inputs = batch.tensor(INPUTS)?.f_sub_(&scales.get(0))?.f_div_(&scales.get(1))?;
        let outputs =
            self.dense.forward(&self.cell.forward(&self.dropout.forward(&inputs, batch)?, batch)?)?;
        let unscale =
            |(output, target): (Tensor, &Target)| output * target.scale.get(1) + target.scale.get(0);
        Ok(outputs.unbind(3).into_iter().zip(&self.targets).map(unscale).collect())
    }
}

/// Returns the dates as `[windows, 1, days]`, with NaN where the day counts in another window.
fn days(batch: &MicroBatch) -> Result<Tensor> {
    Ok(batch
        .tensor(DAY)?
        .squeeze_dim(3)
        .masked_fill(&batch.tensor(Sequences::COUNTED)?.unsqueeze(1).logical_not(), f64::NAN))
}

impl Model for River {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let observed =
            batch.tensor(TARGETS)?.masked_fill_(&days(batch)?.isnan().unsqueeze(3), f64::NAN).unbind(3);
        let heads = self.forward(batch)?.into_iter().zip(observed).zip(&self.targets).map(
            |((predicted, observed), target)| {
                target.meters.iter().try_for_each(|meter| meter.update(&predicted, &observed, batch))?;
                let in_deviations = target.weight / target.scale.double_value(&[1]);
                Ok(Loss::rmse(&predicted, &observed, batch)?.named(&target.name).weighted(in_deviations))
            },
        );
        heads.reduce(|first: Result<Loss>, second| Ok(first? + second?)).expect("there is a target")
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        Predictions::new()
            .tensor(PREDICTED, &Tensor::stack(&self.forward(batch)?, 1))?
            .tensor(DAY, &days(batch)?)
    }
}

/// Turns a row for each window into a row for each date and segment.
pub fn by_segment_and_date(windows: &Samples, layout: &Layout) -> Result<RecordBatch> {
    let days = windows.tensor(DAY)?.flatten(0, -1);
    let counted = days.isnan().logical_not().nonzero().view([-1]);
    let segments = layout.segments.len();
    let dates = Vec::<i32>::try_from(days.index_select(0, &counted).to_kind(epochflow::tch::Kind::Int))?;
    let length = days.numel() / windows.len();
    let samples = Vec::<i64>::try_from(&counted)?
        .into_iter()
        .flat_map(|at| std::iter::repeat_n((at as usize / length) as u32, segments));
    let mut columns: Vec<(&str, ArrayRef)> = vec![
        ("sample_id", take(windows.column("sample_id")?, &UInt32Array::from_iter_values(samples), None)?),
        (
            &layout.segment_column,
            take(
                &layout.segments,
                &UInt32Array::from_iter_values(dates.iter().flat_map(|_| 0..segments as u32)),
                None,
            )?,
        ),
        (
            &layout.date_column,
            Arc::new(Date32Array::from_iter_values(
                dates.iter().flat_map(|&day| std::iter::repeat_n(day, segments)),
            )),
        ),
    ];
    for (values, target) in windows.tensor(PREDICTED)?.unbind(1).into_iter().zip(&layout.targets) {
        let values = values.transpose(1, 2).flatten(0, 1).index_select(0, &counted).flatten(0, -1);
        columns.push((&target.name, Arc::new(Float32Array::from(Vec::<f32>::try_from(values)?))));
    }
    Ok(RecordBatch::try_from_iter(columns)?)
}
