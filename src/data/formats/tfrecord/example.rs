//! `tf.train.Example` on the wire. A feature's values are decoded only if it is wanted, and then
//! straight into its column; generated code would build every one, with an allocation each.

use prost::encoding::decode_varint;

pub(super) type Parsed<T> = Result<T, &'static str>;

const MALFORMED: &str = "is not a tf.train.Example";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bytes,
    Floats,
    Wholes,
}

#[derive(Clone, Copy)]
pub(super) struct Feature<'a> {
    pub(super) name: &'a [u8],
    /// A missing value may have none.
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

/// In the order of the wire, so that of two with one name the later can hold.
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
                [Kind::Bytes, Kind::Floats, Kind::Wholes].get(number.wrapping_sub(1) as usize)
            {
                (feature.kind, feature.list) = (Some(kind), list);
            }
            Ok(())
        }),
        _ => Ok(()),
    })?;
    Ok(feature)
}

impl<'a> Feature<'a> {
    /// Each string, or each run of packed numbers. A number that is not packed is a run of one.
    pub(super) fn runs(&self, mut each: impl FnMut(&'a [u8]) -> Parsed<()>) -> Parsed<()> {
        fields(self.list, |number, run| if number == 1 { each(run) } else { Ok(()) })
    }

    /// The number of values. If this succeeds, so does decoding them.
    pub(super) fn count(&self) -> Parsed<usize> {
        let mut count = 0;
        self.runs(|run| {
            count += match self.kind {
                Some(Kind::Floats) if run.len() % 4 == 0 => run.len() / 4,
                Some(Kind::Wholes) if run.last().is_none_or(|last| *last < 0x80) => {
                    run.iter().filter(|byte| **byte < 0x80).count()
                }
                Some(Kind::Bytes) => 1,
                _ => return Err(MALFORMED),
            };
            Ok(())
        })?;
        Ok(count)
    }
}

pub(super) fn floats(run: &[u8]) -> impl Iterator<Item = f32> {
    run.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// Bits past the 64th are dropped, as protobuf has it.
pub(super) fn wholes(run: &[u8]) -> impl Iterator<Item = i64> {
    run.split_inclusive(|byte| *byte < 0x80)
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
        wholes: Option<Wholes>,
    }

    #[derive(Clone, PartialEq, Message)]
    struct Floats {
        #[prost(float, repeated, packed = "false", tag = "1")]
        values: Vec<f32>,
    }

    #[derive(Clone, PartialEq, Message)]
    struct Wholes {
        #[prost(int64, repeated, tag = "1")]
        values: Vec<i64>,
        #[prost(string, tag = "9")]
        unknown: String,
    }

    proptest! {
        #![proptest_config(crate::data::seeded(2000))]

        #[test]
        fn what_prost_writes_comes_back(reals in prop::collection::vec(-1e9..1e9_f32, 0..9), integers: Vec<i64>, unknown: String) {
            let map = BTreeMap::from([
                ("a".to_owned(), Lists { floats: Some(Floats { values: reals.clone() }), wholes: None }),
                ("b".to_owned(), Lists { floats: None, wholes: Some(Wholes { values: integers.clone(), unknown }) }),
                ("c".to_owned(), Lists::default()),
            ]);
            let (bytes, mut found) = (Example { features: Features { map } }.encode_to_vec(), Vec::new());
            features(&bytes, &mut found).unwrap();
            let (mut first, mut second) = (Vec::new(), Vec::new());
            found[0].runs(|run| { first.extend(floats(run)); Ok(()) }).unwrap();
            found[1].runs(|run| { second.extend(wholes(run)); Ok(()) }).unwrap();
            prop_assert_eq!((found[0].count(), found[1].count(), found[2].kind), (Ok(reals.len()), Ok(integers.len()), None));
            prop_assert_eq!((first, second), (reals, integers));
        }

        #[test]
        fn any_bytes_give_an_error_or_as_many_values_as_were_counted(tail in prop::collection::vec(prop::sample::select(vec![0_u8, 1, 2, 8, 10, 0x80, 0xff]), 0..14)) {
            let feature = Feature { name: b"", kind: Some(Kind::Wholes), list: &tail };
            let mut decoded = 0;
            let outcome = feature.runs(|run| { decoded += wholes(run).count(); Ok(()) });
            prop_assert!(feature.count().is_err() || (outcome.is_ok() && feature.count() == Ok(decoded)));
            let _ = features(&tail, &mut Vec::new());
        }
    }
}
