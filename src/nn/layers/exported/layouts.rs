//! Decides whether a graph stays right if its tensors lie otherwise in memory than at the export.

use std::collections::{BTreeMap, BTreeSet};

/// Whether these copy or share their input's memory depends on its layout.
const MAY_COPY: [&str; 9] =
    ["contiguous", "flatten", "ravel", "reshape", "reshape_as", "to", "type_as", "unflatten", "view"];
/// These always return new memory. Any other operator is taken to share that of its first argument.
const NEW_MEMORY: [&str; 14] = [
    "adaptive_avg_pool2d",
    "add",
    "addmm",
    "avg_pool2d",
    "batch_norm",
    "cat",
    "clone",
    "conv2d",
    "embedding",
    "layer_norm",
    "linear",
    "max_pool2d",
    "mean",
    "mul",
];

/// A call of an ATen operator, with the values that are its first argument and its results.
pub(super) struct Call<'a> {
    pub(super) name: &'a str,
    pub(super) first: Vec<usize>,
    pub(super) results: Vec<usize>,
}

/// Such as `add_` and `__iand__`, but not `__and__`.
fn is_in_place(name: &str) -> bool {
    name.starts_with("__i") || (name.ends_with('_') && !name.ends_with("__"))
}

/// Returns false if a graph reads strides, or writes in place to a tensor that is a view in one layout and a copy in
/// another. Views cannot be followed into nested graphs, so with `has_blocks` any write in place counts.
pub(super) fn may_change_layouts(calls: &[Call], has_blocks: bool) -> bool {
    let mut memory_of = BTreeMap::new();
    let mut may_be_shared = BTreeSet::new();
    for Call { name, first, results } in calls {
        let name = name.trim_start_matches("aten::");
        if name.contains("stride") || name.contains("view_") || name == "_unsafe_view" {
            return false;
        }
        let memory = |value: &usize| memory_of.get(value).copied().unwrap_or(*value);
        if is_in_place(name)
            && (has_blocks || first.iter().any(|value| may_be_shared.contains(&memory(value))))
        {
            return false;
        }
        if let Some(memory) = first.first().map(memory).filter(|_| !NEW_MEMORY.contains(&name)) {
            memory_of.extend(results.iter().map(|&result| (result, memory)));
            may_be_shared.extend(MAY_COPY.contains(&name).then_some(memory));
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each call is a name and its first argument. Call `n` makes the value `n + 1`.
    fn may_change(calls: &[(&str, usize)]) -> bool {
        let call = |(at, &(name, first))| Call { name, first: vec![first], results: vec![at + 1] };
        may_change_layouts(&calls.iter().enumerate().map(call).collect::<Vec<_>>(), false)
    }

    #[test]
    fn a_write_to_memory_that_only_some_layouts_share_keeps_the_layouts() {
        assert!(may_change(&[
            ("conv2d", 0),
            ("relu_", 1),
            ("flatten", 2),
            ("__and__", 3),
            ("linear", 3),
            ("relu_", 5)
        ]));
        assert!(!may_change(&[("conv2d", 0), ("permute", 1), ("contiguous", 2), ("relu_", 3)]));
        assert!(!may_change(&[("conv2d", 0), ("flatten", 1), ("slice", 2), ("fill_", 3)]));
        assert!(!may_change(&[("conv2d", 0), ("flatten", 1), ("__iand__", 1)]));
        assert!(!may_change(&[("as_strided", 0)]));
    }
}
