//! Has every leader upload its log up to the backup's end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use evenkeel_host::Backoff;
use evenkeel_metadata::PartitionId;
use evenkeel_replication::{Isolation, Replica};
use evenkeel_tier::{Backup, Folder, Lineage, PartitionBackup, Segment};
use futures::TryStreamExt;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::Cut;
use crate::clock;
use crate::tiering::Tiering;
use crate::tiering::leadership::Leadership;
use crate::tiering::rpc::by_leader;
use crate::tiering::upload::{Order, object_bytes};

/// Compaction goes on this long after the coordinator was last heard from.
pub(super) const COMPACTION_PAUSE_MS: u64 = 10_000;
const FIRST_POLL: Duration = Duration::from_millis(25);
const SLOWEST_POLL: Duration = Duration::from_secs(1);
/// After this, the status names a partition that the backup waits for.
const PATIENCE: Duration = Duration::from_secs(10);
/// A day's worth of additions to a copy, after which it is made anew.
const MOST_ADDITIONS: usize = 288;

type LogCopy = Vec<Arc<Segment>>;

/// Each partition with its cut, and with its copy in the last backup. Those that are done are answered.
#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct Secure(u64, Vec<(PartitionId, (Cut, LogCopy))>);

#[derive(Serialize, Deserialize)]
pub(in crate::tiering) enum Secured {
    Done(Saved),
    /// This backup can never have the partition.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(in crate::tiering) struct Saved {
    pub backup: PartitionBackup,
    pub leader_epoch: i32,
}

/// The upload of a compacted log for one backup.
pub(in crate::tiering) struct CopyJob {
    backup: u64,
    outcome: Option<Result<LogCopy, String>>,
}

impl Tiering {
    /// Partitions whose topics are deleted meanwhile are left out.
    pub(super) async fn secure(
        self: &Arc<Self>,
        backup: u64,
        mut left: BTreeMap<PartitionId, Cut>,
        last: Option<&Backup>,
    ) -> anyhow::Result<BTreeMap<PartitionId, Saved>> {
        let (mut saved, began) = (BTreeMap::new(), Instant::now());
        let mut polls = Backoff::new(FIRST_POLL, SLOWEST_POLL);
        loop {
            let cluster = self.control.state();
            left.retain(|id, _| cluster.partition(*id).is_some());
            let copy_of = |id| Some(last?.partitions.get(id)?.copy.clone());
            let wanted =
                left.iter().map(|(id, cut)| (*id, (*cut, copy_of(id).unwrap_or_default())));
            let calls = by_leader(&cluster, wanted)
                .into_iter()
                .map(|(to, all)| self.call(to, Secure(backup, all)));
            for (id, secured) in join_all(calls).await.into_iter().flatten().flatten() {
                match secured {
                    Secured::Done(done) => saved.insert(id, done),
                    Secured::Failed(why) => {
                        return Err(anyhow!(why).context(cluster.partition_name(id)));
                    }
                };
                left.remove(&id);
            }
            let Some((&id, cut)) = left.first_key_value() else { return Ok(saved) };
            if began.elapsed() > PATIENCE {
                let hint = if cut.stable < cut.end { ", or has an open transaction" } else { "" };
                self.note_delay(Some(anyhow!(
                    "{} is yet to be uploaded{hint}",
                    cluster.partition_name(id)
                )));
            }
            sleep(polls.next_pause()).await;
        }
    }

    /// `None` until the partition is uploaded.
    fn try_to_secure(
        self: &Arc<Self>,
        leadership: &Arc<Leadership>,
        backup: u64,
        (cut, last_copy): (Cut, LogCopy),
    ) -> anyhow::Result<Option<Saved>> {
        let look = |lineage: &Lineage| (lineage.offsets(), lineage.last_below(cut.end));
        let Some((remote, last)) = leadership.with_exact_lineage(look) else { return Ok(None) };
        let state = leadership.with(|replica| {
            let log = replica.log();
            (
                replica.leader_epoch(),
                log.end_offset() >= cut.end && log.epoch_at(cut.end - 1) == cut.last_epoch,
            )
        });
        let Some((leader_epoch, agrees)) = state.ok().filter(|it| it.0 >= cut.leader_epoch) else {
            return Ok(None);
        };
        let (start, config) = (remote.start, leadership.partition.configs().topic.clone());
        let mut saved = PartitionBackup {
            start,
            stable: cut.stable,
            end: cut.end,
            last: last.map(|id| (id, cut.end.min(remote.end))),
            copy: Vec::new(),
        };
        if start >= cut.end || !config.remote_storage {
            let end = start.max(cut.end);
            saved = PartitionBackup { start: end, stable: end, end, last: None, ..saved };
        } else if config.compact {
            let Some(copy) = self.copy(leadership, backup, cut, last_copy)? else {
                return Ok(None);
            };
            saved.copy = copy;
        } else {
            ensure!(agrees, "its leader has lost records since the backup began");
            if remote.end < cut.end {
                self.want_uploaded(leadership, cut.end);
                return Ok(None);
            }
        }
        let _ = leadership.with(|replica| replica.change_pause(backup, 0, clock::now()));
        Ok(Some(Saved { backup: saved, leader_epoch }))
    }

