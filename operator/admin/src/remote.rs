//! Reads what brokers say of tiered storage, and what that means for the cost of a move.

use std::{collections::BTreeMap, time::Duration};

use evenkeel_planner::{BrokerId, Observed, RemoteStatus};
use futures::future::join_all;

use crate::{Admin, Error, round::Settings};

const URL: &str = "remote.status.url";
const ERROR: &str = "remote.status.error";
const BACKUP_MS: &str = "remote.status.backup.ms";
const BACKUP_ERROR: &str = "remote.status.backup.error";
const RESTORE: &str = "remote.status.restore";
const UPLOAD_INTERVAL: &str = "remote.upload.interval.ms";
/// Without it, a new replica of Apache Kafka copies all that the leader has locally (KIP-1023).
const STARTS_AT_TAIL: &str = "follower.fetch.last.tiered.offset.enable";

/// The brokers' settings that this module reads.
pub(crate) const SETTINGS: [&str; 7] =
    [URL, ERROR, BACKUP_MS, BACKUP_ERROR, RESTORE, UPLOAD_INTERVAL, STARTS_AT_TAIL];

pub(crate) fn status(settings: &Settings) -> Option<RemoteStatus> {
    let text = |name| settings.get(name)?.value.clone();
    let interval_ms = text(UPLOAD_INTERVAL).and_then(|ms| ms.trim().parse().ok());
    settings.contains_key(URL).then(|| RemoteStatus {
        error: text(ERROR),
        upload_interval: Duration::from_millis(interval_ms.unwrap_or(0)),
        backup_ms: text(BACKUP_MS).and_then(|ms| ms.parse().ok()),
        backup_error: text(BACKUP_ERROR),
        restore: text(RESTORE),
    })
}

/// When a new replica of a tiered partition copies only what is not uploaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StartsAtTail {
    Never,
    /// Apache Kafka's first asks for offset 0, and goes on from there if the leader has it.
    OnceOffloaded,
    Always,
}

pub(crate) fn starts_at_tail(settings: &Settings) -> StartsAtTail {
    match (settings.contains_key(URL), is_true(settings, STARTS_AT_TAIL)) {
        (true, _) => StartsAtTail::Always,
        (false, true) => StartsAtTail::OnceOffloaded,
        (false, false) => StartsAtTail::Never,
    }
}

pub(crate) fn is_true(settings: &Settings, name: &str) -> bool {
    let value = settings.get(name).and_then(|entry| entry.value.as_deref());
    value.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

impl Admin {
    /// [`Observed::remote`] alone, which brokers give even while they are being restored.
    pub async fn remote_status(&self) -> Result<BTreeMap<BrokerId, RemoteStatus>, Error> {
        self.pool.discover().await?;
        let ask = async |node| Some((status(&self.ask_settings(&node).await.ok()?)?, node.id?));
        let answers = join_all(self.pool.nodes().into_iter().map(ask)).await;
        Ok(answers.into_iter().flatten().map(|(status, id)| (id, status)).collect())
    }

    /// Sets `local_bytes` of the tiered partitions whose sizes have just been read. Their size becomes
    /// their largest replica's, which is in `largest`: one that began at the tail grows to that.
    pub(crate) fn add_tails(&self, observed: &mut Observed, largest: Vec<(usize, u64)>) {
        let sampler = self.sampler.lock();
        for (at, largest) in largest {
            let partition = &mut observed.snapshot.partitions[at];
            if observed.topics.get(&partition.topic).is_some_and(|topic| topic.is_tiered) {
                let on_leader = partition.size_bytes;
                let tail = sampler.tail_bytes(&partition.key()).unwrap_or(on_leader);
                partition.local_bytes = Some(tail.min(on_leader));
                partition.size_bytes = on_leader.max(largest);
            }
        }
    }
}
