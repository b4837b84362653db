//! The one order in which gradients are summed: a binary tree over the micro-batches' ranks.
//!
//! Float addition depends on order. A worker or a process may sum a whole aligned subtree before sending it,
//! because the receiver would have made exactly those additions.

use std::ops::Range;

use crate::device::{Floats, vectorised};
use crate::nn::{Rows, RowsRef};

/// The floats that are summed or gathered and then used, while they are in the nearest cache.
pub(super) const STRIP: usize = 1 << 11;

/// The gradient of one parameter over a subtree.
pub(super) enum Part {
    /// Never changed: autograd may give one tensor as the gradient of two parameters.
    Dense(Floats),
    Sum(Vec<f32>),
    Table(Rows),
}

/// Subtrees' gradients for one run of weights, sorted by first rank.
pub(super) type Addends<'a> = [(usize, &'a [f32])];

impl Part {
    pub(super) fn floats(&self) -> &[f32] {
        match self {
            Self::Dense(floats) => floats,
            Self::Sum(floats) => floats,
            Self::Table(rows) => &rows.values,
        }
    }

    /// Those with these ids. None unless it is a table's.
    pub(super) fn rows(&self, ids: Range<usize>) -> RowsRef<'_> {
        if let Self::Table(rows) = self { rows.within(ids) } else { RowsRef { ids: &[], values: &[] } }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Table(left), Self::Table(right)) => Self::Table(left.borrowed().plus(right.borrowed())),
            (Self::Sum(mut sum), other) | (other, Self::Sum(mut sum)) => {
                sum.iter_mut().zip(other.floats()).for_each(|(sum, other)| *sum += other);
                Self::Sum(sum)
            }
            (left, right) => Self::Sum(
                left.floats().iter().zip(right.floats()).map(|(left, right)| left + right).collect(),
            ),
        }
    }
}

/// A worker's gradients of one parameter, as the fewest whole subtrees, each with its ranks.
#[derive(Default)]
pub(super) struct Subtrees(Vec<(Range<usize>, Option<Part>)>);

impl Subtrees {
    pub(super) fn add(&mut self, rank: usize, mut sum: Option<Part>) {
        let mut ranks = rank..rank + 1;
        while let Some(at) = self
            .0
            .iter()
            .position(|(other, _)| other.len() == ranks.len() && other.start == ranks.start ^ ranks.len())
        {
            let (other, theirs) = self.0.swap_remove(at);
            sum = sum.into_iter().chain(theirs).reduce(Part::plus);
            ranks = ranks.start.min(other.start)..ranks.end.max(other.end);
        }
        self.0.push((ranks, sum));
    }

    pub(super) fn micro_batches(&self) -> usize {
        self.0.iter().map(|(ranks, _)| ranks.len()).sum()
    }

    /// Each by its first rank.
    pub(super) fn take(&mut self) -> impl Iterator<Item = (usize, Part)> {
        self.0.drain(..).filter_map(|(ranks, sum)| Some((ranks.start, sum?)))
    }
}

/// For each rank that `is_own`, the first rank of the largest subtree around it that has no other's.
pub(super) fn roots(is_own: &[bool]) -> Vec<usize> {
    fn visit(is_own: &[bool], first: usize, roots: &mut Vec<usize>) {
        if is_own.iter().all(|&own| own == is_own[0]) {
            return roots.extend(is_own.iter().map(|_| first));
        }
        let (left, right) = is_own.split_at(is_own.len().next_power_of_two() / 2);
        visit(left, first, roots);
        visit(right, first + left.len(), roots);
    }
    let mut roots = Vec::with_capacity(is_own.len());
    visit(is_own, 0, &mut roots);
    roots
}

fn add(sum: &mut [f32], left: &[f32], right: &[f32]) {
    vectorised(
        #[inline(always)]
        move || sum.iter_mut().zip(left).zip(right).for_each(|((sum, left), right)| *sum = left + right),
    );
}

/// The sum of some addends, made a strip at a time.
pub(super) struct StripSums<'a> {
    addends: &'a Addends<'a>,
    rest: Range<usize>,
    scratch: Vec<f32>,
}

impl<'a> StripSums<'a> {
    pub(super) fn of(addends: &'a Addends<'a>) -> Self {
        let len = addends.first().map_or(0, |(_, run)| run.len());
        Self { addends, rest: 0..len, scratch: scratch(addends) }
    }

    pub(super) fn next_strip(&mut self) -> Option<&[f32]> {
        let strip = self.rest.start..self.rest.end.min(self.rest.start + STRIP);
        self.rest.start = strip.end;
        (!strip.is_empty()).then(|| sum(self.addends, strip, &mut self.scratch))
    }
}

/// What [`sum`] needs for a strip.
fn scratch(addends: &Addends) -> Vec<f32> {
    let [(first, run), .., (last, _)] = addends else { return Vec::new() };
    let depth = (addends.len() - 1).min((first ^ last).ilog2() as usize + 1);
    vec![0.0; 2 * depth * STRIP.min(run.len())]
}

