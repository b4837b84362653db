//! What happens when a program's own flag has the name of a shared one.
//!
//! A clash with a flag of the first release is refused. clap looks for that in debug builds only, and in
//! others one of the two would quietly get no value.
//!
//! A shared flag that was added later must not break a program that already uses its name. It is declared as
//! `#[arg(id = "epochflow.name", long = "name")]`. No field can have that id, so only the names that users
//! type can clash, and the shared flag gives those up. `tests/suite/compatibility.rs` refuses a new flag
//! that is declared in any other way.

use std::collections::BTreeSet;

use clap::{Arg, Command};

use crate::Error;

/// The start of the id of every shared flag that was added after the first release.
const ADDED_PREFIX: &str = "epochflow.";

/// Settles all clashes. [`Command::defer`] calls this once the program has declared all its flags.
pub(crate) fn resolve_flag_clashes(command: Command) -> Command {
    let is_added = |flag: &Arg| flag.get_id().as_str().starts_with(ADDED_PREFIX);
    let taken = command.get_arguments().filter(|flag| !is_added(flag)).flat_map(names).collect();
    let command = command.mut_args(|flag| if is_added(&flag) { give_up_names(flag, &taken) } else { flag });
    // The first release let a program that flattens only `Reading` start in spite of a clash.
    if command.get_groups().any(|group| group.get_id() == "Cluster") {
        refuse_duplicates(&command);
    }
    command
}

/// A flag that loses its long name takes its id instead, so that users can still give it. clap can
/// only remove all aliases at once, so one that clashes costs the flag the others too.
fn give_up_names(mut flag: Arg, taken: &BTreeSet<String>) -> Arg {
    let is_long_taken = |long: &str| taken.contains(&format!("--{long}"));
    let is_short_taken = |short: char| taken.contains(&format!("-{short}"));
    if flag.get_long().is_none_or(is_long_taken) {
        let id = flag.get_id().clone();
        flag = flag.long(id);
    }
    if flag.get_all_aliases().into_iter().flatten().any(is_long_taken) {
        flag = flag.alias(None);
    }
    if flag.get_short().is_some_and(is_short_taken) {
        flag = flag.short(None);
    }
    if flag.get_all_short_aliases().into_iter().flatten().any(is_short_taken) {
        flag = flag.short_alias(None);
    }
    flag
}

fn refuse_duplicates(command: &Command) {
    let mut seen = BTreeSet::new();
    if let Some(name) = command.get_arguments().flat_map(names).find(|name| !seen.insert(name.clone())) {
        Error::settings(format!(
            "this program declares {name} twice; rename its own, or read the one in epochflow's Flags"
        ))
        .exit();
    }
}

fn names(flag: &Arg) -> impl Iterator<Item = String> {
    let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten());
    let shorts = flag.get_short().into_iter().chain(flag.get_all_short_aliases().into_iter().flatten());
    let typed = longs.map(|long| format!("--{long}")).chain(shorts.map(|short| format!("-{short}")));
    typed.chain([format!("a field called {}", flag.get_id())])
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches, Parser};

    use super::*;

    /// The shared flags of an imagined later release. The group's name turns on the check for duplicates.
    #[derive(Args, Debug, PartialEq)]
    #[command(defer(resolve_flag_clashes))]
    #[group(id = "Cluster")]
    struct Shared {
        #[arg(long)]
        epochs: Option<u64>,
        #[arg(id = "epochflow.warmup", long = "warmup", alias = "ramp", short = 'u', short_alias = 'U')]
        #[arg(default_value_t = 5, conflicts_with = "epochs")]
        warmup: u64,
        #[arg(id = "epochflow.cosine", long = "cosine", requires = "epochflow.warmup")]
        cosine: bool,
    }

    const DEFAULTS: Shared = Shared { epochs: None, warmup: 5, cosine: false };

    fn programs(own: &Arg) -> [Command; 2] {
        let empty = || Command::new("program").no_binary_name(true);
        [Shared::augment_args(empty().arg(own)), Shared::augment_args(empty()).arg(own)]
    }

    #[test]
    fn an_added_flag_gives_up_each_name_that_the_program_uses() {
        let own = || Arg::new("own").long("own");
        for (flag, typed) in [
            (own().long("warmup"), "--warmup"),
            (own().alias("warmup"), "--warmup"),
            (own().long("ramp"), "--ramp"),
            (own().short('u'), "-u"),
            (own().short_alias('u'), "-u"),
            (own().short('U'), "-U"),
            (own().id("warmup"), "--own"),
            (own().long("cosine"), "--cosine"),
        ] {
            for program in programs(&flag) {
                // Neither the shared flag's conflict nor its requirement applies to the program's.
                let matches = program.try_get_matches_from([typed, "text", "--epochs", "2"]).unwrap();
                assert_eq!(matches.get_one::<String>(flag.get_id().as_str()).unwrap(), "text");
                assert_eq!(
                    Shared::from_arg_matches(&matches).unwrap(),
                    Shared { epochs: Some(2), ..DEFAULTS }
                );
            }
        }
    }

    #[test]
    fn a_derived_program_keeps_its_field_and_can_still_reach_the_added_flag() {
        #[derive(Parser)]
        struct Program {
            #[arg(long, requires = "warmup")]
            linear: bool,
            #[command(flatten)]
            shared: Shared,
            #[arg(long)]
            warmup: Option<f64>,
        }

        let parse = |line: &str| Program::try_parse_from(line.split(' '));
        let program = parse("program --warmup 0.5 --linear").unwrap();
        assert_eq!((program.warmup, program.shared), (Some(0.5), DEFAULTS));
        let program = parse("program --epochflow.warmup 9 --cosine").unwrap();
        assert_eq!((program.warmup, program.shared), (None, Shared { warmup: 9, cosine: true, ..DEFAULTS }));
        assert!(parse("program --linear --epochflow.warmup 9").is_err());
    }

    #[test]
    fn without_a_clash_an_added_flag_is_like_any_other() {
        for mut program in programs(&Arg::new("own").long("own")) {
            assert!(program.render_help().to_string().contains("-u, --warmup"));
            for typed in ["--warmup", "--ramp", "-u", "-U"] {
                let matches = program.try_get_matches_from_mut([typed, "9"]).unwrap();
                assert_eq!(Shared::from_arg_matches(&matches).unwrap().warmup, 9);
            }
            assert!(program.try_get_matches_from_mut(["--warmup", "9", "--epochs", "2"]).is_err());
            assert!(program.try_get_matches_from_mut(["--cosine"]).is_err());
        }
    }
}
