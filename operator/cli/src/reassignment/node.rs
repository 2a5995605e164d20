//! A JSON or YAML value that knows where it was.

use std::borrow::Cow;

use super::text::quoted;

/// Keeps a hostile input from filling the memory. A million partitions stay under it.
pub(super) const MAX_NODES: usize = 16_000_000;

pub(super) struct Node<'a> {
    /// Its byte offset in the input.
    pub at: usize,
    pub value: Value<'a>,
}

pub(super) enum Value<'a> {
    Text(Cow<'a, str>),
    /// A number, `true`, `false` or `null`, as written.
    Literal(Cow<'a, str>),
    List(Box<[Node<'a>]>),
    /// Keys and values, with any repeats.
    Map(Box<[(Node<'a>, Node<'a>)]>),
}

impl Node<'_> {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// A scalar as written, with or without quotes.
    pub fn word(&self) -> Option<&str> {
        match &self.value {
            Value::Text(word) | Value::Literal(word) => Some(word),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Literal(word) if word == "null")
    }

    /// What it is, for a message.
    pub fn describe(&self) -> String {
        match &self.value {
            Value::Text(text) => quoted(text),
            Value::Literal(word) => quoted(word).replace('"', ""),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "an object".into(),
        }
    }
}
