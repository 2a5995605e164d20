//! A stock client that commits and aborts for as long as a test runs, and the check that each
//! transaction is whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::client::Client;
use crate::feed::Feed;
use crate::history::Entry;
use crate::process::{Process, read_text, tail};
use crate::wait::{PATIENCE, eventually};

/// What a client was told of a transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It asked for a commit, and got it.
    Committed,
    /// It asked for an abort, and got it.
    Aborted,
    /// It failed before asking for a commit.
    Failed,
    /// Its commit failed, and may have taken place.
    Unknown,
}

/// By writer and number.
type Outcomes = BTreeMap<(String, u64), Outcome>;

/// Feeds a [`crate::StockClient`]'s `transact`. It aborts every third transaction.
#[derive(Debug)]
pub struct Transactor {
    client: Process,
    feed: Feed,
}

impl Transactor {
    /// Each transaction writes to this many partitions.
    pub const PARTITIONS: i32 = 3;

    /// Starts `client`, and asks it for up to `per_second` transactions a second. Each waits for
    /// the last one's outcome, so that a slow client builds up no backlog.
    pub fn start(client: Command, name: &str, per_second: u32) -> Result<Self> {
        let (client, input) = Process::start_with_pipe(client)?;
        let (name, output) = (name.to_owned(), client.stdout_file().to_owned());
        let feed = Feed::start(input, per_second, move |number| {
            let wish = if number % 3 == 1 { "abort" } else { "commit" };
            let is_idle = read_text(&output).lines().count() as u64 == number;
            is_idle.then(|| format!("{wish} {name}-{number}\n"))
        });
        Ok(Self { client, feed })
    }

    /// Waits for this outcome of a transaction that was asked for after this call.
    pub async fn wait_for(&mut self, wanted: Outcome) -> Result<()> {
        let from = self.feed.sent();
        let has_one = |output: &str| {
            let lines = output.lines().rev().filter_map(parse_line);
            let mut new = lines.take_while(|((_, number), _)| *number >= from);
            new.any(|(_, outcome)| outcome == wanted).then_some(())
        };
        self.client.wait_for_output(&format!("a new transaction is {wanted:?}"), has_one).await
    }

    /// Stops, and adds its outcomes to `history`. If any is a failure, it prints what the client said.
    pub async fn finish(self, history: &mut TransactionHistory) -> Result<()> {
        self.feed.stop();
        let output = self.client.finish_within(2 * PATIENCE).await?;
        let complaints = tail(&output.stderr, 20);
        let (outcomes, sent) = (parse(&output.success()?)?, self.feed.sent());
        if outcomes.values().any(|it| matches!(it, Outcome::Failed | Outcome::Unknown)) {
            eprintln!("{complaints}");
        }
        ensure!(outcomes.len() as u64 == sent, "{} of {sent} transactions ended", outcomes.len());
        history.outcomes.extend(outcomes);
        Ok(())
    }
}

fn parse(output: &str) -> Result<Outcomes> {
    let parse = |line| parse_line(line).with_context(|| format!("a client printed {line:?}"));
    output.lines().map(parse).collect()
}

fn parse_line(line: &str) -> Option<((String, u64), Outcome)> {
    let (outcome, value) = line.split_once(' ')?;
    let (writer, number) = value.rsplit_once('-')?;
    let outcome = match outcome {
        "committed" => Outcome::Committed,
        "aborted" => Outcome::Aborted,
        "failed" => Outcome::Failed,
        "unknown" => Outcome::Unknown,
        _ => return None,
    };
    Some(((writer.into(), number.parse().ok()?), outcome))
}

/// All that happened to a topic that only [`Transactor`]s wrote to.
#[derive(Debug, Default)]
pub struct TransactionHistory {
    outcomes: Outcomes,
    /// What `read_committed` consumers were given along the way.
    pub consumed: Vec<Entry>,
    /// The whole topic, read with `read_committed` once everything was over.
    pub log: Vec<Entry>,
}

impl TransactionHistory {
    /// How many transactions had this outcome.
    pub fn count(&self, wanted: Outcome) -> usize {
        self.outcomes.values().filter(|&&outcome| outcome == wanted).count()
    }

