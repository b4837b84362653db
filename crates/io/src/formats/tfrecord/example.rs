//! `tf.train.Example` on the wire. A feature's values are decoded only if it is wanted, and then
//! straight into its column; generated code would build every one, with an allocation each.

use prost::encoding::decode_varint;

pub(super) type Parsed<T> = Result<T, &'static str>;

const MALFORMED: &str = "is not a tf.train.Example";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bytes,
    Floats,
    Integers,
}

#[derive(Clone, Copy)]
pub(super) struct Feature<'a> {
    pub(super) name: &'a [u8],
    /// The kind of its values. A missing value may have none.
    pub(super) kind: Option<Kind>,
    list: &'a [u8],
}

/// Calls `each` with a message's field numbers and their bytes. A number's bytes are its encoding.
fn fields<'a>(mut message: &'a [u8], mut each: impl FnMut(u64, &'a [u8]) -> Parsed<()>) -> Parsed<()> {
    while !message.is_empty() {
        let key = decode_varint(&mut message).map_err(|_| MALFORMED)?;
        let len = match key & 7 {
            0 => message.iter().position(|byte| *byte < 0x80).ok_or(MALFORMED)? + 1,
            1 => 8,
            2 => {
                usize::try_from(decode_varint(&mut message).map_err(|_| MALFORMED)?).map_err(|_| MALFORMED)?
            }
            5 => 4,
            _ => return Err(MALFORMED),
        };
        let (value, rest) = message.split_at_checked(len).ok_or(MALFORMED)?;
        each(key >> 3, value)?;
        message = rest;
    }
    Ok(())
}

/// Parses the features into `found` in the order of the wire, so that of two with one name the later can win.
pub(super) fn features<'a>(example: &'a [u8], found: &mut Vec<Feature<'a>>) -> Parsed<()> {
    found.clear();
    fields(example, |number, features| match number {
        1 => fields(features, |number, entry| {
            if number == 1 {
                found.push(feature(entry)?);
            }
            Ok(())
        }),
        2 => Err("is a SequenceExample, whose feature lists cannot be read"),
        _ => Ok(()),
    })
}

fn feature(entry: &[u8]) -> Parsed<Feature<'_>> {
    let mut feature = Feature { name: b"", kind: None, list: b"" };
    fields(entry, |number, value| match number {
        1 => {
            feature.name = value;
            Ok(())
        }
        2 => fields(value, |number, list| {
            if let Some(&kind) =
                [Kind::Bytes, Kind::Floats, Kind::Integers].get(number.wrapping_sub(1) as usize)
            {
                feature.kind = Some(kind);
                feature.list = list;
            }
            Ok(())
        }),
        _ => Ok(()),
    })?;
    Ok(feature)
}

impl<'a> Feature<'a> {
    /// Calls `each` with every string, or with the bytes of every packed group of numbers. A number that is
    /// not packed is a group of one.
    pub(super) fn for_each_packed(&self, mut each: impl FnMut(&'a [u8]) -> Parsed<()>) -> Parsed<()> {
        fields(self.list, |number, packed| if number == 1 { each(packed) } else { Ok(()) })
    }

    /// Counts the values. If this succeeds, so does decoding them.
    pub(super) fn count(&self) -> Parsed<usize> {
        let mut count = 0;
        self.for_each_packed(|packed| {
            count += match self.kind {
                Some(Kind::Floats) if packed.len() % 4 == 0 => packed.len() / 4,
                Some(Kind::Integers) if packed.last().is_none_or(|last| *last < 0x80) => {
                    packed.iter().filter(|byte| **byte < 0x80).count()
                }
                Some(Kind::Bytes) => 1,
                _ => return Err(MALFORMED),
            };
            Ok(())
        })?;
        Ok(count)
    }
}

pub(super) fn floats(packed: &[u8]) -> impl Iterator<Item = f32> {
    packed.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// Decodes varints. Bits past the 64th are dropped, as protobuf specifies.
pub(super) fn integers(packed: &[u8]) -> impl Iterator<Item = i64> {
    packed
        .split_inclusive(|byte| *byte < 0x80)
        .map(|bytes| bytes.iter().rfold(0, |value, byte| value << 7 | i64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use prost::Message;

    use super::*;

    #[derive(Clone, PartialEq, Message)]
    struct Example {
        #[prost(message, required, tag = "1")]
        features: Features,
    }

    #[derive(Clone, PartialEq, Message)]
    struct Features {
        #[prost(btree_map = "string, message", tag = "1")]
        map: BTreeMap<String, Lists>,
    }

    #[derive(Clone, PartialEq, Message)]
    struct Lists {
        #[prost(message, optional, tag = "2")]
        floats: Option<Floats>,
        #[prost(message, optional, tag = "3")]
        integers: Option<Integers>,
    }

    #[derive(Clone, PartialEq, Message)]
    struct Floats {
        #[prost(float, repeated, packed = "false", tag = "1")]
        values: Vec<f32>,
    }

    #[derive(Clone, PartialEq, Message)]
    struct Integers {
        #[prost(int64, repeated, tag = "1")]
        values: Vec<i64>,
        #[prost(string, tag = "9")]
        unknown: String,
    }

    proptest! {
            #![proptest_config(crate::testing::seeded(2000))]

            #[test]
            fn what_prost_writes_comes_back(expected_floats in prop::collection::vec(-1e9..1e9_f32, 0..9), expected_integers: Vec<i64>, unknown: String) {
                let map = BTreeMap::from([
                    ("a".to_owned(), Lists { floats: Some(Floats { values: expected_floats.clone() }), integers: None }),
                    ("b".to_owned(), Lists { floats: None, integers: Some(Integers { values: expected_integers.clone(), unknown }) }),
                    ("c".to_owned(), Lists::default()),
                ]);
    let bytes = Example { features: Features { map } }.encode_to_vec();
    let mut found = Vec::new();
                features(&bytes, &mut found).unwrap();
    let mut first = Vec::new();
    let mut second = Vec::new();
                found[0].for_each_packed(|packed| { first.extend(floats(packed)); Ok(()) }).unwrap();
                found[1].for_each_packed(|packed| { second.extend(integers(packed)); Ok(()) }).unwrap();
                prop_assert_eq!((found[0].count(), found[1].count(), found[2].kind), (Ok(expected_floats.len()), Ok(expected_integers.len()), None));
                prop_assert_eq!((first, second), (expected_floats, expected_integers));
            }

            #[test]
            fn any_bytes_give_an_error_or_as_many_values_as_were_counted(tail in prop::collection::vec(prop::sample::select(vec![0_u8, 1, 2, 8, 10, 0x80, 0xff]), 0..14)) {
                let feature = Feature { name: b"", kind: Some(Kind::Integers), list: &tail };
                let mut decoded = 0;
                let outcome = feature.for_each_packed(|packed| { decoded += integers(packed).count(); Ok(()) });
                prop_assert!(feature.count().is_err() || (outcome.is_ok() && feature.count() == Ok(decoded)));
                let _ = features(&tail, &mut Vec::new());
            }
        }
}
