//! Turns texts into the ids of a Hugging Face tokenizer.

use std::fmt;
use std::hash::Hasher;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, PrimitiveArray, RecordBatch, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field, Int32Type, UInt8Type};
use epochflow_io::nesting::{items, rows_with_nulls};
use epochflow_io::schema::{canonical, cast_strictly};
use rayon::prelude::*;
use tokenizers::pipeline::Template;
use tokenizers::{DecodeOptions, EncodeOptions, Override};
use twox_hash::XxHash3_64;

use super::arrays::{NULL, RejectedRows};
use super::manifest::{Manifest, Rows};
use super::samples::Samples;
use super::too_long::TooLong;
use crate::order::Key;
use crate::{Error, Result};

/// Fewer rows than this are not worth another thread.
const ROWS_IN_TASK: usize = 32;

/// A Hugging Face `tokenizer.json`, for [`Pipeline::tokenize`](crate::Pipeline::tokenize). Clones share it.
///
/// Any padding or truncation that the file asks for is ignored. A model pads with
/// [`Samples::padded`], and only [`max_length`](Self::max_length) limits a row.
///
/// ```
/// use epochflow::data::Tokenizer;
/// # let folder = "tests/fixtures/imported-1";
///
/// let tokenizer = Tokenizer::load(folder)?;
/// let ids = tokenizer.encode("the rain")?;
/// assert_eq!(ids.first().copied(), tokenizer.token_to_id("[CLS]"));
/// assert_eq!(tokenizer.decode(&ids)?, "the rain");
/// # Ok::<(), epochflow::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("AutoTokenizer", "PreTrainedTokenizerFast"))]
#[must_use]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    /// A hash of the file.
    file: u64,
    limit: Option<(usize, TooLong)>,
    adds_special_tokens: bool,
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
    word_ids: Option<Vec<i32>>,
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
        let file = XxHash3_64::oneshot(&json);
        let inner = epochflow_io::errors::catch_decoder_panic(|| tokenizers::from_bytes(json).map_err(Error::data)).map_err(|cause| {
            Error::data(format!("{path:?} cannot be used as a tokenizer ({cause}); give the tokenizer.json that save_pretrained writes"))
        })?;
        Ok(Self { inner: Arc::new(inner), file, limit: None, adds_special_tokens: true })
    }

    /// Sets the most tokens in a row, special ones included, and the rule for a row that has more.
    pub fn max_length(self, tokens: usize, too_long: TooLong) -> Self {
        Self { limit: Some((tokens, too_long)), ..self }
    }

    /// Returns the id of a token, such as `<|endoftext|>`.
    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Leaves out the tokens that the file puts around a text, such as `[CLS]`, as [packing](super::Packing) needs.
    ///
    /// A pair is then tokenized as one text, in which `token_type_ids` is 0 as long as the tokens are those of the first.
    /// With no limit, a column that holds ids already is taken as it is.
    #[doc(alias = "add_special_tokens")]
    pub fn without_special_tokens(self) -> Self {
        Self { adds_special_tokens: false, ..self }
    }

    /// Returns the number of rows that an embedding needs: one more than the highest id.
    #[doc(alias = "get_vocab_size")]
    pub fn vocab_size(&self) -> usize {
        self.inner.get_vocab(true).map(|(_, id)| id as usize + 1).max().unwrap_or(0)
    }

    /// Returns the ids that the stage would give one text, but with no limit.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Columns::default();
        tokens.push(self.template(1)?, &[self.encode_words([text]).map_err(Error::data)?]);
        Ok(tokens.ids.into_iter().map(|id| id as u32).collect())
    }

    /// Returns the text of some ids, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, &DecodeOptions::default()).map_err(Error::data)
    }

    pub(crate) fn describe_file(&self) -> String {
        format!("the file with the hash {:016x}", self.file)
    }

    pub(crate) fn drops_rows(&self) -> bool {
        matches!(self.limit, Some((_, TooLong::Drop)))
    }

    /// Tokenizes one column, or two as pairs. With a `cache`, that keeps the tokens for the stage of this name.
    pub(crate) fn apply(
        &self,
        samples: &Samples,
        columns: &[String],
        cache: Option<(&Manifest, &str)>,
    ) -> Result<Tokenized> {
        if let ([name], false, None) = (columns, self.adds_special_tokens, self.limit)
            && items(samples.column(name)?).is_some_and(|(ids, _)| ids.data_type().is_integer())
        {
            let samples =
                samples.replace_records(samples.records_with("input_ids", samples.column(name)?.clone())?)?;
            return Ok(Tokenized { samples, rejected: RejectedRows::default(), too_long: None });
        }
        let inputs =
            columns.iter().map(|name| Texts::new(samples.column(name)?, name)).collect::<Result<Vec<_>>>()?;
        let mut too_long = None;
        let mut encode = || self.encode_rows(&inputs, &mut too_long);
        let rows = match cache {
            Some((manifest, stage)) => {
                let slot = Key::new(samples.identity(0).1).with(samples.len() as u64).named(stage);
                manifest.cache.tokens(slot.bits(), self.fingerprint(&inputs), encode)?
            }
            None => Arc::new(encode()?),
        };
        let mut rejected = rows.rejected.clone();
        for name in columns {
            let nulls = rows_with_nulls(samples.column(name)?);
            rejected.bad.extend(nulls.into_iter().map(|row| (row, format!("column {name:?} {NULL}"))));
        }
        let mut samples = samples.clone();
        for (field, values) in rows.records.schema_ref().fields().iter().zip(rows.records.columns()) {
            samples = samples.replace_records(samples.records_with(field.name(), values.clone())?)?;
        }
        Ok(Tokenized { samples, rejected, too_long })
    }

    /// Returns a hash of all that decides the tokens of these texts.
    fn fingerprint(&self, inputs: &[Texts]) -> u64 {
        let mut hasher = XxHash3_64::new();
        hasher.write(format!("{self:?}").as_bytes());
        for Texts { texts, offsets, .. } in inputs {
            let starts = texts.value_offsets();
            hasher.write(bytemuck::cast_slice(offsets));
            hasher.write(bytemuck::cast_slice(starts));
            hasher.write(&texts.value_data()[starts[0] as usize..starts[texts.len()] as usize]);
        }
        hasher.finish()
    }

    /// Notes the first row that is cut or left out in `too_long`.
    fn encode_rows(&self, inputs: &[Texts], too_long: &mut Option<(usize, String)>) -> Result<Rows> {
        let template = self.template(inputs.len())?;
        let specials = template.map_or(0, Template::n_special);
        let encode = |row| match inputs {
            [first, second] if !self.adds_special_tokens && !first.has_words && !second.has_words => {
                self.encode_joined(first.texts.value(row), second.texts.value(row))
            }
            _ => inputs.iter().map(|input| self.encode_row(input, row)).collect(),
        };
        let rows = (0..inputs[0].offsets.len() - 1).into_par_iter().with_min_len(ROWS_IN_TASK);
        let encoded: Vec<tokenizers::Result<Vec<_>>> = rows.map(encode).collect();
        let mut rejected = RejectedRows::default();
        let mut tokens = Columns {
            word_ids: inputs.iter().any(|input| input.has_words).then(Vec::new),
            ..Columns::default()
        };
        for (row, encoded) in encoded.into_iter().enumerate() {
            let mut texts = encoded.unwrap_or_else(|cause| {
                rejected.bad.insert(row, format!("it cannot be tokenized ({cause}); mend the text"));
                Vec::new()
            });
            let length = specials + texts.iter().map(Vec::len).sum::<usize>();
            if let Some((most, rule)) = self.limit.filter(|(most, _)| length > *most) {
                let warning =
                    rule.apply(row, format!("{length} tokens, and the limit is {most}"), &mut rejected);
                *too_long = too_long.take().or(warning.map(|warning| (row, warning)));
                truncate(&mut texts, most - specials);
            }
            tokens.push(template, &texts);
        }
        Ok(Rows { records: tokens.finish()?, rejected })
    }

    /// Returns the special tokens around one text or a pair, after checking that the limit leaves room beside them.
    fn template(&self, texts: usize) -> Result<Option<&Template>> {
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
        let template = Some(template).filter(|_| self.adds_special_tokens);
        let specials = template.map_or(0, Template::n_special);
        match self.limit {
            Some((_, TooLong::Split)) => {
                Err(Error::settings("only packing can split a row; choose truncate, drop or error"))
            }
            Some((most, _)) if most < specials + texts => Err(Error::settings(format!(
                "a limit of {most} tokens leaves no room beside the {specials} special ones; raise it"
            ))),
            _ => Ok(template),
        }
    }

    fn encode_row(&self, input: &Texts, row: usize) -> tokenizers::Result<Vec<Token>> {
        self.encode_words(
            (input.offsets[row]..input.offsets[row + 1]).map(|at| input.texts.value(at as usize)),
        )
    }

    /// A second text by itself would get the space that some tokenizers put before a text.
    fn encode_joined(&self, first: &str, second: &str) -> tokenizers::Result<Vec<Vec<Token>>> {
        let alone = self.encode_words([first])?;
        let mut joined = self.encode_words([&[first, second].concat()[..]])?;
        let rest =
            joined.split_off(alone.iter().zip(&joined).take_while(|(alone, joined)| alone == joined).count());
        Ok(vec![joined, rest])
    }

    /// Each word is encoded by itself, as with transformers' `is_split_into_words`.
    fn encode_words<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> tokenizers::Result<Vec<Token>> {
        let options = EncodeOptions::no_specials().with_padding(Override::Off).with_truncation(Override::Off);
        let mut tokens = Vec::new();
        let mut ids = Vec::new();
        for (word, text) in (0..).zip(words) {
            self.inner.encode_into(text, &options, &mut ids)?;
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
                "column {name:?} holds {}, not texts or lists of words; choose another, or for numbers that are text give --text",
                column.data_type()
            )));
        }
        let texts = cast_strictly(&values, &DataType::Utf8)
            .map_err(|error| error.within(format!("column {name:?}")))?;
        Ok(Self { texts: texts.as_string().clone(), offsets: OffsetBuffer::from_lengths(lengths), has_words })
    }
}

