//! The tensors of a micro-batch that are on a GPU before the model asks for them.

use std::fmt;
use std::sync::{Arc, Mutex};

use tch::{Device, Tensor};

/// A call of the model's for a tensor, with its arguments.
#[derive(Clone, PartialEq)]
pub(in crate::data) enum Request {
    Tensor(String),
    Floats(String, usize),
    Classes(String, usize),
    Padded(String),
    Mask(String),
}

pub(crate) struct DeviceBatch {
    pub(in crate::data) device: Device,
    pub(in crate::data) requests: Mutex<Requests>,
}

#[derive(Default)]
pub(in crate::data) struct Requests {
    /// The prefetched tensors that the model has not taken yet.
    pub(in crate::data) ready: Vec<(Request, Tensor)>,
    /// What the model has asked for so far.
    pub(in crate::data) asked: Vec<Request>,
}

impl DeviceBatch {
    pub(crate) fn new(device: Device) -> Arc<Self> {
        Arc::new(Self { device, requests: Mutex::default() })
    }
}

impl fmt::Debug for DeviceBatch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.fmt(formatter)
    }
}
