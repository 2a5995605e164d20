//! From bytes to text, and from offsets in it to lines and columns.

use super::{Position, Refusal};

/// Reads UTF-8 or UTF-16, which PowerShell writes, and ends every line with `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, Refusal> {
    let text = match bytes {
        [0x1f, 0x8b, ..] => {
            return Err(Position::START.refuse("it is compressed; run it through gunzip"));
        }
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Position::START.refuse("it is UTF-32; save it as UTF-8"));
        }
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(error) => {
                let valid = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
                let cause = format!(
                    "byte {:#04x} is not UTF-8; save the file as UTF-8",
                    bytes[valid.len()]
                );
                return Err(position(&valid, valid.len()).refuse(cause));
            }
        },
    };
    if !text.starts_with('\u{feff}') && !text.contains('\r') {
        return Ok(text);
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Refusal> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let decoded = char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok);
    let mut text = String::new();
    for character in decoded.chain(odd_byte.iter().map(|_| None)) {
        let broken = || {
            position(&text, text.len()).refuse("this is not valid UTF-16; save the file as UTF-8")
        };
        text.push(character.ok_or_else(broken)?);
    }
    Ok(text)
}

/// Turns Markdown fences and shell prompts into spaces, so that positions stay as they are.
pub(super) fn blank_out_pasted_lines(text: &mut String) -> bool {
    let is_pasted = |line: &str| {
        let line = line.trim();
        let is_fence =
            line.strip_prefix("```").is_some_and(|name| name.chars().all(char::is_alphanumeric));
        is_fence || line == "$" || (line.starts_with("$ ") && !line.contains('{'))
    };
    if !text.split('\n').any(is_pasted) {
        return false;
    }
    let mut kept = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        kept.push_str(if is_pasted(line) { "\n" } else { line });
    }
    *text = kept;
    true
}

pub(super) fn position(text: &str, offset: usize) -> Position {
    let before = &text[..text.floor_char_boundary(offset)];
    let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
    Position {
        line: before.bytes().filter(|&byte| byte == b'\n').count() + 1,
        column: before[line_start..].chars().count() + 1,
    }
}

/// Quotes the input's own text for a message: short, and harmless to a terminal.
pub fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(60)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
