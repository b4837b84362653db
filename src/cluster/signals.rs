//! SIGINT and SIGTERM as a request to stop after the current step.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag, low_level};

use super::proc_status;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// True while no guard exists.
static IS_UNGUARDED: AtomicBool = AtomicBool::new(true);
static GUARDS: Mutex<Guards> = Mutex::new(Guards { count: 0, actions: Vec::new() });

struct Guards {
    count: usize,
    /// The actions that the first guard has registered, and the last one removes.
    actions: Vec<SigId>,
}

/// A guard under which the first of each signal only sets a flag. A second one ends the process.
pub(crate) struct CatchSignals(());

/// Returns whether a signal has come under the guards that exist now.
pub(crate) fn interrupted() -> bool {
    INTERRUPTED.load(SeqCst)
}

impl CatchSignals {
    pub(crate) fn new() -> Self {
        let mut guards = GUARDS.lock().unwrap();
        guards.count += 1;
        if guards.count == 1 {
            // A shell makes its background jobs ignore the terminal's interrupts, and they must go on doing so.
            let signals = [SIGINT, SIGTERM].into_iter().filter(|&signal| !is_in_mask("SigIgn", signal));
            let catch = |signal| catch(signal).expect("SIGINT and SIGTERM can be caught");
            guards.actions = signals.flat_map(catch).collect();
            IS_UNGUARDED.store(false, SeqCst);
        }
        Self(())
    }
}

impl Drop for CatchSignals {
    fn drop(&mut self) {
        let mut guards = GUARDS.lock().unwrap();
        guards.count -= 1;
        if guards.count == 0 {
            IS_UNGUARDED.store(true, SeqCst);
            for action in guards.actions.drain(..) {
                low_level::unregister(action);
            }
            INTERRUPTED.store(false, SeqCst);
        }
    }
}

fn catch(signal: c_int) -> std::io::Result<[SigId; 3]> {
    // signal-hook never removes its handler. So unless the program has a handler of its own, an action stays
    // behind for good, to end the process as the default would.
    if !is_in_mask("SigCgt", signal) {
        flag::register_conditional_default(signal, &IS_UNGUARDED)?;
    }
    // Actions run in this order, so the first signal arms the default action for the second.
    let has_come = Arc::new(AtomicBool::new(false));
    Ok([
        flag::register_conditional_default(signal, has_come.clone())?,
        flag::register(signal, has_come)?,
        flag::register(signal, &INTERRUPTED)?,
    ])
}

/// Looks a signal up in one of the process's masks, which signal-hook cannot query.
fn is_in_mask(name: &str, signal: c_int) -> bool {
    let mask = proc_status::field(name).and_then(|digits| u128::from_str_radix(&digits, 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    const SCRIPT: &str = "EPOCHFLOW_TEST_SIGNALS";

    fn play(script: &str) {
        let mut guards = Vec::new();
        for word in script.split(' ') {
            match word {
                "catch" => guards.push(CatchSignals::new()),
                "release" => drop(guards.pop()),
                "handle" => drop(flag::register(SIGTERM, Arc::<AtomicBool>::default()).unwrap()),
                "term" => low_level::raise(SIGTERM).unwrap(),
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
            ("", "catch term term", Some(SIGTERM)),
            ("", "catch release term", Some(SIGTERM)),
            ("", "handle catch term interrupted release term term calm", None),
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
