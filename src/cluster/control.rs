//! The control link to one peer: heartbeats, the first error, and the few values that processes
//! exchange outside a dataflow. It has threads of its own, so a slow model never delays it.
//!
//! A frame is its length as 8 bytes, little-endian, and then a [`Frame`] in bincode.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde::{Deserialize, Serialize};

use super::Process;
use crate::{Error, Result};

/// Short enough for a peer with a shorter timeout than ours.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Frame {
    Beat,
    Post {
        topic: String,
        value: Bytes,
    },
    /// For process 0 to print.
    Warning(String),
    /// For process 0 to write to the timeline.
    Events(String),
    /// The sender's last word when it has failed.
    Failed(Error),
    /// The sender's last word when its work is done.
    Finished,
}

/// Starts the link's two threads. They end once both sides have said their last word.
pub(super) fn watch(
    process: &Arc<Process>,
    peer: usize,
    address: &str,
    socket: &TcpStream,
    outbox: Receiver<Frame>,
    timeout: Duration,
) -> Result<[JoinHandle<()>; 2]> {
    socket.set_read_timeout(Some(timeout))?;
    let (writing, reading) = (socket.try_clone()?, socket.try_clone()?);
    let (process, name) = (process.clone(), format!("process {peer} ({address:?})"));
    let write = move || {
        // A failure to write shows at the reader too, which knows more about it.
        let _ = write_frames(&writing, &outbox, LONGEST_PAUSE.min(timeout / 4));
        let _ = writing.shutdown(Shutdown::Write);
    };
    let read = move || {
        if let Err(cause) = read_frames(&reading, &process, peer) {
            process.fail(Error::cluster(match cause.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => format!(
                    "{name} showed no life for {timeout:?}; check its host and the network, or raise --timeout"
                ),
                _ => format!("{name} died or closed its connection; see its own output for the cause"),
            }));
        }
    };
    let named = |role| thread::Builder::new().name(format!("control-{role}"));
    Ok([named("send").spawn(write)?, named("recv").spawn(read)?])
}

fn write_frames(mut socket: &TcpStream, outbox: &Receiver<Frame>, pause: Duration) -> io::Result<()> {
    loop {
        let frame = match outbox.recv_timeout(pause) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => Frame::Beat,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        let body = bincode::serialize(&frame).map_err(io::Error::other)?;
        socket.write_all(&(body.len() as u64).to_le_bytes())?;
        socket.write_all(&body)?;
        if matches!(frame, Frame::Failed(_) | Frame::Finished) {
            return Ok(());
        }
    }
}

fn read_frames(mut socket: &TcpStream, process: &Process, peer: usize) -> io::Result<()> {
    loop {
        let (mut length, mut body) = ([0; 8], Vec::new());
        socket.read_exact(&mut length)?;
        socket.take(u64::from_le_bytes(length)).read_to_end(&mut body)?;
        match bincode::deserialize(&body).map_err(io::Error::other)? {
            Frame::Beat => {}
            Frame::Warning(text) => process.show(&text),
            Frame::Events(events) => process.write_events(&events),
            Frame::Post { topic, value } => process.deliver(topic, peer, value),
            Frame::Failed(error) => {
                process.fail(error);
                return Ok(());
            }
            Frame::Finished => {
                process.peer_finished(peer);
                return Ok(());
            }
        }
    }
}
