//! The shapes that only some kernels take, against libtorch in double precision.

use super::*;
use crate::kernels::tests::{check, normal, sparse};

/// Checks that the expected kernel takes a convolution, and that it is right. Only this share of the output has a gradient.
fn check_kernel(
    input: [i64; 4],
    weight: [i64; 4],
    window: Window,
    density: f64,
    is_expected: fn(&BackwardKernel) -> bool,
) {
    let tensors = [normal(&input, 1), normal(&weight, 2), normal(&weight[..1], 3)];
    let shape = Shape::new(Cpu::taking([]).unwrap(), [&tensors[0], &tensors[1]], None, window).unwrap();
    let [height, width, channels] = shape.output_image().map(|size| size as i64);
    let mask = sparse(&[input[0], channels, height, width], density, 4);
    assert!(is_expected(&BackwardKernel::new(shape, &Floats::of(&mask).unwrap()).unwrap()));
    check(&tensors, |all| Ok(conv2d(&all[0], &all[1], all.get(2), window, 1)? * &mask));
}

fn padded(padding: [i64; 2]) -> Window {
    Window { stride: [1, 1], padding, dilation: [1, 1] }
}

#[test]
fn winograd_takes_odd_sizes_and_any_padding() {
    for (input, outputs, padding) in [
        ([4, 64, 16, 16], 64, [1, 1]),
        ([7, 80, 15, 17], 64, [0, 2]),
        ([5, 64, 19, 22], 96, [2, 0]),
        ([260, 64, 1, 2], 64, [1, 1]),
    ] {
        check_kernel(input, [outputs, input[1], 3, 3], padded(padding), 1.0, |kernel| {
            matches!(kernel, BackwardKernel::Winograd(_))
        });
    }
}

#[test]
fn a_sparse_gradient_takes_padding_strides_and_dilation() {
    for (input, weight, window) in [
        ([21, 16, 12, 12], [32, 16, 5, 5], padded([0, 0])),
        ([13, 32, 17, 14], [21, 32, 3, 3], padded([1, 1])),
        ([9, 48, 25, 27], [70, 48, 2, 3], Window { stride: [2, 1], padding: [3, 0], dilation: [1, 2] }),
    ] {
        check_kernel(input, weight, window, 0.15, |kernel| matches!(kernel, BackwardKernel::Sparse(_)));
    }
}

#[test]
fn the_direct_kernel_takes_several_blocks_of_channels_and_of_images() {
    for (input, outputs) in [([3, 256, 4, 4], 288), ([23, 5, 8, 8], 70), ([2, 250, 3, 3], 130)] {
        check_kernel(input, [outputs, input[1], 3, 3], padded([1, 1]), 1.0, |kernel| {
            matches!(kernel, BackwardKernel::Direct(_))
        });
    }
}
