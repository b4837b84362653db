//! The all-gather between processes, by Bruck's algorithm: each passes on all that it has heard, so `P` processes
//! each send log₂ `P` messages.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::process_group::{ProcessGroup, encode};
use crate::{Error, Result};

/// Up to this many processes send straight to each other, which takes the delay of only one message.
const MOST_DIRECT: usize = 4;

/// The indices in the tags of an all-gather's messages.
const PASSED_ON: usize = 0;
const UNTRIMMED: usize = 1;

/// One process's encoded values.
#[derive(Serialize, Deserialize)]
struct Part {
    values: Bytes,
    /// Whether process 0 gets other values, in a message of their own.
    is_trimmed: bool,
}

impl ProcessGroup {
    /// Joins the lists of all processes, in their order. One thread of each must call it.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        call: u64,
        mut own: Vec<T>,
        trim: impl Fn(&T) -> Option<T>,
    ) -> Result<Vec<T>> {
        let process = self.topology.process;
        if self.topology.processes == 1 {
            return Ok(own);
        }
        let trimmed = encode_trimmed(&own, trim)?;
        let is_trimmed = trimmed.is_some();
        if is_trimmed && process > 0 {
            self.send_values(0, call, UNTRIMMED, encode(&own)?);
        }
        let values = trimmed.map_or_else(|| encode(&own), Ok)?;
        let parts = self.collect_parts(call, Part { values, is_trimmed })?;

        let mut all = Vec::with_capacity(own.len() * parts.len());
        for (peer, Part { values, is_trimmed }) in parts.into_iter().enumerate() {
            if peer == process {
                all.append(&mut own);
            } else if is_trimmed && process == 0 {
                all.extend(self.receive_values::<Vec<T>>(peer, call, UNTRIMMED)?);
            } else {
                all.extend(bincode::deserialize::<Vec<T>>(&values).map_err(Error::cluster)?);
            }
        }
        Ok(all)
    }

    /// Returns every process's part, in their order.
    fn collect_parts(&self, call: u64, own: Part) -> Result<Vec<Part>> {
        let process = self.topology.process;
        let processes = self.topology.processes;
        let radix = if processes <= MOST_DIRECT { processes } else { 2 };
        // These are the parts of this process and of those that follow it around the ring.
        let mut parts = vec![own];
        while parts.len() < processes {
            let known = parts.len();
            let distances = (known..processes).step_by(known).take(radix - 1);
            for distance in distances.clone() {
                let encoded = encode(&&parts[..known.min(processes - distance)])?;
                self.send_values((process + processes - distance) % processes, call, PASSED_ON, encoded);
            }
            for distance in distances {
                parts.extend(self.receive_values::<Vec<Part>>(
                    (process + distance) % processes,
                    call,
                    PASSED_ON,
                )?);
            }
        }
        parts.rotate_right(process);
        Ok(parts)
    }
}

/// Returns `None` if there is nothing to trim.
fn encode_trimmed<T: Serialize>(values: &[T], trim: impl Fn(&T) -> Option<T>) -> Result<Option<Bytes>> {
    let copies: Vec<_> = values.iter().map(trim).collect();
    if copies.iter().all(Option::is_none) {
        return Ok(None);
    }
    let each = copies.iter().zip(values).map(|(copy, value)| copy.as_ref().unwrap_or(value));
    encode(&each.collect::<Vec<_>>()).map(Some)
}
