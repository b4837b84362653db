//! How a file separates, quotes and escapes its fields.

use std::fmt;

use crate::options::CsvOptions;
use crate::{Error, Result};

const LONGEST_REST: usize = 7;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Dialect {
    /// The separator's first byte.
    pub(super) separator: u8,
    /// Its other bytes, and then zeros.
    pub(super) rest: [u8; LONGEST_REST],
    /// Whether any run of spaces and tabs is one separator.
    pub(super) has_blanks: bool,
    /// Whether quotes enclose a field. Otherwise they are letters.
    pub(super) quotes: bool,
    /// Whether a backslash escapes within quotes, as Spark writes them.
    pub(super) backslashes: bool,
}

impl Dialect {
    pub(super) const BLANKS: Self = Self { has_blanks: true, ..Self::of(b' ') };
    /// MovieLens has this.
    pub(super) const COLONS: Self = Self { rest: *b":\0\0\0\0\0\0", ..Self::of(b':') };

    pub(super) const fn of(separator: u8) -> Self {
        Self { separator, rest: [0; LONGEST_REST], has_blanks: false, quotes: true, backslashes: false }
    }

    /// Returns the dialect with the separator that the options give, if they give one.
    pub(super) fn given(options: &CsvOptions) -> Result<Option<Self>> {
        let is_reserved = |byte: &u8| b"\"\r\n".contains(byte);
        match (options.delimiter.as_deref(), options.separator) {
            (None, None) => Ok(None),
            (None, Some(one)) => {
                match u8::try_from(one).ok().filter(|one| one.is_ascii() && !is_reserved(one)) {
                    Some(one) => Ok(Some(Self::of(one))),
                    None => Err(Error::settings(
                        "--separator must be one ASCII character, and no quote; --delimiter takes others",
                    )),
                }
            }
            (Some("\t" | "tab" | "\\t"), _) => Ok(Some(Self::of(b'\t'))),
            (Some("blanks"), _) => Ok(Some(Self::BLANKS)),
            // Spaces around a field are passed over anyway.
            (Some(text), _) => match text.trim_matches([' ', '\t']).as_bytes() {
                [] if !text.is_empty() => Ok(Some(Self::BLANKS)),
                all @ [first, rest @ ..]
                    if rest.len() <= LONGEST_REST && !all.iter().any(is_reserved) && !rest.contains(&0) =>
                {
                    let mut dialect = Self::of(*first);
                    dialect.rest[..rest.len()].copy_from_slice(rest);
                    Ok(Some(dialect))
                }
                _ => Err(Error::settings(format!(
                    "--delimiter must have 1 to {} bytes, and no quote",
                    LONGEST_REST + 1
                ))),
            },
        }
    }

    /// Returns the ways to quote and to escape that the options leave open. The most usual is last.
    pub(super) fn variants(self, options: &CsvOptions) -> impl Iterator<Item = Self> + use<> {
        let quotes = options.quoting.unwrap_or(true);
        let given = options.backslash_escapes;
        let both = [Self { quotes, backslashes: true, ..self }, Self { quotes, backslashes: false, ..self }];
        both.into_iter().filter(move |dialect| given.is_none_or(|given| given == dialect.backslashes))
    }

    #[inline]
    pub(super) fn rest_len(&self) -> usize {
        self.rest.iter().position(|&byte| byte == 0).unwrap_or(LONGEST_REST)
    }

    /// Returns the length of the separator that `bytes` begin with, if they do.
    #[inline]
    pub(super) fn separator_len(&self, bytes: &[u8]) -> Option<usize> {
        match bytes {
            [b' ' | b'\t', ..] if self.has_blanks => {
                Some(bytes.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count())
            }
            [first, ..] if *first == self.separator && self.rest[0] == 0 => Some(1),
            [first, rest @ ..]
                if *first == self.separator && rest.starts_with(&self.rest[..self.rest_len()]) =>
            {
                Some(1 + self.rest_len())
            }
            _ => None,
        }
    }

    /// Returns the length of the field without quotes that `bytes` begin with.
    #[inline]
    pub(super) fn field_len(&self, bytes: &[u8]) -> usize {
        if self.rest[0] == 0 && !self.has_blanks {
            return bytes
                .iter()
                .position(|&byte| byte == self.separator || byte == b'\n' || byte == b'\r')
                .unwrap_or(bytes.len());
        }
        (0..bytes.len())
            .find(|&at| matches!(bytes[at], b'\n' | b'\r') || self.separator_len(&bytes[at..]).is_some())
            .unwrap_or(bytes.len())
    }
}

/// Shows the flags that would choose it.
impl fmt::Display for Dialect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = [&[self.separator], &self.rest[..self.rest_len()]].concat();
        match whole[..] {
            _ if self.has_blanks => write!(formatter, "--delimiter blanks"),
            [only] => write!(formatter, "--separator {:?}", char::from(only)),
            _ => write!(formatter, "--delimiter {:?}", String::from_utf8_lossy(&whole)),
        }?;
        let answer = |is_so| if is_so { "yes" } else { "no" };
        write!(
            formatter,
            ", --quoting {}, --backslash-escapes {}",
            answer(self.quotes),
            answer(self.backslashes)
        )
    }
}