type Halves<'a, T> = (&'a [(usize, T)], &'a [(usize, T)]);

/// The root parts the ranks at the highest bit in which they differ. `None` if there is only one.
fn halves<T>(subtrees: &[(usize, T)]) -> Option<Halves<'_, T>> {
    let [(first, _), .., (last, _)] = subtrees else { return None };
    let bit = 1 << (first ^ last).ilog2();
    Some(subtrees.split_at(subtrees.partition_point(|(rank, _)| rank & bit == 0)))
}

/// Like [`sum`], for a table. It may leave the result in `scratch`.
pub(super) fn sum_rows<'a>(subtrees: &[(usize, RowsRef<'a>)], scratch: &'a mut Rows) -> RowsRef<'a> {
    let Some((left, right)) = halves(subtrees) else { return subtrees[0].1 };
    *scratch = sum_rows(left, &mut Rows::default()).plus(sum_rows(right, &mut Rows::default()));
    scratch.borrowed()
}

/// The sum over `range` of subtrees, which come sorted by first rank.
fn sum<'a>(subtrees: &Addends<'a>, range: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
    let Some((left, right)) = halves(subtrees) else { return &subtrees[0].1[range] };
    let (total, scratch) = scratch.split_at_mut(range.len());
    let (kept, scratch) = scratch.split_at_mut(range.len());
    let left = match left {
        [(_, only)] => &only[range.clone()],
        _ => {
            kept.copy_from_slice(sum(left, range.clone(), scratch));
            kept
        }
    };
    add(total, left, sum(right, range, scratch));
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Values whose sum shows the order of the additions.
    fn value(rank: usize) -> f32 {
        [1e8, 1.0, -1e8, 3.3, 7e-3][rank % 5] * (1.0 + rank as f32 / 7.0)
    }

    fn by_definition(ranks: Range<usize>, count: usize) -> Option<f32> {
        if ranks.len() == 1 {
            return (ranks.start < count).then(|| value(ranks.start));
        }
        let middle = ranks.start + ranks.len() / 2;
        let halves = [ranks.start..middle, middle..ranks.end].map(|half| by_definition(half, count));
        halves.into_iter().flatten().reduce(|left, right| left + right)
    }

    #[test]
    fn any_deal_of_the_micro_batches_gives_the_same_bits() {
        for (count, workers, local) in (1..20).flat_map(|count| {
            (1..10).flat_map(move |workers| (1..4).map(move |local| (count, workers, local)))
        }) {
            let mut all: Vec<_> = (0..workers).map(|_| Subtrees::default()).collect();
            for rank in (0..count).rev() {
                all[rank * workers / count].add(rank, Some(Part::Sum(vec![value(rank)])));
            }
            let mut sent = Vec::new();
            for (process, own) in all.chunks_mut(local).enumerate() {
                let roots = roots(
                    &(0..count).map(|rank| rank * workers / count / local == process).collect::<Vec<_>>(),
                );
                let mut parts: Vec<_> = own
                    .iter_mut()
                    .flat_map(Subtrees::take)
                    .map(|(first, part)| (first, part.floats()[0]))
                    .collect();
                parts.sort_by_key(|(first, _)| *first);
                sent.extend(
                    parts
                        .chunk_by(|left, right| roots[left.0] == roots[right.0])
                        .map(|parts| (parts[0].0, total(parts))),
                );
            }
            assert_eq!(Some(total(&sent)), by_definition(0..32, count));
        }
    }

    fn total(parts: &[(usize, f32)]) -> f32 {
        let addends: Vec<_> =
            parts.iter().map(|(first, value)| (*first, std::slice::from_ref(value))).collect();
        StripSums::of(&addends).next_strip().unwrap()[0]
    }

    #[test]
    fn the_strips_make_up_the_whole_sum() {
        for len in [0, 1, STRIP, 2 * STRIP + 3] {
            let run: Vec<_> = (0..len).map(|at| at as f32).collect();
            let addends = [0, 1, 2].map(|rank| (rank, &run[..]));
            let (mut sums, mut whole) = (StripSums::of(&addends), Vec::<f32>::new());
            while let Some(strip) = sums.next_strip() {
                whole.extend(strip);
            }
            assert!(whole.into_iter().eq(run.iter().map(|value| 3.0 * value)), "{len}");
        }
    }

    #[test]
    fn a_process_sends_as_few_subtrees_as_the_tree_allows() {
        let roots = |own: Range<usize>, count| {
            roots(&(0..count).map(|rank| own.contains(&rank)).collect::<Vec<_>>())[own].to_vec()
        };
        assert_eq!(
            [roots(4..8, 16), roots(3..6, 9), roots(4..7, 7)],
            [vec![4; 4], vec![3, 4, 4], vec![4; 3]]
        );
    }
}
