//! JSON, and what editors, blogs and shell loops make of it.

use std::borrow::Cow;

use super::node::{MAX_NODES, Node, Value};
use super::placements::Collector;
use super::text::quoted;
use super::{MAX_DEPTH, Refusal};

/// What may follow the value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rest {
    Nothing,
    /// The rest of a tool's output, but no more JSON.
    Prose,
}

pub(super) fn recognises(text: &str) -> bool {
    let mut rest = text.trim_start_matches(is_space);
    while let Some(length) = comment_length(rest) {
        let Some(length) = length else { return true };
        rest = rest[length..].trim_start_matches(is_space);
    }
    rest.starts_with(['{', '['])
}

/// Reads the value that begins at `start`.
pub(super) fn parse<'a>(
    text: &'a str,
    start: usize,
    rest: Rest,
    found: &mut Collector,
) -> Result<Node<'a>, Refusal> {
    let mut parser = Parser { text, at: start, nodes: 0, found };
    let node = parser.value(0)?;
    match parser.peek()? {
        // A log line or a prompt.
        Some('[')
            if rest == Rest::Prose && text[parser.at + 1..].starts_with(char::is_alphanumeric) =>
        {
            Ok(node)
        }
        Some('{' | '[') => Err(parser.refuse(
            "a second JSON value begins here, and nothing says which is meant; keep only one",
        )),
        Some(next) if rest == Rest::Nothing || ",]}\"".contains(next) => {
            Err(parser.unexpected("the end of the JSON"))
        }
        _ => Ok(node),
    }
}

struct Parser<'a, 'f, 'l> {
    text: &'a str,
    at: usize,
    nodes: usize,
    found: &'f mut Collector<'l>,
}

