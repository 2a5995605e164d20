//! Reads the files that users name, and their answers.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenkeel_planner::{Broker, Partition, Snapshot};

use crate::output;
use crate::reassignment::{self, Half, MAX_BYTES, Reassignment, check_topic_name, text};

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

/// Reads a snapshot file, and fills in what it may leave out.
pub fn snapshot(path: &Path) -> Result<Snapshot> {
    let input = text::Decoded::new(&read(path)?);
    let advice =
        || format!("{} is not a snapshot as `kubectl evenkeel snapshot` prints it", name(path));
    let mut snapshot: Snapshot = serde_json::from_str(&input.text).with_context(advice)?;
    if let Some(value) = names(&snapshot).find(|value| input.is_damaged(value)) {
        input.check(input.text.find(value).unwrap_or(0), value).with_context(|| name(path))?;
    }
    snapshot.sort();
    check(&snapshot).with_context(|| name(path))?;

    let named = snapshot.partitions.iter().flat_map(|partition| &partition.replicas).copied();
    let unlisted: std::collections::BTreeSet<_> =
        named.filter(|&id| snapshot.broker(id).is_none()).collect();
    if !unlisted.is_empty() {
        output::note(format_args!(
            "took broker {} to be down, since `brokers` leaves it out",
            output::list(&unlisted)
        ));
        snapshot.brokers.extend(unlisted.iter().map(|&id| Broker {
            id,
            down: true,
            ..Broker::default()
        }));
        snapshot.sort();
    }
    let mut partitions = std::mem::take(&mut snapshot.partitions);
    for partition in &mut partitions {
        partition.leader = match partition.leader {
            None => partition.isr().find(|&id| snapshot.is_up(id)),
            // Kafka writes "no leader" as -1.
            Some(id) => (id >= 0).then_some(id),
        };
    }
    Ok(Snapshot { partitions, ..snapshot })
}

fn names(snapshot: &Snapshot) -> impl Iterator<Item = &String> {
    let of_brokers = snapshot.brokers.iter().flat_map(|broker| {
        let paths = broker.disks.iter().map(|disk| &disk.path);
        paths.chain(&broker.rack).chain(&broker.node).chain(broker.hidden_replicas.keys())
    });
    of_brokers.chain(snapshot.partitions.iter().map(|partition| &partition.topic))
}

fn check(snapshot: &Snapshot) -> Result<()> {
    ensure!(!snapshot.brokers.is_empty(), "it lists no brokers");
    ensure!(snapshot.brokers.len() <= 2000, "it lists more than 2,000 brokers");
    ensure!(snapshot.brokers[0].id >= 0, "broker {} has a negative id", snapshot.brokers[0].id);
    if let Some([twice, _]) = snapshot.brokers.array_windows().find(|[a, b]| a.id == b.id) {
        bail!("broker {} is listed twice", twice.id);
    }
    let is_same = |[a, b]: &&[Partition; 2]| (&a.topic, a.partition) == (&b.topic, b.partition);
    if let Some([twice, _]) = snapshot.partitions.array_windows().find(is_same) {
        bail!("{} is listed twice", twice.key());
    }
    let mut total: u128 = 0;
    for partition in &snapshot.partitions {
        check_topic_name(&partition.topic).map_err(|cause| anyhow!(cause))?;
        let (replicas, key) = (&partition.replicas, || partition.key());
        ensure!(partition.partition >= 0, "topic {} has a negative partition", partition.topic);
        ensure!((1..=1000).contains(&replicas.len()), "{} has {} replicas", key(), replicas.len());
        for (at, id) in replicas.iter().enumerate() {
            ensure!(*id >= 0, "{} has a negative broker id", key());
            ensure!(!replicas[..at].contains(id), "{} lists broker {id} twice", key());
        }
        if let Some(leader) = partition.leader.filter(|id| *id >= 0 && !replicas.contains(id)) {
            bail!("{} is led by broker {leader}, which holds no replica of it", key());
        }
        total += u128::from(partition.size_bytes) * replicas.len() as u128;
    }
    ensure!(i64::try_from(total).is_ok(), "its sizes add up to more than 8EiB; are they in bytes?");
    Ok(())
}
