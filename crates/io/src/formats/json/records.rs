//! Finds the rows in a block, without parsing them.

use crate::formats::common::whole_lines;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Lines,
    /// The blocks begin after the opening bracket, or after a comma between two elements.
    Array,
}

/// What a block holds of an array's end.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Ending {
    #[default]
    Open,
    Closed,
    /// More than white space follows the closing bracket.
    Trailing,
}

impl Layout {
    /// Returns the length of the whole rows at the start of `bytes`.
    pub(super) fn whole_rows(self, bytes: &[u8]) -> usize {
        match self {
            Self::Lines => whole_lines(bytes),
            Self::Array => separators(bytes).last().map_or(0, |at| at + 1),
        }
    }

    /// Returns the rows that are not blank, each with its offset.
    pub(super) fn rows(self, bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
        let ends: Box<dyn Iterator<Item = usize>> = match self {
            Self::Lines => Box::new(memchr::memchr2_iter(b'\n', b'\r', bytes)),
            Self::Array => Box::new(separators(bytes)),
        };
        let mut start = 0;
        let row = move |end: usize| {
            let row = bytes[std::mem::replace(&mut start, end + 1)..end].trim_ascii_start();
            (end - row.len(), row.trim_ascii_end())
        };
        ends.chain([bytes.len()]).map(row).filter(|(_, row)| !row.is_empty())
    }
}

impl Ending {
    pub(super) fn of(bytes: &[u8]) -> Self {
        match separators(bytes).find(|&at| bytes[at] == b']') {
            None => Self::Open,
            Some(at) if bytes[at + 1..].trim_ascii().is_empty() => Self::Closed,
            Some(_) => Self::Trailing,
        }
    }
}

/// Returns the offsets of the commas between an array's elements, and of its closing bracket.
fn separators(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let mut next = 0;
    let mut depth = 0_usize;
    std::iter::from_fn(move || {
        loop {
            let byte = *bytes.get(next)?;
            next += 1;
            match byte {
                b',' | b']' if depth == 0 => return Some(next - 1),
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                b'"' => loop {
                    next += memchr::memchr2(b'"', b'\\', bytes.get(next..)?)? + 1;
                    if bytes[next - 1] == b'"' {
                        break;
                    }
                    next += 1;
                },
                _ => {}
            }
        }
    })
}
