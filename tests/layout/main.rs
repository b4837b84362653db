//! The rules of docs/architecture.md about the source tree.
//!
//! Cargo builds the programs for the suite only because their package has this test.

mod imports;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::imports::{Module, Sources};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
/// A folder of `src` may use only those before it.
const LAYERS: &str = "cluster data metrics nn optim state plan audit step operators run features cli";

fn sources(folder: &str) -> Sources {
    let mut sources = Sources::read(&Path::new(CHECKOUT).join(folder));
    sources.code.retain(|module, _| module.first().is_none_or(|top| top != "bin"));
    assert!(sources.code.len() > 10, "{folder}");
    sources
}

/// Lists the files and sub-folders that import from themselves by way of their siblings.
fn cycles(sources: &Sources) -> Vec<String> {
    let mut uses = BTreeMap::<Module, BTreeSet<Module>>::new();
    for (from, to) in sources.imports() {
        if let Some(depth) = from.iter().zip(&to).position(|(left, right)| left != right) {
            uses.entry(from[..=depth].to_vec()).or_default().insert(to[..=depth].to_vec());
        }
    }
    let reaches_itself = |start: &&Module| {
        let mut seen = BTreeSet::new();
        let mut open = vec![*start];
        while let Some(module) = open.pop() {
            open.extend(uses.get(module).into_iter().flatten().filter(|next| seen.insert(*next)));
        }
        seen.contains(start)
    };
    uses.keys().filter(reaches_itself).map(|module| module.join("/")).collect()
}

#[test]
fn imports_run_one_way() {
    let layer = |name: &str| {
        LAYERS.split(' ').position(|layer| layer == name).unwrap_or_else(|| panic!("{name} has no layer"))
    };
    let imports = sources("src").imports();
    assert!(imports.len() > 500);
    for (from, to) in imports.iter().filter(|(from, _)| from.first().is_some_and(|top| top != "bin")) {
        assert!(to.first().is_some_and(|top| layer(top) <= layer(&from[0])), "{from:?} uses {to:?}");
    }
}

#[test]
fn no_folder_has_a_cycle_among_its_files_and_sub_folders() {
    for folder in ["src", "crates/core/src", "crates/io/src", "crates/torch/src"] {
        assert_eq!(cycles(&sources(folder)), [""; 0], "in {folder}");
    }
}

#[test]
fn a_cycle_is_found_through_re_exports() {
    let tree = |last: &str| {
        let files = [
            ("lib.rs", "mod run; pub use run::Trainer;"),
            (
                "run/mod.rs",
                "mod api; mod driver; pub use api::{Trainer, Flags}; use driver::start::Start as Begin;",
            ),
            ("run/api/mod.rs", "mod trainer; pub use self::trainer::Trainer;"),
            ("run/driver/mod.rs", "pub mod start;"),
            ("run/driver/start.rs", "use crate::{Trainer, other::Thing}; pub struct Start;"),
            ("run/api/trainer.rs", last),
        ];
        cycles(&Sources::of(files.into_iter().map(|(name, code)| (name.to_owned(), code.to_owned()))))
    };
    assert_eq!(tree("// crate::run::Begin\npub(in crate::run::driver) struct Trainer;"), [""; 0]);
    assert_eq!(tree("pub struct Trainer(Vec<super::super::Begin>);"), ["run/api", "run/driver"]);
}

#[test]
fn only_the_torch_crate_is_unsafe_and_the_lower_layers_know_no_timely_or_libtorch() {
    for folder in ["src", "crates/core/src", "crates/io/src"] {
        assert!(sources(folder).code[&Module::new()].contains("#![forbid(unsafe_code)]"), "{folder}");
    }
    for (module, code) in sources("src").code {
        let may = module.first().is_none_or(|top| ["cluster", "operators", "run"].contains(&&top[..]));
        assert!(may || !code.contains("timely::"), "{module:?}");
    }
    assert!(
        sources("crates/core/src")
            .code
            .iter()
            .all(|(module, code)| module == &["error"] || !code.contains("tch::"))
    );
    let manifest = fs::read_to_string(Path::new(CHECKOUT).join("crates/io/Cargo.toml")).unwrap();
    assert!(
        !manifest
            .split(|one: char| !one.is_alphanumeric())
            .any(|word| ["tch", "torch", "timely"].contains(&word))
    );
}
