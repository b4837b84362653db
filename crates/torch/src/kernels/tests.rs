//! Each kernel against libtorch's operators in double precision, with each set of instructions that the processor has.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tch::{Device, Kind, Tensor};

use super::*;
use crate::memory::bytes_of;
use epochflow_core::Result;
use epochflow_core::order::{Key, Rng};

pub(super) fn sparse(shape: &[i64], density: f64, seed: u64) -> Tensor {
    let mut rng = Key::new(seed).rng();
    let draw = |_| if rng.uniform() < density { rng.normal() as f32 } else { 0.0 };
    Tensor::from_slice(&(0..shape.iter().product()).map(draw).collect::<Vec<_>>()).view(shape)
}

pub(super) fn normal(shape: &[i64], seed: u64) -> Tensor {
    sparse(shape, 1.0, seed)
}

fn channels_last(images: Tensor) -> Tensor {
    images.permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2])
}

fn classes(rows: i64, count: i64) -> Tensor {
    let mut rng = Key::new(9).rng();
    Tensor::from_slice(&(0..rows).map(|_| rng.below(count as u64) as i64).collect::<Vec<_>>())
}

/// Tests share the process, and a thread keeps its own count only after it has asked for it once.
fn use_threads(threads: i32) {
    tch::get_num_threads();
    tch::set_num_threads(threads);
}

/// Returns the output, each input's gradient, and with `order` 2 also the gradients of those gradients' squares.
fn derivatives(
    inputs: &[Tensor],
    kind: Kind,
    order: usize,
    operator: &dyn Fn(&[Tensor]) -> Result<Tensor>,
) -> Vec<Tensor> {
    let inputs: Vec<_> =
        inputs.iter().map(|input| input.to_kind(kind).detach().set_requires_grad(true)).collect();
    let output = operator(&inputs).unwrap();
    let mut loss = (&output * sparse(&output.size(), 0.4, 99).to_kind(kind)).sum(None);
    let mut found = vec![output];
    if order == 2 {
        loss += found[0].square().sum(None);
        let gradients = Tensor::run_backward(&[&loss], &inputs, true, true);
        loss = gradients.iter().map(|gradient| gradient.square().sum(None)).sum();
        found.extend(gradients);
    }
    found.extend(Tensor::run_backward(&[loss], &inputs, false, false));
    found
}

fn check_to_order(inputs: &[Tensor], order: usize, operator: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let exact = derivatives(inputs, Kind::Double, order, &operator);
    for (capability, threads) in [(Capability::Avx2, 1), (Capability::Avx512, 1), (Capability::Avx512, 2)] {
        use_threads(threads);
        let found = with_capability(capability, || {
            assert!(has_kernels([]), "these tests need AVX2");
            derivatives(inputs, Kind::Float, order, &operator)
        });
        for (at, (found, exact)) in found.iter().zip(&exact).enumerate() {
            assert_eq!(found.size(), exact.size());
            let error = (found - exact).abs().max().double_value(&[]);
            let scale = exact.abs().max().double_value(&[]).max(1.0);
            assert!(
                error <= 2e-5 * scale,
                "result {at} with {capability:?} on {threads} threads is off by {error} in {scale}"
            );
        }
    }
}

pub(super) fn check(inputs: &[Tensor], operator: impl Fn(&[Tensor]) -> Result<Tensor>) {
    check_to_order(inputs, 1, operator);
}

