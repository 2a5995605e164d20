//! From bytes to text, and from offsets in it to lines and columns.

use super::{Position, Refusal};

const NOT_TEXT: &str =
    "this line is not valid UTF-8, nor UTF-16 with a byte order mark; save the file as UTF-8";

/// An input as text, with every line ending in `\n`.
pub struct Decoded {
    pub text: String,
    /// Some bytes didn't decode, and became U+FFFD. They do no harm in text that is ignored.
    is_lossy: bool,
}

impl Decoded {
    /// Reads UTF-8, or UTF-16 by its byte order mark.
    pub fn new(bytes: &[u8]) -> Self {
        let (text, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
        let mut text = text.into_owned();
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        Self { text, is_lossy }
    }

    fn is_damaged(&self, value: &str) -> bool {
        self.is_lossy && value.contains(char::REPLACEMENT_CHARACTER)
    }

    /// Refuses `value`, which was read from offset `at` on, if some of it didn't decode.
    pub fn check(&self, at: usize, value: &str) -> Result<(), Refusal> {
        if !self.is_damaged(value) {
            return Ok(());
        }
        let ahead = self.text.get(at..).and_then(|rest| rest.find(char::REPLACEMENT_CHARACTER));
        Err(position(&self.text, at + ahead.unwrap_or(0)).refuse(NOT_TEXT))
    }

    /// Adds the likely cause to a refusal whose line is not text. UTF-16 without a byte order mark
    /// reads as text with NULs.
    pub(super) fn explain(&self, mut refusal: Refusal) -> Refusal {
        let line =
            self.text.split('\n').nth(refusal.position.line.saturating_sub(1)).unwrap_or_default();
        if (self.is_damaged(line) || line.contains('\0')) && refusal.cause != NOT_TEXT {
            refusal.cause = format!("{} ({NOT_TEXT})", refusal.cause);
        }
        refusal
    }
}

/// Empties the lines of Markdown fences and shell prompts, so that line numbers stay as they are.
/// Returns whether there were any.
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

/// In a list, `2.0` may be a slip for `2,0`, and reading it as 2 would drop a replica.
pub(super) const NO_POINT: &str =
    "a broker id must be a whole number with no point; is that meant as a comma?";
pub(super) const READ_WHOLE: &str = "read numbers that end in .0 as whole numbers";

/// A number without the `.0` that spreadsheets and data frames give it.
pub(super) fn whole(number: &str) -> &str {
    let number = number.trim();
    number.strip_suffix(".0").unwrap_or(number)
}
