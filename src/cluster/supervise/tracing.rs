//! `--timeline`: Timely's operators join the trace, and process 0 writes every process's events.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use timely::logging::{StartStop, TimelyEvent, TimelyEventBuilder};
use timely::worker::Worker;

use crate::cluster::Topology;
use crate::timeline::Timeline;
use crate::{Error, Result};

/// Trace viewers do not load much more.
pub(super) const MOST_BYTES: usize = 256 << 20;

const OPENING: &str = r#"[{"ph":"M","name":"process_name","pid":0,"args":{"name":"worker 0"}}"#;

pub(in crate::cluster) struct Tracing {
    pub(in crate::cluster) timeline: Arc<Timeline>,
    path: PathBuf,
    /// Only process 0 has the file, until it is closed or a write has failed.
    file: Mutex<Option<File>>,
}

impl Tracing {
    pub(in crate::cluster) fn new(path: &Path, topology: Topology) -> Result<Self> {
        let create = || {
            check_is_free(path)?;
            File::create(path).map_err(|cause| Error::file("write the timeline", path, cause))
        };
        let file = Mutex::new((topology.process == 0).then(create).transpose()?);
        let tracing =
            Self { timeline: Timeline::new(MOST_BYTES / topology.processes), path: path.to_owned(), file };
        tracing.write(OPENING)?;
        Ok(tracing)
    }

    pub(super) fn write(&self, events: &str) -> Result<()> {
        let mut file = self.file.lock().unwrap();
        let written = file.as_mut().map_or(Ok(()), |file| file.write_all(events.as_bytes()));
        if written.is_err() {
            *file = None;
        }
        written.map_err(|cause| Error::file("write the timeline", &self.path, cause))
    }

    /// Ends the list of events. Viewers also open the file of a run that was killed before this.
    pub(in crate::cluster) fn close(&self) {
        if let Some(mut file) = self.file.lock().unwrap().take() {
            let _ = file.write_all(b"\n]\n");
        }
    }

    /// Records a span whenever Timely schedules an operator. Call it on the worker's own thread.
    pub(in crate::cluster) fn record_operators(&self, worker: &Worker) {
        let track = self.timeline.track(worker.index(), "timely");
        track.clone().enter();
        let Some(zero) = worker.timer() else { return };
        let Some(mut loggers) = worker.log_register() else { return };
        let mut names = BTreeMap::new();
        let mut starts = Vec::new();
        loggers.insert::<TimelyEventBuilder, _>("timely", move |_, events| {
            for (time, event) in events.iter().flatten() {
                match event {
                    TimelyEvent::Operates(operator) => drop(names.insert(operator.id, operator.name.clone())),
                    TimelyEvent::Shutdown(operator) => drop(names.remove(&operator.id)),
                    TimelyEvent::Schedule(event) if event.start_stop == StartStop::Start => {
                        starts.push(*time)
                    }
                    TimelyEvent::Schedule(event) => {
                        if let Some((start, name)) = starts.pop().zip(names.get(&event.id)) {
                            track.record(name, zero + start, zero + *time);
                        }
                    }
                    _ => {}
                }
            }
        });
    }
}

/// A mistyped path must not overwrite the user's data, nor a file that the run is about to write.
fn check_is_free(path: &Path) -> Result<()> {
    let refuse =
        |why| Err(Error::settings(format!("--timeline {path:?} {why}; choose a name such as trace.json")));
    if path.extension().is_none_or(|ending| ending != "json") {
        return refuse("does not end in .json");
    }
    if ["run.json", "eval.json"].iter().any(|name| path.ends_with(name)) {
        return refuse("is the name of a run's own file");
    }
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(OPENING.len() as u64).read_to_end(&mut start));
    if OPENING.as_bytes().starts_with(&start) { Ok(()) } else { refuse("exists, and is no timeline") }
}
