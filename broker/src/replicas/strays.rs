//! Folders in the data directory that are not among this broker's replicas.

use std::io;
use std::path::Path;
use std::sync::Arc;

use evenkeel_host::overlap;
use evenkeel_log::{Disk, Journal, Removal};
use evenkeel_metadata::{BrokerId, ClusterState, Fate, PartitionId, TopicId};

/// Why a replica meets [`Fate::SetAside`].
pub(super) const UNACCOUNTED: &str =
    "the metadata neither places it on this broker nor says that it was deleted";

/// Deletes or sets aside the logs that `cluster` doesn't place on `me`. None of them may be open.
/// It blocks, and leaves the slow half of the deletions to the caller. A replica that `was_here` at
/// the last save of the high watermarks has its name for sure, which saves reading its topic's id.
pub(super) fn sweep(
    disk: &Arc<dyn Disk>,
    dir: &Path,
    cluster: &ClusterState,
    me: BrokerId,
    was_here: impl Fn(&PartitionId) -> bool,
) -> io::Result<Vec<Removal>> {
    let mut removals = evenkeel_log::unfinished_removals(disk, dir)?;
    let mut logs = evenkeel_log::list_logs(&**disk, dir)?;
    logs.retain(|log| {
        let named = cluster.partition_named(&log.topic, log.partition);
        named.is_none_or(|(id, _)| !was_here(&id) || cluster.fate_of(id, me) != Fate::Keep)
    });
    for (topic, log) in overlap(logs, |log| (log.read_topic_id(&**disk), log)) {
        let swept = topic.and_then(|topic| {
            // A folder that names no topic id may be someone else's.
            let Some(topic) = topic.map(TopicId::from_bytes) else { return Ok(()) };
            match cluster.fate_of(PartitionId { topic, index: log.partition }, me) {
                Fate::Keep => Ok(()),
                Fate::Delete => {
                    tracing::info!(path = %log.path.display(), "deleting a replica that was moved away, or whose topic was deleted");
                    evenkeel_log::delete_log(disk, &log.path).map(|it| removals.push(it))
                }
                Fate::SetAside => evenkeel_log::set_aside(&**disk, &log.path, UNACCOUNTED),
            }
        });
        if let Err(error) = swept {
            tracing::error!(path = %log.path.display(), %error, "can't clear an old replica away");
        }
    }
    Ok(removals)
}

/// Does the same for the records that only the journal has, since the disk was full at the start.
/// Call it before [`sweep`], which sets aside what this restores.
pub(super) fn sweep_journal(journal: &Journal, cluster: &ClusterState, me: BrokerId) {
    for (log, topic) in journal.unrestored() {
        let id =
            topic.map(|id| PartitionId { topic: TopicId::from_bytes(id), index: log.partition });
        match id.map(|id| cluster.fate_of(id, me)) {
            Some(Fate::Keep) => {}
            Some(Fate::Delete) => journal.forget(&log.path),
            Some(Fate::SetAside) | None => drop(journal.restore(&log.path)),
        }
    }
}
