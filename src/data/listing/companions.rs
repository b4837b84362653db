//! Files that hold different columns of the same rows.

use std::collections::HashMap;

use super::{Entry, names};

/// One file, or several side by side. The first gives the name.
pub(in crate::data) struct Unit(pub(in crate::data) Vec<Entry>);

/// An IDX label file goes with its image file, and `y_3.npy` with `x_3.npy`.
pub(super) fn group(entries: Vec<Entry>) -> Vec<Unit> {
    let (mut units, mut leaders) = (Vec::<Unit>::new(), HashMap::new());
    for entry in entries {
        let key = match npy_stem(entry.name()) {
            Some(stem) => {
                format!("{}*{}", entry.directory(), &stem[npy_column(entry.name()).len().min(stem.len())..])
            }
            None => entry.path.clone(),
        };
        let fits = |&at: &usize| units[at].0.iter().all(|other| other.name() != entry.name());
        match leaders.get(&key).copied().filter(fits) {
            Some(at) => units[at].0.push(entry),
            None => {
                let labels = names::label_files(entry.name())
                    .into_iter()
                    .map(|name| format!("{}{name}", entry.directory()));
                leaders.extend(labels.chain([key]).map(|key| (key, units.len())));
                units.push(Unit(vec![entry]));
            }
        }
    }
    units
}

fn npy_stem(name: &str) -> Option<&str> {
    name.strip_suffix(".npy").or(name.strip_suffix(".npy.gz"))
}

/// The name without its extension and without the number of its shard. It may be empty.
pub(in crate::data) fn npy_column(name: &str) -> &str {
    npy_stem(name)
        .unwrap_or_default()
        .trim_end_matches(|one: char| one.is_ascii_digit() || "_-.".contains(one))
}