    /// A log that was compacted past the cut may lack a key's last value before it, so compaction waits.
    fn copy(
        self: &Arc<Self>,
        leadership: &Arc<Leadership>,
        backup: u64,
        cut: Cut,
        last: LogCopy,
    ) -> anyhow::Result<Option<LogCopy>> {
        if let Some(CopyJob { outcome: Some(outcome), .. }) =
            leadership.copy.lock().as_ref().filter(|it| it.backup == backup)
        {
            return outcome.clone().map(Some).map_err(|why| anyhow!(why));
        }
        let now = clock::now();
        let (is_paused, stable_end) = leadership.with(|replica| {
            let is_paused =
                replica.change_pause(backup, now.monotonic_ms + COMPACTION_PAUSE_MS, now);
            (is_paused, replica.readable_end(Isolation::Committed))
        })?;
        ensure!(is_paused, "it may have been compacted since the backup began");
        let job = &mut *leadership.copy.lock();
        if stable_end >= cut.end && job.as_ref().is_none_or(|it| it.backup != backup) {
            *job = Some(CopyJob { backup, outcome: None });
            let (this, leadership) = (self.clone(), leadership.clone());
            tokio::spawn(async move {
                let outcome = this.upload_copy(&leadership, backup, cut.end, last).await;
                if let Some(job) = leadership.copy.lock().as_mut().filter(|it| it.backup == backup)
                {
                    job.outcome = Some(outcome.map_err(|error| format!("{error:#}")));
                }
            });
        }
        Ok(None)
    }

    /// Adds to the last copy if the log still has all that came after it, and it has not grown too large.
    async fn upload_copy(
        self: &Arc<Self>,
        leadership: &Arc<Leadership>,
        backup: u64,
        end: i64,
        mut copy: LogCopy,
    ) -> anyhow::Result<LogCopy> {
        let term = self.claim(leadership).await?.term().context("the partition is not claimed")?;
        let (start, can_add) = leadership
            .with(|replica| (replica.log().start_offset(), can_add_to(&copy, replica, end)))?;
        copy.retain(|segment| can_add && segment.end_offset() > start);
        'again: loop {
            let from = copy.last().map_or(start, |last| last.end_offset());
            let order = Order {
                folder: Folder::Copies,
                term,
                previous: None,
                offsets: from..end,
                flush_below: end,
            };
            let mut objects = self.send(leadership, order);
            while let Some(sent) = objects.try_next().await? {
                let is_paused =
                    leadership.with(|it| it.compaction_pause(clock::now()) == Some(backup))?;
                ensure!(is_paused, "it may have been compacted since the backup began");
                // A tombstone may have gone, whose key the last copy still has.
                if sent.has_gaps && from > start {
                    copy.clear();
                    continue 'again;
                }
                copy.push(sent.segment);
            }
            return Ok(copy);
        }
    }
}

fn can_add_to(copy: &[Arc<Segment>], replica: &Replica, end: i64) -> bool {
    let (Some(last), log) = (copy.last(), replica.log()) else { return false };
    let whole_objects = log.size_bytes() as usize / object_bytes();
    last.end_offset() <= end
        && last.epochs.last().map(|it| it.0) == log.epoch_at(last.end_offset() - 1)
        && copy.iter().map(|segment| segment.bytes()).sum::<u64>() <= 2 * log.size_bytes()
        && copy.len() <= 2 * whole_objects + MOST_ADDITIONS
}

impl Secure {
    pub async fn handle(
        self,
        tiering: &Arc<Tiering>,
    ) -> anyhow::Result<Vec<(PartitionId, Secured)>> {
        let mut answers = Vec::new();
        for (id, wanted) in self.1 {
            let Some(leadership) = tiering.leadership(id) else { continue };
            match tiering.try_to_secure(&leadership, self.0, wanted) {
                Ok(saved) => answers.extend(saved.map(|saved| (id, Secured::Done(saved)))),
                Err(error) => answers.push((id, Secured::Failed(format!("{error:#}")))),
            }
            tokio::task::consume_budget().await;
        }
        Ok(answers)
    }
}
