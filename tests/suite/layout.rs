//! The rules of docs/architecture.md about the source tree.

use std::fs;
use std::path::Path;

use crate::processes::CHECKOUT;

/// A module may use only those before it.
const LAYERS: &str = "error wording panics timeline whole_file plan device exit cluster data metrics nn optim \
                      operators run features cli";
/// What the crate's root exports, by the module that it is from.
const EXPORTS: [(&str, &str); 6] = [
    ("error", "Error ErrorKind Result"),
    ("plan", "Rng"),
    ("cluster", "Cluster"),
    ("data", "Samples Source"),
    ("nn", "DeviceKind Precision"),
    ("run", "Flags Pipeline Reading Trainer callbacks reports"),
];

/// Each file below `src` with its module, and its code without comments.
fn sources() -> Vec<(String, String, String)> {
    let root = Path::new(CHECKOUT).join("src");
    let files = glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()))).unwrap();
    let read = |file: &Path| {
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        let text = fs::read_to_string(file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>();
        (name.split(['/', '.']).next().unwrap().to_owned(), name, code.join(" "))
    };
    let all: Vec<_> = files.map(|file| read(&file.unwrap())).collect();
    assert!(all.len() > 100);
    all
}

#[test]
fn imports_run_one_way() {
    let rank = |name: &str| {
        let export = EXPORTS.iter().find(|(_, names)| names.split(' ').any(|one| one == name));
        let module = export.map_or(name, |export| export.0);
        LAYERS
            .split_whitespace()
            .position(|layer| layer == module)
            .unwrap_or_else(|| panic!("{name} has no layer"))
    };
    for (module, file, code) in sources().iter().filter(|(module, ..)| !["lib", "bin"].contains(&&module[..]))
    {
        for path in code.split("crate::").skip(1) {
            let list = path
                .strip_prefix('{')
                .map_or(vec![path], |list| list.split('}').next().unwrap().split(',').collect());
            for item in list.into_iter().map(str::trim).filter(|item| !item.is_empty()) {
                let name = item.split(|one: char| !one.is_alphanumeric() && one != '_').next().unwrap();
                assert!(rank(name) <= rank(module), "{file} uses {name}");
            }
        }
    }
}

#[test]
fn only_device_is_unsafe_and_the_lower_layers_know_no_timely() {
    for (module, file, code) in sources() {
        assert!(module == "device" || !code.contains("allow(unsafe_code"), "{file}");
        assert!(
            ["cluster", "operators", "run", "lib"].contains(&&module[..]) || !code.contains("timely::"),
            "{file}"
        );
        assert!(module != "plan" || !code.contains("tch::"), "{file}");
    }
}
