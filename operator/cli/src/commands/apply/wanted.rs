//! What a file asks for, in the planner's terms, and checked against the cluster.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use evenkeel_crds::{Moves, PartitionPlanSpec, Placement};
use evenkeel_planner::{Balance, Desired, Mode, Partition, Plan, Snapshot};

use crate::commands::plan::disks::unknown_log_dir;
use crate::{manifest, output};

/// Leaves the mode out, so that a plan is still itself when it is paused.
pub fn digest(spec: &PartitionPlanSpec) -> Result<u64> {
    manifest::digest(&(&spec.topics, &spec.partitions, &spec.balance))
}

/// Every file is a revision of one plan, so a later one takes over what an earlier one left.
pub fn desired(spec: &PartitionPlanSpec, moves: Moves) -> Result<Desired> {
    let mut plan =
        Plan { id: "apply".into(), name: "apply".into(), revision: digest(spec)?, ..spec.into() };
    if plan.mode == Mode::Keep {
        plan.mode = Mode::Once;
    }
    Ok(Desired { plans: vec![plan], ..moves.into() })
}

/// A file with a mistake in it, or one for another cluster, is refused before any of it is done.
pub fn check(spec: &PartitionPlanSpec, snapshot: &Snapshot) -> Result<()> {
    let mut problems = BTreeSet::new();
    let no_broker = |id| {
        let known = output::list(snapshot.brokers.iter().map(|broker| broker.id));
        format!("there is no broker {id}: the brokers are {known}")
    };
    for placement @ Placement { topic, partition, replicas, .. } in &spec.partitions {
        let declared = spec.topics.iter().find(|it| it.name == *topic).and_then(|it| it.partitions);
        let count = snapshot.topic_range(topic).len().max(declared.unwrap_or(0) as usize);
        if snapshot.is_hidden(topic) {
            problems.insert(format!("this login may not describe topic {topic}"));
        } else if count == 0 {
            problems.insert(format!("there is no topic {topic}"));
        } else if *partition as usize >= count {
            problems.insert(format!(
                "there is no {topic}-{partition}: the topic has {}",
                output::count(count, "partition")
            ));
        }
        problems.extend(
            replicas.iter().copied().filter(|&id| snapshot.broker(id).is_none()).map(no_broker),
        );
        problems.extend(
            placement.paths().filter_map(|(id, path)| unknown_log_dir(snapshot.broker(id)?, &path)),
        );
    }
    for (id, path) in spec.balance.iter().flat_map(|it| Balance::from(it).exclude_log_dirs) {
        problems.extend(match snapshot.broker(id) {
            Some(broker) => unknown_log_dir(broker, &path),
            None => Some(no_broker(id)),
        });
    }
    let problems: Vec<String> = problems.into_iter().collect();
    ensure!(
        problems.is_empty(),
        "nothing was moved, because the file doesn't fit this cluster:\n{}",
        output::first_few(&problems)
    );
    Ok(())
}

/// The current placement of each partition that the file may change.
pub fn rollback(spec: &PartitionPlanSpec, snapshot: &Snapshot) -> Vec<Placement> {
    let balance = spec.balance.as_ref().map(Balance::from);
    let may_change = |partition: &&Partition| {
        let key = (&partition.topic, partition.partition);
        match spec.partitions.binary_search_by_key(&key, |p| (&p.topic, p.partition)) {
            Ok(at) => {
                let is_elsewhere =
                    |(id, path)| partition.log_dirs.get(&id).is_some_and(|it| *it != path);
                let wanted = &spec.partitions[at];
                partition.is_moving()
                    || wanted.replicas != partition.replicas
                    || wanted.paths().any(is_elsewhere)
            }
            Err(_) => {
                spec.topics.iter().any(|topic| topic.name == partition.topic)
                    || balance.as_ref().is_some_and(|balance| balance.covers(&partition.topic))
            }
        }
    };
    let placement = |p: &Partition| {
        let (topic, replicas) = (p.topic.clone(), p.original());
        Placement { topic, partition: p.partition, replicas, log_dirs: Vec::new() }
            .in_log_dirs(|id| p.log_dirs.get(&id).map(String::as_str))
    };
    snapshot.partitions.iter().filter(may_change).map(placement).collect()
}
