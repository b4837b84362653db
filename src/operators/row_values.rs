//! The value that the model has last reported for each source row, as operator state with a key for each block.
//!
//! The values change only between two epochs: an epoch's reports come when all its rows have been trained.

use std::sync::Arc;

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;

use super::flow::Flow;
use super::stash::{Stash, earliest};
use super::stream::Time;
use crate::Result;
use crate::data::Manifest;
use crate::nn::micro_batch::Reported;
use crate::order::{BlockIndex, Key};
use crate::state::KeyedState;

#[derive(Clone)]
pub(super) struct RowValues {
    /// A row with no report has NaN.
    blocks: KeyedState<Arc<[f32]>>,
    manifest: Arc<Manifest>,
    index: Arc<BlockIndex>,
    workers: u64,
}

impl RowValues {
    pub(super) fn new(flow: &Flow, state: &str) -> Self {
        let manifest = flow.spec.plan.manifest.clone();
        let index = Arc::new(manifest.block_index());
        Self { blocks: flow.state(state), manifest, index, workers: flow.scope.peers() as u64 }
    }

    /// A block goes by its first id, since its number changes when followed files are removed.
    fn key(&self, block: u32) -> u64 {
        Key::new(self.manifest.ids(block).start).bits()
    }

    pub(super) fn key_of_row(&self, row: u64) -> u64 {
        self.key(self.index.block_of(row))
    }

    pub(super) fn owner(&self, block: u32) -> usize {
        (self.key(block) % self.workers) as usize
    }

    /// Only the block's owner may call this.
    pub(super) fn of_block(&self, block: u32) -> Arc<[f32]> {
        self.blocks
            .get(self.key(block))
            .unwrap_or_else(|| self.manifest.ids(block).map(|_| f32::NAN).collect())
    }

    /// Only the owner of all the rows may call this.
    pub(super) fn of_rows(&self, rows: impl Iterator<Item = u64>) -> Vec<f32> {
        let mut ids = 0..0;
        let mut block = None;
        let value = |row| {
            if !ids.contains(&row) {
                let number = self.index.block_of(row);
                ids = self.manifest.ids(number);
                block = self.blocks.get(self.key(number));
            }
            block.as_ref().map_or(f32::NAN, |values| values[(row - ids.start) as usize])
        };
        rows.map(value).collect()
    }

    /// Takes in the reports of `name` at each epoch's first time, and then emits what `summarise` gives.
    pub(super) fn update<'scope, D: 'static>(
        &self,
        flow: &Flow<'scope>,
        name: &str,
        mut summarise: impl FnMut() -> Result<Vec<D>> + 'static,
    ) -> StreamVec<'scope, Time, D> {
        let values = self.clone();
        let routes = self.clone();
        let epochs = flow.spec.first_state().cursor.epoch..flow.spec.end_epoch();
        let control = flow.control.clone();
        let supervisor = flow.worker.supervisor.clone();
        let to_owner =
            Exchange::new(move |report: &Reported| routes.known_key(report.source_row).unwrap_or(0));
        flow.feedback(name).unary_frontier(to_owner, "RowValues", |capability, _| {
            let mut next = Some(capability.delayed(&(epochs.start, 0)));
            let mut stash = Stash::<Vec<Reported>>::new();
            move |(input, frontier), output| {
                input.for_each(|message, reports| stash.at(&message).append(reports));
                let open = earliest(frontier);
                while let Some(time) = next.as_mut().filter(|time| ***time < open) {
                    let epoch = time.0;
                    if control.is_stopped() || epoch >= epochs.end {
                        next = None;
                        break;
                    }
                    if let Some((_, reports)) = stash.pop_before((epoch, 1)) {
                        values.set((epoch, 0), reports);
                    }
                    output.session(&*time).give_container(&mut supervisor.or_abort(summarise()));
                    time.downgrade(&(epoch + 1, 0));
                }
                if next.is_none() {
                    stash = Stash::new();
                }
            }
        })
    }

    /// Returns `None` for a row of a followed file that has been removed.
    fn known_key(&self, row: u64) -> Option<u64> {
        let block = self.index.block_of(row);
        (block < self.manifest.block_count() && self.manifest.ids(block).contains(&row))
            .then(|| self.key(block))
    }

    /// A row that has several reports gets their mean.
    fn set(&self, time: Time, mut reports: Vec<Reported>) {
        reports.retain(|report| !report.value.is_nan() && self.known_key(report.source_row).is_some());
        reports.sort_unstable_by_key(|report| (report.source_row, report.id, report.value.to_bits()));
        let mut rest = &reports[..];
        while let Some(first) = rest.first() {
            let block = self.index.block_of(first.source_row);
            let ids = self.manifest.ids(block);
            let own = rest.split_off(..rest.partition_point(|report| report.source_row < ids.end));
            let mut values = self.of_block(block).to_vec();
            for row in own
                .into_iter()
                .flat_map(|own| own.chunk_by(|left, right| left.source_row == right.source_row))
            {
                let sum: f64 = row.iter().map(|report| f64::from(report.value)).sum();
                values[(row[0].source_row - ids.start) as usize] = (sum / row.len() as f64) as f32;
            }
            self.blocks.insert(time, self.key(block), values.into());
        }
    }
}