impl<'a> Parser<'a, '_, '_> {
    fn value(&mut self, depth: usize) -> Result<Node<'a>, Refusal> {
        let next = self.peek()?;
        let at = self.at;
        self.nodes += 1;
        if self.nodes > MAX_NODES {
            return Err(self.refuse("it has too many values to be read at once; split it"));
        }
        let value = match next {
            Some('{' | '[') if depth == MAX_DEPTH => {
                return Err(self.refuse(format!("it is nested deeper than {MAX_DEPTH} levels")));
            }
            Some('{') => self.map(depth + 1)?,
            Some('[') => self.list(depth + 1)?,
            _ => self.scalar("a value")?,
        };
        Ok(Node { at, value })
    }

    fn list(&mut self, depth: usize) -> Result<Value<'a>, Refusal> {
        self.at += 1;
        let mut items: Vec<Node> = Vec::new();
        loop {
            let next = self.peek()?;
            // After a broker id, a lone comma is where a script's variable was empty.
            let follows_scalar =
                items.last().is_some_and(|item| !matches!(item.value, Value::Map(_)));
            if next == Some(',') || (next == Some(']') && follows_scalar) {
                return Err(self.refuse(
                    "a value is missing from this list; fill it in, or remove the extra comma",
                ));
            }
            if next == Some(']') {
                return Ok(self.close(!items.is_empty(), Value::List(items.into())));
            }
            items.push(self.value(depth)?);
            match self.peek()? {
                Some(',') => self.at += 1,
                Some(']') => return Ok(self.close(false, Value::List(items.into()))),
                _ => return Err(self.unexpected("`,` or `]`")),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value<'a>, Refusal> {
        self.at += 1;
        let mut fields = Vec::new();
        loop {
            if self.peek()? == Some('}') {
                return Ok(self.close(!fields.is_empty(), Value::Map(fields.into())));
            }
            let key = Node { at: self.at, value: self.scalar("a field's name")? };
            if self.peek()? != Some(':') {
                return Err(self.unexpected("`:`"));
            }
            self.at += 1;
            fields.push((key, self.value(depth)?));
            match self.peek()? {
                Some(',') => self.at += 1,
                Some('}') => return Ok(self.close(false, Value::Map(fields.into()))),
                _ => return Err(self.unexpected("`,` or `}`")),
            }
        }
    }

    fn close(&mut self, after_comma: bool, value: Value<'a>) -> Value<'a> {
        if after_comma {
            self.found.note("ignored a trailing comma");
        }
        self.at += 1;
        value
    }

    fn scalar(&mut self, expected: &str) -> Result<Value<'a>, Refusal> {
        let rest = &self.text[self.at..];
        if rest.starts_with(is_double_quote) {
            return self.string(is_double_quote);
        } else if rest.starts_with(is_single_quote) {
            return self.string(is_single_quote);
        }
        // A slash begins a comment, except in a path.
        let signs = if rest.starts_with('/') { ",:[]{}#" } else { ",:[]{}#/" };
        let ends_word = |c: char| is_space(c) || is_double_quote(c) || signs.contains(c);
        let word = &rest[..rest.find(ends_word).unwrap_or(rest.len())];
        if word.is_empty() {
            return Err(self.unexpected(expected));
        }
        self.at += word.len();
        let is_number = word.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte))
            && !word.starts_with(char::is_alphabetic);
        if is_number || ["true", "false", "null"].contains(&word) {
            return Ok(Value::Literal(word.into()));
        }
        self.found.note("read words without quotes as strings");
        Ok(Value::Text(word.into()))
    }

    fn string(&mut self, is_quote: fn(char) -> bool) -> Result<Value<'a>, Refusal> {
        let rest = &self.text[self.at..];
        let mut characters = rest.char_indices();
        let open = characters.next().map_or('"', |(_, open)| open);
        let close = loop {
            match characters.next() {
                None | Some((_, '\n')) => return Err(self.refuse(
                    "this string is not closed on its line; the file may be cut off, or its lines wrapped",
                )),
                Some((_, '\\')) => drop(characters.next()),
                Some((end, close)) if is_quote(close) => break (end, close),
                Some(_) => {}
            }
        };
        if !open.is_ascii() || !close.1.is_ascii() {
            self.found.note("read curly quotes as straight ones");
        } else if open == '\'' {
            self.found.note("read single quotes as double ones");
        }
        let body = &rest[open.len_utf8()..close.0];
        let text = match body.contains('\\') {
            false => Cow::Borrowed(body),
            true => (serde_json::from_str::<String>(&format!("\"{body}\"")).map(Cow::Owned))
                .map_err(|_| self.refuse("this string has an invalid `\\` escape"))?,
        };
        self.at += close.0 + close.1.len_utf8();
        Ok(Value::Text(text))
    }

    /// Moves past spaces and comments, to the next character.
    fn peek(&mut self) -> Result<Option<char>, Refusal> {
        loop {
            let rest = self.text[self.at..].trim_start_matches(is_space);
            self.at = self.text.len() - rest.len();
            let Some(length) = comment_length(rest) else { return Ok(rest.chars().next()) };
            self.at += length.ok_or_else(|| self.refuse("this comment is never closed"))?;
            self.found.note("ignored comments");
        }
    }

    fn unexpected(&self, expected: &str) -> Refusal {
        let rest = self.text[self.at..].lines().next().unwrap_or_default();
        match &rest[..rest.floor_char_boundary(16)] {
            "" => self.refuse(format!("expected {expected}, but the file ends; is it cut off?")),
            next => self.refuse(format!("expected {expected}, but found {}", quoted(next))),
        }
    }

    fn refuse(&self, cause: impl Into<String>) -> Refusal {
        self.found.refuse(self.at, cause)
    }
}

/// `None` if no comment begins the text, and `Some(None)` if one does and never ends.
fn comment_length(text: &str) -> Option<Option<usize>> {
    match text.as_bytes() {
        [b'#', ..] | [b'/', b'/', ..] => Some(Some(text.find('\n').unwrap_or(text.len()))),
        [b'/', b'*', ..] => Some(text[2..].find("*/").map(|end| end + 4)),
        _ => None,
    }
}

/// Web pages add no-break and zero-width spaces.
fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{200b}' | '\u{feff}')
}

fn is_double_quote(character: char) -> bool {
    matches!(character, '"' | '“' | '”' | '„')
}

fn is_single_quote(character: char) -> bool {
    matches!(character, '\'' | '‘' | '’')
}
