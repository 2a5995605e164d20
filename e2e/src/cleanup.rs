//! Undoing what would outlast a killed test.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// A shell that runs a script when this is dropped or the test process dies, however it dies.
#[derive(Debug)]
pub(crate) struct Cleanup {
    shell: Child,
}

impl Cleanup {
    /// `shell` ends in `sh`. The script finds `argument` in `$0`.
    pub fn start(mut shell: Command, script: &str, argument: &std::path::Path) -> Result<Self> {
        // Only the test holds the other end of its input, and Ctrl-C reaches only the test's group.
        let script = format!("trap '' HUP INT TERM; echo ready; read -r _; {script}");
        shell.args(["-c", &script]).arg(argument).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut cleanup = Self { shell: shell.spawn().context("starting a shell")? };
        let output = cleanup.shell.stdout.take().expect("its output is a pipe");
        let mut line = String::new();
        BufReader::new(output).read_line(&mut line)?;
        ensure!(line == "ready\n", "{shell:?} did not start");
        Ok(cleanup)
    }

    pub fn pid(&self) -> u32 {
        self.shell.id()
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        // This closes its input first, and fails only if it has been waited for already.
        let _ = self.shell.wait();
    }
}
