//! Measures each step's rows per second, as NVIDIA's benchmark hook does.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use epochflow::callbacks::{Callback, Run};
use epochflow::prelude::*;
use epochflow::reports::Step;

/// Times steps. As a callback it times training.
#[derive(Clone, Default)]
pub struct Clock(Arc<Mutex<Steps>>);

#[derive(Default)]
struct Steps {
    starts: Vec<Instant>,
    /// The rows of each step. In training they are known only when the step has ended.
    rows: Vec<u64>,
}

impl Clock {
    /// A model calls this to time an evaluation, in which the start of a batch is the end of the one before.
    pub fn begin(&self, batch: &MicroBatch) {
        let Steps { starts, rows } = &mut *self.0.lock().unwrap();
        if batch.step() == starts.len() as u64 {
            starts.push(Instant::now());
            rows.push(batch.batch_rows());
        }
    }

    pub fn rates(&self) -> Vec<f64> {
        let Steps { starts, rows } = &*self.0.lock().unwrap();
        starts
            .windows(2)
            .zip(rows)
            .map(|(step, &rows)| rows as f64 / (step[1] - step[0]).as_secs_f64())
            .collect()
    }
}

impl Callback for Clock {
    fn on_start(&mut self, _: &mut Run) -> Result<()> {
        self.0.lock().unwrap().starts.push(Instant::now());
        Ok(())
    }

    fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
        self.0.lock().unwrap().rows.push(step.rows);
        self.on_start(run)
    }
}
