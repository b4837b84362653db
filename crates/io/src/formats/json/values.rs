//! Hands a line's values to a sink as they are parsed. A tree of them would take fifty times the line's size.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Number;

use crate::errors::excerpt;

/// Python writes these bare, which is not JSON. They are read as if they were in quotes.
pub(super) const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

pub(super) enum Scalar<'a> {
    Null,
    Boolean(bool),
    Number(Number),
    Text(&'a str),
}

/// Takes one value. By default it passes over the contents of a list or an object.
pub(super) trait Sink: Sized {
    fn scalar(self, value: Scalar);

    fn list<'de, A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Feed(Skip))?.is_some() {}
        Ok(())
    }

    fn object<'de, A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(Feed(Skip), Feed(Skip))?.is_some() {}
        Ok(())
    }
}

/// Unlike serde's `IgnoredAny`, this checks numbers, escapes and depth as any other sink does.
pub(super) struct Skip;

impl Sink for Skip {
    fn scalar(self, _: Scalar) {}
}

/// A string takes an object's key.
impl Sink for &mut String {
    fn scalar(self, value: Scalar) {
        if let Scalar::Text(text) = value {
            text.clone_into(self);
        }
    }
}

/// Gives the parser's next value to a sink.
pub(super) struct Feed<S>(pub(super) S);

impl<'de, S: Sink> DeserializeSeed<'de> for Feed<S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<S: Sink> Feed<S> {
    fn scalar<E>(self, value: Scalar) -> Result<(), E> {
        self.0.scalar(value);
        Ok(())
    }
}

impl<'de, S: Sink> Visitor<'de> for Feed<S> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.scalar(Scalar::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.scalar(Scalar::Boolean(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.scalar(Scalar::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.scalar(Scalar::Number(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.scalar(Number::from_f64(value).map_or(Scalar::Null, Scalar::Number))
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.scalar(Scalar::Text(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        self.0.list(items)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<(), A::Error> {
        self.0.object(entries)
    }
}

/// A line that is known to be one object, so that a sink never gets half of a row.
pub(super) struct Object<'a>(Cow<'a, str>);

impl<'a> Object<'a> {
    pub(super) fn check(line: &'a str) -> Result<Self, String> {
        let checked = parse(line, Skip).map(|()| Cow::from(line)).or_else(|cause| {
            let quoted = quote_not_finite(line);
            parse(&quoted, Skip).map(|()| quoted.into()).map_err(|_| cause)
        });
        let problem = match checked {
            Ok(text) if text.starts_with('{') => return Ok(Self(text)),
            Ok(_) => "it is another kind of value".to_owned(),
            Err(cause) => cause.to_string().replace("at line 1 column", "at byte"),
        };
        Err(format!("is not a JSON object ({problem}): {}; write one object for each row", excerpt(line)))
    }

    pub(super) fn feed(&self, sink: impl Sink) {
        parse(&self.0, sink).expect("the line has been parsed before");
    }
}

fn parse(text: &str, sink: impl Sink) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(text);
    Feed(sink).deserialize(&mut parser)?;
    parser.end()
}

fn quote_not_finite(line: &str) -> String {
    let mut quoted = String::new();
    let mut rest = line;
    let mut in_text = false;
    while let Some(first) = rest.chars().next() {
        let word = NOT_FINITE.iter().find(|word| !in_text && rest.starts_with(**word));
        let escaped = if first == '\\' { rest.chars().nth(1).map_or(0, char::len_utf8) } else { 0 };
        let (taken, after) = rest.split_at(word.map_or(first.len_utf8() + escaped, |word| word.len()));
        quoted.extend(if word.is_some() { ["\"", taken, "\""] } else { ["", taken, ""] });
        rest = after;
        in_text = in_text != (first == '"');
    }
    quoted
}
