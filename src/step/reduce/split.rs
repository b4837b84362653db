//! The reducer of a worker whose dense parameters are on its GPU, and whose sharded tables are on the host.

use super::gpu::GpuReducer;
use super::host::HostReducer;
use super::reducer::{Reducer, SliceState, UpdateRule};
use super::stages::StageCall;
use crate::Result;
use crate::nn::Gradient;
use crate::state::StateDestination;

pub(super) struct SplitReducer {
    pub(super) dense: GpuReducer,
    pub(super) tables: HostReducer,
    /// The index of the first table among the parameters.
    pub(super) first_table: usize,
}

impl Reducer for SplitReducer {
    fn begin(&mut self, ranks: &[usize]) -> Result<()> {
        self.dense.begin(ranks)?;
        self.tables.begin(ranks)
    }

    fn add(&mut self, micro_batch: usize, parameter: usize, gradient: Option<Gradient>) -> Result<()> {
        let reducer: &mut dyn Reducer =
            if parameter < self.first_table { &mut self.dense } else { &mut self.tables };
        reducer.add(micro_batch, parameter, gradient)
    }

    fn note_backward_sum(&mut self) {
        self.dense.note_backward_sum();
    }

    fn end_backward(&mut self, used: &[&[bool]]) -> Result<()> {
        self.dense.end_backward(used)?;
        self.tables.end_backward(used)
    }

    fn run_stages(&mut self, calls: &[Option<StageCall>]) -> Result<()> {
        self.dense.run_stages(&calls[..self.first_table])?;
        self.tables.run_stages(calls)
    }

    fn norm(&mut self) -> Result<f64> {
        Ok(self.dense.norm()?.hypot(self.tables.norm()?))
    }

    fn update(&mut self, rules: &[Option<UpdateRule>]) -> Result<()> {
        self.dense.update(&rules[..self.first_table])?;
        self.tables.update(rules)
    }

    fn finish(&mut self) -> Result<()> {
        self.dense.finish()?;
        self.tables.finish()
    }

    fn state(&self, destination: StateDestination) -> Result<Vec<SliceState>> {
        let mut all = self.dense.state(destination)?;
        all.extend(self.tables.state(destination)?);
        Ok(all)
    }
}
