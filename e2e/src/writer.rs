//! A stock producer that writes numbered records for as long as a test runs.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::feed::Feed;
use crate::history::Entry;
use crate::process::Process;
use crate::wait::PATIENCE;

/// Feeds `NAME-0`, `NAME-1` and so on to a [`crate::StockClient`]'s producer.
#[derive(Debug)]
pub struct Writer {
    producer: Process,
    feed: Feed,
}

impl Writer {
    /// Starts `producer`, and gives it about `per_second` records a second, each padded by `padding` bytes.
    pub fn start(producer: Command, name: &str, per_second: u32, padding: usize) -> Result<Self> {
        let (producer, input) = Process::start_with_pipe(producer)?;
        let (name, padding) = (name.to_owned(), "x".repeat(padding));
        let feed = Feed::start(input, per_second, move |number| {
            Some(format!("{name}-{number} {padding}\n"))
        });
        Ok(Self { producer, feed })
    }

    /// Waits until each of the topic's `partitions` has acknowledged a record that was sent after this call.
    pub async fn wait_for_progress(&mut self, partitions: usize) -> Result<()> {
        let from = self.feed.sent();
        let all_took_one = |output: &str| match Entry::parse_all(last_lines(output)) {
            Ok(acknowledged) => {
                let new = acknowledged.iter().filter(|entry| entry.number >= from);
                let reached: BTreeSet<_> = new.map(|entry| entry.partition).collect();
                (reached.len() == partitions).then_some(Ok(()))
            }
            Err(garbled) => Some(Err(garbled)),
        };
        self.producer
            .wait_for_output("every partition acknowledges a new write", all_took_one)
            .await?
    }

    /// Stops writing, and returns the acknowledgements. Fails unless every record got one.
    pub async fn finish(self) -> Result<Vec<Entry>> {
        self.feed.stop();
        let acknowledged =
            Entry::parse_all(&self.producer.finish_within(2 * PATIENCE).await?.success()?)?;
        let sent = self.feed.sent();
        ensure!(
            acknowledged.len() as u64 == sent,
            "{} of {sent} writes were acknowledged",
            acknowledged.len()
        );
        Ok(acknowledged)
    }
}

/// Enough to show progress, however long the run.
fn last_lines(output: &str) -> &str {
    output.rmatch_indices('\n').nth(2000).map_or(output, |(newline, _)| &output[newline + 1..])
}