fn activations() -> impl Strategy<Value = Option<Activation>> {
    prop::sample::select(&[None, Some(Activation::Relu), Some(Activation::Gelu)][..])
}

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn linear_layers(
        rows in prop_oneof![1..70_i64, 500..600_i64],
        inputs in prop_oneof![1..20_i64, 90..600_i64],
        outputs in prop_oneof![1..70_i64, 120..700_i64],
        density in prop_oneof![Just(0.0), 0.0..0.2, Just(1.0)],
        [is_transposed, has_bias] in any::<[bool; 2]>(),
        activation in activations(),
    ) {
        // With quarters and a bias of eighths, no rounding decides which side of a ReLU a sum is on.
        let quarters = |tensor: Tensor| (tensor * 4.0).round() / 4.0;
        let weight = quarters(if is_transposed { normal(&[inputs, outputs], 2).tr() } else { normal(&[outputs, inputs], 2) });
        let mut tensors = vec![quarters(sparse(&[1, rows, inputs], density, 1)) / 8.0, weight];
        tensors.extend(has_bias.then(|| quarters(normal(&[outputs], 3))));
        check(&tensors, |all| linear(&all[0], &all[1], all.get(2), activation));
    }

    #[test]
    fn layer_norms(rows in 1..300_i64, width in 3..150_i64, has_bias: bool) {
        let mut tensors = vec![normal(&[rows, width], 1) + 5.0, normal(&[width], 2)];
        tensors.extend(has_bias.then(|| normal(&[width], 3)));
        check(&tensors, |all| layer_norm(&all[0], &all[1], all.get(2), 1e-2));
    }

    #[test]
    fn cross_entropies(rows in 1..100_i64, count in 1..100_i64, has_bias: bool) {
        let classes = classes(rows, count);
        check(&[normal(&[rows, count], 1) * 30.0], |all| cross_entropy_sum(&all[0], &classes));
        let mut tensors = vec![normal(&[rows, 21], 1), normal(&[count, 21], 2)];
        tensors.extend(has_bias.then(|| normal(&[count], 3)));
        check(&tensors, |all| linear_cross_entropy_sum(&all[0], &all[1], all.get(2), &classes));
    }

    #[test]
    fn attentions(
        [rows, key_heads, group] in prop::array::uniform3(1..4_i64),
        [queries, keys] in prop::array::uniform2(1..110_i64),
        [width, value_width] in prop::array::uniform2(1..72_i64),
        [is_causal, drops] in any::<[bool; 2]>(),
        mask in 0..4,
    ) {
        let heads = key_heads * group;
        let places = |length| Tensor::arange(length, (Kind::Int64, Device::Cpu));
        let visible = || match mask {
            0 => None,
            1 => Some(places(keys).lt_tensor(&(places(rows) * 20).view([-1, 1, 1, 1]))),
            2 => Some((places(keys) / 37).floor().eq_tensor(&(places(queries) / 37).floor().view([1, 1, -1, 1])).expand([rows, 1, -1, -1], false)),
            _ => Some(normal(&[rows, heads, queries, keys], 4).gt(0.5)),
        };
        let tensors = [
            normal(&[rows, queries, heads, width], 1).transpose(1, 2),
            normal(&[rows, key_heads, width, keys], 2).transpose(2, 3),
            normal(&[rows, key_heads, keys, value_width], 3),
        ];
        check(&tensors, |all| {
            let dropout = drops.then(|| (0.3, (0..rows as u64).map(Key::new).collect()));
            attention([&all[0], &all[1], &all[2]], AttentionOptions { visible: visible(), is_causal, scale: None, dropout })
        });
    }

    #[test]
    fn convolutions(
        rows in 1..5_i64,
        [inputs, outputs] in prop::array::uniform2(prop_oneof![1..10_i64, 10..90_i64]),
        kernel in prop::array::uniform2(1..5_i64),
        spare in prop::array::uniform2(0..14_i64),
        stride in prop::array::uniform2(1..4_i64),
        padding in prop::array::uniform2(0..4_i64),
        dilation in prop::array::uniform2(1..3_i64),
        has_bias: bool,
    ) {
        let [height, width] = [0, 1].map(|at| (dilation[at] * (kernel[at] - 1) + 1 - 2 * padding[at]).max(1) + spare[at]);
        let mut tensors = vec![normal(&[rows, inputs, height, width], 1), normal(&[outputs, inputs, kernel[0], kernel[1]], 2)];
        tensors.extend(has_bias.then(|| normal(&[outputs], 3)));
        check(&tensors, |all| conv2d(&all[0], &all[1], all.get(2), Window { stride, padding, dilation }, 1));
    }

    #[test]
    fn max_pools(channels in 4..50_i64, kernel in prop::array::uniform2(1..5_i64), stride in prop::array::uniform2(1..4_i64), pads: bool) {
        let window = Window { stride, padding: kernel.map(|size| size / 2 * i64::from(pads)), dilation: [1, 1] };
        check(&[channels_last(normal(&[3, channels, 9, 7], 1).relu())], |all| max_pool2d(&all[0], kernel, window));
    }
}

