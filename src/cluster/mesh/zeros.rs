//! Leaves the zeros out of a message, and sends a bit for each float in their place. It loses nothing.
//!
//! A ReLU's idle units make whole rows and columns of a gradient zero.

use crate::device::vectorised;

/// The floats that one word of the mask stands for.
pub(super) const GROUP: usize = u32::BITS as usize;

/// With fewer zeros than one in this many floats, the saving is not worth the passes.
const LEAST_SHARE: usize = 5;

pub(super) fn are_worth_leaving_out(slices: &[&[f32]]) -> bool {
    let count = |slice: &&[f32]| {
        vectorised(
            #[inline(always)]
            || slice.iter().fold(0_u32, |zeros, value| zeros.wrapping_add(u32::from(value.to_bits() == 0))),
        ) as usize
    };
    LEAST_SHARE * slices.iter().map(count).sum::<usize>() > slices.iter().map(|slice| slice.len()).sum()
}

/// Replaces the contents of `compact` by the mask, and then the floats that are not zero.
pub(super) fn leave_out(floats: &[f32], compact: &mut Vec<u32>) {
    compact.clear();
    compact.resize(floats.len().div_ceil(GROUP), 0);
    for (index, group) in floats.chunks(GROUP).enumerate() {
        let mut kept = [0; GROUP];
        let mut count = 0;
        let mut mask = 0;
        // A branch would be mispredicted for every few floats.
        for (at, bits) in group.iter().map(|value| value.to_bits()).enumerate() {
            kept[count % GROUP] = bits;
            count += usize::from(bits != 0);
            mask |= u32::from(bits != 0) << at;
        }
        compact[index] = mask;
        compact.extend_from_slice(&kept[..count]);
    }
}

/// Undoes [`leave_out`]. Returns `None` if `compact` is not that of so many floats.
pub(super) fn put_back(compact: &[u32], floats: &mut [f32]) -> Option<()> {
    let (masks, mut rest) = compact.split_at_checked(floats.len().div_ceil(GROUP))?;
    for (group, mut mask) in floats.chunks_mut(GROUP).zip(masks.iter().copied()) {
        let kept = rest.split_off(..mask.count_ones() as usize)?;
        if kept.len() == group.len() {
            group.copy_from_slice(bytemuck::cast_slice(kept));
            continue;
        }
        group.fill(0.0);
        for &bits in kept {
            *group.get_mut(mask.trailing_zeros() as usize)? = f32::from_bits(bits);
            mask &= mask - 1;
        }
    }
    rest.is_empty().then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_comes_back_and_only_zeros_are_saved() {
        let values = [0.0, -0.0, 1.5, 0.0, f32::NAN, f32::MIN_POSITIVE / 2.0, 0.0];
        for len in [0, 1, 31, 32, 33, 200] {
            for value in
                [&|at: usize| values[at * at % 11 % 7], &|_| 0.0, &|_| 2.0] as [&dyn Fn(usize) -> f32; 3]
            {
                let floats: Vec<_> = (0..len).map(value).collect();
                let mut compact = vec![7];
                leave_out(&floats, &mut compact);
                let kept = floats.iter().filter(|value| value.to_bits() != 0).count();
                assert_eq!(compact.len(), len.div_ceil(32) + kept);

                let mut back = vec![9.0; len];
                put_back(&compact, &mut back).unwrap();
                assert_eq!(bytemuck::cast_slice::<_, u32>(&back), bytemuck::cast_slice::<_, u32>(&floats));
                compact.push(1);
                assert!(put_back(&compact, &mut back).is_none());
            }
        }
    }
}
