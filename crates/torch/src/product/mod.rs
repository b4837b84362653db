//! Matrix products that skip the zeros of their left side.
//!
//! After a ReLU most activations are zero, and so are their gradients. libtorch multiplies those
//! like any other number, at close to the processor's peak, so the only way to be faster is to do
//! less. Where that does not pay, or the processor has no kernel here, libtorch does the product.
//! The choice depends only on the operands and the processor's type.

#[cfg(target_arch = "x86_64")]
mod avx2;

use tch::Tensor;

use epochflow_core::Result;

/// Returns `left · right`, plus `bias` in every row. Both are `f32` matrices, and autograd sees nothing.
pub fn product(left: &Tensor, right: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    #[cfg(target_arch = "x86_64")]
    if let Some(product) = avx2::try_product(left, right, bias)? {
        return Ok(product);
    }
    Ok(match bias {
        Some(bias) => bias.f_addmm(left, right)?,
        None => left.f_mm(right)?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use tch::Kind;

    use super::*;
    use epochflow_core::order::Key;

    fn matrix(rows: i64, columns: i64, density: f64, transposed: bool, seed: u64) -> Tensor {
        let mut rng = Key::new(seed).rng();
        let draw = |_| if rng.uniform() < density { rng.normal() as f32 } else { 0.0 };
        let values = Tensor::from_slice(&(0..rows * columns).map(draw).collect::<Vec<_>>());
        if transposed { values.view([columns, rows]).tr() } else { values.view([rows, columns]) }
    }

    proptest! {
        #![proptest_config(Config { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_product_is_that_of_double_precision(
            rows in prop_oneof![0..70_i64, 500..1100_i64],
            depth in prop_oneof![0..20_i64, 90..300_i64],
            columns in prop_oneof![0..70_i64, 120..300_i64],
            density in prop_oneof![Just(0.0), 0.0..0.2, Just(1.0)],
            flips: [bool; 3],
        ) {
            let left = matrix(rows, depth, density, flips[0], 1);
            let right = matrix(depth, columns, 1.0, flips[1], 2);
            let bias = flips[2].then(|| matrix(1, columns, 1.0, false, 3).view([columns]));
            let found = product(&left, &right, bias.as_ref()).unwrap().to_kind(Kind::Double);
            let exact = left.to_kind(Kind::Double).mm(&right.to_kind(Kind::Double));
            let exact = bias.map_or(exact.shallow_clone(), |bias| exact + bias);
            prop_assert_eq!(found.size(), exact.size());
            prop_assert!(found.allclose(&exact, 1e-5, 1e-4, false));
        }
    }

    #[test]
    fn a_value_that_is_not_a_number_is_no_zero() {
        let left = matrix(64, 200, 0.05, false, 1);
        let _ = left.get(5).get(199).fill_(f64::NAN);
        let bad = product(&left, &matrix(200, 128, 1.0, false, 2), None).unwrap().isnan();
        assert_eq!((bad.sum(Kind::Int64).int64_value(&[]), bad.get(5).all().int64_value(&[])), (128, 1));
    }
}