#[test]
fn gelu_is_close_everywhere_and_an_output_layer_takes_several_chunks() {
    let line = Tensor::linspace(-20.0, 20.0, 40_001, (Kind::Float, Device::Cpu));
    let line = line.unsqueeze(1);
    let gelu = |line: &Tensor| {
        linear(line, &line.new_ones([1, 1], (line.kind(), Device::Cpu)), None, Some(Activation::Gelu))
    };
    let error = gelu(&line).unwrap() - line.to_kind(Kind::Double).gelu("none");
    assert!(error.abs().max().double_value(&[]) < 1e-6);
    check(&[line], |all| gelu(&all[0]));
    let classes = classes(600, 5000);
    let tensors = [normal(&[600, 8], 1), normal(&[5000, 8], 2), normal(&[5000], 3)];
    check(&tensors, |all| linear_cross_entropy_sum(&all[0], &all[1], all.get(2), &classes));
}

#[test]
fn a_dense_product_takes_several_blocks_on_every_side() {
    for [rows, inputs, outputs] in [[1300, 700, 100], [130, 1100, 1300], [9, 2500, 700]] {
        let tensors =
            [normal(&[rows, inputs], 1), normal(&[outputs, inputs], 2) / 50.0, normal(&[outputs], 3)];
        check(&tensors, |all| Ok(linear(&all[0], &all[1], Some(&all[2]), None)?.cumsum(1, None)));
    }
}

#[test]
fn every_kernel_has_a_second_derivative() {
    let [input, weight, bias] =
        [&[5, 9][..], &[9, 9], &[9]].map(|shape| normal(shape, shape.len() as u64 + shape[0] as u64));
    let rngs: Arc<[Rng]> = (0..5).map(|row| Rng::keyed(&[row])).collect();
    check_to_order(&[input, weight, bias], 2, |all| {
        let hidden = linear(&all[0], &all[1], Some(&all[2]), Some(Activation::Gelu))?;
        let hidden = dropout(&layer_norm(&hidden, &all[2], None, 1e-5)?, 0.25, rngs.clone())?;
        Ok(cross_entropy_sum(&hidden, &classes(5, 9))?
            + linear_cross_entropy_sum(&hidden, &all[1], None, &classes(5, 9))?)
    });
    let window = Window { stride: [1, 1], padding: [1, 1], dilation: [1, 1] };
    check_to_order(&[normal(&[2, 3, 5, 5], 1), normal(&[8, 3, 3, 3], 2)], 2, |all| {
        max_pool2d(&conv2d(&all[0], &all[1], None, window, 1)?, [2, 2], window)
    });
    check_to_order(&[normal(&[2, 2, 5, 4], 1)], 2, |all| {
        let dropout = Some((0.2, [Key::new(1), Key::new(2)].into()));
        attention([&all[0]; 3], AttentionOptions { visible: None, is_causal: true, scale: None, dropout })
    });
}

