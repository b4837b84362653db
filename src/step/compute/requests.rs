//! Matches up the collectives that a step's micro-batches call from within the model.
//!
//! In each round, every worker hears what every micro-batch waits for, and works out the same reply.
//! Sums go in the order of the micro-batches, so they do not depend on the worker count.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cluster::HostTensor;
use crate::nn::{Counts, SumTag};
use crate::wording::counted;
use crate::{Error, Result};

/// What a micro-batch waits for. The reply to a request has the same form.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    Sum(SumTag, HostTensor),
    Gather(SumTag, HostTensor),
    Counts(Counts),
    /// The micro-batch has finished.
    Done,
}

pub(super) struct Reply {
    pub(super) result: Request,
    /// The micro-batches that the reply is for.
    pub(super) recipients: Vec<usize>,
}

/// Works out the reply to the requests of all micro-batches. Returns `None` if all have finished.
pub(super) fn reply_to(requests: &[&Request]) -> Result<Option<Reply>> {
    match add_counts(requests) {
        Some(reply) => Ok(Some(reply)),
        None => combine_tensors(requests),
    }
}

/// A micro-batch that has gone on without asking for counts adds nothing to them.
fn add_counts(requests: &[&Request]) -> Option<Reply> {
    let mut totals = Counts::new();
    let mut recipients = Vec::new();
    for (micro_batch, request) in requests.iter().enumerate() {
        if let Request::Counts(counts) = request {
            counts.iter().for_each(|(name, count)| *totals.entry(name.clone()).or_default() += count);
            recipients.push(micro_batch);
        }
    }
    (!recipients.is_empty()).then_some(Reply { result: Request::Counts(totals), recipients })
}

fn combine_tensors(requests: &[&Request]) -> Result<Option<Reply>> {
    let first = requests[0];
    let mut others = Vec::new();
    for (micro_batch, request) in requests.iter().enumerate().skip(1) {
        match (first, request) {
            (Request::Done, Request::Done) => {}
            (Request::Sum(tag, tensor), Request::Sum(other, addend))
                if tag == other && tensor.numel() == addend.numel() =>
            {
                others.push(addend);
            }
            (Request::Gather(tag, tensor), Request::Gather(other, part))
                if tag == other && tensor.has_rows_like(part) =>
            {
                others.push(part);
            }
            _ => {
                return Err(Error::user(format!(
                    "micro-batch 0 {first}, but micro-batch {micro_batch} {request}; all must run the same \
                     global sums, all-gathers and BatchNorm layers in the same order, whatever their rows"
                )));
            }
        }
    }
    let result = match first {
        Request::Sum(tag, tensor) => {
            let mut total = tensor.to_tensor()?;
            for addend in others {
                let _ = total.f_add_(&addend.to_tensor()?.f_view_as(&total)?)?;
            }
            Request::Sum(*tag, HostTensor::copy_of(&total)?)
        }
        Request::Gather(tag, tensor) => {
            Request::Gather(*tag, HostTensor::concat(&[vec![tensor], others].concat()))
        }
        Request::Counts(_) | Request::Done => return Ok(None),
    };
    Ok(Some(Reply { result, recipients: (0..requests.len()).collect() }))
}

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sum(SumTag { ordinal, backward }, tensor) => {
                let pass = if *backward { "backward" } else { "forward" };
                write!(formatter, "is at global sum {ordinal} ({pass}, {})", counted(tensor.numel(), "value"))
            }
            Self::Gather(SumTag { ordinal, .. }, tensor) => {
                write!(formatter, "is at all-gather {ordinal} ({})", tensor.describe())
            }
            Self::Counts(_) => formatter.write_str("is at the end of its forward pass"),
            Self::Done => formatter.write_str("has finished"),
        }
    }
}
