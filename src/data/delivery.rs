//! A micro-batch's tensors on their way to a GPU.
//!
//! A model asks for the same columns step after step. So what it asked of one micro-batch is made of
//! the next while the GPU is busy, and copied there from pinned memory on a stream of its own.

use std::fmt;
use std::sync::{Arc, Mutex};

use tch::{Device, Tensor};

use super::Samples;
use crate::Result;
use crate::device::{SideStream, upload};

#[derive(Clone, PartialEq)]
pub(super) enum Request {
    Tensor(String),
    Floats(String, usize),
    Classes(String, usize),
    Padded(String),
    Mask(String),
}

pub(crate) struct DeviceBatch {
    pub(super) device: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ready: Vec<(Request, Tensor)>,
    asked: Vec<Request>,
}

impl DeviceBatch {
    pub(crate) fn new(device: Device) -> Arc<Self> {
        Arc::new(Self { device, state: Mutex::default() })
    }

    /// Makes of `samples` what the model has asked of `earlier`, unless it has begun to ask for itself.
    pub(crate) fn anticipate(&self, samples: &Samples, earlier: &Self, stream: &SideStream) -> Result<()> {
        let (requests, mut state) = (earlier.state.lock().unwrap().asked.clone(), self.state.lock().unwrap());
        if state.asked.is_empty() {
            for request in requests {
                // The model will get the error, if it asks again.
                if let Ok(tensor) = samples.make(&request) {
                    state.ready.push((request, stream.upload(&tensor)?));
                }
            }
        }
        Ok(())
    }

    /// Each tensor is given once, since the model may change it.
    pub(super) fn deliver(&self, samples: &Samples, request: Request) -> Result<Tensor> {
        let State { ready, asked } = &mut *self.state.lock().unwrap();
        asked.push(request.clone());
        match ready.iter().position(|(known, _)| *known == request) {
            Some(at) => Ok(ready.swap_remove(at).1),
            None => upload(samples.make(&request)?, self.device),
        }
    }
}

impl fmt::Debug for DeviceBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.fmt(formatter)
    }
}