impl Columns {
    fn push(&mut self, template: Option<&Template>, texts: &[Vec<Token>]) {
        let before = self.ids.len();
        let specials =
            template.map_or([&[][..]; 3], |template| [&template.prefix, &template.infix, &template.suffix]);
        let type_ids =
            template.map_or([0, 1], |template| [template.a_type_id, template.b_type_id.unwrap_or(0)]);
        for (at, specials) in specials.into_iter().enumerate() {
            let specials = specials.iter().map(|(token, type_id)| (token.id(), *type_id, -1));
            let text = texts.get(at).into_iter().flatten().map(|&(id, word)| (id, type_ids[at], word));
            for (id, type_id, word) in specials.chain(text) {
                self.ids.push(id as i32);
                self.type_ids.push(type_id);
                self.word_ids.iter_mut().for_each(|word_ids| word_ids.push(word));
            }
        }
        self.lengths.push(self.ids.len() - before);
    }

    fn finish(self) -> Result<RecordBatch> {
        let offsets = OffsetBuffer::from_lengths(self.lengths);
        let mut columns = vec![
            ("input_ids", lists::<Int32Type>(self.ids, &offsets)),
            ("token_type_ids", lists::<UInt8Type>(self.type_ids, &offsets)),
        ];
        columns.extend(self.word_ids.map(|word_ids| ("word_ids", lists::<Int32Type>(word_ids, &offsets))));
        Ok(RecordBatch::try_from_iter(columns)?)
    }
}

fn lists<T: ArrowPrimitiveType>(mut values: Vec<T::Native>, offsets: &OffsetBuffer<i32>) -> ArrayRef {
    values.shrink_to_fit();
    let item = Arc::new(Field::new_list_field(T::DATA_TYPE, true));
    Arc::new(ListArray::new(
        item,
        offsets.clone(),
        Arc::new(PrimitiveArray::<T>::new(values.into(), None)),
        None,
    ))
}

/// A resume compares this text, and shows it if it differs.
impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.describe_file())?;
        if let Some((tokens, rule)) = self.limit {
            write!(formatter, ", up to {tokens} tokens ({rule:?})")?;
        }
        formatter.write_str(if self.adds_special_tokens { "" } else { ", without special tokens" })
    }
}
