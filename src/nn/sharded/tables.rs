//! A process's access to all rows of the sharded tables: for a step, and for files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::cache::{FetchedRows, RowCache};
use super::client::{Client, Reply};
use super::server::{HeldTable, Operation, Server, TableSlice, TableState};
use crate::cluster::ProcessGroup;
use crate::device::Flat;
use crate::{Result, Samples};

/// A table goes to and from a file in places of about this many floats.
const PLACE_FLOATS: usize = 1 << 20;

/// A table's ids are sought among the columns in only so many lookups, since a model may compute its own.
const MOST_SEARCHES: usize = 8;

type FindIds = dyn Fn(&Samples) -> Option<Vec<i64>> + Send + Sync;

/// Says which ids a lookup will have. A wrong answer costs only time.
#[derive(Clone)]
pub(in crate::nn) struct IdSource {
    /// Sources of one name give the same ids.
    pub(in crate::nn) name: String,
    pub(in crate::nn) ids: Arc<FindIds>,
}

pub(crate) struct ShardedTables {
    server: Arc<Server>,
    client: Arc<Client>,
    caches: Mutex<Caches>,
    /// Each source by its name, with the tables that take its ids.
    sources: Mutex<BTreeMap<String, (IdSource, BTreeSet<usize>)>>,
    /// How often each table's ids have been sought among the columns.
    searches: Mutex<BTreeMap<usize, usize>>,
}

struct Caches {
    current: Arc<RowCache>,
    next: Option<Arc<RowCache>>,
}

impl ShardedTables {
    /// Each table has its index among the parameters, its memory and its width. All processes must have made theirs
    /// before any asks for a row.
    pub(in crate::nn) fn new(
        group: ProcessGroup,
        tables: impl Iterator<Item = (usize, Arc<Flat>, usize)>,
    ) -> Self {
        let group = Arc::new(group);
        let tables = tables.map(|(index, flat, width)| (index, HeldTable { flat, width }));
        let server = Server::start(group.clone(), tables.collect());
        let client = Client::start(group);
        let caches = Mutex::new(Caches { current: RowCache::new(0, &server, &client), next: None });
        Self { server, client, caches, sources: Mutex::default(), searches: Mutex::default() }
    }

    pub(in crate::nn) fn add_source(&self, table: usize, source: IdSource) {
        let mut sources = self.sources.lock().unwrap();
        sources.entry(source.name.clone()).or_insert((source, BTreeSet::new())).1.insert(table);
    }

    /// Whether other processes hold some of the rows.
    pub(in crate::nn) fn spans_processes(&self) -> bool {
        self.client.group.topology.processes > 1
    }
}

/// A step's side.
impl ShardedTables {
    /// Asks for the rows that these micro-batches of the current step will look up, unless that has been done.
    pub(crate) fn prefetch(&self, micro_batches: &[Samples]) {
        self.prefetch_into(&self.current(), micro_batches);
    }

    /// Returns the job that does so for the next step. If this one `trains`, the holders answer after their update.
    pub(crate) fn prefetch_next(
        self: &Arc<Self>,
        micro_batches: Vec<Samples>,
        trains: bool,
    ) -> impl FnOnce() + Send + use<> {
        let mut caches = self.caches.lock().unwrap();
        let steps = caches.current.steps + u64::from(trains);
        let cache =
            caches.next.get_or_insert_with(|| RowCache::new(steps, &self.server, &self.client)).clone();
        let tables = self.clone();
        move || tables.prefetch_into(&cache, &micro_batches)
    }

    fn prefetch_into(&self, cache: &RowCache, micro_batches: &[Samples]) {
        let is_new = |samples: &&Samples| {
            cache.prefetched.lock().unwrap().insert((samples.training, samples.ids()[0]))
        };
        let sources: Vec<_> = self.sources.lock().unwrap().values().cloned().collect();
        let mut wanted = Vec::new();
        for samples in micro_batches.iter().filter(|_| self.spans_processes()).filter(is_new) {
            wanted
                .extend(sources.iter().filter_map(|(source, tables)| Some((tables, (source.ids)(samples)?))));
        }
        cache.request(wanted.iter().flat_map(|(tables, ids)| tables.iter().map(|&table| (table, &ids[..]))));
    }

