//! The way out for a cluster that has lost its majority for good.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;

use super::log::Log;
use super::machine::Applied;
use super::store::Stored;
use super::types::{Member, Position, Progress, Seats, Vote};
use crate::data_dir::DataDir;

/// Added to the term, the index and the version, so that whatever another broker holds is older,
/// and is replaced by this snapshot instead of being merged with it.
const LEAP: u64 = 1 << 24;

/// Reports how new a stopped broker's metadata is and, with `confirm`, makes it the only voter.
pub fn recover_quorum(data_dir: &Path, confirm: bool) -> anyhow::Result<String> {
    let dir = DataDir::open_stopped(data_dir)?;
    let me = Member { node: dir.node_id(), disk: dir.disk_id() };
    let stored = Stored::read(&dir.metadata_path())?;
    let mut applied = match &stored.snapshot {
        Some(snapshot) => Applied::from_snapshot(snapshot)?,
        None => Applied::default(),
    };
    // Any entry may have been committed by the voters that are lost, so all are kept.
    for entry in &stored.log.entries {
        if Some(entry.position) > applied.progress.last {
            applied.apply(entry.clone())?;
        }
    }
    let (last, cluster_id) = applied
        .progress
        .last
        .zip(dir.cluster_id())
        .with_context(|| format!("broker {} holds no metadata; use another", me.node))?;
    let voters: Vec<_> = applied.progress.seats.voters().iter().map(|voter| voter.node).collect();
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
    let position = Some(Position { term, leader: me, index: last.index + LEAP });
    let mut members = applied.progress.seats.members.clone();
    members.insert(me);
    let seats = Seats { quorums: vec![BTreeSet::from([me])], members };
    applied.progress = Progress { last: position, seated: position, seats };
    let vote = Some(Vote { term, candidate: me, won: false });
    let log = Log { vote, purged: position, ..Log::default() };
    stored.overwrite(&applied.to_snapshot(), &log).context("cannot write the metadata")?;
    Ok(format!(
        "{report}\nBroker {} is now the only voter. Start it and the other survivors. Bring the \
         lost brokers back only with empty data directories, or unregister them.",
        me.node
    ))
}
