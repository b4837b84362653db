//! Lays items of any length into sequences of a fixed capacity.
//!
//! Both layouts give the pieces in the order of the items, and number the sequences as they first occur there.

use std::cmp::Reverse;
use std::collections::BTreeSet;

/// The next `len` tokens of an item, and the sequence that takes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub item: usize,
    pub len: u64,
    pub sequence: usize,
}

/// Joins the items, and cuts wherever a sequence is full.
pub fn concatenate(lengths: &[u64], capacity: u64) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut position = 0;
    for (item, &length) in lengths.iter().enumerate() {
        let end = position + length;
        while position < end {
            let len = (capacity - position % capacity).min(end - position);
            pieces.push(Piece { item, len, sequence: (position / capacity) as usize });
            position += len;
        }
    }
    pieces
}

/// Cuts only the items that exceed the capacity, and puts each piece, longest first, where it leaves least room.
pub fn best_fit(lengths: &[u64], capacity: u64) -> Vec<Piece> {
    let cut = |(item, &length): (usize, &u64)| {
        let starts = (0..length).step_by(capacity as usize);
        starts.map(move |start| Piece { item, len: capacity.min(length - start), sequence: 0 })
    };
    let mut pieces: Vec<_> = lengths.iter().enumerate().flat_map(cut).collect();
    let mut longest_first: Vec<_> = pieces.iter_mut().collect();
    longest_first.sort_by_key(|piece| Reverse(piece.len));
    let mut rooms = BTreeSet::new();
    let mut bins = 0;
    for piece in longest_first {
        let (room, bin) = rooms.range((piece.len, 0)..).next().copied().unwrap_or((capacity, bins));
        bins = bins.max(bin + 1);
        rooms.remove(&(room, bin));
        if room > piece.len {
            rooms.insert((room - piece.len, bin));
        }
        piece.sequence = bin;
    }

    let mut numbers = vec![None; bins];
    let mut next = 0..;
    for piece in &mut pieces {
        piece.sequence = *numbers[piece.sequence].get_or_insert_with(|| next.next().expect("it has no end"));
    }
    pieces
}

/// Returns up to `most` of the sequences with the most room, in their order, each with its length.
pub fn emptiest(pieces: &[Piece], capacity: u64, most: usize) -> Vec<(usize, u64)> {
    let mut lengths = Vec::new();
    for piece in pieces {
        lengths.resize(lengths.len().max(piece.sequence + 1), 0);
        lengths[piece.sequence] += piece.len;
    }
    let mut open: Vec<_> = lengths.into_iter().enumerate().filter(|(_, length)| *length < capacity).collect();
    open.sort_by_key(|(_, length)| *length);
    open.truncate(most);
    open.sort_unstable();
    open
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(pieces: &[Piece]) -> Vec<(usize, u64, usize)> {
        pieces.iter().map(|piece| (piece.item, piece.len, piece.sequence)).collect()
    }

    #[test]
    fn concatenation_fills_every_sequence_but_the_last() {
        let pieces = concatenate(&[3, 0, 7, 1], 4);
        assert_eq!(plain(&pieces), [(0, 3, 0), (2, 1, 0), (2, 4, 1), (2, 2, 2), (3, 1, 2)]);
        assert_eq!(emptiest(&pieces, 4, 9), [(2, 3)]);
    }

    #[test]
    fn best_fit_cuts_only_what_cannot_fit() {
        let pieces = best_fit(&[2, 7, 13, 0, 8, 4], 10);
        assert_eq!(plain(&pieces), [(0, 2, 0), (1, 7, 1), (2, 10, 2), (2, 3, 1), (4, 8, 0), (5, 4, 3)]);
        assert_eq!(emptiest(&pieces, 10, 1), [(3, 4)]);
    }
}
