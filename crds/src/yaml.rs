//! The only module that calls `serde_yaml`, which is no longer maintained.

use serde::Serialize;
use serde_json::Value;
pub use serde_yaml::{Error, from_str};

/// Writes one document, with keys in order, that kubectl reads back unchanged.
///
/// kubectl reads YAML 1.1, in which a topic named `no` or `1_000` is not a string. `serde_yaml`
/// quotes by YAML 1.2, so the text is written here instead.
pub fn to_string<T: Serialize>(value: &T) -> Result<String, Error> {
    let value = serde_json::to_value(value).map_err(<Error as serde::ser::Error>::custom)?;
    let mut text = String::new();
    write_block(&mut text, &value, 0);
    Ok(text)
}

/// Writes `value` from the current column, which is `indent`, to the end of its last line.
fn write_block(text: &mut String, value: &Value, indent: usize) {
    let margin = |first: bool| " ".repeat(if first { 0 } else { indent });
    match (value, one_line(value)) {
        (Value::Object(fields), None) => {
            for (index, (key, field)) in fields.iter().enumerate() {
                *text += &format!("{}{}:", margin(index == 0), string(key));
                let nested = one_line(field).is_none();
                *text += &if nested { format!("\n{}  ", margin(false)) } else { " ".to_owned() };
                write_block(text, field, indent + 2);
            }
        }
        (Value::Array(items), None) => {
            for (index, item) in items.iter().enumerate() {
                *text += &format!("{}- ", margin(index == 0));
                write_block(text, item, indent + 2);
            }
        }
        (_, line) => *text += &format!("{}\n", line.unwrap_or_default()),
    }
}

/// Scalars, empty collections and lists of numbers fit on their key's line.
fn one_line(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(string(text)),
        Value::Array(items) => items.iter().all(Value::is_number).then(|| {
            format!("[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
        }),
        Value::Object(fields) => fields.is_empty().then(|| "{}".to_owned()),
        _ => Some(value.to_string()),
    }
}

fn string(text: &str) -> String {
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && !text.ends_with(' ')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || " ._-/,;()`'".contains(c))
        && !KEYWORDS.iter().any(|keyword| text.eq_ignore_ascii_case(keyword));
    if plain {
        return text.to_owned();
    }
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            '\n' => quoted += "\\n",
            ' '..='~' => quoted.push(c),
            _ => quoted += &format!("\\U{:08X}", u32::from(c)),
        }
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn names_that_yaml_1_1_would_not_read_as_text_are_quoted() {
        for name in
            ["no", "On", "y", "1_000", "0x1f", "1e3", "12:30", "2026-01-01", ".inf", "~", ""]
        {
            assert_eq!(to_string(&json!({"topic": name})).unwrap(), format!("topic: \"{name}\"\n"));
        }
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let value = json!({
            "a": [{"replicas": [3, 1, 2], "b": {"c": null}}, ["x", []], {}],
            "odd: key": "line\nbreak # \"quoted\" \\ \u{85}\u{2028} é",
            "f": 0.5,
        });
        assert_eq!(from_str::<Value>(&to_string(&value).unwrap()).unwrap(), value);
    }
}
