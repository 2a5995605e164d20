//! YAML, read into the same nodes as JSON.
//!
//! The parser tells positions only with errors. So nodes are numbered, and the position of one is
//! found by reading the text again and failing there.

use std::cell::Cell;
use std::fmt;

use evenkeel_crds::yaml;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::node::{MAX_NODES, Node, Value};
use super::{MAX_DEPTH, Position, Refusal, text};

/// The parser holds a whole document, at some fifty times its size.
const MAX_BYTES: usize = 32 << 20;

const UNKNOWN_FORM: &str = "this is neither reassignment JSON, YAML, nor the output of \
    kafka-reassign-partitions or kafka-topics --describe";

/// The documents that aren't empty.
pub(super) fn parse(text: &str) -> Result<Vec<Node<'static>>, Refusal> {
    check_limits(text)?;
    let documents = read(text, None);
    let is_collection = |node: &Node| matches!(node.value, Value::List(_) | Value::Map(_));
    let is_yaml =
        documents.as_ref().is_ok_and(|all| all.iter().all(|n| is_collection(n) || n.is_null()));
    if let Some(json) = text.find("\n{").filter(|_| !is_yaml && !text.contains("---")) {
        let line = text::position(text, json + 1).line;
        return Err(
            Position::START.refuse(format!("remove the text before the JSON on line {line}"))
        );
    }
    let mut documents = documents.map_err(|error| {
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        position_of(&error).refuse(format!("invalid YAML: {}", cause.escape_debug()))
    })?;
    documents.retain(|node| !node.is_null());
    match documents.iter().find(|node| !is_collection(node)) {
        Some(prose) => Err(position(text, prose.at).refuse(UNKNOWN_FORM)),
        None => Ok(documents),
    }
}

pub(super) fn position(text: &str, ordinal: usize) -> Position {
    read(text, Some(ordinal)).err().map_or(Position::START, |error| position_of(&error))
}

fn position_of(error: &yaml::Error) -> Position {
    Position { line: error.line().unwrap_or(1), column: error.column().unwrap_or(1) }
}

/// The parser takes quadratic time over deep nesting, before it reports any of it.
fn check_limits(text: &str) -> Result<(), Refusal> {
    if text.len() > MAX_BYTES {
        return Err(Position::START.refuse("it is not JSON, and YAML is read only up to 32MiB"));
    }
    let (mut brackets, mut dashes) = (0_usize, 0);
    for (offset, pair) in text.as_bytes().windows(2).enumerate() {
        match pair {
            [b'[' | b'{', _] => brackets += 1,
            [b']' | b'}', _] => brackets = brackets.saturating_sub(1),
            [b'-' | b'?', b' '] => dashes += 1,
            [b' ', _] => {}
            _ => dashes = 0,
        }
        if brackets.max(dashes) > MAX_DEPTH {
            return Err(text::position(text, offset).refuse(too_deep()));
        }
    }
    Ok(())
}

fn too_deep() -> String {
    format!("it is nested deeper than {MAX_DEPTH} levels")
}

fn read(text: &str, fail_at: Option<usize>) -> Result<Vec<Node<'static>>, yaml::Error> {
    let (count, text_bytes) = (&Cell::new(0), &Cell::new(0));
    yaml::documents_with(text, Reader { count, text_bytes, fail_at, depth: 0 })
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    count: &'a Cell<usize>,
    /// Aliases can repeat a long string without end.
    text_bytes: &'a Cell<usize>,
    fail_at: Option<usize>,
    depth: usize,
}

impl Reader<'_> {
    fn number<E: de::Error>(self) -> Result<usize, E> {
        let ordinal = self.count.replace(self.count.get() + 1);
        if Some(ordinal) == self.fail_at
            || ordinal > MAX_NODES / 4
            || self.text_bytes.get() > 2 * MAX_BYTES
        {
            return Err(E::custom("it has too many values to be read at once; split it"));
        }
        Ok(ordinal)
    }

    fn nested<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(too_deep()));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn literal<E: de::Error>(self, word: impl fmt::Debug) -> Result<Node<'static>, E> {
        Ok(Node { at: self.number()?, value: Value::Literal(format!("{word:?}").into()) })
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Node<'static>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Node<'static>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a plain value, a list or a map")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        self.literal(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        self.literal(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
        self.literal(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
        self.literal(value)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        self.literal(format_args!("null"))
    }

    fn visit_none<E: de::Error>(self) -> Result<Self::Value, E> {
        self.visit_unit()
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        self.text_bytes.update(|bytes| bytes + text.len());
        Ok(Node { at: self.number()?, value: Value::Text(text.to_owned().into()) })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let (at, inner, mut items) = (self.number()?, self.nested()?, Vec::new());
        while let Some(item) = access.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(Node { at, value: Value::List(items.into()) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let (at, inner, mut fields) = (self.number()?, self.nested()?, Vec::new());
        while let Some(field) = access.next_entry_seed(inner, inner)? {
            fields.push(field);
        }
        Ok(Node { at, value: Value::Map(fields.into()) })
    }
}
