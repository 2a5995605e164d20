//! Tests that a machine can't run.

use std::io::Write;

use anyhow::{Result, ensure};

/// Says that the calling test is skipped, and why. With `CI=true` it fails instead.
pub fn skip(why: &str) -> Result<()> {
    let thread = std::thread::current();
    let test = thread.name().filter(|&name| name != "main").map(|name| format!(" {name}"));
    ensure!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI skips nothing, and {why}");
    // Straight to the stream, because the test runner hides what `eprintln!` prints.
    Ok(writeln!(std::io::stderr(), "SKIPPED{}: {why}", test.unwrap_or_default())?)
}
