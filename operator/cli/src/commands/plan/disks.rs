//! The moves between the disks of one broker.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use evenkeel_crds::plain_path;
use evenkeel_planner::balance::{Change, format_bytes};
use evenkeel_planner::disks::{self, Relocation, Wishes};
use evenkeel_planner::{Broker, BrokerId, Partition, Snapshot, hidden_from_drain};

use crate::output::{self, count};

/// Reads `ID:PATH`.
pub fn log_dir(text: &str) -> Result<(BrokerId, String)> {
    let parts =
        text.split_once(':').and_then(|(id, path)| Some((id.trim().parse().ok()?, path.trim())));
    let (id, path) = parts.context("expected a broker's id and a path, such as 2:/data/1")?;
    Ok((id, plain_path(path).to_owned()))
}

/// Says so if a broker has listed its log directories, and this is none of them.
pub fn unknown_log_dir(broker: &Broker, path: &str) -> Option<String> {
    (!broker.disks.is_empty() && broker.disk(path).is_none()).then(|| {
        let known = output::list(broker.disks.iter().map(|disk| &disk.path));
        format!("broker {} has no log directory {path}: it has {known}", broker.id)
    })
}

/// The moves that leave nothing in these directories.
pub fn empty<'a>(
    snapshot: &'a Snapshot,
    dirs: &[(BrokerId, String)],
) -> Result<Vec<Relocation<'a>>> {
    for (id, path) in dirs {
        let broker = snapshot.broker(*id).with_context(|| format!("there is no broker {id}"))?;
        if let Some(why) =
            unknown_log_dir(broker, path).or_else(|| hidden_from_drain(snapshot, *id, |_| true))
        {
            bail!(why);
        }
        ensure!(!broker.disks.is_empty(), "broker {id} has not listed its log directories");
        ensure!(
            broker.has_several_disks(),
            "broker {id} has only one log directory; use --remove-brokers"
        );
        ensure!(
            broker.disk(path).is_some_and(|disk| !disk.failed),
            "{path} has failed on broker {id}, so nothing can be copied from it; move its replicas to other brokers"
        );
        let is_in_motion = |it: &&Partition| {
            it.disk_move_involving(*id, path).is_some()
                || (it.is_moving() && it.log_dirs.get(id) == Some(path))
        };
        if let Some(moving) = snapshot.partitions.iter().find(is_in_motion) {
            bail!("{} is moving; plan again afterwards", moving.key());
        }
        let is_unplaced =
            |it: &&Partition| it.replicas.contains(id) && !it.log_dirs.contains_key(id);
        if let Some(unplaced) = snapshot.partitions.iter().find(is_unplaced) {
            output::note(format_args!(
                "left out the replicas whose log directory on broker {id} is unknown, such as {}",
                unplaced.key()
            ));
        }
    }
    let (excluded, busy) = (&dirs.iter().cloned().collect(), &BTreeSet::new());
    let found = disks::arrange(
        snapshot,
        &Wishes { excluded, tolerance_percent: None, busy, may_move: &|_, _| true },
    );
    let blocked = found.blocked.iter().map(|&(at, id)| {
        let partition = &snapshot.partitions[at];
        format!("{} ({}) on broker {id}", partition.key(), format_bytes(partition.size_bytes))
    });
    ensure!(
        found.blocked.is_empty(),
        "no other disk of the broker has room for {}; free some, or use --remove-brokers:\n{}",
        count(found.blocked.len(), "replica"),
        output::first_few(&Vec::from_iter(blocked)),
    );
    Ok(found.moves)
}

/// The moves that even out the disks of the brokers that gain and lose nothing by `changes`.
pub fn even_out<'a>(
    snapshot: &'a Snapshot,
    changes: &[Change],
    tolerance_percent: u32,
    is_chosen: impl Fn(&str) -> bool,
) -> Vec<Relocation<'a>> {
    let mut busy = BTreeSet::new();
    for change in changes {
        let held = BTreeSet::from_iter(snapshot.partitions[change.index].original());
        busy.extend(held.symmetric_difference(&change.replicas.iter().copied().collect()));
    }
    let may_move = &|at: usize, _| {
        !snapshot.partitions[at].is_moving() && is_chosen(&snapshot.partitions[at].topic)
    };
    let (excluded, tolerance_percent) = (&BTreeSet::new(), Some(tolerance_percent));
    disks::arrange(snapshot, &Wishes { excluded, tolerance_percent, busy: &busy, may_move }).moves
}

pub fn summary(snapshot: &Snapshot, moves: &[Relocation]) -> String {
    let bytes = moves.iter().map(|it| snapshot.partitions[it.at].size_bytes).sum();
    format!(
        "{} to move between disks, copying {}.",
        count(moves.len(), "replica"),
        format_bytes(bytes)
    )
}
