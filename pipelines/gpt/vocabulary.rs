//! What a token is: a byte, one of a tokenizer's, or an id that the data holds already.

use std::fmt;
use std::path::PathBuf;

use epochflow::data::{Packing, Tokenizer};
use epochflow::prelude::*;

/// The usual names of the token that ends a document, in the order in which they are tried.
const END_TOKENS: [&str; 6] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"];

#[derive(clap::Args)]
pub struct Tokens {
    /// A Hugging Face tokenizer.json; without one, a token is a byte
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,

    /// The number of token ids, for data that holds ids; by default the tokenizer's
    #[arg(long, value_name = "N", value_parser = 1..=1 << 24)]
    vocabulary: Option<i64>,

    /// The id or the name of the token that ends a document; by default the tokenizer's, or else 0
    #[arg(long, value_name = "TOKEN")]
    end_token: Option<String>,
}

#[derive(Clone)]
pub struct Vocabulary {
    pub size: i64,
    pub end_token: u32,
    holds_ids: bool,
    tokenizer: Option<Tokenizer>,
}

impl Vocabulary {
    pub fn new(Tokens { tokenizer, vocabulary, end_token }: &Tokens) -> Result<Self> {
        let tokenizer =
            tokenizer.as_ref().map(Tokenizer::load).transpose()?.map(Tokenizer::without_special_tokens);
        let size =
            vocabulary.unwrap_or(tokenizer.as_ref().map_or(256, |tokenizer| tokenizer.vocab_size() as i64));
        let id_of = |name: &str| tokenizer.as_ref()?.token_to_id(name);
        let end = match end_token {
            Some(token) => token.parse().ok().or_else(|| id_of(token)),
            None => Some(END_TOKENS.into_iter().find_map(id_of).unwrap_or_else(|| {
                tokenizer.iter().for_each(|_| eprintln!("note: the tokenizer has no usual end token, so 0 ends a document; --end-token names another"));
                0
            })),
        };
        let end_token = end.filter(|&id| i64::from(id) < size).ok_or_else(|| {
            Error::user(format!("the end token is not among the {size} tokens; give --end-token an id below that, or a name in the tokenizer"))
        })?;
        Ok(Self { size, end_token, holds_ids: vocabulary.is_some(), tokenizer })
    }

    /// Adds the stages from the documents in `column` to sequences.
    pub fn sequences(&self, documents: Pipeline, column: &str, context: i64) -> Pipeline {
        let packing = |column| Packing::new(column, context as u64, self.end_token);
        if let Some(tokenizer) = &self.tokenizer {
            return documents.tokenize(tokenizer, [column]).pack(packing("input_ids"));
        }
        // Packing takes both, and would mistake bytes for ids or ids for bytes.
        let holds_ids = self.holds_ids;
        let name = column.to_owned();
        let check = move |samples: &Samples| match (holds_ids, samples.column(&name)?.data_type().is_nested())
        {
            (false, true) => {
                Err(Error::user("the data holds token ids; give their number with --vocabulary"))
            }
            (true, false) => {
                Err(Error::user("--vocabulary is for token ids, and this data is text; give --tokenizer too"))
            }
            _ => Ok(samples.records().clone()),
        };
        documents.map(check).pack(packing(column))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match &self.tokenizer {
            Some(tokenizer) => tokenizer.encode(text),
            None if self.holds_ids => {
                Err(Error::user("--sample cannot turn text into this data's ids; give --tokenizer too"))
            }
            None => Ok(text.bytes().map(u32::from).collect()),
        }
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.tokenizer {
            Some(tokenizer) => tokenizer.decode(ids),
            None => {
                Ok(String::from_utf8_lossy(&ids.iter().map(|&id| id as u8).collect::<Vec<_>>()).into_owned())
            }
        }
    }
}

impl fmt::Display for Vocabulary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} tokens with the end token {}", self.size, self.end_token)?;
        self.tokenizer.iter().try_for_each(|tokenizer| write!(formatter, ", from {tokenizer:?}"))
    }
}
