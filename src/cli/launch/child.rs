//! One launched process, here or over ssh, with a watchdog on its standard input.
//!
//! A small shell script takes the variables from there, so that no secret is on a command line, and
//! then becomes the program. It leaves a loop behind, which sends SIGTERM to the process that each
//! further line names, if that is in its group, and kills the group when the input ends. So nothing
//! outlives the launcher.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{self, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::hosts::Slot;
use super::ssh::{Ssh, cannot_run};
use crate::Result;
use crate::cluster::launched::Notice;

/// The script's arguments are the notice of the login, the directory, the program and its arguments.
const WATCHDOG: &str = concat!(
    r#"printf '%s\n' "$1" >&2; shift; export EPOCHFLOW_LAUNCH_STDERR="$(readlink /proc/$$/fd/2 2>/dev/null)"; "#,
    r#"while IFS= read -r epochflow_line && [ -n "$epochflow_line" ]; do export "$epochflow_line"; done; "#,
    r#"cd "$1" || exit 2; shift; exec 3<&0 </dev/null; "#,
    r#"(while read -r pid; do read -r a a a a group a </proc/$pid/stat && [ "$group" = $$ ] || pid=$$; "#,
    r#"kill -s TERM $pid; done <&3; kill -s KILL 0) >/dev/null 2>&1 & "#,
    r#"exec "$@" 3<&-"#,
);
/// A longer line is passed on in parts.
const LONGEST_LINE: u64 = 1 << 16;

pub(super) struct Child {
    process: process::Child,
    stdin: Option<ChildStdin>,
    relays: [JoinHandle<()>; 2],
    is_local: bool,
    notices: Arc<Mutex<Notices>>,
}

/// The latest of each kind of [`Notice`] from the process.
#[derive(Default)]
struct Notices {
    pid: u32,
    saved: Option<u64>,
    has_logged_in: bool,
    /// How long the process may be silent, while it sends heartbeats.
    timeout: Option<Duration>,
    silence: Duration,
    /// Heartbeats are not read while the launcher's own output is blocked.
    blocked_relays: usize,
}

impl Notices {
    fn add(&mut self, notice: Notice) {
        match notice {
            Notice::Pid(pid) => self.pid = pid,
            Notice::Saved(steps) => self.saved = Some(steps),
            Notice::LoggedIn => self.has_logged_in = true,
            Notice::Alive(milliseconds) => self.timeout = Some(Duration::from_millis(milliseconds)),
            Notice::Left => self.timeout = None,
        }
        self.silence = Duration::ZERO;
    }
}

impl Child {
    /// `variables` are `NAME=VALUE`, and `words` are the directory, the program and its arguments.
    pub(super) fn start(
        index: usize,
        slot: &Slot,
        ssh: &Ssh,
        variables: &[String],
        words: &[OsString],
    ) -> Result<Self> {
        let logged_in = Notice::LoggedIn.line();
        let script = ["-c", WATCHDOG, "sh", logged_in.trim_end()]
            .map(OsStr::new)
            .into_iter()
            .chain(words.iter().map(OsString::as_os_str));
        let mut command = if slot.is_local() { Command::new("/bin/sh") } else { ssh.to(&slot.login) };
        if slot.is_local() {
            command.args(script);
        } else {
            command.arg(OsString::from_vec(script.fold(b"exec sh".to_vec(), add_quoted)));
        }
        // It gets a process group of its own, so that the terminal's signals reach only the launcher.
        let started = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn();
        let mut process = started.map_err(|cause| cannot_run(command.get_program(), cause))?;
        let output = process.stdout.take().expect("it is piped");
        let errors = process.stderr.take().expect("it is piped");
        let notices = Arc::default();
        let relays = [
            relay(index, output, std::io::stdout(), Arc::clone(&notices)),
            relay(index, errors, std::io::stderr(), Arc::clone(&notices)),
        ];
        let mut child =
            Self { stdin: process.stdin.take(), process, relays, notices, is_local: slot.is_local() };
        child.send_line(&format!("{}\n", variables.join("\n")));
        Ok(child)
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(super) fn status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().ok().flatten()
    }

    /// Returns the steps of the newest checkpoint that the process has reported.
    pub(super) fn saved(&self) -> Option<u64> {
        self.notices.lock().unwrap().saved
    }

    pub(super) fn is_logging_in(&mut self) -> bool {
        self.status().is_none() && !self.notices.lock().unwrap().has_logged_in
    }

    pub(super) fn is_in_a_run(&self) -> bool {
        self.notices.lock().unwrap().timeout.is_some()
    }

    /// Adds `time` to the process's silence. Returns the limit if that is now past it, or past `shorter`.
    pub(super) fn add_silence(&self, time: Duration, shorter: Option<Duration>) -> Option<Duration> {
        let mut notices = self.notices.lock().unwrap();
        if notices.blocked_relays == 0 {
            notices.silence += time;
        }
        let limit = notices.timeout?.min(shorter.unwrap_or(Duration::MAX));
        (notices.silence > limit).then_some(limit)
    }

    /// Asks the process to stop after its step.
    pub(super) fn terminate(&mut self) {
        let pid = self.notices.lock().unwrap().pid;
        self.send_line(&pid.to_string());
    }

    /// Ends the process and all that it has started. ssh must stay a moment, to pass that on.
    pub(super) fn kill(&mut self) {
        self.stdin = None;
        if self.is_local {
            let _ = self.process.kill();
        }
    }

    /// Returns whether the process has ended, and all of its output has been passed on.
    pub(super) fn is_finished(&mut self) -> bool {
        self.status().is_some() && self.relays.iter().all(JoinHandle::is_finished)
    }

    fn send_line(&mut self, line: &str) {
        if let Some(stdin) = &mut self.stdin {
            // A process that has ended shows in its status.
            let _ = writeln!(stdin, "{line}");
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Appends a word in single quotes, within which a POSIX shell takes everything as text.
fn add_quoted(mut line: Vec<u8>, word: &OsStr) -> Vec<u8> {
    line.extend(b" '");
    for &byte in word.as_bytes() {
        line.extend(if byte == b'\'' { br"'\''" } else { std::slice::from_ref(&byte) });
    }
    line.push(b'\'');
    line
}

/// Starts a thread that passes lines on with the process's index, and takes the notices out.
fn relay(
    index: usize,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
    notices: Arc<Mutex<Notices>>,
) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut from = BufReader::new(from);
        let label = format!("[{index}] ");
        let mut line = Vec::new();
        loop {
            let read = from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).unwrap_or(0);
            if let Some((at, notice)) = Notice::find(&line) {
                notices.lock().unwrap().add(notice);
                // The notice may have come in the middle of a line, which then goes on.
                line.truncate(at);
                if read > 0 && (at as u64) < LONGEST_LINE {
                    continue;
                }
            }
            if line.is_empty() {
                return;
            }
            let whole = [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat();
            line.clear();
            notices.lock().unwrap().blocked_relays += 1;
            // The process must go on though nobody reads.
            let _ = to.write_all(&whole);
            notices.lock().unwrap().blocked_relays -= 1;
        }
    })
}
