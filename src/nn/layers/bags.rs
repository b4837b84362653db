//! Lists of ids, for embeddings.

/// A list of ids of any length for each row. Create it by collecting the lists.
///
/// ```
/// let bags: epochflow::nn::Bags = [vec![3, 7], vec![], vec![3]].into_iter().collect();
/// assert_eq!(bags.lists().map(<[i64]>::len).collect::<Vec<_>>(), [2, 0, 1]);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[doc(alias("EmbeddingBag", "offsets", "ragged", "jagged"))]
pub struct Bags {
    ids: Vec<i64>,
    /// Where each list ends in `ids`.
    ends: Vec<usize>,
}

impl Bags {
    /// Returns each row's ids.
    pub fn lists(&self) -> impl ExactSizeIterator<Item = &[i64]> {
        (0..self.ends.len()).map(|row| self.list(row))
    }

    /// Returns the ids of all rows, one list after another.
    pub(crate) fn ids(&self) -> &[i64] {
        &self.ids
    }

    pub(crate) fn list(&self, row: usize) -> &[i64] {
        &self.ids[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    pub(crate) fn push(&mut self, list: impl IntoIterator<Item = i64>) {
        self.ids.extend(list);
        self.ends.push(self.ids.len());
    }
}

impl<L: IntoIterator<Item = i64>> FromIterator<L> for Bags {
    fn from_iter<I: IntoIterator<Item = L>>(lists: I) -> Self {
        let mut bags = Self::default();
        for list in lists {
            bags.push(list);
        }
        bags
    }
}
