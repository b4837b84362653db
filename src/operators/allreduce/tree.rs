//! The one order in which gradients are summed: a binary tree over the micro-batches' ranks.
//!
//! Float addition depends on order. A worker may sum a whole aligned subtree before sending it,
//! because the receiver would have made exactly those additions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::device::{Floats, fill_floats, vectorised};
use crate::nn::{Part, Rows, RowsRef};

/// For each parameter; `None` if no micro-batch used it.
pub(crate) type PerParameter = Vec<Option<Arc<Part>>>;

/// A worker's gradients, as the fewest whole subtrees: by first rank, with the count of ranks.
#[derive(Default)]
pub(crate) struct Subtrees(pub(super) BTreeMap<usize, (usize, PerParameter)>);

impl Subtrees {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.values().all(|(_, sums)| sums.iter().all(Option::is_none))
    }

    pub(crate) fn add(&mut self, rank: usize, gradients: Vec<Option<Part>>) -> Result<()> {
        let mut sum: PerParameter = gradients.into_iter().map(|one| one.map(Arc::new)).collect();
        let (mut first, mut ranks) = (rank, 1);
        while self.0.get(&(first ^ ranks)).is_some_and(|(theirs, _)| *theirs == ranks) {
            let (_, sibling) = self.0.remove(&(first ^ ranks)).expect("it was just there");
            sum = sum.into_iter().zip(sibling).map(add_pair).collect::<Result<_>>()?;
            (first, ranks) = (first & !ranks, ranks * 2);
        }
        self.0.insert(first, (ranks, sum));
        Ok(())
    }
}

/// Not in place: autograd may return one tensor as the gradient of two parameters.
fn add_pair(pair: (Option<Arc<Part>>, Option<Arc<Part>>)) -> Result<Option<Arc<Part>>> {
    let (Some(left), Some(right)) = &pair else { return Ok(pair.0.or(pair.1)) };
    let (left, right) = match (&**left, &**right) {
        (Part::Dense(left), Part::Dense(right)) => (left, right),
        (Part::Table(left), Part::Table(right)) => {
            return Ok(Some(Arc::new(Part::Table(left.borrowed().plus(right.borrowed())))));
        }
        _ => unreachable!("a parameter is a table in every replica or in none"),
    };
    let sum = fill_floats(&[left.len() as i64], |sum| {
        add(sum, left, right);
        Ok(())
    });
    Ok(Some(Arc::new(Part::Dense(Floats::new(sum?)?))))
}

fn add(sum: &mut [f32], left: &[f32], right: &[f32]) {
    vectorised(
        #[inline(always)]
        move || sum.iter_mut().zip(left).zip(right).for_each(|((sum, left), right)| *sum = left + right),
    );
}

/// The floats that [`sum`] needs for each element that it sums, given the highest first rank.
pub(super) fn scratch_per_element(highest: usize) -> usize {
    2 * (usize::BITS - highest.leading_zeros()) as usize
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
pub(super) fn sum<'a>(
    subtrees: &[(usize, &'a [f32])],
    range: Range<usize>,
    scratch: &'a mut [f32],
) -> &'a [f32] {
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
        for (count, workers) in (1..20).flat_map(|count| (1..7).map(move |workers| (count, workers))) {
            let mut all: Vec<_> = (0..workers).map(|_| Subtrees::default()).collect();
            for rank in (0..count).rev() {
                let gradient = Floats::new(tch::Tensor::from_slice(&[value(rank)])).unwrap();
                all[rank * workers / count].add(rank, vec![Some(Part::Dense(gradient))]).unwrap();
            }
            let sent = all.iter().flat_map(|own| &own.0);
            let sent: Vec<_> =
                sent.map(|(&first, (_, sum))| (first, sum[0].as_ref().unwrap().floats())).collect();
            let mut scratch = vec![0.0; scratch_per_element(count - 1)];
            assert_eq!(Some(sum(&sent, 0..1, &mut scratch)[0]), by_definition(0..32, count));
        }
    }
}
