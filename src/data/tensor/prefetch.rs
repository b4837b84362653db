//! Prefetches a micro-batch's tensors to a GPU.
//!
//! A model asks for the same columns step after step. So what it asked of one micro-batch is made of
//! the next while the GPU is busy, and copied there from pinned memory on a stream of its own.

use tch::Tensor;

use crate::Result;
use crate::data::samples::{DeviceBatch, Request, Requests, Samples};
use crate::device::{SideStream, upload};

impl DeviceBatch {
    /// Uploads from `samples` the tensors that the model has asked of `earlier`, unless it has begun to ask
    /// for this batch's.
    pub(crate) fn prefetch(&self, samples: &Samples, earlier: &Self, stream: &SideStream) -> Result<()> {
        let requests = earlier.requests.lock().unwrap().asked.clone();
        let mut state = self.requests.lock().unwrap();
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

    /// Returns the requested tensor. A prefetched one is given only once, since the model may change it.
    pub(super) fn take(&self, samples: &Samples, request: Request) -> Result<Tensor> {
        let Requests { ready, asked } = &mut *self.requests.lock().unwrap();
        asked.push(request.clone());
        match ready.iter().position(|(known, _)| *known == request) {
            Some(at) => Ok(ready.swap_remove(at).1),
            None => upload(samples.make(&request)?, self.device),
        }
    }
}
