//! TFRecord's framing: a length, its checksum, the payload and its checksum.

use crate::limits::RECORD_BYTES;

const HEADER: usize = 12;

/// Returns TensorFlow's masked CRC-32C.
pub fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

/// Returns the payload's length, if `bytes` begin with a sound header.
pub(super) fn length(bytes: &[u8]) -> Option<u64> {
    let (length, rest) = bytes.split_first_chunk::<8>()?;
    rest.starts_with(&checksum(length)).then(|| u64::from_le_bytes(*length))
}

pub(crate) fn has_magic(head: &[u8]) -> bool {
    length(head).is_some()
}

pub(super) struct Frame<'a> {
    pub(super) start: usize,
    end: usize,
    /// The payload, or what is wrong with the record.
    pub(super) payload: Result<&'a [u8], String>,
    /// Whether more bytes could mend or lengthen the record.
    incomplete: bool,
}

/// Reads the record at `start`. Bytes between sound headers that are no record count as one damaged record.
fn frame(bytes: &[u8], start: usize) -> Frame<'_> {
    let rest = &bytes[start..];
    let (len, payload, incomplete) = match length(rest) {
        Some(len @ ..RECORD_BYTES) => match rest[HEADER..]
            .split_at_checked(len as usize)
            .and_then(|(payload, after)| Some((payload, after.first_chunk()?)))
        {
            Some((payload, sum)) if *sum == checksum(payload) => {
                (HEADER + payload.len() + 4, Ok(payload), false)
            }
            Some((payload, _)) => {
                (HEADER + payload.len() + 4, Err("does not match its checksum".to_owned()), false)
            }
            None => (rest.len(), Err("is cut short".to_owned()), true),
        },
        claimed => {
            let next = (1..rest.len())
                .find(|&at| rest[at..].get(4..8) == Some(&[0; 4]) && length(&rest[at..]).is_some());
            let problem = match claimed {
                Some(len) => {
                    format!("has a length of {len} bytes, past the limit of {} MiB", RECORD_BYTES >> 20)
                }
                None if rest.len() < HEADER => "is cut short".to_owned(),
                None => "has a damaged length".to_owned(),
            };
            (next.unwrap_or(rest.len()), Err(problem), next.is_none())
        }
    };
    Frame { start, end: start + len, payload, incomplete }
}

pub(super) fn frames(bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    let at = move |start: usize| (start < bytes.len()).then(|| frame(bytes, start));
    std::iter::successors(at(0), move |last| at(last.end))
}

/// Returns the length of the records that no later bytes can change.
pub(super) fn whole_records(bytes: &[u8]) -> usize {
    frames(bytes).take_while(|frame| !frame.incomplete).last().map_or(0, |frame| frame.end)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_checksums_are_tensorflows() {
        let sums = [&b""[..], &[0; 8], b"123456789"].map(|bytes| u32::from_le_bytes(checksum(bytes)));
        assert_eq!(sums, [0xA282_EAD8, 0x0798_0329, 0xC78A_B0E5]);
    }

    proptest! {
            #![proptest_config(crate::testing::seeded(2000))]

            #[test]
            fn a_flipped_bit_costs_exactly_its_record_wherever_the_file_is_cut(
                payloads in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..30), 1..6),
                flipped: prop::sample::Index,
                window: prop::sample::Index,
            ) {
    let mut bytes = Vec::new();
    let mut ends = Vec::new();
                for payload in &payloads {
                    let length = (payload.len() as u64).to_le_bytes();
                    bytes.extend([&length[..], &checksum(&length), payload, &checksum(payload)].concat());
                    ends.push(bytes.len());
                }
                let flipped = flipped.index(8 * bytes.len());
                bytes[flipped / 8] ^= 1 << (flipped % 8);
                let victim = ends.partition_point(|&end| end <= flipped / 8);
                let expected: Vec<_> = payloads.iter().enumerate().map(|(at, payload)| (at != victim).then_some(&payload[..])).collect();

                let (before, after) = bytes.split_at(whole_records(&bytes[..window.index(bytes.len())]));
                prop_assert_eq!(frames(before).chain(frames(after)).map(|frame| frame.payload.ok()).collect::<Vec<_>>(), expected);
            }
        }
}
