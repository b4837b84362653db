//! The rows that one step has fetched. The workers of a process share them, so each travels once.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use foldhash::fast::RandomState;

use super::client::{Client, Reply};
use super::server::{HeldTable, Operation, Server};
use crate::Result;

pub(super) struct RowCache {
    /// The rows are those after this many steps.
    pub(super) steps: u64,
    server: Arc<Server>,
    client: Arc<Client>,
    tables: BTreeMap<usize, Mutex<CachedRows>>,
    /// The micro-batches whose rows have been asked for, by whether they train and by their first sample.
    pub(super) prefetched: Mutex<BTreeSet<(bool, u64)>>,
}

#[derive(Default)]
struct CachedRows {
    slots: HashMap<u32, Slot, RandomState>,
    replies: Arc<Vec<Arc<Reply>>>,
}

/// Where a row is, or will be.
#[derive(Clone, Copy)]
struct Slot {
    reply: usize,
    offset: usize,
}

/// One request to one process, while it is put together.
struct Lookup {
    reply: Arc<Reply>,
    counts: Vec<(usize, usize)>,
    ids: Vec<u32>,
    floats: usize,
}

/// The rows of other processes for a list of ids.
#[derive(Default)]
pub(in crate::nn) struct FetchedRows {
    /// There is one for each id that this process does not hold, repeats included.
    slots: Vec<Slot>,
    replies: Arc<Vec<Arc<Reply>>>,
    /// Whether all had been asked for ahead.
    pub(super) was_prefetched: bool,
}

impl FetchedRows {
    /// Returns the rows in the order of their ids. Each slice starts with its row, and may go on past that.
    pub(in crate::nn) fn iter(&self) -> impl Iterator<Item = &[f32]> {
        self.slots.iter().map(|slot| &self.replies[slot.reply].floats()[slot.offset..])
    }
}

impl RowCache {
    pub(super) fn new(steps: u64, server: &Arc<Server>, client: &Arc<Client>) -> Arc<Self> {
        let tables = server.tables.keys().map(|&table| (table, Mutex::default())).collect();
        Arc::new(Self {
            steps,
            server: server.clone(),
            client: client.clone(),
            tables,
            prefetched: Mutex::default(),
        })
    }

    /// Asks for the rows of each table that no one has asked for yet, in one request to each holder.
    pub(super) fn request<'a>(&self, wanted: impl IntoIterator<Item = (usize, &'a [i64])>) {
        let mut lookups = BTreeMap::new();
        for (table, ids) in wanted {
            self.add_missing(table, ids, &mut lookups);
        }
        for Lookup { reply, counts, ids, .. } in lookups.into_values() {
            let ids = ids.into_iter().map(f32::from_bits).collect();
            self.client.ask(&reply, self.steps, Operation::Lookup(counts), ids);
        }
    }

    fn add_missing(&self, table: usize, ids: &[i64], lookups: &mut BTreeMap<usize, Lookup>) {
        let HeldTable { flat, width } = &self.server.tables[&table];
        let CachedRows { slots, replies } = &mut *self.tables[&table].lock().unwrap();
        // This has the index of each holder's reply.
        let mut asked = BTreeMap::new();
        for id in self.remote(table, ids) {
            let Entry::Vacant(slot) = slots.entry(id) else { continue };
            let process = self.client.group.process_of(flat.shard_of(id as usize * width));
            let lookup = lookups.entry(process).or_insert_with(|| Lookup::to(process));
            let reply = *asked.entry(process).or_insert_with(|| {
                lookup.counts.push((table, 0));
                Arc::make_mut(replies).push(lookup.reply.clone());
                replies.len() - 1
            });
            slot.insert(Slot { reply, offset: lookup.floats });
            lookup.add(id, *width);
        }
    }

    /// Waits for the rows of `ids` that other processes hold.
    pub(super) fn fetch(&self, table: usize, ids: &[i64]) -> Result<FetchedRows> {
        let find = |was_prefetched| {
            let CachedRows { slots, replies } = &*self.tables[&table].lock().unwrap();
            let slots = self.remote(table, ids).map(|id| slots.get(&id).copied()).collect::<Option<_>>()?;
            Some(FetchedRows { slots, replies: replies.clone(), was_prefetched })
        };
        let rows = find(true).unwrap_or_else(|| {
            self.request([(table, ids)]);
            find(false).expect("all have been asked for")
        });
        rows.slots.iter().try_for_each(|slot| self.client.wait_for(&rows.replies[slot.reply]))?;
        Ok(rows)
    }

    /// Leaves out the ids that this process holds, and those that the table lacks.
    fn remote<'a>(&self, table: usize, ids: &'a [i64]) -> impl Iterator<Item = u32> + use<'a> {
        let HeldTable { flat, width } = &self.server.tables[&table];
        let all = 0..(flat.len() / width) as i64;
        let held = (flat.held().start / width) as i64..(flat.held().end / width) as i64;
        ids.iter().filter(move |id| all.contains(id) && !held.contains(id)).map(|&id| id as u32)
    }
}

impl Lookup {
    fn to(process: usize) -> Self {
        Self { reply: Reply::expected_from(process), counts: Vec::new(), ids: Vec::new(), floats: 0 }
    }

    /// Adds a row of the table that was counted last.
    fn add(&mut self, id: u32, width: usize) {
        self.counts.last_mut().expect("the table has been begun").1 += 1;
        self.ids.push(id);
        self.floats += width;
    }
}
