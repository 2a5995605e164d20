//! The way out for a cluster that has lost its majority for good.

use std::collections::BTreeSet;

use anyhow::Context;
use evenkeel_disk::DataDir;
use evenkeel_peer::PeerId;

use super::log::RaftLog;
use super::machine::Applied;
use super::store::RaftFiles;
use super::types::{LogId, Membership, SnapshotMeta, Vote};

/// Added to the term, the index and the version, so that whatever another broker holds is older,
/// and is replaced by this snapshot instead of being merged with it.
const LEAP: u64 = 1 << 24;

/// Makes this broker the only voter, unless that has been done since its metadata was at `term`.
pub fn recover_quorum_once(dir: &DataDir, term: u64) -> anyhow::Result<()> {
    // The vote is written last, so a recovery that was cut short is made again.
    let log = RaftFiles::read(dir)?.log;
    if log.vote.is_some_and(|vote| (term..term.saturating_add(LEAP)).contains(&vote.term)) {
        tracing::warn!("recovered the quorum\n{}", recover_quorum(dir, true)?);
    }
    Ok(())
}

/// Reports how new a stopped broker's metadata is and, with `confirm`, makes it the only voter.
pub fn recover_quorum(dir: &DataDir, confirm: bool) -> anyhow::Result<String> {
    let me = PeerId { node: dir.node_id(), disk: dir.disk_id() };
    let stored = RaftFiles::read(dir)?;
    // Any entry may have been committed by the voters that are lost, so all are kept.
    let mut applied = Applied::replayed(stored.snapshot.as_ref(), stored.log.entries.clone())?;
    let (last, cluster_id) = applied
        .meta
        .last
        .zip(dir.cluster_id())
        .with_context(|| format!("broker {} holds no metadata; use another", me.node))?;
    let voters: Vec<_> = applied.meta.membership.voters().iter().map(|voter| voter.node).collect();
    let report = format!(
        "cluster: {cluster_id}\nbroker:  {}\nvoters:  {voters:?}\nterm:    {}\nindex:   {}\n",
        me.node, last.term, last.index
    );
    if !confirm {
        return Ok(format!(
            "{report}\nNothing was changed. Run this with --confirm on one broker only: the one \
             with the highest term and, among those, the highest index."
        ));
    }

    applied.state.apply(&applied.state.revival())?;
    applied.state.supersede(LEAP);
    let term = stored.log.vote.map_or(0, |vote| vote.term).max(last.term) + LEAP;
    let position = Some(LogId { term, leader: me, index: last.index + LEAP });
    let mut members = applied.meta.membership.members.clone();
    members.insert(me);
    let membership = Membership { quorums: vec![BTreeSet::from([me])], members };
    applied.meta = SnapshotMeta { last: position, membership_since: position, membership };
    let vote = Some(Vote { term, candidate: me, won: false });
    let log = RaftLog { vote, purged: position, ..RaftLog::default() };
    stored.overwrite(&applied.to_snapshot(), &log).context("cannot write the metadata")?;
    Ok(format!(
        "{report}\nBroker {} is now the only voter. Start it and the other survivors. Bring the \
         lost brokers back only with empty data directories, or unregister them.",
        me.node
    ))
}
