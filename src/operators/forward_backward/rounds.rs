//! Matches up the global sums of one step's micro-batches.
//!
//! In each round every worker hears what every micro-batch waits for, and works out the same answer.
//! Sums go in the order of the ranks, in double precision.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::nn::{Counts, SumTag};
use crate::wording::counted;
use crate::{Error, Result};

/// What a micro-batch tells the others. The answer to a sum or to counts has the same form.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Call {
    Sum(SumTag, Vec<f64>),
    Counts(Counts),
    /// It will call no more.
    Done,
}

/// The answer to all micro-batches' calls, and the ranks that it is for. `None` if all are done.
pub(super) fn answer(calls: &[&Call]) -> Result<Option<(Call, Vec<usize>)>> {
    count(calls).map_or_else(|| sum(calls), |answer| Ok(Some(answer)))
}

/// A micro-batch that has gone on without counts has none.
fn count(calls: &[&Call]) -> Option<(Call, Vec<usize>)> {
    let (mut totals, mut ranks) = (Counts::new(), Vec::new());
    for (rank, call) in calls.iter().enumerate() {
        if let Call::Counts(counts) = call {
            counts.iter().for_each(|(name, count)| *totals.entry(name.clone()).or_default() += count);
            ranks.push(rank);
        }
    }
    (!ranks.is_empty()).then_some((Call::Counts(totals), ranks))
}

fn sum(calls: &[&Call]) -> Result<Option<(Call, Vec<usize>)>> {
    let mut total = calls[0].clone();
    for (rank, call) in calls.iter().enumerate().skip(1) {
        match (&mut total, call) {
            (Call::Done, Call::Done) => {}
            (Call::Sum(tag, total), Call::Sum(other, values))
                if tag == other && total.len() == values.len() =>
            {
                total.iter_mut().zip(values).for_each(|(total, value)| *total += value);
            }
            _ => {
                return Err(Error::user(format!(
                    "micro-batch 0 {total}, but micro-batch {rank} {call}; all must run the same \
                     global sums and BatchNorm layers in the same order, whatever their rows"
                )));
            }
        }
    }
    Ok((!matches!(total, Call::Done)).then(|| (total, (0..calls.len()).collect())))
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sum(SumTag { ordinal, backward }, values) => {
                let pass = if *backward { "backward" } else { "forward" };
                write!(formatter, "is at global sum {ordinal} ({pass}, {})", counted(values.len(), "value"))
            }
            Self::Counts(_) => formatter.write_str("is at the end of its forward pass"),
            Self::Done => formatter.write_str("has finished"),
        }
    }
}
