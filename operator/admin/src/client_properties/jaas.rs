//! Reads the options in a `sasl.jaas.config`: `Module required name="value" ...;`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

enum Token {
    Text(String),
    Equals,
    End,
}

/// Returns the login module's class and its options. Errors never quote the text.
pub(super) fn parse(text: &str) -> Result<(String, BTreeMap<String, String>), &'static str> {
    let tokens = tokenize(text)?;
    let [Token::Text(module), Token::Text(_control_flag), rest @ ..] = &tokens[..] else {
        return Err("expected a login module and `required`, with no quotes around them");
    };
    let mut rest = rest;
    let mut options = BTreeMap::new();
    while let [Token::Text(name), Token::Equals, Token::Text(value), more @ ..] = rest {
        options.insert(name.clone(), value.clone());
        rest = more;
    }
    match rest {
        [] | [Token::End] => Ok((module.clone(), options)),
        _ => Err("expected one login module, with options as name=\"value\""),
    }
}

fn tokenize(text: &str) -> Result<Vec<Token>, &'static str> {
    let mut characters = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(first) = characters.next() {
        tokens.push(match first {
            _ if first.is_whitespace() => continue,
            '/' if characters.next_if_eq(&'/').is_some() => {
                characters.find(|&next| next == '\n');
                continue;
            }
            '/' if characters.next_if_eq(&'*').is_some() => {
                while characters.next().ok_or("a comment is never closed")? != '*'
                    || characters.next_if_eq(&'/').is_none()
                {}
                continue;
            }
            '=' => Token::Equals,
            ';' => Token::End,
            '"' | '\'' | '“' | '”' | '‘' => {
                // A word processor or a web page curls quotes.
                let end = match first {
                    '“' => '”',
                    '‘' => '’',
                    same => same,
                };
                Token::Text(quoted(&mut characters, end).ok_or("a quote is never closed")?)
            }
            _ => {
                let in_word = |next: &char| !next.is_whitespace() && !matches!(next, '=' | ';');
                let rest = std::iter::from_fn(|| characters.next_if(in_word));
                Token::Text(std::iter::once(first).chain(rest).collect())
            }
        });
    }
    Ok(tokens)
}

/// Escapes are those of Java's `StreamTokenizer`, which Kafka reads this setting with.
fn quoted(characters: &mut Peekable<Chars<'_>>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        text.push(match characters.next()? {
            end if end == quote => return Some(text),
            '\\' => match characters.next()? {
                'a' => '\x07',
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\x0b',
                first @ '0'..='7' => {
                    let more = std::iter::from_fn(|| characters.next_if(|next| next.is_digit(8)));
                    let digits = more.take(if first <= '3' { 2 } else { 1 });
                    digits
                        .fold(first as u8 - b'0', |code, digit| code * 8 + (digit as u8 - b'0'))
                        .into()
                }
                other => other,
            },
            other => other,
        });
    }
}
