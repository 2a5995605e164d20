//! Child processes that never outlive the test, and whose output is kept.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, set_parent_process_death_signal, waitid,
};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::wait::{PATIENCE, eventually};

/// A running program. It is killed when this is dropped, and when the test process dies.
#[derive(Debug)]
pub struct Process {
    child: Child,
    name: String,
    stdout: PathBuf,
    stderr: PathBuf,
    _files: Option<TempDir>,
}

/// What a finished program printed.
#[derive(Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    name: String,
}

/// Runs a program to its end, and returns its standard output if it succeeded.
pub async fn run(command: Command) -> Result<String> {
    Process::start(command)?.finish().await?.success()
}

impl Process {
    /// Starts a program with no input.
    pub fn start(command: Command) -> Result<Self> {
        Self::start_with_input(command, "")
    }

    /// Starts a program that reads `input`, and then the end of its input.
    pub fn start_with_input(command: Command, input: impl AsRef<[u8]>) -> Result<Self> {
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_ref())?;
        stdin.rewind()?;
        Self::start_reading(command, stdin.into())
    }

    /// Starts a program whose input is written as it runs, and ends when the pipe is dropped.
    pub fn start_with_pipe(command: Command) -> Result<(Self, ChildStdin)> {
        let mut process = Self::start_reading(command, Stdio::piped())?;
        let pipe = process.child.stdin.take().expect("its input is a pipe");
        Ok((process, pipe))
    }

    fn start_reading(mut command: Command, stdin: Stdio) -> Result<Self> {
        let files = tempfile::Builder::new().prefix("evenkeel-output-").tempdir()?;
        let (stdout, stderr) = (files.path().join("stdout"), files.path().join("stderr"));
        command.stdin(stdin).stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        let name = describe(&command);
        let child = spawn(command).with_context(|| format!("starting {name}"))?;
        Ok(Self { child, name, stdout, stderr, _files: Some(files) })
    }

    /// Starts a server that appends all that it prints to `log`.
    pub fn start_logging_to(mut command: Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let name = describe(&command);
        let child = spawn(command).with_context(|| format!("starting {name}"))?;
        Ok(Self { child, name, stdout: log.into(), stderr: log.into(), _files: None })
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal, unless the program has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it is reaped, its id may be another process's.
        if let Some(status) = self.exit_status() {
            bail!("{} had already ended ({status})", self.name);
        }
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal)?;
        if signal == Signal::STOP {
            // Its other threads work on until the one that takes the signal gets a core.
            let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            retry_on_intr(|| waitid(WaitId::Pid(pid), stopped))?;
        }
        Ok(())
    }

    /// How the program ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child of ours can be waited for")
    }

    /// All that it has printed to its standard output so far.
    pub fn stdout(&self) -> String {
        read_text(&self.stdout)
    }

    pub(crate) fn stdout_file(&self) -> &Path {
        &self.stdout
    }

    /// All that it has printed to its standard error so far.
    pub fn stderr(&self) -> String {
        read_text(&self.stderr)
    }

    /// Waits until `accept` finds what it wants in the standard output. Fails at once if the program ends first.
    pub async fn wait_for_output<T>(
        &mut self,
        what: &str,
        accept: impl Fn(&str) -> Option<T>,
    ) -> Result<T> {
        let outcome = eventually(what, async || {
            let ended = self.exit_status();
            match (accept(&self.stdout()), ended) {
                (Some(found), _) => Ok(Ok(found)),
                (None, Some(status)) => {
                    Ok(Err(anyhow::anyhow!("it ended ({status}) before {what}")))
                }
                (None, None) => bail!("it has not printed that"),
            }
        })
        .await;
        outcome.flatten().with_context(|| self.last_words())
    }

    /// Waits for the program to end.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.wait_within(PATIENCE).await
    }

    /// Like [`Self::wait`], with a limit of the caller's.
    pub async fn wait_within(&mut self, limit: Duration) -> Result<ExitStatus> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(status) = self.exit_status() {
                return Ok(status);
            }
            ensure!(
                Instant::now() < deadline,
                "still running after {limit:?}: {}",
                self.last_words()
            );
            // Short, because tests time what they run.
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Waits for the program to end, and collects what it printed.
    pub async fn finish(self) -> Result<Output> {
        self.finish_within(PATIENCE).await
    }

    /// Like [`Self::finish`], with a limit of the caller's.
    pub async fn finish_within(mut self, limit: Duration) -> Result<Output> {
        let status = self.wait_within(limit).await?;
        Ok(Output { status, stdout: self.stdout(), stderr: self.stderr(), name: self.name.clone() })
    }

    fn last_words(&self) -> String {
        format!("{}\n{}\n{}", self.name, tail(&self.stdout(), 10), tail(&self.stderr(), 40))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Output {
    /// The standard output, or an error with the end of what it printed if the program failed.
    pub fn success(self) -> Result<String> {
        let Self { status, stdout, stderr, name } = self;
        ensure!(
            status.success(),
            "{name} failed ({status})\n{}\n{}",
            tail(&stdout, 20),
            tail(&stderr, 40)
        );
        Ok(stdout)
    }
}

/// `command` as the last arguments of `wrapper`, with its environment and directory.
pub(crate) fn run_under(mut wrapper: Command, command: &Command) -> Command {
    wrapper.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapper.env(name, value),
            None => wrapper.env_remove(name),
        };
    }
    if let Some(directory) = command.get_current_dir() {
        wrapper.current_dir(directory);
    }
    wrapper
}

pub(crate) fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub(crate) fn tail(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}

/// Linux sends the parent-death signal when the spawning *thread* ends, so one lasting thread spawns them all.
fn spawn(mut command: Command) -> io::Result<Child> {
    type Job = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        thread::spawn(move || {
            for (mut command, reply) in jobs {
                reply.send(command.spawn()).expect("the caller waits for its child");
            }
        });
        sender
    });

    #[allow(unsafe_code)]
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).expect("the spawner never stops");
    child.recv().expect("the spawner answers every job")
}
