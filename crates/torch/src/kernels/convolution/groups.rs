//! Groups pixels by which of the kernel's taps meet the image, so that no padding is multiplied.

use std::collections::BTreeMap;
use std::ops::Range;

use super::shape::{Image, Shape};
use crate::kernels::window::Axis;

/// Images are taken a few at a time, with at least this many pixels between them.
const PIXELS_AT_ONCE: usize = 1 << 10;

/// Pixels of a target image that the same taps join to a source image.
pub(super) struct Group {
    /// Each tap, and the offset of its source from a pixel's first.
    pub(super) taps: Vec<(usize, usize)>,
    /// The offset of each pixel's first source, and its own, for as many images as are taken at once.
    pixels: Vec<[usize; 2]>,
    pixels_per_image: usize,
}

impl Group {
    /// Returns the pixels of so many images.
    pub(super) fn pixels(&self, images: usize) -> &[[usize; 2]] {
        &self.pixels[..images * self.pixels_per_image]
    }
}

/// Returns the range of floats that some images have in a tensor.
pub(super) fn floats_of(images: &Range<usize>, image: Image) -> Range<usize> {
    let len: usize = image.iter().product();
    images.start * len..images.end * len
}

impl Shape {
    /// Returns a multiple of a tile's usual height, so that even a corner's pixels fill their tiles.
    pub(super) fn images_at_once(self) -> usize {
        let pixels = self.axes[0].outputs * self.axes[1].outputs;
        PIXELS_AT_ONCE.div_ceil(pixels).next_multiple_of(6).min(self.rows)
    }

    /// `source_of` gives the place in the source that a tap joins to a place in the target.
    pub(super) fn groups(
        self,
        source: Image,
        target: Image,
        source_of: fn(Axis, usize, usize) -> Option<usize>,
    ) -> Vec<Group> {
        let [down, across] = [0, 1].map(|at| {
            let axis = self.axes[at];
            let mut by_taps = BTreeMap::<Vec<_>, Vec<_>>::new();
            for place in 0..target[at] {
                let taps = || (0..axis.taps).filter_map(move |tap| Some((tap, source_of(axis, place, tap)?)));
                let first = taps().map(|(_, source)| source).min().unwrap_or(0);
                by_taps
                    .entry(taps().map(|(tap, source)| (tap, source - first)).collect())
                    .or_default()
                    .push((first, place));
            }
            by_taps
        });
        let offset = |[height, width, channels]: Image, row: usize, y: usize, x: usize| {
            ((row * height + y) * width + x) * channels
        };
        let mut groups = Vec::new();
        for ((taps_down, lines), (taps_across, columns)) in
            down.iter().flat_map(|down| across.iter().map(move |across| (down, across)))
        {
            let mut group = Group {
                taps: Vec::new(),
                pixels: Vec::with_capacity(self.images_at_once() * lines.len() * columns.len()),
                pixels_per_image: lines.len() * columns.len(),
            };
            for &(tap_down, y) in taps_down {
                group.taps.extend(
                    taps_across
                        .iter()
                        .map(|&(tap, x)| (tap_down * self.axes[1].taps + tap, offset(source, 0, y, x))),
                );
            }
            for &(from_y, y) in lines {
                group.pixels.extend(
                    columns
                        .iter()
                        .map(|&(from_x, x)| [offset(source, 0, from_y, from_x), offset(target, 0, y, x)]),
                );
            }
            let (first_row, steps) =
                (group.pixels.clone(), [source, target].map(|image| offset(image, 1, 0, 0)));
            for row in 1..self.images_at_once() {
                group
                    .pixels
                    .extend(first_row.iter().map(|&[from, to]| [from + row * steps[0], to + row * steps[1]]));
            }
            groups.push(group);
        }
        groups
    }
}
