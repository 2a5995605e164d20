//! Standard output and standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result};
pub use evenkeel_planner::count;
use itertools::Itertools;
use serde::Serialize;

use crate::args::Format;

/// Prints a line. A reader that has gone, as `head` does, is no failure, and stops no move.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(format!("{text}\n").as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("can't write to standard output"),
    }
}

/// Prints a value as one line of JSON, or as one YAML document.
pub fn print_value(value: &impl Serialize, format: Format) -> Result<()> {
    match format {
        Format::Json => print(serde_json::to_string(value)?),
        Format::Yaml => {
            print(format_args!("---\n{}", evenkeel_crds::yaml::to_string(value)?.trim_end()))
        }
    }
}

/// Writes a line to standard error, and ignores a failure, which could not be reported.
pub fn tell(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", harmless(&text.to_string()));
}

pub fn note(text: impl Display) {
    tell(format_args!("note: {text}"));
}

/// An error with its causes, leaving out those that a message has repeated already.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |all, cause| {
        if all.contains(&cause) { all } else { format!("{all}: {cause}") }
    })
}

/// Keeps names from files and clusters from steering the terminal.
pub fn harmless(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// Whether bars can be drawn on a stream.
pub fn can_draw(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

/// `1, 2, 3`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().join(", ")
}

/// One indented line for each of the first ten items, and one that counts the rest.
pub fn first_few(items: &[impl Display]) -> String {
    const SHOWN: usize = 10;
    let mut lines: Vec<String> = items.iter().take(SHOWN).map(|item| format!("  {item}")).collect();
    if items.len() > SHOWN {
        lines.push(format!("  and {} more", items.len() - SHOWN));
    }
    lines.join("\n")
}
