//! How the kernel of a convolution or of a pooling moves over an image.

/// The dimensions of `[rows, channels, height, width]`, from the outermost in memory.
pub(super) const CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];

/// How a kernel moves over an image, down and across.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub stride: [i64; 2],
    pub padding: [i64; 2],
    pub dilation: [i64; 2],
}

impl Window {
    /// Returns `None` for settings that the reference has an error for.
    pub(super) fn axes(self, image: [i64; 2], kernel: [i64; 2]) -> Option<[Axis; 2]> {
        let [down, across] = [0, 1].map(|at| {
            let (stride, padding, dilation) = (self.stride[at], self.padding[at], self.dilation[at]);
            let is_valid =
                [kernel[at], stride, dilation, padding + 1].iter().all(|size| (1..1 << 20).contains(size));
            let room = is_valid
                .then(|| image[at] + 2 * padding - dilation * (kernel[at] - 1) - 1)
                .filter(|&room| room >= 0)?;
            let [inputs, outputs, taps, stride, padding, dilation] =
                [image[at], room / stride + 1, kernel[at], stride, padding, dilation]
                    .map(|size| size as usize);
            Some(Axis { inputs, outputs, taps, stride, padding, dilation })
        });
        Some([down?, across?])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) taps: usize,
    pub(super) stride: usize,
    pub(super) padding: usize,
    pub(super) dilation: usize,
}

impl Axis {
    /// Returns the input that a tap joins to an output.
    pub(super) fn input(self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation)
            .checked_sub(self.padding)
            .filter(|&input| input < self.inputs)
    }

    /// Returns the output that a tap joins to an input.
    pub(super) fn output(self, input: usize, tap: usize) -> Option<usize> {
        let moved = (input + self.padding).checked_sub(tap * self.dilation)?;
        Some(moved / self.stride).filter(|&output| moved % self.stride == 0 && output < self.outputs)
    }
}
