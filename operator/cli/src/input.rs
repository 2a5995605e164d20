//! Reads the files that users name, and their answers.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::output;
use crate::reassignment::{self, Half, MAX_BYTES, Reassignment};

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Asks a question, and reads whether the answer is yes.
pub fn confirm(question: &str) -> Result<bool> {
    output::tell(format_args!("{question} Type yes to go on:"));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("can't read the answer")?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// What messages call the file.
pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

/// Reads a file, or standard input for `-`, unless it is too large.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let too_large = || format!("{} is larger than 256MiB; split it", name(path));
    let unreadable = || format!("can't read {}", name(path));
    let source: Box<dyn Read> = if is_stdin(path) {
        if io::stdin().is_terminal() {
            output::note("reading standard input; paste the text, then press Ctrl-D");
        }
        Box::new(io::stdin())
    } else {
        let file = File::open(path).with_context(unreadable)?;
        ensure!(file.metadata().with_context(unreadable)?.len() <= MAX_BYTES as u64, too_large());
        Box::new(file)
    };
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(bytes.len() <= MAX_BYTES, too_large());
    Ok(bytes)
}

/// Reads placements in any form, and says what was repaired.
pub fn reassignment(path: &Path, rollback: bool) -> Result<Reassignment> {
    let half = if rollback { Half::Current } else { Half::Proposed };
    let read = reassignment::read(&read(path)?, half).with_context(|| name(path))?;
    read.notes.iter().for_each(output::note);
    Ok(read)
}
