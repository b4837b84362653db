//! An operator's keys and values as a checkpoint holds them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bincode::Options;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The keys ascend, so the bytes do not depend on the workers. No key has an allocation of its own.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SavedValues {
    keys: Vec<u64>,
    lengths: Vec<u32>,
    values: Bytes,
}

/// Unlike bincode's plain functions, this refuses bytes that are left over, which reveals most changes of a type.
fn encoding() -> impl Options {
    bincode::options().with_fixint_encoding()
}

impl SavedValues {
    /// The entries must come in the order of their keys.
    pub(crate) fn encode<V: Serialize>(entries: impl Iterator<Item = (u64, V)>) -> bincode::Result<Self> {
        let mut saved = Self::default();
        let mut values = Vec::new();
        for (key, value) in entries {
            let start = values.len();
            encoding().serialize_into(&mut values, &value)?;
            saved.keys.push(key);
            saved
                .lengths
                .push(u32::try_from(values.len() - start).map_err(|_| bincode::ErrorKind::SizeLimit)?);
        }
        Ok(Self { values: values.into(), ..saved })
    }

    /// Returns the entries whose keys are `wanted`.
    pub(crate) fn decode<V: DeserializeOwned>(
        &self,
        wanted: impl Fn(u64) -> bool,
    ) -> bincode::Result<Vec<(u64, V)>> {
        let entries = self.entries().filter(|(key, _)| wanted(*key));
        entries.map(|(key, bytes)| Ok((key, encoding().deserialize(bytes)?))).collect()
    }

    /// Joins the workers' parts.
    pub(super) fn merge(mut parts: Vec<Self>) -> Self {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        let mut merged = Self::default();
        let mut values = Vec::with_capacity(parts.iter().map(|part| part.values.len()).sum());
        let mut rests: Vec<_> = parts.iter().map(Self::entries).collect();
        let mut next = |part: usize| rests[part].next().map(|(key, bytes)| Reverse((key, part, bytes)));
        let mut heads: BinaryHeap<_> = (0..parts.len()).filter_map(&mut next).collect();
        while let Some(Reverse((key, part, bytes))) = heads.pop() {
            merged.keys.push(key);
            merged.lengths.push(bytes.len() as u32);
            values.extend_from_slice(bytes);
            heads.extend(next(part));
        }
        Self { values: values.into(), ..merged }
    }

    fn entries(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rest = &self.values[..];
        let entries = self.keys.iter().zip(&self.lengths);
        entries.map_while(move |(&key, &length)| Some((key, rest.split_off(..length as usize)?)))
    }
}
