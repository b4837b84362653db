//! The dense parameters on a GPU: one flat gradient in buckets, and the optimizer over long slices of it.

use std::ops::Range;

use tch::Tensor;

use crate::Result;
use crate::device::bytes_of;
use crate::nn::Weights;
use crate::step::reduce::initial_state::InitialState;
use crate::step::reduce::reducer::{SliceState, UpdateRule};

/// A bucket ends with the parameter that brings it to this many floats.
const BUCKET: usize = 1 << 21;

pub(super) struct DenseParameters {
    /// Each parameter's range in both flat tensors. The gradient is zero between them.
    ranges: Vec<Range<usize>>,
    weights: Tensor,
    pub(super) gradient: Tensor,
    /// The buckets are in the order in which a backward pass tends to fill them.
    buckets: Vec<Bucket>,
    /// How many buckets this step has sent.
    sent: usize,
    /// For each parameter, whether this step has written its gradient.
    written: Vec<bool>,
}

/// Neighbouring parameters with one optimizer.
struct Bucket {
    parameters: Range<usize>,
    state: Vec<Tensor>,
}

impl DenseParameters {
    pub(super) fn new(weights: &Weights, on_device: Tensor, initial: &InitialState) -> Result<Self> {
        let ranges: Vec<_> = weights
            .parameters()
            .iter()
            .filter(|one| one.table.is_none())
            .map(|one| one.range.clone())
            .collect();
        let mut stretches: Vec<Range<usize>> = Vec::new();
        for at in (0..ranges.len()).rev().filter(|&at| !initial.is_frozen(at)) {
            let joins = |stretch: &&mut Range<usize>| {
                stretch.start == at + 1
                    && initial.assignment.groups[at] == initial.assignment.groups[at + 1]
                    && span(&ranges, stretch).len() < BUCKET
            };
            match stretches.last_mut().filter(joins) {
                Some(stretch) => stretch.start = at,
                None => stretches.push(at..at + 1),
            }
        }
        let bucket = |parameters: Range<usize>| {
            let mut entries = Vec::<Vec<f32>>::new();
            let start = ranges[parameters.start].start;
            for at in parameters.clone() {
                let state = initial.state(at, 0..ranges[at].len())?;
                entries.resize(state.len(), Vec::new());
                for (entry, values) in entries.iter_mut().zip(state) {
                    // The gaps between parameters hold ones, so that no optimizer divides by zero there.
                    entry.resize(ranges[at].start - start, 1.0);
                    entry.extend(values);
                }
            }
            let state =
                entries.iter().map(|entry| Tensor::f_from_slice(entry)?.f_to_device(on_device.device()));
            Ok(Bucket { parameters, state: state.collect::<Result<_, _>>()? })
        };
        let buckets = stretches.into_iter().map(bucket).collect::<Result<_>>()?;
        Ok(Self {
            gradient: on_device.f_zeros_like()?,
            weights: on_device,
            buckets,
            sent: 0,
            written: vec![false; ranges.len()],
            ranges,
        })
    }

    pub(super) fn begin(&mut self) {
        self.written.fill(false);
        self.sent = 0;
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

    /// Returns the gradient of the next bucket, once all its parameters are complete. All workers keep to one order.
    pub(super) fn next_bucket(&mut self, is_complete: impl Fn(usize) -> bool) -> Result<Option<Tensor>> {
        let next = self.buckets.get(self.sent).filter(|bucket| bucket.parameters.clone().all(is_complete));
        let Some(Bucket { parameters, .. }) = next else { return Ok(None) };
        for unused in parameters.clone().filter(|&at| !self.written[at]) {
            let _ = self.gradient_of(unused)?.f_zero_()?;
        }
        self.sent += 1;
        narrow(&self.gradient, span(&self.ranges, parameters)).map(Some)
    }

    pub(super) fn gradient_of(&self, parameter: usize) -> Result<Tensor> {
        narrow(&self.gradient, self.ranges[parameter].clone())
    }

    /// Neighbours that have had as many updates are updated together, so that few kernels are launched.
    pub(super) fn update(&mut self, rules: &[Option<UpdateRule>]) -> Result<()> {
        for Bucket { parameters, state } in &self.buckets {
            let mut first = parameters.start;
            let origin = self.ranges[first].start;
            // A group has a second optimizer for the parameters that do not decay.
            let kind = |rule: &Option<UpdateRule>| {
                rule.map(|rule| (rule.count, std::ptr::from_ref(rule.optimizer).addr()))
            };
            let is_whole = |rule: &Option<UpdateRule>| {
                rule.is_some_and(|rule| {
                    rule.after_update.is_some() || rule.optimizer.as_parameter_optimizer().is_some()
                })
            };
            for stretch in rules[parameters.clone()]
                .chunk_by(|left, right| kind(left) == kind(right) && !is_whole(left) && !is_whole(right))
            {
                let floats = span(&self.ranges, &(first..first + stretch.len()));
                first += stretch.len();
                let Some(rule) = stretch[0] else { continue };
                let state =
                    state.iter().map(|entry| narrow(entry, floats.start - origin..floats.end - origin));
                let mut state = state.collect::<Result<Vec<_>>>()?;
                rule.apply_to_tensors(
                    narrow(&self.gradient, floats.clone())?,
                    &mut narrow(&self.weights, floats)?,
                    &mut state,
                    None,
                )?;
            }
        }
        Ok(())
    }

    pub(super) fn state(&self) -> Result<Vec<SliceState>> {
        let mut all = Vec::new();
        for Bucket { parameters, state } in &self.buckets {
            let entries = state
                .iter()
                .map(|entry| bytes_of(entry).map(bytes::Bytes::from))
                .collect::<Result<Vec<_>>>()?;
            let origin = self.ranges[parameters.start].start;
            all.extend(parameters.clone().map(|parameter| {
                let Range { start, end } = self.ranges[parameter];
                let entries =
                    entries.iter().map(|entry| entry.slice(4 * (start - origin)..4 * (end - origin)));
                SliceState { parameter, offset: 0, entries: entries.collect() }
            }));
        }
        Ok(all)
    }
}

fn span(ranges: &[Range<usize>], parameters: &Range<usize>) -> Range<usize> {
    ranges[parameters.start].start..ranges[parameters.end - 1].end
}

fn narrow(tensor: &Tensor, floats: Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(0, floats.start as i64, floats.len() as i64)?)
}
