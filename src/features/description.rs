//! Features as people write them, and the checks of their settings.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

use super::feature::{Combiner, Feature, Features, Kind, Scale};
use super::word::Word;
use crate::Error;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    kind: KindName,
    column: Option<String>,
    width: Option<usize>,
    log2: Option<f64>,
    scale: Option<Scale>,
    boundaries: Option<Vec<f32>>,
    buckets: Option<u32>,
    words: Option<Vec<Word>>,
    least_count: Option<u64>,
    most_words: Option<usize>,
    keys: Option<Vec<String>>,
    separators: Option<String>,
    embedding: Option<u16>,
    combiner: Option<Combiner>,
    wide: Option<bool>,
    deep: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum KindName {
    Numeric,
    #[serde(alias = "bucketised")]
    Bucketized,
    Identity,
    Vocabulary,
    Hashed,
    Crossed,
}

impl FromStr for Features {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        toml::from_str(text).map_err(Error::settings)
    }
}

impl<'de> Deserialize<'de> for Features {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_descriptions(BTreeMap::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl Features {
    fn from_descriptions(all: BTreeMap<String, Description>) -> Result<Self, String> {
        let kinds: BTreeMap<_, _> = all.iter().map(|(name, one)| (name.clone(), one.kind)).collect();
        let feature = |(name, description): (String, Description)| {
            description.check(&name, &kinds).map_err(|problem| format!("the feature {name:?} {problem}"))
        };
        if all.is_empty() {
            return Err("there are no features; describe at least one".to_owned());
        }
        all.into_iter().map(feature).collect::<Result<_, _>>().map(Self)
    }
}

impl Description {
    /// Takes out each setting that the feature uses, and refuses any that is left over.
    fn check(mut self, name: &str, kinds: &BTreeMap<String, KindName>) -> Result<Feature, String> {
        if name.is_empty() || name.contains(['.', ',']) {
            return Err(
                "cannot have that name; choose one with no dot or comma, and give its `column`".to_owned()
            );
        }
        let kind = self.take_kind(kinds)?;
        let is_crossed = self.kind == KindName::Crossed;
        let has_codes = matches!(self.kind, KindName::Identity | KindName::Vocabulary | KindName::Hashed);
        let embedding = if self.kind == KindName::Numeric { None } else { self.embedding.take() };
        let column = if is_crossed { None } else { self.column.take() };
        let separators = if has_codes { self.separators.take() } else { None };
        let feature = Feature {
            name: name.to_owned(),
            column: column.unwrap_or_else(|| name.to_owned()),
            kind,
            separators: separators.unwrap_or_default().into_bytes(),
            embedding: embedding.map(|width| (width.into(), self.combiner.take().unwrap_or(Combiner::Mean))),
            wide: self.wide.unwrap_or(true),
            deep: self.deep.unwrap_or(true),
        };
        let left = [
            ("column", self.column.is_some()),
            ("width", self.width.is_some()),
            ("log2", self.log2.is_some()),
            ("scale", self.scale.is_some()),
            ("boundaries", self.boundaries.is_some()),
            ("buckets", self.buckets.is_some()),
            ("words", self.words.is_some()),
            ("least_count", self.least_count.is_some()),
            ("most_words", self.most_words.is_some()),
            ("keys", self.keys.is_some()),
            ("separators", self.separators.is_some()),
            ("embedding", self.embedding.is_some() || (embedding.is_some() && !feature.deep)),
            ("combiner", self.combiner.is_some()),
        ];
        match left.into_iter().find(|(_, is_left)| *is_left) {
            Some((key, _)) => Err(format!("has no use for `{key}` with its other settings; leave that out")),
            None if embedding == Some(0) => Err("has an `embedding` of 0; choose 1 or more".to_owned()),
            None if !feature.separators.is_ascii() => {
                Err("has `separators` outside ASCII; choose others".to_owned())
            }
            None => Ok(feature),
        }
    }

    /// Takes out the settings that the kind uses.
    fn take_kind(&mut self, kinds: &BTreeMap<String, KindName>) -> Result<Kind, String> {
        let mut buckets = || {
            self.buckets.take().filter(|&count| count > 0).map(u64::from).ok_or("needs `buckets`, 1 or more")
        };
        Ok(match self.kind {
            KindName::Identity => Kind::Identity(buckets()?),
            KindName::Hashed => Kind::Hashed(buckets()?),
            KindName::Crossed => {
                let keys =
                    self.keys.take().filter(|keys| keys.len() > 1).ok_or("needs two or more `keys`")?;
                if let Some(key) = keys
                    .iter()
                    .find(|key| matches!(kinds.get(*key), Some(KindName::Numeric | KindName::Crossed)))
                {
                    return Err(format!(
                        "cannot cross {key:?}; cross a bucketized feature, or list a cross's own keys"
                    ));
                }
                Kind::Crossed { keys, buckets: buckets()? }
            }
            KindName::Numeric => {
                let width = self.width.take().unwrap_or(1);
                let log2 = self.log2.take();
                if !(1..=1 << 24).contains(&width)
                    || log2.is_some_and(|factor| !(factor > 0.0 && factor.is_finite()))
                {
                    return Err("needs a `width` and a `log2` above 0, if it has them".to_owned());
                }
                Kind::Numeric { width, log2, scale: self.scale.take() }
            }
            KindName::Bucketized => {
                let rises = |all: &Vec<f32>| {
                    all.first().is_some_and(|first| !first.is_nan())
                        && all.is_sorted_by(|low, high| low < high)
                };
                Kind::Bucketized(self.boundaries.take().filter(rises).ok_or("needs `boundaries` that rise")?)
            }
            KindName::Vocabulary => match self.words.take() {
                Some(words) => {
                    let spellings = || {
                        words
                            .iter()
                            .zip(1..)
                            .flat_map(|(word, index)| word.spellings().map(move |text| (text, index)))
                    };
                    let indices: BTreeMap<_, _> = spellings().collect();
                    if indices.len() < spellings().count().max(1) {
                        return Err("needs `words` that all differ, or none to have them learnt".to_owned());
                    }
                    Kind::Listed(indices)
                }
                None => Kind::Learnt {
                    least_count: self.least_count.take().unwrap_or(1),
                    most_words: self.most_words.take().unwrap_or(usize::MAX),
                },
            },
        })
    }
}