    /// Fails unless the offset of a writer's group is the number of its last transaction in the log.
    pub async fn check_offset(&self, client: &Client, topic: &str, writer: &str) -> Result<()> {
        let last = self.log.iter().filter(|it| it.writer == writer).map(|it| it.number).max();
        eventually("the offset is that of the last commit", async || {
            let offset = client.committed_offsets(writer, topic).await?[0];
            ensure!(offset.try_into().ok() == last, "{writer} is at {offset}, not {last:?}");
            Ok(())
        })
        .await
    }

    /// Fails unless each commit is there whole, once and in order, and no abort was ever read.
    pub fn check(&self) -> Result<()> {
        for outcome in [Outcome::Committed, Outcome::Aborted] {
            ensure!(self.count(outcome) > 0, "no transaction was {outcome:?}");
        }
        let found = self.anomalies();
        let first = found[..found.len().min(20)].join("\n");
        ensure!(found.is_empty(), "{} anomalies, first:\n{first}", found.len());
        Ok(())
    }

    fn anomalies(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut reached = BTreeMap::<_, BTreeSet<_>>::new();
        let mut latest = HashMap::new();
        for entry in &self.log {
            let partitions = reached.entry((entry.writer.clone(), entry.number)).or_default();
            let previous = latest.insert((entry.partition, &entry.writer), entry.number);
            if !partitions.insert(entry.partition) {
                found.push(format!("duplicated: {entry}"));
            } else if previous > Some(entry.number) {
                found.push(format!("reordered: {entry} follows a later one"));
            }
        }
        for (key @ (writer, number), partitions) in &reached {
            let outcome = self.outcomes.get(key);
            if !matches!(outcome, Some(Outcome::Committed | Outcome::Unknown)) {
                found.push(format!("uncommitted: {writer}-{number} is read, but was {outcome:?}"));
            } else if partitions.len() != Transactor::PARTITIONS as usize {
                found.push(format!("torn: {writer}-{number} is only in {partitions:?}"));
            }
        }
        for (key @ (writer, number), &outcome) in &self.outcomes {
            if outcome == Outcome::Committed && !reached.contains_key(key) {
                found.push(format!("lost: {writer}-{number} was committed"));
            }
        }
        let stored: HashMap<_, _> =
            self.log.iter().map(|entry| ((entry.partition, entry.offset), entry)).collect();
        for entry in &self.consumed {
            if stored.get(&(entry.partition, entry.offset)) != Some(&entry) {
                found.push(format!("dirty: {entry} was consumed, and is not in the log"));
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: &str = "0 0 a-0\n1 0 a-0\n2 0 a-0\n";

    fn kinds(outcomes: &str, consumed: &str, log: &str) -> Vec<String> {
        let [consumed, log] = [consumed, log].map(|text| Entry::parse_all(text).unwrap());
        let history = TransactionHistory { outcomes: parse(outcomes).unwrap(), consumed, log };
        history.anomalies().iter().map(|it| it.split(':').next().unwrap().into()).collect()
    }

    #[test]
    fn an_unanswered_commit_may_go_either_way() {
        assert_eq!(kinds("unknown a-0\nunknown a-1\naborted a-2", "1 0 a-0\n", WHOLE), [""; 0]);
    }

    #[test]
    fn each_kind_of_damage_is_found() {
        assert_eq!(kinds("committed a-0", "", ""), ["lost"]);
        assert_eq!(kinds("unknown a-0", "", "0 0 a-0\n1 0 a-0\n"), ["torn"]);
        assert_eq!(kinds("aborted a-0", "", WHOLE), ["uncommitted"]);
        assert_eq!(kinds("failed a-0", "", WHOLE), ["uncommitted"]);
        assert_eq!(kinds("aborted a-0", "0 0 a-0\n", ""), ["dirty"]);
        assert_eq!(kinds("committed a-0", "", &format!("{WHOLE}0 2 a-0\n")), ["duplicated"]);
        let swapped = "0 0 a-1\n0 2 a-0\n1 0 a-0\n1 2 a-1\n2 0 a-0\n2 2 a-1\n";
        assert_eq!(kinds("committed a-0\ncommitted a-1", "", swapped), ["reordered"]);
        assert!(TransactionHistory::default().check().is_err());
    }
}
