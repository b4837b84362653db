//! Which statistics each BatchNorm layer trains with.

use clap::ValueEnum;

/// The statistics that a BatchNorm layer normalises by while it trains. See
/// [`Recipe::batch_norm`](crate::optim::Recipe::batch_norm).
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum BatchNormMode {
    /// Those of the whole batch, on whichever workers its rows are. Each layer costs two round trips in a step.
    #[doc(alias("SyncBatchNorm", "convert_sync_batchnorm"))]
    Global,
    /// Those of each micro-batch, as in DDP. The running statistics follow each batch's first micro-batch.
    Local,
    /// The running statistics, which then stay as they are. A layer that has none is global.
    #[doc(alias = "FrozenBatchNorm2d")]
    Frozen,
}

/// The modes that a recipe has chosen. A layer is known by its buffers.
#[derive(Debug, Default)]
pub(crate) struct BatchNormModes {
    /// The index of each buffer whose layer has a chosen mode.
    pub(crate) buffers: Vec<(usize, BatchNormMode)>,
    /// The mode of the layers that have no running statistics.
    pub(crate) others: Option<BatchNormMode>,
}

impl BatchNormModes {
    pub(super) fn freezes(&self, buffer: usize) -> bool {
        self.buffers.contains(&(buffer, BatchNormMode::Frozen))
    }
}
