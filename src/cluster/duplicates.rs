//! Refuses a program whose own flag has the name of a shared one.
//!
//! clap looks for that in debug builds only. In others, one of the two would quietly get no value.

use std::collections::BTreeSet;

use clap::{Arg, Command};

use crate::Error;

/// For [`Command::defer`], which calls it once the program has declared all its flags.
pub(super) fn refuse_duplicates(command: Command) -> Command {
    let mut seen = BTreeSet::new();
    if let Some(name) = command.get_arguments().flat_map(names).find(|name| !seen.insert(name.clone())) {
        Error::settings(format!(
            "this program declares {name} twice; rename its own, or read the one in epochflow's Flags"
        ))
        .exit();
    }
    command
}

fn names(flag: &Arg) -> impl Iterator<Item = String> {
    let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten());
    let shorts = flag.get_short().into_iter().chain(flag.get_all_short_aliases().into_iter().flatten());
    let typed = longs.map(|long| format!("--{long}")).chain(shorts.map(|short| format!("-{short}")));
    typed.chain([format!("a field called {}", flag.get_id())])
}
