//! Turns texts into the ids of a Hugging Face tokenizer.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, PrimitiveArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field, Int32Type, UInt8Type};
use clap::ValueEnum;
use epochflow_io::nesting::{items, rows_with_nulls};
use epochflow_io::schema::{canonical, cast_strictly};
use tokenizers::pipeline::Template;
use tokenizers::{EncodeOptions, Override};

use super::arrays::{NULL, RejectedRows};
use super::samples::Samples;
use crate::{Error, Result};

/// A Hugging Face `tokenizer.json`, for [`Pipeline::tokenize`](crate::Pipeline::tokenize). Clones share it.
///
/// Any padding or truncation that the file asks for is ignored. A model pads with
/// [`Samples::padded`], and only [`max_length`](Self::max_length) limits a row.
#[derive(Clone)]
#[doc(alias("AutoTokenizer", "PreTrainedTokenizerFast"))]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    limit: Option<(usize, TooLong)>,
}

/// What becomes of a row with more tokens than the [limit](Tokenizer::max_length).
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
#[doc(alias = "truncation")]
pub enum TooLong {
    /// It is a [bad row](crate::Source::skip_bad_rows), which ends the run unless those are skipped.
    Error,
    /// Its end is cut off, with a warning. Of a pair, the longer text is cut first. Special tokens stay.
    Truncate,
    /// It is left out, with a warning, and the audit counts it as dropped.
    Drop,
}

/// Samples with their tokens. The rejected rows have none.
pub(crate) struct Tokenized {
    pub(crate) samples: Samples,
    pub(crate) rejected: RejectedRows,
    /// The first row that was cut or left out, and a warning about it.
    pub(crate) too_long: Option<(usize, String)>,
}

/// A token of a text, and the index of its word there.
type Token = (u32, i32);

/// All rows' items of the three columns, and how many each row has.
#[derive(Default)]
struct Columns {
    ids: Vec<i32>,
    type_ids: Vec<u8>,
    word_ids: Vec<i32>,
    lengths: Vec<usize>,
}