    /// Waits for the rows that other processes hold. If the ids are a column of `samples`, later steps fetch them ahead.
    pub(in crate::nn) fn fetch(&self, table: usize, ids: &[i64], samples: &Samples) -> Result<FetchedRows> {
        let rows = self.current().fetch(table, ids)?;
        if !rows.was_prefetched && self.may_search(table) {
            let schema = samples.records().schema_ref();
            let holds_them =
                |&column: &usize| samples.whole_numbers(column).is_some_and(|values| values == ids);
            if let Some(column) = (0..schema.fields().len()).find(holds_them) {
                self.add_source(table, IdSource::of_column(schema.field(column).name().clone()));
            }
        }
        Ok(rows)
    }

    fn may_search(&self, table: usize) -> bool {
        let mut searches = self.searches.lock().unwrap();
        let count = searches.entry(table).or_default();
        *count += 1;
        *count <= MOST_SEARCHES
    }

    /// Drops the step's rows. One worker calls it, when all of the process have ended the step.
    pub(crate) fn end_step(&self, has_trained: bool) {
        if has_trained {
            self.server.count_step();
        }
        let mut caches = self.caches.lock().unwrap();
        caches.current = caches.next.take().unwrap_or_else(|| self.empty_cache());
    }

    /// Drops all fetched rows, since a file has changed the tables.
    pub(in crate::nn) fn forget_rows(&self) {
        *self.caches.lock().unwrap() = Caches { current: self.empty_cache(), next: None };
    }

    fn current(&self) -> Arc<RowCache> {
        self.caches.lock().unwrap().current.clone()
    }

    fn empty_cache(&self) -> Arc<RowCache> {
        RowCache::new(self.server.steps(), &self.server, &self.client)
    }
}

/// The side of files. No step may be under way.
impl ShardedTables {
    /// Lets any process read and write a worker's optimizer state, for as long as that lives.
    pub(crate) fn serve_state(&self, table: usize, worker: usize, state: &Arc<TableState>) {
        self.server.states.lock().unwrap().insert((table, worker), Arc::downgrade(state));
    }

    /// Cuts the weights of a table, or an entry of its state, into places of whole rows.
    pub(crate) fn slices(&self, table: usize, entry: Option<usize>) -> impl Iterator<Item = TableSlice> {
        let HeldTable { flat, width } = &self.server.tables[&table];
        let most = PLACE_FLOATS.next_multiple_of(*width);
        (0..flat.shards()).map(|worker| flat.range(worker)).flat_map(move |own| {
            let end = own.end;
            own.step_by(most).map(move |start| TableSlice {
                table,
                entry,
                floats: start..end.min(start + most),
            })
        })
    }

    pub(in crate::nn) fn read(&self, slice: TableSlice) -> Result<Vec<f32>> {
        self.call(self.holder(&slice), Operation::Read(slice), Vec::new())
    }

    pub(crate) fn write(&self, slice: TableSlice, floats: Vec<f32>) -> Result<()> {
        self.call(self.holder(&slice), Operation::Write(slice), floats).map(drop)
    }

    /// Returns a table that has a weight which is not finite.
    pub(in crate::nn) fn find_non_finite(&self) -> Result<Option<usize>> {
        let mut found = Vec::new();
        for process in 0..self.client.group.topology.processes {
            found.extend(self.call(process, Operation::FindNonFinite, Vec::new())?);
        }
        Ok(found.into_iter().map(|table| table.to_bits() as usize).min())
    }

    fn holder(&self, slice: &TableSlice) -> usize {
        self.client.group.process_of(self.server.tables[&slice.table].flat.shard_of(slice.floats.start))
    }

    fn call(&self, process: usize, operation: Operation, floats: Vec<f32>) -> Result<Vec<f32>> {
        if process == self.client.group.topology.process {
            return Ok(self.server.answer(&operation, &floats));
        }
        let reply = Reply::expected_from(process);
        self.client.ask(&reply, self.server.steps(), operation, floats);
        self.client.wait_for(&reply).map(|()| reply.floats().to_vec())
    }
}

impl IdSource {
    fn of_column(column: String) -> Self {
        let name = format!("column {column}");
        let ids = move |samples: &Samples| {
            samples.whole_numbers(samples.records().schema_ref().index_of(&column).ok()?)
        };
        Self { name, ids: Arc::new(ids) }
    }
}
