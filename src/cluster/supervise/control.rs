//! The control link to one peer. It has threads of its own, so a slow model never delays a heartbeat.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::diagnostics::Diagnostics;
use super::frame::Frame;
use super::supervisor::Supervisor;
use crate::{Error, Result};

/// Heartbeats come at least this often, since a peer may have a shorter timeout than ours.
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

pub(in crate::cluster) struct ControlLink {
    pub(in crate::cluster) peer: usize,
    pub(in crate::cluster) address: String,
    pub(in crate::cluster) supervisor: Arc<Supervisor>,
    pub(in crate::cluster) diagnostics: Arc<Diagnostics>,
}

impl ControlLink {
    /// Starts the link's two threads. They end once both sides have failed or finished.
    pub(in crate::cluster) fn start(
        self,
        socket: &Arc<TcpStream>,
        outbox: Receiver<Frame>,
    ) -> Result<[JoinHandle<()>; 2]> {
        let timeout = self.supervisor.timeout;
        socket.set_read_timeout(Some(timeout))?;
        let writing = socket.clone();
        let write = move || {
            // A failure to write shows at the reader too, which knows more about it.
            let _ = write_frames(&writing, &outbox, LONGEST_INTERVAL.min(timeout / 4));
            let _ = writing.shutdown(Shutdown::Write);
        };
        let reading = socket.clone();
        let read = move || {
            if let Err(cause) = self.read_frames(&reading) {
                let name = format!("process {} ({:?})", self.peer, self.address);
                self.supervisor.fail(Error::cluster(match cause.kind() {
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

    fn read_frames(&self, socket: &TcpStream) -> io::Result<()> {
        loop {
            match Frame::read(socket)? {
                Frame::Heartbeat => {}
                Frame::Warning(text) => self.diagnostics.print_warning(&text),
                Frame::Events(events) => self.diagnostics.write_events(&events),
                Frame::Failed(error) => {
                    self.supervisor.fail(error);
                    return Ok(());
                }
                Frame::Finished => {
                    self.supervisor.peer_finished();
                    return Ok(());
                }
            }
        }
    }
}

fn write_frames(socket: &TcpStream, outbox: &Receiver<Frame>, interval: Duration) -> io::Result<()> {
    loop {
        let frame = match outbox.recv_timeout(interval) {
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => Frame::Heartbeat,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        frame.write(socket)?;
        if matches!(frame, Frame::Failed(_) | Frame::Finished) {
            return Ok(());
        }
    }
}
