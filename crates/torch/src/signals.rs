//! SIGINT, SIGTERM and SIGUSR1 as a request to stop after the current step.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
static GUARDS: Mutex<Guards> = Mutex::new(Guards { count: 0, replaced: Vec::new() });

struct Guards {
    count: usize,
    /// The actions that the first guard has replaced, and the last one restores.
    replaced: Vec<(Signal, SigAction)>,
}

/// A guard under which the first of each signal only sets a flag. A second one ends the process.
///
/// It sets a program's own handler aside, since one that exits would cost the checkpoint. signal-hook cannot do that.
pub struct CatchSignals(());

extern "C" fn note_signal(_: c_int) {
    INTERRUPTED.store(true, Relaxed);
}

/// Returns whether a signal has come under the guards that exist now.
pub fn interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}

impl CatchSignals {
    pub fn install() -> Self {
        let mut guards = GUARDS.lock().unwrap();
        guards.count += 1;
        if guards.count == 1 {
            let flags = SaFlags::SA_RESTART | SaFlags::SA_RESETHAND;
            let action = SigAction::new(SigHandler::Handler(note_signal), flags, SigSet::empty());
            for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1] {
                // SAFETY: the handler only stores to an atomic.
                let old = unsafe { sigaction(signal, &action) }.expect("these signals can be caught");
                // A shell makes its background jobs ignore the terminal's interrupts, and they must go on doing so.
                let is_ignored = matches!(old.handler(), SigHandler::SigIgn);
                // A program that handles SIGUSR1 has its own meaning for it.
                if is_ignored || (signal == Signal::SIGUSR1 && !matches!(old.handler(), SigHandler::SigDfl)) {
                    restore(signal, &old);
                } else {
                    guards.replaced.push((signal, old));
                }
            }
        }
        Self(())
    }
}

impl Drop for CatchSignals {
    fn drop(&mut self) {
        let mut guards = GUARDS.lock().unwrap();
        guards.count -= 1;
        if guards.count == 0 {
            guards.replaced.drain(..).for_each(|(signal, old)| restore(signal, &old));
            INTERRUPTED.store(false, Relaxed);
        }
    }
}

pub(crate) fn restore(signal: Signal, old: &SigAction) {
    // SAFETY: the callers pass an action that the system gave them for this signal.
    let _ = unsafe { sigaction(signal, old) };
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::sync::Arc;

    use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
    use signal_hook::{flag, low_level};

    use super::*;

    const SCRIPT: &str = "EPOCHFLOW_TEST_SIGNALS";

    fn play(script: &str) {
        let mut guards = Vec::new();
        let handled = Arc::<AtomicBool>::default();
        for word in script.split(' ') {
            match word {
                "catch" => guards.push(CatchSignals::install()),
                "release" => drop(guards.pop()),
                "handle" => drop(flag::register(SIGTERM, handled.clone()).unwrap()),
                "handled" | "unhandled" => assert_eq!(handled.load(Relaxed), word == "handled"),
                "term" => low_level::raise(SIGTERM).unwrap(),
                "handle-usr1" => drop(flag::register(SIGUSR1, handled.clone()).unwrap()),
                "usr1" => low_level::raise(SIGUSR1).unwrap(),
                "int" => low_level::raise(SIGINT).unwrap(),
                _ => assert_eq!(interrupted(), word == "interrupted"),
            }
        }
    }

    #[test]
    fn only_the_first_signal_under_a_guard_is_caught() {
        if let Ok(script) = std::env::var(SCRIPT) {
            return play(&script);
        }
        for (trap, script, fatal_signal) in [
            ("", "catch calm term interrupted int release calm catch term interrupted", None),
            ("", "catch catch release term interrupted", None),
            ("", "catch usr1 interrupted term", None),
            ("", "handle-usr1 catch usr1 calm handled", None),
            ("", "catch term term", Some(SIGTERM)),
            ("", "catch release term", Some(SIGTERM)),
            ("", "handle catch term interrupted unhandled release term term calm handled", None),
            ("", "catch release handle term handled", None),
            ("trap '' TERM;", "catch term term calm release term", None),
        ] {
            // Signals belong to the whole process, so each script gets a process of its own.
            let mut copy = Command::new("sh");
            copy.args(["-c", &format!("{trap} exec \"$@\""), "sh"]).arg(std::env::current_exe().unwrap());
            let output = copy.arg("only_the_first_signal").env(SCRIPT, script).output().unwrap();
            assert_eq!(output.status.signal(), fatal_signal, "{script}");
            assert_eq!(output.status.success(), fatal_signal.is_none(), "{script}: {output:?}");
        }
    }
}
