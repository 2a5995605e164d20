//! What clients were told, checked against what the log holds in the end.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use anyhow::{Context, Result, ensure};

/// A record at its place. Its value is `WRITER-NUMBER`, then perhaps a space and padding.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Its partition.
    pub partition: i32,
    /// Its offset, or a negative number where a client acknowledged a write without learning it.
    pub offset: i64,
    /// Who wrote it.
    pub writer: String,
    /// Its place among all that this writer sent.
    pub number: u64,
}

impl Entry {
    /// Parses the `PARTITION OFFSET VALUE` lines that client programs print, but for an unfinished last one.
    pub fn parse_all(output: &str) -> Result<Vec<Self>> {
        let lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        lines
            .map(|line| Self::parse(line).with_context(|| format!("a client printed {line:?}")))
            .collect()
    }

    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let (partition, offset) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        let (writer, number) = words.next()?.rsplit_once('-')?;
        Some(Self { partition, offset, writer: writer.into(), number: number.parse().ok()? })
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}-{} at offset {} of partition {}",
            self.writer, self.number, self.offset, self.partition
        )
    }
}

/// All that happened to one topic, whose writers were idempotent and which never dropped old records.
#[derive(Debug, Default)]
pub struct History {
    /// The writes that were acknowledged.
    pub acknowledged: Vec<Entry>,
    /// What consumers were given along the way.
    pub consumed: Vec<Entry>,
    /// The whole topic, read once everything was over.
    pub log: Vec<Entry>,
}

impl History {
    /// Fails if a record was lost, duplicated, reordered or changed.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.acknowledged.is_empty(), "no write was acknowledged, so nothing was tested");
        let found = self.anomalies();
        ensure!(
            found.is_empty(),
            "{} anomalies, first:\n{}",
            found.len(),
            found[..found.len().min(20)].join("\n")
        );
        Ok(())
    }

    fn anomalies(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut stored = HashMap::new();
        let mut next_offset = BTreeMap::new();
        let mut latest = HashMap::new();
        for entry in &self.log {
            let expected = next_offset.insert(entry.partition, entry.offset + 1).unwrap_or(0);
            if entry.offset != expected {
                found.push(format!("gap: {entry} stands where offset {expected} should"));
            }
            let previous = latest.insert((entry.partition, &entry.writer), entry);
            if let Some(first) = stored.insert((&entry.writer, entry.number), entry) {
                found.push(format!("duplicated: {first}, and {entry}"));
            } else if let Some(previous) =
                previous.filter(|previous| previous.number > entry.number)
            {
                found.push(format!("reordered: {previous}, then {entry}"));
            }
        }
        for (told, entries) in [("acknowledged", &self.acknowledged), ("consumed", &self.consumed)]
        {
            for entry in entries {
                match stored.get(&(&entry.writer, entry.number)) {
                    None => found.push(format!("lost: {entry} was {told}")),
                    Some(&kept)
                        if kept == entry
                            || (entry.offset < 0 && kept.partition == entry.partition) => {}
                    Some(kept) => {
                        found.push(format!("moved: {entry} was {told}, and the log has {kept}"))
                    }
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO: &str = "0 0 a-0\n0 1 a-1\n";

    fn kinds(acknowledged: &str, consumed: &str, log: &str) -> Vec<String> {
        let [acknowledged, consumed, log] =
            [acknowledged, consumed, log].map(|text| Entry::parse_all(text).unwrap());
        let anomalies = History { acknowledged, consumed, log }.anomalies();
        anomalies.iter().map(|anomaly| anomaly.split(':').next().unwrap().into()).collect()
    }

    #[test]
    fn writers_and_partitions_may_interleave_and_unanswered_writes_may_land() {
        let log = "0 0 a-1 padding\n1 0 a-0\n0 1 b-0\n0 2 a-2\n";
        assert_eq!(kinds("0 0 a-1\n1 -1 a-0\n", "0 1 b-0\n0 1 b-0\n0 2 a", log), [""; 0]);
    }

    #[test]
    fn each_kind_of_damage_is_found() {
        assert_eq!(kinds(TWO, "", "0 0 a-0\n"), ["lost"]);
        assert_eq!(kinds("", TWO, "0 0 a-0\n0 1 b-0\n"), ["lost"]);
        assert_eq!(kinds("", "", "0 0 a-0\n0 1 a-0\n"), ["duplicated"]);
        assert_eq!(kinds("", "", "0 0 a-1\n0 1 a-0\n"), ["reordered"]);
        assert_eq!(kinds("0 0 a-1\n", "", TWO), ["moved"]);
        assert_eq!(kinds("", "", "0 0 a-0\n0 2 a-1\n"), ["gap"]);
    }

    #[test]
    fn an_empty_history_proves_nothing() {
        assert!(History::default().check().is_err());
    }
}