#[test]
fn a_value_that_is_not_a_number_reaches_the_results_that_depend_on_it() {
    use_threads(1);
    let spoiled = |tensor: Tensor| {
        let _ = tensor.view([-1]).get(5).fill_(f64::NAN);
        tensor
    };
    let images = channels_last(spoiled(normal(&[1, 16, 4, 4], 1)));
    let heads = spoiled(normal(&[1, 1, 20, 8], 1));
    let clean = normal(&[1, 1, 20, 8], 2);
    let rows = spoiled(sparse(&[64, 200], 0.05, 1));
    let window = Window { stride: [2, 2], padding: [0, 0], dilation: [1, 1] };
    let options = || AttentionOptions { visible: None, is_causal: false, scale: None, dropout: None };
    let all = || {
        [
            linear(&rows, &normal(&[128, 200], 2), None, Some(Activation::Relu)),
            linear(&rows, &normal(&[1, 200], 2), None, Some(Activation::Gelu)),
            layer_norm(&rows, &normal(&[200], 2), None, 1e-5),
            cross_entropy_sum(&rows, &classes(64, 200)),
            attention([&heads, &clean, &clean], options()),
            attention([&clean, &heads, &clean], options()),
            max_pool2d(&images, [2, 2], window),
        ]
        .map(|result| result.unwrap().isnan().sum(None).int64_value(&[]))
    };
    assert_eq!(all(), [128, 1, 200, 1, 8, 160, 1]);

    // As in libtorch, a ReLU passes the gradient where its output is not a number.
    let bias = Tensor::from_slice(&[f32::NAN, -99.0]).set_requires_grad(true);
    let output =
        linear(&normal(&[3, 4], 1), &normal(&[2, 4], 2), Some(&bias), Some(Activation::Relu)).unwrap();
    assert_eq!(
        Tensor::run_backward(&[output.sum(None)], &[bias], false, false)[0],
        Tensor::from_slice(&[3_f32, 0.0])
    );
}

#[test]
fn a_deferred_sum_has_the_bits_of_its_products_added_in_the_same_order() {
    use_threads(1);
    let cases = [(3, [1.0; 4]), (64, [0.2; 4]), (130, [1.0; 4]), (100, [0.1, 1.0, 1.0, 0.1])];
    for ((rows, densities), capability) in
        cases.into_iter().flat_map(|case| [(case, Capability::Avx2), (case, Capability::Avx512)])
    {
        let weight = normal(&[700, 500], 0).set_requires_grad(true);
        let factors =
            |seed| (sparse(&[rows, 700], densities[seed as usize], seed), normal(&[rows, 500], seed + 10));
        let deferred = |seed| {
            let (gradient, input) = factors(seed);
            let deferred = DeferredGradients::new(&[&weight]);
            let loss = (with_capability(capability, || linear(&input, &weight, None, None)).unwrap()
                * gradient)
                .sum(None);
            assert!(
                Tensor::f_run_backward(&[loss], &[&weight], false, false).is_ok_and(|all| !all[0].defined())
            );
            deferred.take(&weight).unwrap()
        };
        let [a, b, c, d] = [0, 1, 2, 3].map(|seed| deferred(seed).compute().unwrap());
        for (seed, product) in (0..).zip([&a, &b, &c, &d]) {
            assert!(product.allclose(&factors(seed).0.tr().mm(&factors(seed).1), 1e-5, 1e-4, false));
        }
        let together = deferred(0).plus(deferred(1)).plus(deferred(2).plus(deferred(3))).compute().unwrap();
        assert!(bytes_of(&together).unwrap() == bytes_of(&((a + b) + (c + d))).unwrap());
    }
}

#[test]
fn dropout_draws_the_same_mask_in_each_of_its_forms() {
    let rngs: Arc<[Rng]> = (0..5).map(|row| Rng::keyed(&[row])).collect();
    let draws = rngs.iter().cloned().flat_map(|mut rng| (0..300).map(move |_| (rng.bits() >> 32) as i64));
    let draws = Tensor::from_slice(&draws.collect::<Vec<_>>()).view([5, 300]);
    assert_eq!(dropout::high_bits(&rngs, 300, Device::Cpu).unwrap(), draws);
    let input = normal(&[5, 300], 1);
    for capability in [Capability::Default, Capability::Avx2, Capability::Avx512] {
        let found = with_capability(capability, || dropout(&input, 0.5, rngs.clone()).unwrap());
        assert_eq!(found, &input * draws.ge(1_i64 << 31) * 2.0);
    }
}
