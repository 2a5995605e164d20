//! Numbered lines for a client's input, at a steady pace.

use std::io::Write;
use std::process::ChildStdin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

#[derive(Debug, Clone, Default)]
pub(crate) struct Feed {
    sent: Arc<AtomicU64>,
    stopped: Arc<AtomicBool>,
}

impl Feed {
    /// `line` makes the line of a number, or gives `None` to be asked again at the next beat.
    pub fn start(
        mut input: ChildStdin,
        per_second: u32,
        line: impl Fn(u64) -> Option<String> + Send + 'static,
    ) -> Self {
        let feed = Self::default();
        let Self { sent, stopped } = feed.clone();
        thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                if let Some(line) = line(sent.load(Ordering::Relaxed)) {
                    sent.fetch_add(1, Ordering::Relaxed);
                    // A client that has died is reported by whoever waits for it.
                    if input.write_all(line.as_bytes()).is_err() {
                        break;
                    }
                }
                thread::sleep(Duration::from_secs(1) / per_second);
            }
        });
        feed
    }

    /// The number of the next line.
    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// Ends the input.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }
}
