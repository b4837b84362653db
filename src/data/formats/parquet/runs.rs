//! Parquet's hybrid of repeated and bit-packed runs, which holds dictionary indices and null marks.

use bytes::Bytes;

/// Small integers, each of which stands for an entry of a table.
pub(super) struct Runs {
    bytes: Bytes,
    /// Of a packed integer, in bits.
    width: usize,
    next_header: usize,
    run: Run,
    /// In the run.
    left: usize,
}

enum Run {
    Repeated(usize),
    Packed { bit: usize },
}

impl Runs {
    /// `None` if the width is impossible.
    pub(super) fn new(bytes: Bytes, width: u8) -> Option<Self> {
        let runs = Self { bytes, width: width.into(), next_header: 0, run: Run::Repeated(0), left: 0 };
        (width <= 32).then_some(runs)
    }

    /// Appends the next `count` entries. `None` if the runs end early, or point outside `table`.
    pub(super) fn look_up<T: Copy>(&mut self, mut count: usize, table: &[T], out: &mut Vec<T>) -> Option<()> {
        while count > 0 {
            if self.left == 0 {
                self.start_run()?;
                continue;
            }
            let taken = count.min(self.left);
            match &mut self.run {
                Run::Repeated(index) => out.extend(std::iter::repeat_n(*table.get(*index)?, taken)),
                Run::Packed { bit } => {
                    unpack(&self.bytes, *bit, self.width, taken, table, out)?;
                    *bit += taken * self.width;
                }
            }
            (count, self.left) = (count - taken, self.left - taken);
        }
        Some(())
    }

    fn start_run(&mut self) -> Option<()> {
        let mut rest = self.bytes.get(self.next_header..)?;
        let header = u32::try_from(prost::encoding::decode_varint(&mut rest).ok()?).ok()? as usize;
        let (start, size) = (self.bytes.len() - rest.len(), header >> 1);
        if header & 1 == 1 {
            (self.run, self.left) = (Run::Packed { bit: start * 8 }, size * 8);
            self.next_header = start + size * self.width;
        } else {
            let value = rest.get(..self.width.div_ceil(8))?;
            (self.run, self.left) = (Run::Repeated(padded_word(value) as usize), size);
            self.next_header = start + value.len();
        }
        Some(())
    }
}

fn unpack<T: Copy>(
    bytes: &[u8],
    first_bit: usize,
    width: usize,
    count: usize,
    table: &[T],
    out: &mut Vec<T>,
) -> Option<()> {
    // Some writers cut off the padding of the last run, so only the bits in use must be there.
    if first_bit + count * width > bytes.len() * 8 {
        return None;
    }
    let (mut bit, mut left) = (first_bit, count);
    while left > 0 {
        let grouped =
            if bit % 8 == 0 { by_eights(&bytes[bit / 8..], width, left / 8, table, out)? } else { 0 };
        if grouped == 0 {
            let word = padded_word(&bytes[bit / 8..(bit + width).div_ceil(8)]);
            out.push(*table.get(((word >> (bit % 8)) & ((1 << width) - 1)) as usize)?);
        }
        let done = grouped.max(1);
        (bit, left) = (bit + done * width, left - done);
    }
    Some(())
}

/// Unpacks up to `groups` groups of eight, and says how many values that was.
fn by_eights<T: Copy>(
    bytes: &[u8],
    width: usize,
    groups: usize,
    table: &[T],
    out: &mut Vec<T>,
) -> Option<usize> {
    /// With the width known, each value takes a load, a shift and a mask.
    fn of_width<T: Copy, const WIDTH: usize>(
        bytes: &[u8],
        groups: usize,
        table: &[T],
        out: &mut Vec<T>,
    ) -> Option<usize> {
        // A group is `WIDTH` bytes, and the load of its last value reaches up to 4 beyond.
        let groups = groups.min(bytes.len().saturating_sub(4) / WIDTH).min(64);
        let mut unpacked = [[*table.first()?; 8]; 64];
        for (number, values) in unpacked[..groups].iter_mut().enumerate() {
            let group = &bytes[number * WIDTH..][..WIDTH + 4];
            for (at, value) in values.iter_mut().enumerate() {
                let word = u32::from_le_bytes(*group[at * WIDTH / 8..].first_chunk()?);
                *value = *table.get(((word >> (at * WIDTH % 8)) & ((1 << WIDTH) - 1)) as usize)?;
            }
        }
        out.extend_from_slice(unpacked[..groups].as_flattened());
        Some(groups * 8)
    }
    macro_rules! widths {
        ($($width:literal)*) => {
            match width {
                $($width => of_width::<T, $width>(bytes, groups, table, out),)*
                _ => Some(0),
            }
        };
    }
    widths!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20)
}

/// Fewer than 8 bytes, little-endian.
#[inline]
fn padded_word(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode(bytes: &[u8], width: u8, count: usize) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        Runs::new(bytes.to_vec().into(), width)?.look_up(count, b"abcdefgh", &mut out).map(|()| out)
    }

    #[test]
    fn the_specification_s_example_and_its_damaged_forms() {
        assert_eq!(decode(&[3, 0x88, 0xC6, 0xFA, 6, 2], 3, 11).unwrap(), b"abcdefghccc");
        assert_eq!(decode(&[3, 0x88, 0xC6], 3, 5).unwrap(), b"abcde");
        assert_eq!(decode(&[3, 0x88, 0xC6], 3, 6), None);
        assert_eq!(decode(&[3, 0x88, 0x00, 0x00, 0x00], 4, 1), None);
        assert_eq!(decode(&[2, 8], 4, 1), None);
    }

    proptest! {
        #![proptest_config(crate::data::seeded(1000))]
        #[test]
        fn any_bytes_give_the_count_or_nothing(bytes: Vec<u8>, width in 0..40_u8, count in 0..300_usize) {
            prop_assert!(decode(&bytes, width, count).is_none_or(|values| values.len() == count));
        }
    }
}
