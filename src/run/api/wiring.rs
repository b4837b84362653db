//! How a trainer connects its operators, in training and in every evaluation.

use std::sync::Arc;

use super::pipeline::Pipeline;
use crate::Result;
use crate::nn::{Model, Vars};
use crate::operators::{Flow, ForwardBackward, Gradients, SampleStream};

type WireModel = dyn for<'scope> Fn(SampleStream<'scope>, &Flow<'scope>) -> Gradients<'scope> + Send + Sync;
type WireAll = dyn for<'scope> Fn(&Flow<'scope>) -> Gradients<'scope> + Send + Sync;

pub(in crate::run) enum Wiring {
    /// The model follows each phase's pipeline.
    Model(Box<WireModel>),
    /// The user connects everything, and the pipeline has only the source and the settings.
    ByHand(Box<WireAll>),
}

impl Wiring {
    pub(super) fn of_model<M: Model>(build: impl Fn(&Vars) -> Result<M> + Send + Sync + 'static) -> Self {
        let build = Arc::new(build);
        Self::Model(Box::new(move |stream, flow| {
            let build = build.clone();
            stream.forward_backward(flow, move |vars| build(vars))
        }))
    }

    pub(in crate::run) fn is_by_hand(&self) -> bool {
        matches!(self, Self::ByHand(_))
    }

    pub(super) fn wire<'scope>(&self, pipeline: &Pipeline, flow: &Flow<'scope>) -> Gradients<'scope> {
        match self {
            Self::Model(model) => model(pipeline.wire(flow, None), flow),
            Self::ByHand(wire) => {
                flow.note_user_code();
                wire(flow)
            }
        }
    }
}
