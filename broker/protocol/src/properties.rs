//! Reads Java `.properties` files, such as Kafka's `server.properties` and `client.properties`.

use std::fmt;

/// Java's, and the no-break space that web pages put in their place.
const BLANKS: [char; 4] = [' ', '\t', '\x0c', '\u{a0}'];

/// One `key=value`. Its `Debug` leaves the value out, since that may be a password.
#[derive(Clone, PartialEq, Eq)]
pub struct Property {
    pub key: String,
    /// Trailing blanks are kept, as Java keeps them; Kafka trims them for most settings.
    pub value: String,
    /// The line on which it starts, from 1.
    pub line: usize,
}

impl fmt::Debug for Property {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (line {})", self.key, self.line)
    }
}

/// Where and why a file is malformed. It never quotes the file.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
pub struct ParseError {
    pub line: usize,
    pub reason: &'static str,
}

/// Returns the properties in the file's order. Of two with the same key, the later one counts.
///
/// The file is UTF-8, or UTF-16 after a byte order mark. Only comments may hold other bytes.
pub fn parse(file: &[u8]) -> Result<Vec<Property>, ParseError> {
    let (text, _, has_bad_bytes) = encoding_rs::UTF_8.decode(file);
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches(BLANKS)).zip(1..);
    let mut properties = Vec::new();
    while let Some((mut part, line)) = lines.next() {
        // No setting begins as a Markdown fence or a shell's prompt does.
        if ["#", "!", "```", "$ "].iter().any(|start| part.starts_with(start)) {
            continue;
        }
        let mut joined = String::new();
        while let Some(start) = continued(part) {
            joined.push_str(start);
            part = lines.next().map_or("", |(next, _)| next);
        }
        joined.push_str(part);
        // No key with a NUL would match a setting, so `security.protocol` could go unread.
        if joined.contains('\0') || has_bad_bytes && joined.contains(char::REPLACEMENT_CHARACTER) {
            let reason = "it has bytes that are not valid text: save the file as UTF-8";
            return Err(ParseError { line, reason });
        }
        if !joined.is_empty() {
            let (key, value) = split(joined.trim_end_matches('\u{a0}'));
            let unescape = |text| unescape(text).map_err(|reason| ParseError { line, reason });
            properties.push(Property { key: unescape(key)?, value: unescape(value)?, line });
        }
    }
    Ok(properties)
}

/// Escapes a key or a value so that both [`parse`] and Java read it back unchanged.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ (b'\\' | b' ' | b'=' | b':' | b'#' | b'!' | b'`')) => {
                escaped.extend(['\\', byte.into()])
            }
            Ok(byte) if byte.is_ascii_graphic() => escaped.push(byte.into()),
            _ => escaped.push_str(&format!("\\u{unit:04x}")),
        }
    }
    escaped
}

/// The line without its last backslash, if that one isn't itself escaped.
fn continued(line: &str) -> Option<&str> {
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    (backslashes % 2 == 1).then(|| &line[..line.len() - 1])
}

fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    let ends_key = |character: char| {
        let ends = !escaped && (matches!(character, '=' | ':') || BLANKS.contains(&character));
        escaped = !escaped && character == '\\';
        ends
    };
    let (key, rest) = line.split_at(line.find(ends_key).unwrap_or(line.len()));
    let rest = rest.trim_start_matches(BLANKS);
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start_matches(BLANKS))
}

fn unescape(text: &str) -> Result<String, &'static str> {
    // In UTF-16, because a character beyond U+FFFF is escaped as two surrogates.
    let mut units = Vec::with_capacity(text.len());
    let mut characters = text.chars();
    while let Some(mut character) = characters.next() {
        if character == '\\' {
            character = match characters.next() {
                Some('t') => '\t',
                Some('n') => '\n',
                Some('r') => '\r',
                Some('f') => '\x0c',
                Some('u') => {
                    let unit = (0..4)
                        .try_fold(0, |unit, _| Some(unit << 4 | characters.next()?.to_digit(16)?));
                    units
                        .push(unit.ok_or(r"\u needs four hex digits (write \\ for a backslash)")?
                            as u16);
                    continue;
                }
                Some(other) => other,
                None => break,
            };
        }
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).map_err(|_| r"a \u escape is half of a surrogate pair")
}
