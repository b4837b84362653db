//! Scalars for TensorBoard: `Event` messages in TFRecord's framing, a file for each start.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;

use crate::data::record_checksum as checksum;
use crate::{Error, Result};

#[derive(Clone, PartialEq, Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Clone, PartialEq, Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Clone, PartialEq, Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Clone, PartialEq, Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// This status makes TensorBoard forget what earlier files hold from this event's step on.
const START: i32 = 1;

pub(super) struct SummaryWriter {
    path: PathBuf,
    file: File,
}

impl SummaryWriter {
    pub(super) fn create(directory: &Path, first_step: u64) -> Result<Self> {
        // TensorBoard reads the files in the order of their names.
        let path = directory.join(format!("events.out.tfevents.{:020}", now().as_micros()));
        let file = fs::create_dir_all(directory).and_then(|()| File::create(&path));
        let mut tensorboard = Self { file: file.map_err(|cause| Error::file("write", &path, cause))?, path };
        tensorboard.write(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })?;
        tensorboard.write(Event {
            step: first_step,
            session_log: Some(SessionLog { status: START }),
            ..Event::default()
        })?;
        Ok(tensorboard)
    }

    /// Writes `scalars` as `group/name`, and `heads` as `group/loss/name`.
    pub(super) fn add<'a>(
        &mut self,
        group: &str,
        step: u64,
        scalars: impl IntoIterator<Item = (&'a str, f64)>,
        heads: &[(String, f64)],
    ) -> Result<()> {
        let scalars = scalars.into_iter().map(|(name, value)| (format!("{group}/{name}"), value));
        let tagged =
            scalars.chain(heads.iter().map(|(name, value)| (format!("{group}/loss/{name}"), *value)));
        let values = tagged.map(|(tag, value)| Scalar { tag, simple_value: Some(value as f32) }).collect();
        self.write(Event { step, summary: Some(Summary { values }), ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let payload = Event { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        let length = (payload.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &payload, &checksum(&payload)].concat();
        self.file.write_all(&record).map_err(|cause| Error::file("write", &self.path, cause))
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
