//! Which source file imports from which, with re-exports followed to the file that defines the item.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path within its crate. The crate's root is empty.
pub type Module = Vec<String>;

pub struct Sources {
    /// Each module's code, without comments and unit tests.
    pub code: BTreeMap<Module, String>,
    /// The paths that each module mentions, each with the name under which a `use` would bring it in.
    paths: BTreeMap<Module, Vec<(Vec<String>, String)>>,
}

impl Sources {
    pub fn read(root: &Path) -> Self {
        let files =
            glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()))).unwrap();
        Self::of(files.map(Result::unwrap).map(|file| {
            (
                file.strip_prefix(root).unwrap().to_str().unwrap().to_owned(),
                fs::read_to_string(&file).unwrap(),
            )
        }))
    }

    pub fn of(files: impl Iterator<Item = (String, String)>) -> Self {
        let mut code = BTreeMap::new();
        for (name, text) in files.filter(|(name, _)| !name.ends_with("/tests.rs")) {
            let parts = name.trim_end_matches(".rs").split('/').filter(|part| !["mod", "lib"].contains(part));
            let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let lines: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
            code.insert(parts.map(str::to_owned).collect::<Module>(), lines.join("\n"));
        }
        let paths = code.iter().map(|(module, code)| (module.clone(), paths_in(code))).collect();
        Self { code, paths }
    }

    /// Every pair of a module and another whose item it uses.
    pub fn imports(&self) -> BTreeSet<(Module, Module)> {
        let each = self.paths.iter().flat_map(|(module, paths)| {
            paths.iter().filter_map(move |(path, _)| Some((module.clone(), self.resolve(module, path)?)))
        });
        each.filter(|(from, to)| from != to).collect()
    }

    /// Returns the module that defines what `path` names in `from`, or `None` if that is in another crate.
    fn resolve(&self, from: &Module, path: &[String]) -> Option<Module> {
        let mut module = from.clone();
        for (at, name) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(name)].concat();
            match &name[..] {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ if self.code.contains_key(&child) => module = child,
                _ if at == 0 => return None,
                _ => {
                    let mut imports = self.paths.get(&module)?.iter();
                    let Some((source, _)) = imports.find(|(_, alias)| alias == name) else { break };
                    return self.resolve(&module, &[source, &path[at + 1..]].concat());
                }
            }
        }
        Some(module)
    }
}

fn paths_in(code: &str) -> Vec<(Vec<String>, String)> {
    let spaced = code.replace("::", " :: ").replace(|one: char| "()<>[]&.|!=?\"*+-".contains(one), " ; ");
    let spaced =
        ["{", "}", ",", ";"].iter().fold(spaced, |text, mark| text.replace(mark, &format!(" {mark} ")));
    let tokens: Vec<_> = spaced.split_whitespace().collect();
    let mut paths = Vec::new();
    let mut at = 1;
    while at + 1 < tokens.len() {
        // `pub(in crate::run)` is no import.
        let is_use = tokens[at - 1] == "use" && tokens[at] != ";";
        if is_use || (tokens[at + 1] == "::" && !["::", "in"].contains(&tokens[at - 1])) {
            at = expand(&tokens, at, Vec::new(), is_use, &mut paths);
        } else {
            at += 1;
        }
    }
    paths
}

/// Adds the paths of the tree that starts at `at`, and returns where that ends.
fn expand(
    tokens: &[&str],
    mut at: usize,
    mut path: Vec<String>,
    is_use: bool,
    paths: &mut Vec<(Vec<String>, String)>,
) -> usize {
    while tokens[at] != "{" {
        path.push(tokens[at].to_owned());
        if tokens.get(at + 1) != Some(&"::") {
            let end = if is_use && tokens[at + 1] == "as" { at + 2 } else { at };
            paths.push((path, if is_use { tokens[end].to_owned() } else { String::new() }));
            return end + 1;
        }
        at += 2;
    }
    at += 1;
    while tokens[at] != "}" {
        at = if tokens[at] == "," { at + 1 } else { expand(tokens, at, path.clone(), is_use, paths) };
    }
    at + 1
}
