//! Times each kernel's forward and backward pass beside its reference, in turns, on one thread and on generated data.
//!
//! An argument selects the cases whose titles contain it. `peak` prints only the processor's peak, in GFLOPS.

use std::sync::Arc;
use std::time::Instant;

use epochflow_core::Result;
use epochflow_core::order::{Key, Rng};
use epochflow_torch::*;
use tch::{Device, Kind, Tensor};

const TURNS: usize = 41;

type Operator = dyn Fn(&[Tensor]) -> Result<Tensor>;

struct Case {
    title: String,
    /// The multiplications of the forward pass's products, if it has any.
    products: i64,
    inputs: Vec<Tensor>,
    /// The share of the output's gradient that is not zero.
    density: f64,
    operator: Box<Operator>,
}

fn random(shape: &[i64], density: f64) -> Tensor {
    let floats = (Kind::Float, Device::Cpu);
    Tensor::randn(shape, floats) * Tensor::rand(shape, floats).lt(density)
}

fn case(
    title: &str,
    products: i64,
    shapes: &[&[i64]],
    operator: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
) -> Case {
    let inputs = shapes.iter().map(|shape| random(shape, 1.0) * 0.1).collect();
    Case { title: title.to_owned(), products, inputs, density: 1.0, operator: Box::new(operator) }
}

fn linear_case([rows, inputs, outputs]: [i64; 3], density: f64, activation: Option<Activation>) -> Case {
    let title = format!("linear, {rows} × {inputs} to {outputs}, density {density}, {activation:?}");
    let shapes: [&[i64]; 3] = [&[rows, inputs], &[outputs, inputs], &[outputs]];
    let mut case = case(&title, rows * inputs * outputs, &shapes, move |all| {
        linear(&all[0], &all[1], Some(&all[2]), activation)
    });
    case.inputs[0] = random(shapes[0], density);
    Case { density, ..case }
}

fn attention_case([rows, heads, length, width]: [i64; 4], probability: f64) -> Case {
    let title = format!("causal attention, {rows} × {heads} × {length} × {width}, dropout {probability}");
    let shape: &[i64] = &[rows, heads, length, width];
    case(&title, rows * heads * length * length * width, &[shape; 3], move |all| {
        let dropout = (probability > 0.0).then(|| (probability, (0..rows as u64).map(Key::new).collect()));
        attention(
            [&all[0], &all[1], &all[2]],
            AttentionOptions { visible: None, is_causal: true, scale: None, dropout },
        )
    })
}

fn images(mut case: Case) -> Case {
    case.inputs[0] = case.inputs[0].permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2]);
    case
}

fn convolution_case([rows, inputs, side]: [i64; 3], [outputs, kernel, stride, padding]: [i64; 4]) -> Case {
    let title = format!("conv2d, {rows} × {inputs} × {side}² to {outputs}, kernel {kernel}, stride {stride}");
    let window = Window { stride: [stride; 2], padding: [padding; 2], dilation: [1; 2] };
    let products = rows * inputs * outputs * (kernel * ((side + 2 * padding - kernel) / stride + 1)).pow(2);
    let shapes: [&[i64]; 2] = [&[rows, inputs, side, side], &[outputs, inputs, kernel, kernel]];
    images(case(&title, products, &shapes, move |all| conv2d(&all[0], &all[1], None, window, 1)))
}

fn with_sparse_gradient(case: Case, density: f64) -> Case {
    Case { title: format!("{}, density {density}", case.title), density, ..case }
}