/// A column of texts, or of lists of words.
struct Texts {
    texts: StringArray,
    /// Where each row starts among the texts, and where the last ends.
    offsets: OffsetBuffer<i64>,
    has_words: bool,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`, or that of a folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = &if path.is_dir() { path.join("tokenizer.json") } else { path.to_owned() };
        let json = std::fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
        let inner = epochflow_io::errors::catch_decoder_panic(|| tokenizers::from_bytes(json).map_err(Error::data)).map_err(|cause| {
            Error::data(format!("{path:?} cannot be used as a tokenizer ({cause}); give the tokenizer.json that save_pretrained writes"))
        })?;
        Ok(Self { inner: Arc::new(inner), limit: None })
    }

    /// Sets the most tokens in a row, special ones included, and the rule for a row that has more.
    pub fn max_length(self, tokens: usize, too_long: TooLong) -> Self {
        Self { limit: Some((tokens, too_long)), ..self }
    }

    /// Returns the id of a token, such as `<|endoftext|>`.
    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(crate) fn drops_rows(&self) -> bool {
        matches!(self.limit, Some((_, TooLong::Drop)))
    }

    /// Tokenizes one column, or two as pairs.
    pub(crate) fn apply(&self, samples: &Samples, columns: &[String]) -> Result<Tokenized> {
        let template = self.template(columns.len())?;
        let inputs =
            columns.iter().map(|name| Texts::new(samples.column(name)?, name)).collect::<Result<Vec<_>>>()?;
        let mut rejected = RejectedRows::default();
        for name in columns {
            let nulls = rows_with_nulls(samples.column(name)?);
            rejected.bad.extend(nulls.into_iter().map(|row| (row, format!("column {name:?} {NULL}"))));
        }
        let mut tokens = Columns::default();
        let mut too_long = None;
        for row in 0..samples.len() {
            let encoded =
                inputs.iter().map(|input| self.encode(input, row)).collect::<tokenizers::Result<Vec<_>>>();
            let mut texts = encoded.unwrap_or_else(|cause| {
                rejected.bad.entry(row).or_insert(format!("it cannot be tokenized ({cause}); mend the text"));
                Vec::new()
            });
            let length = template.n_special() + texts.iter().map(Vec::len).sum::<usize>();
            if let Some((most, rule)) = self.limit.filter(|(most, _)| length > *most) {
                let problem = format!("{length} tokens, and the limit is {most}");
                match rule {
                    TooLong::Error => drop(
                        rejected.bad.insert(row, format!("it has {problem}; raise the limit, or truncate")),
                    ),
                    TooLong::Drop => drop(rejected.skipped.insert(row)),
                    TooLong::Truncate => {}
                }
                if rule != TooLong::Error && too_long.is_none() {
                    let fate = if rule == TooLong::Drop { "left out" } else { "truncated" };
                    too_long = Some((row, format!("has {problem}, so it and all such rows are {fate}")));
                }
                truncate(&mut texts, most - template.n_special());
            }
            tokens.push(template, &texts);
        }
        let samples = tokens.add_to(samples, inputs.iter().any(|input| input.has_words))?;
        Ok(Tokenized { samples, rejected, too_long })
    }

    /// Returns the special tokens around one text or a pair, after checking that the limit leaves room beside them.
    fn template(&self, texts: usize) -> Result<&Template> {
        let templates = self.inner.get_post_processor();
        let template = match texts {
            1 => templates.single(),
            2 => templates.pair(),
            _ => {
                return Err(Error::settings(format!(
                    "tokenize got {texts} columns; give one, or two for pairs"
                )));
            }
        };
        match self.limit {
            Some((most, _)) if most < template.n_special() + texts => Err(Error::settings(format!(
                "a limit of {most} tokens leaves no room beside the {} special ones; raise it",
                template.n_special()
            ))),
            _ => Ok(template),
        }
    }

    /// Each word of a list is encoded by itself, as with transformers' `is_split_into_words`.
    fn encode(&self, input: &Texts, row: usize) -> tokenizers::Result<Vec<Token>> {
        let options = EncodeOptions::no_specials().with_padding(Override::Off).with_truncation(Override::Off);
        let mut tokens = Vec::new();
        let mut ids = Vec::new();
        for (word, at) in (0..).zip(input.offsets[row] as usize..input.offsets[row + 1] as usize) {
            self.inner.encode_into(input.texts.value(at), &options, &mut ids)?;
            tokens.extend(ids.drain(..).map(|token| (token.id(), word)));
        }
        Ok(tokens)
    }
}

/// Cuts the texts to `room` tokens in all, as Hugging Face's `longest_first` does.
fn truncate(texts: &mut [Vec<Token>], room: usize) {
    match texts {
        [first, second] => {
            let (shorter, longer) =
                if first.len() > second.len() { (second, first) } else { (first, second) };
            shorter.truncate(room / 2);
            longer.truncate(room - shorter.len());
        }
        _ => texts.iter_mut().for_each(|text| text.truncate(room)),
    }
}

impl Texts {
    fn new(column: &ArrayRef, name: &str) -> Result<Self> {
        let lists = items(column);
        let has_words = lists.is_some();
        let (values, lengths) = lists.unwrap_or_else(|| (column.clone(), vec![1; column.len()]));
        if !matches!(canonical(values.data_type()), DataType::Utf8 | DataType::Binary | DataType::Null) {
            return Err(Error::data(format!(
                "column {name:?} holds {}, not texts or lists of words; choose another, or read it with --text",
                column.data_type()
            )));
        }
        let texts = cast_strictly(&values, &DataType::Utf8)
            .map_err(|error| error.within(format!("column {name:?}")))?;
        Ok(Self { texts: texts.as_string().clone(), offsets: OffsetBuffer::from_lengths(lengths), has_words })
    }
}

impl Columns {
    fn push(&mut self, template: &Template, texts: &[Vec<Token>]) {
        let before = self.ids.len();
        let specials = [&template.prefix, &template.infix, &template.suffix];
        let type_ids = [template.a_type_id, template.b_type_id.unwrap_or(0)];
        for (at, specials) in specials.into_iter().enumerate() {
            let specials = specials.iter().map(|(token, type_id)| (token.id(), *type_id, -1));
            let text = texts.get(at).into_iter().flatten().map(|&(id, word)| (id, type_ids[at], word));
            for (id, type_id, word) in specials.chain(text) {
                self.ids.push(id as i32);
                self.type_ids.push(type_id);
                self.word_ids.push(word);
            }
        }
        self.lengths.push(self.ids.len() - before);
    }

    fn add_to(self, samples: &Samples, has_words: bool) -> Result<Samples> {
        let offsets = OffsetBuffer::from_lengths(self.lengths);
        let mut columns = vec![
            ("input_ids", lists::<Int32Type>(self.ids, &offsets)),
            ("token_type_ids", lists::<UInt8Type>(self.type_ids, &offsets)),
        ];
        columns.extend(has_words.then(|| ("word_ids", lists::<Int32Type>(self.word_ids, &offsets))));
        let add =
            |samples: Samples, (name, values)| samples.replace_records(samples.records_with(name, values)?);
        columns.into_iter().try_fold(samples.clone(), add)
    }
}

fn lists<T: ArrowPrimitiveType>(values: Vec<T::Native>, offsets: &OffsetBuffer<i32>) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(T::DATA_TYPE, true));
    Arc::new(ListArray::new(
        item,
        offsets.clone(),
        Arc::new(PrimitiveArray::<T>::new(values.into(), None)),
        None,
    ))
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").field("limit", &self.limit).finish_non_exhaustive()
    }
}
