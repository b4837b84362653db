//! The random changes to a result's pixels, which have the channels last: colour jitter and erasing.

use super::decoding::luma;
use super::geometry::{between, random_rectangle};
use super::pixels::Pixels;
use crate::order::{Key, Rng};

/// These are torchvision's defaults.
const ERASED_AREAS: [f64; 2] = [0.02, 0.33];
const ERASED_RATIOS: [f64; 2] = [0.3, 3.3];

/// Moves a value away from `base` by `factor`.
fn blend(value: u8, base: f32, factor: f32) -> u8 {
    (base + (f32::from(value) - base) * factor + 0.5) as u8
}

fn scale_around(bytes: &mut [u8], base: f32, factor: f32) {
    let table: [u8; 256] = std::array::from_fn(|value| blend(value as u8, base, factor));
    bytes.iter_mut().for_each(|value| *value = table[usize::from(*value)]);
}

/// Turns a colour around the hue circle, and keeps its highest and lowest channel.
fn turn(color: [u8; 3], turns: f32) -> [u8; 3] {
    let [red, green, blue] = color.map(f32::from);
    let highest = red.max(green).max(blue);
    let chroma = highest - red.min(green).min(blue);
    let sextant = match () {
        () if chroma == 0.0 => return color,
        () if highest == red => (green - blue) / chroma,
        () if highest == green => (blue - red) / chroma + 2.0,
        () => (red - green) / chroma + 4.0,
    };
    [11.0, 9.0, 7.0].map(|offset| {
        let place = offset + sextant + 6.0 * turns;
        let place = place - 6.0 * ((place / 6.0) as u8 as f32);
        (highest - chroma * place.min(4.0 - place).clamp(0.0, 1.0) + 0.5) as u8
    })
}

pub(super) fn jitter(bytes: &mut [u8], pixels: Pixels, rng: &mut Rng) {
    let is_grey = pixels.channels == 1;
    for kind in Key::new(rng.bits()).permutation(4) {
        let range = pixels.jitter[kind as usize];
        let factor =
            between(rng, if kind == 3 { [-range, range] } else { [(1.0 - range).max(0.0), 1.0 + range] })
                as f32;
        match kind {
            _ if range == 0.0 => {}
            0 => scale_around(bytes, 0.0, factor),
            1 => {
                let sum: u64 = match is_grey {
                    true => bytes.iter().map(|&value| u64::from(value)).sum(),
                    false => bytes.as_chunks().0.iter().map(|&color| u64::from(luma(color))).sum(),
                };
                scale_around(bytes, sum as f32 / (pixels.height as f32 * pixels.width as f32), factor);
            }
            _ if is_grey => {}
            2 => bytes.as_chunks_mut().0.iter_mut().for_each(|color| {
                let grey = f32::from(luma(*color));
                *color = color.map(|value| blend(value, grey, factor));
            }),
            _ => bytes.as_chunks_mut().0.iter_mut().for_each(|color| *color = turn(*color, factor)),
        }
    }
}

pub(super) fn erase(bytes: &mut [u8], pixels: Pixels, rng: &mut Rng) {
    if rng.uniform() < pixels.erasing
        && let Some(erased) =
            random_rectangle(rng, [pixels.width, pixels.height], ERASED_AREAS, ERASED_RATIOS)
    {
        let [left, width, line] =
            [erased.start[0], erased.size[0], pixels.width].map(|len| (len * pixels.channels) as usize);
        for line in bytes.chunks_mut(line).skip(erased.start[1] as usize).take(erased.size[1] as usize) {
            line[left..left + width].fill_with(|| rng.bits() as u8);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hues_turn_as_in_torchvision() {
        assert_eq!(turn([200, 100, 50], 1.0 / 3.0), [50, 200, 100]);
        assert_eq!(turn([200, 100, 50], -0.5), [50, 150, 200]);
        assert_eq!(turn([200, 50, 100], 0.1), [200, 90, 50]);
        assert_eq!(turn([200, 50, 199], -0.5), [50, 200, 51]);
    }
}