fn cases() -> Vec<Case> {
    let classes = Tensor::randint(4096, [1024], (Kind::Int64, Device::Cpu));
    let same_classes = classes.shallow_clone();
    let rngs: Arc<[Rng]> = (0..8).map(|row| Rng::keyed(&[row])).collect();
    let window = Window { stride: [2; 2], padding: [1; 2], dilation: [1; 2] };
    vec![
        linear_case([1024, 128, 384], 1.0, None),
        linear_case([1024, 128, 512], 1.0, Some(Activation::Gelu)),
        linear_case([224, 384, 1536], 1.0, None),
        linear_case([1024, 1024, 1024], 1.0, None),
        linear_case([512, 784, 1024], 0.5, None),
        linear_case([512, 784, 1024], 0.2, None),
        linear_case([64, 784, 1024], 0.2, None),
        linear_case([16, 784, 1024], 0.2, None),
        attention_case([8, 4, 128, 32], 0.1),
        attention_case([6, 4, 64, 32], 0.0),
        attention_case([1, 4, 1024, 64], 0.0),
        case(
            "output layer and cross-entropy, 1024 × 128 to 4096",
            1024 * 128 * 4096,
            &[&[1024, 128], &[4096, 128]],
            move |all| linear_cross_entropy_sum(&all[0], &all[1], None, &classes),
        ),
        case("cross-entropy, 1024 × 4096", 0, &[&[1024, 4096]], move |all| {
            cross_entropy_sum(&all[0], &same_classes)
        }),
        case("LayerNorm, 1024 × 128", 0, &[&[1024, 128], &[128], &[128]], |all| {
            layer_norm(&all[0], &all[1], Some(&all[2]), 1e-5)
        }),
        case("dropout, 8 × 128 × 128", 0, &[&[8, 128, 128]], move |all| {
            dropout(&all[0], 0.1, rngs.clone())
        }),
        convolution_case([64, 16, 12], [32, 5, 1, 0]),
        with_sparse_gradient(convolution_case([64, 16, 12], [32, 5, 1, 0]), 0.15),
        convolution_case([32, 64, 16], [64, 3, 1, 1]),
        convolution_case([32, 64, 16], [128, 3, 2, 1]),
        convolution_case([32, 256, 4], [256, 3, 1, 1]),
        convolution_case([32, 512, 2], [512, 3, 1, 1]),
        convolution_case([8, 64, 56], [64, 3, 1, 1]),
        convolution_case([8, 128, 28], [128, 3, 1, 1]),
        convolution_case([32, 256, 14], [256, 3, 1, 1]),
        images(case("max pooling, 32 × 64 × 32²", 0, &[&[32, 64, 32, 32]], move |all| {
            max_pool2d(&all[0], [3; 2], window)
        })),
    ]
}

/// Returns the median seconds of the kernel and of the reference.
fn seconds(case: &Case) -> Result<[f64; 2]> {
    let inputs: Vec<_> = case.inputs.iter().map(|input| input.detach().set_requires_grad(true)).collect();
    let output = (case.operator)(&inputs)?;
    let gradient = output.detach().empty_like();
    gradient.shallow_clone().copy_(&random(&output.size(), case.density));
    let mut found = [Vec::new(), Vec::new()];
    for _ in 0..TURNS {
        for (found, capability) in found.iter_mut().zip([Capability::Avx512, Capability::Default]) {
            let gradient = gradient.shallow_clone();
            let started = Instant::now();
            with_capability(capability, || {
                let output = (case.operator)(&inputs)?;
                let loss = attach_backward(Tensor::from(0_f32), &[&output], move |_| {
                    Ok(vec![Some(gradient.shallow_clone())])
                })?;
                Ok::<_, epochflow_core::Error>(Tensor::f_run_backward(&[loss], &inputs, false, false)?)
            })?;
            found.push(started.elapsed().as_secs_f64());
        }
    }
    Ok(found.map(|mut found| *found.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1))
}

fn peak_gflops() -> f64 {
    let turn = |_| {
        let started = Instant::now();
        let operations = multiply_add_at_peak(2_000_000).expect("the processor has AVX2");
        operations as f64 / started.elapsed().as_secs_f64() / 1e9
    };
    (0..TURNS).map(turn).fold(0.0, f64::max)
}

fn main() -> Result<()> {
    let wanted = std::env::args().nth(1).unwrap_or_default();
    keep_freed_memory();
    extend_libtorch();
    prepare_compute_thread(1);
    let peak = peak_gflops();
    if wanted == "peak" {
        println!("{peak}");
        return Ok(());
    }
    println!(
        "| forward and backward | ms | × libtorch | share of the peak of {peak:.0} GFLOPS |\n|---|---|---|---|"
    );
    for case in cases().iter().filter(|case| case.title.contains(&wanted)) {
        let [ours, theirs] = seconds(case)?;
        let share = (case.products > 0).then(|| format!("{:.2}", 6e-9 * case.products as f64 / ours / peak));
        println!(
            "| {} | {:.2} | {:.2} | {} |",
            case.title,
            ours * 1e3,
            theirs / ours,
            share.unwrap_or_default()
        );
    }
    Ok(())
}
