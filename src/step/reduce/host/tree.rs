//! The one order in which gradients are summed: a binary tree over the micro-batches' indices.
//!
//! Float addition depends on order. A worker or a process may sum a whole aligned subtree before sending it,
//! because the receiver would have made exactly those additions.

use std::ops::Range;

use super::bf16;
use crate::device::{Floats, ProductSum, vectorised};
use crate::nn::{Rows, RowsRef};
use crate::{Result, WireFormat};

/// This many floats are summed or gathered and then used, while they are in the nearest cache.
pub(super) const TILE: usize = 1 << 11;

/// The gradient of one parameter over a subtree.
pub(super) enum PartialSum {
    /// This tensor is never changed, since autograd may give one tensor as the gradient of two parameters.
    Dense(Floats),
    Sum(Vec<f32>),
    Table(Rows),
}

/// Subtrees' gradients for one slice of weights, sorted by first micro-batch.
pub(super) type Addends<'a> = [(usize, Addend<'a>)];

#[derive(Clone, Copy)]
pub(super) enum Addend<'a> {
    Exact(&'a [f32]),
    /// This process's own, which count as they would after travelling in bfloat16.
    ToRound(&'a [f32]),
    Bf16(&'a [u16]),
}

impl<'a> Addend<'a> {
    pub(super) fn own(values: &'a [f32], wire: WireFormat) -> Self {
        if wire == WireFormat::Bf16 { Self::ToRound(values) } else { Self::Exact(values) }
    }

    fn len(self) -> usize {
        match self {
            Self::Exact(values) | Self::ToRound(values) => values.len(),
            Self::Bf16(values) => values.len(),
        }
    }

    fn is_exact(self) -> bool {
        matches!(self, Self::Exact(_))
    }

    /// Returns the values in `range`, which it may leave in `scratch`.
    fn tile(self, range: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
        let len = range.len();
        match self {
            Self::Exact(values) => return &values[range],
            Self::ToRound(values) => bf16::round_into(scratch, &values[range]),
            Self::Bf16(values) => bf16::widen_into(scratch, &values[range]),
        }
        &scratch[..len]
    }
}

impl PartialSum {
    pub(super) fn floats(&self) -> &[f32] {
        match self {
            Self::Dense(floats) => floats,
            Self::Sum(floats) => floats,
            Self::Table(rows) => &rows.values,
        }
    }

    /// Returns the rows with these ids. Only a table's gradient has any.
    pub(super) fn rows(&self, ids: Range<usize>) -> RowsRef<'_> {
        if let Self::Table(rows) = self { rows.within(ids) } else { RowsRef { ids: &[], values: &[] } }
    }

    fn plus(self, other: Self, wire: WireFormat) -> Self {
        match (self, other) {
            (Self::Table(left), Self::Table(right)) => {
                Self::Table(for_wire(left.borrowed().plus(right.borrowed()), wire))
            }
            (left, right) if wire == WireFormat::Bf16 => {
                let pairs = left.floats().iter().zip(right.floats());
                Self::Sum(pairs.map(|(&left, &right)| bf16::rounded(left) + bf16::rounded(right)).collect())
            }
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

/// Rounds a table's gradient, if it travels so.
pub(super) fn for_wire(mut rows: Rows, wire: WireFormat) -> Rows {
    if wire == WireFormat::Bf16 {
        bf16::round(&mut rows.values);
    }
    rows
}

/// A subtree that its worker may still add to.
pub(super) enum OpenSum {
    Computed(PartialSum),
    Products(ProductSum),
}

impl OpenSum {
    fn computed(self) -> Result<PartialSum> {
        match self {
            Self::Computed(sum) => Ok(sum),
            Self::Products(products) => Floats::new(products.compute()?).map(PartialSum::Dense),
        }
    }

    fn plus(self, other: Self, wire: WireFormat) -> Result<Self> {
        match (self, other) {
            (Self::Products(left), Self::Products(right)) if wire == WireFormat::F32 => {
                match left.plus(right) {
                    sum if sum.is_large() => Self::Products(sum).computed().map(Self::Computed),
                    sum => Ok(Self::Products(sum)),
                }
            }
            (left, right) => Ok(Self::Computed(left.computed()?.plus(right.computed()?, wire))),
        }
    }
}

/// A worker's gradients of one parameter, as the fewest whole subtrees, each with its micro-batches.
#[derive(Default)]
pub(super) struct Subtrees(Vec<(Range<usize>, Option<OpenSum>)>);

impl Subtrees {
    pub(super) fn add(&mut self, index: usize, mut sum: Option<OpenSum>, wire: WireFormat) -> Result<()> {
        let mut indices = index..index + 1;
        while let Some(at) = self.0.iter().position(|(other, _)| {
            other.len() == indices.len() && other.start == indices.start ^ indices.len()
        }) {
            let (other, theirs) = self.0.swap_remove(at);
            sum = match (theirs, sum) {
                (Some(theirs), Some(own)) => Some(theirs.plus(own, wire)?),
                (theirs, own) => theirs.or(own),
            };
            indices = indices.start.min(other.start)..indices.end.max(other.end);
        }
        self.0.push((indices, sum));
        Ok(())
    }

    pub(super) fn micro_batches(&self) -> usize {
        self.0.iter().map(|(indices, _)| indices.len()).sum()
    }

    /// Takes out the subtrees, each with its first micro-batch.
    pub(super) fn take(&mut self) -> Result<Vec<(usize, PartialSum)>> {
        let sums = self.0.drain(..).filter_map(|(indices, sum)| Some((indices.start, sum?)));
        sums.map(|(first, sum)| Ok((first, sum.computed()?))).collect()
    }
}

/// Returns for each micro-batch that `is_own` the first one of the largest subtree around it that has no other process's.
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

/// The sum of some addends, made a tile at a time.
pub(super) struct TileSums<'a> {
    addends: &'a Addends<'a>,
    rest: Range<usize>,
    scratch: Vec<f32>,
}

impl<'a> TileSums<'a> {
    pub(super) fn of(addends: &'a Addends<'a>) -> Self {
        let len = addends.first().map_or(0, |(_, slice)| slice.len());
        Self { addends, rest: 0..len, scratch: scratch(addends) }
    }

    pub(super) fn next_tile(&mut self) -> Option<&[f32]> {
        let tile = self.rest.start..self.rest.end.min(self.rest.start + TILE);
        self.rest.start = tile.end;
        (!tile.is_empty()).then(|| sum(self.addends, tile, &mut self.scratch))
    }

    pub(super) fn for_each(mut self, mut take: impl FnMut(&[f32])) {
        while let Some(tile) = self.next_tile() {
            take(tile);
        }
    }
}

/// Returns the sum of some addends in one piece.
pub(super) fn sum_whole(addends: &Addends) -> Vec<f32> {
    let sums = TileSums::of(addends);
    let mut whole = Vec::with_capacity(sums.rest.len());
    sums.for_each(|tile| whole.extend_from_slice(tile));
    whole
}

/// Allocates what [`sum`] needs for a tile.
fn scratch(addends: &Addends) -> Vec<f32> {
    let (Some((first, addend)), Some((last, _))) = (addends.first(), addends.last()) else {
        return Vec::new();
    };
    let depth = (first ^ last).checked_ilog2().map_or(0, |bit| (addends.len() - 1).min(bit as usize + 1));
    vec![0.0; (2 * depth + usize::from(!addend.is_exact())) * TILE.min(addend.len())]
}

type Halves<'a, T> = (&'a [(usize, T)], &'a [(usize, T)]);

/// Splits the subtrees at the highest bit in which their indices differ. Returns `None` if there is only one.
fn halves<T>(subtrees: &[(usize, T)]) -> Option<Halves<'_, T>> {
    let [(first, _), .., (last, _)] = subtrees else { return None };
    let bit = 1 << (first ^ last).ilog2();
    Some(subtrees.split_at(subtrees.partition_point(|(index, _)| index & bit == 0)))
}

/// Like [`sum`], for a table. It may leave the result in `scratch`.
pub(super) fn sum_rows<'a>(
    subtrees: &[(usize, RowsRef<'a>)],
    wire: WireFormat,
    scratch: &'a mut Rows,
) -> RowsRef<'a> {
    let Some((left, right)) = halves(subtrees) else { return subtrees[0].1 };
    *scratch = for_wire(
        sum_rows(left, wire, &mut Rows::default()).plus(sum_rows(right, wire, &mut Rows::default())),
        wire,
    );
    scratch.borrowed()
}

/// Returns the sum over `range` of subtrees, which come sorted by first micro-batch.
fn sum<'a>(subtrees: &Addends<'a>, range: Range<usize>, scratch: &'a mut [f32]) -> &'a [f32] {
    let Some((left, right)) = halves(subtrees) else { return subtrees[0].1.tile(range, scratch) };
    let (total, scratch) = scratch.split_at_mut(range.len());
    let (kept, scratch) = scratch.split_at_mut(range.len());
    let left = match left {
        [(_, only)] => only.tile(range.clone(), kept),
        _ => {
            kept.copy_from_slice(sum(left, range.clone(), scratch));
            kept
        }
    };
    add(total, left, sum(right, range, scratch));
    if !subtrees[0].1.is_exact() {
        bf16::round(total);
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Values whose sum shows the order of the additions.
    fn value(index: usize) -> f32 {
        [1e8, 1.0, -1e8, 3.3, 7e-3][index % 5] * (1.0 + index as f32 / 7.0)
    }

    fn by_definition(indices: Range<usize>, count: usize, wire: WireFormat) -> Option<f32> {
        let round =
            |value| if wire == WireFormat::Bf16 { half::bf16::from_f32(value).to_f32() } else { value };
        if indices.len() == 1 {
            return (indices.start < count).then(|| round(value(indices.start)));
        }
        let middle = indices.start + indices.len() / 2;
        let halves =
            [indices.start..middle, middle..indices.end].map(|half| by_definition(half, count, wire));
        halves.into_iter().flatten().reduce(|left, right| round(left + right))
    }

    #[test]
    fn any_assignment_of_the_micro_batches_gives_the_same_bits() {
        check_every_assignment(WireFormat::F32);
        check_every_assignment(WireFormat::Bf16);
    }

    fn check_every_assignment(wire: WireFormat) {
        for (count, workers, local) in (1..20).flat_map(|count| {
            (1..10).flat_map(move |workers| (1..4).map(move |local| (count, workers, local)))
        }) {
            let mut all: Vec<_> = (0..workers).map(|_| Subtrees::default()).collect();
            for index in (0..count).rev() {
                all[index * workers / count]
                    .add(index, Some(OpenSum::Computed(PartialSum::Sum(vec![value(index)]))), wire)
                    .unwrap();
            }
            let mut sent = Vec::new();
            for (process, own) in all.chunks_mut(local).enumerate() {
                let roots = roots(
                    &(0..count).map(|index| index * workers / count / local == process).collect::<Vec<_>>(),
                );
                let mut parts: Vec<_> = own
                    .iter_mut()
                    .flat_map(|subtrees| subtrees.take().unwrap())
                    .map(|(first, part)| (first, part.floats()[0]))
                    .collect();
                parts.sort_by_key(|(first, _)| *first);
                sent.extend(
                    parts
                        .chunk_by(|left, right| roots[left.0] == roots[right.0])
                        .map(|parts| (parts[0].0, total(parts, wire))),
                );
            }
            assert_eq!(Some(total(&sent, wire)), by_definition(0..32, count, wire));
        }
    }

    fn total(parts: &[(usize, f32)], wire: WireFormat) -> f32 {
        let addends: Vec<_> = parts
            .iter()
            .map(|(first, value)| (*first, Addend::own(std::slice::from_ref(value), wire)))
            .collect();
        TileSums::of(&addends).next_tile().unwrap()[0]
    }

    #[test]
    fn the_tiles_make_up_the_whole_sum() {
        for len in [0, 1, TILE, 2 * TILE + 3] {
            let slice: Vec<_> = (0..len).map(|at| at as f32).collect();
            let addends = [0, 1, 2].map(|index| (index, Addend::Exact(&slice)));
            assert!(sum_whole(&addends).into_iter().eq(slice.iter().map(|value| 3.0 * value)), "{len}");
        }
    }

    #[test]
    fn a_process_sends_as_few_subtrees_as_the_tree_allows() {
        let roots = |own: Range<usize>, count| {
            roots(&(0..count).map(|index| own.contains(&index)).collect::<Vec<_>>())[own].to_vec()
        };
        assert_eq!(
            [roots(4..8, 16), roots(3..6, 9), roots(4..7, 7)],
            [vec![4; 4], vec![3, 4, 4], vec![4; 3]]
        );
    }
}
