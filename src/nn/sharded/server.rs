//! Answers requests for the rows that this process holds.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, RwLock, Weak};

use serde::{Deserialize, Serialize};

use crate::cluster::{Listener, MessageKind, MessageReader, ProcessGroup};
use crate::device::{Flat, all_finite};

/// Each entry of the optimizer's state, for one worker's rows of a table.
pub(crate) type TableState = RwLock<Vec<Vec<f32>>>;

pub(super) struct HeldTable {
    pub(super) flat: Arc<Flat>,
    pub(super) width: usize,
}

/// Some floats of a table, all of one worker's rows.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TableSlice {
    /// The table's index among the parameters.
    pub(crate) table: usize,
    /// An entry of the optimizer's state, or `None` for the weights.
    pub(crate) entry: Option<usize>,
    pub(crate) floats: Range<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Operation {
    /// Gives so many rows of each table. The request's floats are their ids.
    Lookup(Vec<(usize, usize)>),
    Read(TableSlice),
    Write(TableSlice),
    /// Gives the index of each table that has a weight which is not finite.
    FindNonFinite,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) number: u64,
    /// The request waits until the holder has taken this many steps.
    pub(super) steps: u64,
    pub(super) operation: Operation,
}

struct Received {
    process: usize,
    request: Request,
    floats: Vec<f32>,
}

#[derive(Default)]
struct Progress {
    /// The steps of this start, over all its phases.
    steps: u64,
    /// The requests that wait. They are of at most two steps, since a peer can be one ahead and ask for its next.
    early: Vec<Received>,
}

pub(super) struct Server {
    group: Arc<ProcessGroup>,
    /// The tables, by their index among the parameters.
    pub(super) tables: BTreeMap<usize, HeldTable>,
    /// The state by table and worker, for as long as its phase lasts.
    pub(super) states: Mutex<BTreeMap<(usize, usize), Weak<TableState>>>,
    progress: Mutex<Progress>,
}

impl Server {
    pub(super) fn start(group: Arc<ProcessGroup>, tables: BTreeMap<usize, HeldTable>) -> Arc<Self> {
        let server = Arc::new(Self { group, tables, states: Mutex::default(), progress: Mutex::default() });
        server.group.listen(MessageKind::TableRequest, &server);
        server
    }

    pub(super) fn steps(&self) -> u64 {
        self.progress.lock().unwrap().steps
    }

    /// Notes that all workers of this process have updated their rows.
    pub(super) fn count_step(self: &Arc<Self>) {
        let mut progress = self.progress.lock().unwrap();
        let Progress { steps, early } = &mut *progress;
        *steps += 1;
        early
            .extract_if(.., |received| received.request.steps <= *steps)
            .for_each(|received| self.reply(received));
    }

    /// No row changes before the job has run, since the next update waits for every process that needs the reply.
    fn reply(self: &Arc<Self>, Received { process, request, floats }: Received) {
        let server = self.clone();
        let tag = self.group.tag(MessageKind::TableReply, 0, 0);
        self.group.send_first(process, move |writer| {
            writer.send(tag, &request.number, &[&server.answer(&request.operation, &floats)])
        });
    }

    pub(super) fn answer(&self, operation: &Operation, floats: &[f32]) -> Vec<f32> {
        match operation {
            Operation::Lookup(counts) => self.look_up(counts, bytemuck::cast_slice(floats)),
            Operation::Read(slice) => self.with_floats(slice, |held| held.to_vec()),
            Operation::Write(slice) => {
                self.with_floats(slice, |held| held.copy_from_slice(floats));
                Vec::new()
            }
            Operation::FindNonFinite => {
                let bad = self.tables.iter().filter(|(_, table)| !table.flat.read_all(all_finite));
                bad.map(|(&index, _)| f32::from_bits(index as u32)).collect()
            }
        }
    }

    fn look_up(&self, counts: &[(usize, usize)], mut ids: &[u32]) -> Vec<f32> {
        let mut rows =
            Vec::with_capacity(counts.iter().map(|(table, count)| count * self.tables[table].width).sum());
        for (table, count) in counts {
            let HeldTable { flat, width } = &self.tables[table];
            let first = flat.held().start;
            flat.read_all(|held| {
                for &id in ids.split_off(..*count).expect("the request counts its ids") {
                    rows.extend_from_slice(&held[id as usize * width - first..][..*width]);
                }
            });
        }
        rows
    }

    fn with_floats<R>(
        &self,
        TableSlice { table, entry, floats }: &TableSlice,
        work: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        let flat = &self.tables[table].flat;
        let worker = flat.shard_of(floats.start);
        let first = flat.range(worker).start;
        let own = floats.start - first..floats.end - first;
        let Some(entry) = *entry else { return flat.write(worker, |held| work(&mut held[own])) };
        let state = self.states.lock().unwrap()[&(*table, worker)].upgrade();
        work(&mut state.expect("state is asked for only within its phase").write().unwrap()[entry][own])
    }
}

impl Listener for Server {
    fn receive(self: Arc<Self>, process: usize, message: &mut MessageReader) -> io::Result<()> {
        let received = Received { process, request: message.metadata()?, floats: message.read_rest()? };
        let mut progress = self.progress.lock().unwrap();
        if received.request.steps > progress.steps {
            progress.early.push(received);
        } else {
            self.reply(received);
        }
        Ok(())
    }
}
