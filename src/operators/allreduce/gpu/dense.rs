//! The dense parameters on a GPU: one flat gradient in buckets, and the optimizer over long runs of it.

use std::ops::Range;

use tch::Tensor;

use crate::Result;
use crate::device::bytes_of;
use crate::nn::Weights;
use crate::operators::allreduce::Rule;
use crate::operators::allreduce::state::{Held, Initial};

/// A bucket ends with the parameter that brings it to this many floats.
const BUCKET: usize = 1 << 21;

pub(super) struct Dense {
    /// Each parameter's place in both flat tensors. The gradient is zero between them.
    places: Vec<Range<usize>>,
    weights: Tensor,
    pub(super) gradient: Tensor,
    /// In the order in which a backward pass tends to fill them.
    buckets: Vec<Bucket>,
    /// How many of them this step has handed on.
    handed_on: usize,
    /// For each parameter, whether this step has written its gradient.
    written: Vec<bool>,
}

/// Neighbouring parameters with one optimizer.
struct Bucket {
    parameters: Range<usize>,
    state: Vec<Tensor>,
}

impl Dense {
    pub(super) fn new(weights: &Weights, resident: Tensor, initial: &Initial) -> Result<Self> {
        let places: Vec<_> = weights
            .parameters()
            .iter()
            .filter(|one| one.table.is_none())
            .map(|one| one.range.clone())
            .collect();
        let mut runs: Vec<Range<usize>> = Vec::new();
        for at in (0..places.len()).rev().filter(|&at| !initial.is_frozen(at)) {
            let joins = |run: &&mut Range<usize>| {
                run.start == at + 1
                    && initial.groups[at] == initial.groups[at + 1]
                    && span(&places, run).len() < BUCKET
            };
            match runs.last_mut().filter(joins) {
                Some(run) => run.start = at,
                None => runs.push(at..at + 1),
            }
        }
        let bucket = |parameters: Range<usize>| {
            let (mut entries, start) = (Vec::<Vec<f32>>::new(), places[parameters.start].start);
            for at in parameters.clone() {
                let state = initial.state(at, 0..places[at].len())?;
                entries.resize(state.len(), Vec::new());
                for (entry, values) in entries.iter_mut().zip(state) {
                    // Between parameters any value serves that no optimizer divides by zero with.
                    entry.resize(places[at].start - start, 1.0);
                    entry.extend(values);
                }
            }
            let state =
                entries.iter().map(|entry| Tensor::f_from_slice(entry)?.f_to_device(resident.device()));
            Ok(Bucket { parameters, state: state.collect::<Result<_, _>>()? })
        };
        let buckets = runs.into_iter().map(bucket).collect::<Result<_>>()?;
        Ok(Self {
            gradient: resident.f_zeros_like()?,
            weights: resident,
            buckets,
            handed_on: 0,
            written: vec![false; places.len()],
            places,
        })
    }

    pub(super) fn begin(&mut self) {
        self.written.fill(false);
        self.handed_on = 0;
    }

    pub(super) fn add(&mut self, parameter: usize, gradient: &Tensor) -> Result<()> {
        let gradient =
            if gradient.is_sparse() { gradient.f_to_dense(None, false)? } else { gradient.shallow_clone() };
        let mut total = self.gradient_of(parameter)?.f_view_as(&gradient)?;
        match std::mem::replace(&mut self.written[parameter], true) {
            true => Ok(total.f_add_(&gradient).map(drop)?),
            false => Ok(total.f_copy_(&gradient)?),
        }
    }

    /// The gradient of the next bucket, once all its parameters are whole. All workers keep to one order.
    pub(super) fn next_bucket(&mut self, is_whole: impl Fn(usize) -> bool) -> Result<Option<Tensor>> {
        let next = self.buckets.get(self.handed_on).filter(|bucket| bucket.parameters.clone().all(is_whole));
        let Some(Bucket { parameters, .. }) = next else { return Ok(None) };
        for unused in parameters.clone().filter(|&at| !self.written[at]) {
            let _ = self.gradient_of(unused)?.f_zero_()?;
        }
        self.handed_on += 1;
        narrow(&self.gradient, span(&self.places, parameters)).map(Some)
    }

    pub(super) fn gradient_of(&self, parameter: usize) -> Result<Tensor> {
        narrow(&self.gradient, self.places[parameter].clone())
    }

    /// Neighbours with as many updates take theirs together, so the kernels are few.
    pub(super) fn update(&mut self, rules: &[Option<Rule>]) -> Result<()> {
        for Bucket { parameters, state } in &self.buckets {
            let (mut first, origin) = (parameters.start, self.places[parameters.start].start);
            for run in rules[parameters.clone()]
                .chunk_by(|left, right| left.map(|rule| rule.count) == right.map(|rule| rule.count))
            {
                let floats = span(&self.places, &(first..first + run.len()));
                first += run.len();
                let Some(rule) = run[0] else { continue };
                let state =
                    state.iter().map(|entry| narrow(entry, floats.start - origin..floats.end - origin));
                let mut state = state.collect::<Result<Vec<_>>>()?;
                rule.apply_to_tensors(
                    narrow(&self.gradient, floats.clone())?,
                    &mut narrow(&self.weights, floats)?,
                    &mut state,
                )?;
            }
        }
        Ok(())
    }

    pub(super) fn state(&self) -> Result<Vec<Held>> {
        let mut all = Vec::new();
        for Bucket { parameters, state } in &self.buckets {
            let entries = state
                .iter()
                .map(|entry| bytes_of(entry).map(bytes::Bytes::from))
                .collect::<Result<Vec<_>>>()?;
            let origin = self.places[parameters.start].start;
            all.extend(parameters.clone().map(|parameter| {
                let Range { start, end } = self.places[parameter];
                let entries =
                    entries.iter().map(|entry| entry.slice(4 * (start - origin)..4 * (end - origin)));
                Held { parameter, offset: 0, entries: entries.collect() }
            }));
        }
        Ok(all)
    }
}

fn span(places: &[Range<usize>], parameters: &Range<usize>) -> Range<usize> {
    places[parameters.start].start..places[parameters.end - 1].end
}

fn narrow(tensor: &Tensor, floats: Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(0, floats.start as i64, floats.len() as i64)?)
}
