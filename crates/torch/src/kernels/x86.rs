//! The vectors of AVX2 and of AVX-512.
//!
//! An intrinsic that takes no pointer is unsafe only where the processor lacks it, which [`Vector`] rules out.
#![expect(clippy::undocumented_unsafe_blocks, reason = "the reason above holds for all of them")]

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::vector::Vector;

#[derive(Clone, Copy)]
pub(super) struct F32x8(__m256);

#[derive(Clone, Copy)]
pub(super) struct F32x16(__m512);

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

operators!(F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

/// For each set of lanes, those lanes in rising order.
static LEFT_PACK: [[u32; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut at = 0;
    while at < 256 * 8 {
        let set = at / 8;
        let lane = at % 8;
        if set >> lane & 1 == 1 {
            table[set][(set & ((1 << lane) - 1)).count_ones() as usize] = lane as u32;
        }
        at += 1;
    }
    table
};

/// Returns the mask of the first `count` of 8 lanes.
#[inline(always)]
fn first_lanes(count: usize) -> __m256i {
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

impl Vector for F32x8 {
    const LANES: usize = 8;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        Self(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    fn load_or(values: &[f32], fill: f32) -> Self {
        // SAFETY: the mask leaves out the lanes that lie past the slice.
        unsafe {
            if values.len() >= Self::LANES {
                return Self::read(values.as_ptr());
            }
            let mask = first_lanes(values.len());
            let loaded = _mm256_maskload_ps(values.as_ptr(), mask);
            Self(_mm256_blendv_ps(Self::splat(fill).0, loaded, _mm256_castsi256_ps(mask)))
        }
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        // SAFETY: as for loading.
        unsafe {
            match values.len() {
                Self::LANES.. => self.write(values.as_mut_ptr()),
                len => _mm256_maskstore_ps(values.as_mut_ptr(), first_lanes(len), self.0),
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm256_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)) })
    }

    #[inline(always)]
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)) })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn highest(self) -> f32 {
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn compress(self, labels: Self) -> (Self, Self, usize) {
        unsafe {
            let set = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(self.0, Self::zero().0)) as u8;
            let lanes = bytemuck::cast(LEFT_PACK[usize::from(set)]);
            let values = _mm256_permutevar8x32_ps(self.0, lanes);
            (Self(values), Self(_mm256_permutevar8x32_ps(labels.0, lanes)), set.count_ones() as usize)
        }
    }

    /// Pairs the halves of rows `i` and `i + 4`, and then transposes each 4 × 4 by interleaving twice.
    #[inline(always)]
    unsafe fn transpose(from: [*const f32; 8], to: [*mut f32; 8]) {
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            for half in [0, 4] {
                let mut quarter = [Self::zero().0; 4];
                for at in 0..4 {
                    quarter[at] = _mm256_loadu2_m128(from[at + 4].add(half), from[at].add(half));
                }
                for _ in 0..2 {
                    let [a, b, c, d] = quarter;
                    quarter = [
                        _mm256_unpacklo_ps(a, c),
                        _mm256_unpackhi_ps(a, c),
                        _mm256_unpacklo_ps(b, d),
                        _mm256_unpackhi_ps(b, d),
                    ];
                }
                for at in 0..4 {
                    _mm256_storeu_ps(to[half + at], quarter[at]);
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch(address: *const f32) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

impl Vector for F32x16 {
    const LANES: usize = 16;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        Self(unsafe { _mm512_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    fn load_or(values: &[f32], fill: f32) -> Self {
        // SAFETY: the mask leaves out the lanes that lie past the slice.
        unsafe {
            match values.len() {
                Self::LANES.. => Self::read(values.as_ptr()),
                len => Self(_mm512_mask_loadu_ps(Self::splat(fill).0, (1 << len) - 1, values.as_ptr())),
            }
        }
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        // SAFETY: as for loading.
        unsafe {
            match values.len() {
                Self::LANES.. => self.write(values.as_mut_ptr()),
                len => _mm512_mask_storeu_ps(values.as_mut_ptr(), (1 << len) - 1, self.0),
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm512_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0), otherwise.0, then.0)
        })
    }

    #[inline(always)]
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0), otherwise.0, then.0)
        })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn highest(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(self.0) }
    }

    #[inline(always)]
    fn compress(self, labels: Self) -> (Self, Self, usize) {
        unsafe {
            let set = _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(self.0, Self::zero().0);
            let values = _mm512_maskz_compress_ps(set, self.0);
            (Self(values), Self(_mm512_maskz_compress_ps(set, labels.0)), set.count_ones() as usize)
        }
    }

    #[inline(always)]
    unsafe fn transpose(from: [*const f32; 8], to: [*mut f32; 8]) {
        unsafe { F32x8::transpose(from, to) }
    }

    #[inline(always)]
    fn prefetch(address: *const f32) {
        F32x8::prefetch(address);
    }
}
