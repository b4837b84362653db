//! Lets a stall warning name an operator of the user's own, and the worker on which it is stuck.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use timely::dataflow::operators::Inspect;

use super::flow::Flow;
use super::stash::END;
use super::stream::{SampleStream, Time};
use crate::Samples;

#[derive(Default)]
struct InFlight {
    /// The frontiers before the operator and after it.
    frontiers: [Time; 2],
    /// The rows that it has taken on this worker, less those that it has given.
    surplus: BTreeMap<Time, i64>,
    /// An operator that takes feedback holds the next epoch's rows back for as long as this one lasts.
    waits_for_feedback: bool,
}

/// Wires a user's operator between two probes. `number` counts the pipeline's own operators from 0.
pub(crate) fn watched<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    number: usize,
    wire: impl FnOnce(SampleStream<'scope>) -> SampleStream<'scope>,
) -> SampleStream<'scope> {
    flow.note_user_code();
    let in_flight = Rc::new(RefCell::new(InFlight::default()));
    let holding = flow
        .worker
        .activity(&format!("your operator {number}, which holds back rows of a time that is complete,"));
    let watch = |stream: SampleStream<'scope>, side: usize| {
        let in_flight = in_flight.clone();
        let holding = holding.clone();
        let scheduling = flow.worker.scheduling.clone();
        let suspect = format!("an operator on Timely's thread, most likely your operator {number},");
        stream.inspect_core(move |event| {
            let InFlight { frontiers, surplus, waits_for_feedback } = &mut *in_flight.borrow_mut();
            match event {
                Ok((stamp, chunks)) => {
                    let Some(time) = stamp.iter().min() else { return };
                    *surplus.entry(*time).or_default() +=
                        [1, -1][side] * chunks.iter().map(Samples::len).sum::<usize>() as i64;
                    scheduling.rename(&suspect);
                }
                Err(frontier) => frontiers[side] = frontier.first().copied().unwrap_or(END),
            }
            surplus.retain(|time, _| *time >= frontiers[1]);
            if *waits_for_feedback || !surplus.range(..frontiers[0]).any(|(_, rows)| *rows > 0) {
                holding.end();
            } else if side == 1 || !holding.is_busy() {
                holding.begin();
            }
        })
    };
    let loops = flow.loops.borrow().len();
    let wired = wire(watch(stream, 0));
    in_flight.borrow_mut().waits_for_feedback = flow.loops.borrow().len() > loops;
    watch(wired, 1)
}
