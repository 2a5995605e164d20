//! A compacted topic whose keys are written, changed and deleted throughout.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{encode_batch, produce_to, record};
use evenkeel_e2e::{Client, eventually};
use kafka_protocol::records::Record;

pub const TABLE: &str = "soak-table";
/// Tombstones expire within most faults, so a replica that was away has missed them.
pub const CONFIGS: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "500"),
    ("delete.retention.ms", "1000"),
    ("min.cleanable.dirty.ratio", "0.01"),
];
const PAUSE: Duration = Duration::from_millis(100);
/// A key is changed this many rounds after it is made, and deleted as many after that.
const ROUNDS_APART: u64 = 15;
/// One key in so many is never deleted.
const KEPT: u64 = 10;

/// What is known of a key. No key is used again once it is deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Key {
    Written {
        offset: i64,
    },
    /// Its tombstone has been sent, and not acknowledged.
    Deleting,
    Deleted {
        offset: i64,
    },
}

/// What the writer was told.
#[derive(Default)]
pub struct Table {
    keys: RefCell<BTreeMap<u64, Key>>,
}

impl Table {
    /// Ends only if a write fails for too long.
    pub async fn keep_writing(&self, client: &Client) -> Result<Infallible> {
        let mut round = 0_u64;
        loop {
            let changed = round.checked_sub(ROUNDS_APART);
            let deleted = round.checked_sub(2 * ROUNDS_APART).filter(|key| key % KEPT != 0);
            let keys: Vec<_> = [Some(round), changed, deleted].into_iter().flatten().collect();
            let batch = encode_batch(keys.iter().map(|&key| Record {
                key: Some(key.to_string().into()),
                value: (Some(key) != deleted).then(|| round.to_string().into()),
                ..record("")
            }));
            self.keys.borrow_mut().extend(deleted.map(|key| (key, Key::Deleting)));
            let first = eventually("the compacted topic takes a write", async || {
                let mut leader = client.leader_connection(TABLE, 0).await?;
                produce_to(&mut leader, TABLE, 0, -1, batch.clone()).await
            })
            .await?;
            self.keys.borrow_mut().extend(keys.into_iter().zip(first..).map(|(key, offset)| {
                let is_gone = Some(key) == deleted;
                (key, if is_gone { Key::Deleted { offset } } else { Key::Written { offset } })
            }));
            round += 1;
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Fails if the leader lacks a key's last value, or has a deleted key. Returns how many deleted
    /// keys have left no trace.
    pub async fn check(&self, client: &Client) -> Result<usize> {
        let before = self.keys.borrow().clone();
        let first = last_offsets(client).await?;
        // A value may be read, and its tombstone expire before the read gets there. By the second
        // read, such a value has gone too.
        let second = last_offsets(client).await?;
        let now = self.keys.borrow();
        let mut found = Vec::new();
        for (name, &key) in before.iter().filter(|(name, key)| now.get(name) == Some(key)) {
            let faults = [&first, &second].map(|read| fault_of(key, read.get(name).copied()));
            if let [Some(fault), Some(_)] = faults {
                found.push(format!(
                    "{fault}: key {name} is {key:?}, and the log has {:?}",
                    first.get(name)
                ));
            }
        }
        let shown = found[..found.len().min(20)].join("\n");
        ensure!(found.is_empty(), "{} anomalies in {TABLE}, first:\n{shown}", found.len());
        let deleted = before.iter().filter(|(_, key)| matches!(key, Key::Deleted { .. }));
        Ok(deleted.filter(|(name, _)| !second.contains_key(name)).count())
    }

    /// Checks each replica, by making it the leader.
    pub async fn finish(&self, client: &Client) -> Result<String> {
        let mut replicas = client.wait_until_in_sync(TABLE).await?.remove(0).replicas;
        let mut gone = 0;
        for _ in 0..replicas.len() {
            replicas.rotate_left(1);
            eventually("the next replica leads", async || {
                client.reassign(TABLE, 0, &replicas).await?;
                if client.leader(TABLE, 0).await? != replicas[0] {
                    client.elect_preferred(TABLE, 0).await?;
                }
                ensure!(client.wait_until_in_sync(TABLE).await?[0].leader == Some(replicas[0]));
                Ok(())
            })
            .await?;
            gone =
                self.check(client).await.with_context(|| format!("on broker {}", replicas[0]))?;
            ensure!(gone > 0, "no tombstone has expired on broker {}", replicas[0]);
        }
        Ok(format!("{gone} keys compacted away"))
    }
}

/// `last` is the offset of the key's last record. A later one than was acknowledged is a retry's.
fn fault_of(key: Key, last: Option<i64>) -> Option<&'static str> {
    match key {
        Key::Written { offset } if last < Some(offset) => Some("lost"),
        Key::Deleted { offset } if last.is_some_and(|last| last < offset) => Some("returned"),
        _ => None,
    }
}

async fn last_offsets(client: &Client) -> Result<BTreeMap<u64, i64>> {
    let by_key = |record: Record| {
        Ok((str::from_utf8(&record.key.context("a record has no key")?)?.parse()?, record.offset))
    };
    client.read_all(TABLE, 0).await?.into_iter().map(by_key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_value_and_a_returned_key_are_found() {
        let faults = |key| [None, Some(4), Some(5), Some(6)].map(|last| fault_of(key, last));
        assert_eq!(faults(Key::Written { offset: 5 }), [Some("lost"), Some("lost"), None, None]);
        assert_eq!(faults(Key::Deleted { offset: 5 }), [None, Some("returned"), None, None]);
    }
}
