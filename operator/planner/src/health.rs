//! How a cluster is doing, whatever the plans say.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_placement::{Imbalance, imbalance};

use crate::{
    Broker, BrokerId, Holding, LeaderPolicy, Observed, Safety, Snapshot, balance, hidden_topics,
    words::{self, Few},
};

/// A cluster's load and its conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    /// A row for each broker, by id.
    pub brokers: Vec<BrokerHealth>,
    /// Of all its partitions.
    pub safety: Safety,
    /// No broker is over the imbalance limit.
    pub leaders_balanced: Verdict,
    /// Every broker that stays is within the tolerance of its fair share.
    pub replicas_balanced: Verdict,
    /// The broker and a sentence, for each disk that is full or has failed.
    pub disk_faults: Vec<(BrokerId, String)>,
}

/// One broker's load.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerHealth {
    /// Its node id.
    pub id: BrokerId,
    /// Its rack.
    pub rack: Option<String>,
    /// The machine that it runs on.
    pub node: Option<String>,
    /// What it carries, with the partitions that it leads now.
    pub holding: Holding,
    /// Its leader imbalance, rounded.
    pub imbalance_percent: u32,
}

/// Whether something holds, in the shape of a condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// Whether it does. `None` if too little could be seen.
    pub holds: Option<bool>,
    /// One word in camel case.
    pub reason: &'static str,
    /// What is wrong, where, and what to do.
    pub message: String,
}

impl Verdict {
    pub(crate) fn yes(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: Some(true), reason, message: message.into() }
    }

    pub(crate) fn no(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: Some(false), reason, message: message.into() }
    }

    pub(crate) fn unknown(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: None, reason, message: message.into() }
    }
}

/// Judges a cluster by the limit on leader imbalance and the tolerance on fair shares.
pub fn health(
    observed: &Observed,
    imbalance_percent: u32,
    tolerance_percent: u32,
    leaving: &BTreeSet<BrokerId>,
    policy: &LeaderPolicy,
) -> Health {
    let snapshot = &observed.snapshot;
    let imbalance = leader_imbalance(snapshot);
    let row = |broker: &Broker| BrokerHealth {
        id: broker.id,
        rack: broker.rack.clone(),
        node: broker.node.clone(),
        imbalance_percent: imbalance.get(&broker.id).map_or(0, |it| it.percent().round() as u32),
        ..BrokerHealth::default()
    };
    let mut rows: BTreeMap<_, _> = snapshot.brokers.iter().map(|b| (b.id, row(b))).collect();
    for partition in &snapshot.partitions {
        for &id in &partition.replicas {
            if let Some(row) = rows.get_mut(&id) {
                row.holding.add(partition, partition.leader == Some(id));
                row.holding.bytes -= partition.size_bytes - partition.bytes_held_on(id);
            }
        }
    }
    let partitions = Vec::from_iter(&snapshot.partitions);
    Health {
        brokers: rows.into_values().collect(),
        safety: Safety::of(observed, &partitions, hidden_topics(snapshot).as_deref()),
        leaders_balanced: policy_breach(snapshot, policy)
            .unwrap_or_else(|| leader_balance(&imbalance, imbalance_percent)),
        replicas_balanced: replica_balance(snapshot, tolerance_percent, leaving, policy),
        disk_faults: disk_faults(snapshot),
    }
}

/// Leaves out moving partitions, whose first replica may not hold them yet.
pub(crate) fn leader_imbalance(snapshot: &Snapshot) -> BTreeMap<BrokerId, Imbalance> {
    let settled = snapshot.partitions.iter().filter(|partition| !partition.is_moving());
    imbalance(settled.map(|partition| (partition.replicas.as_slice(), partition.leader)))
}

fn disk_faults(snapshot: &Snapshot) -> Vec<(BrokerId, String)> {
    let disks = snapshot.brokers.iter().flat_map(|b| b.disks.iter().map(|disk| (b.id, disk)));
    let faults = disks.filter_map(|(id, disk)| {
        let fault = match disk.free_bytes {
            _ if disk.failed => "fails or doesn't answer; repair or replace it",
            Some(0) => "is full; grow it, or delete records",
            _ => return None,
        };
        Some((id, format!("The disk of broker {id} at {} {fault}", disk.path)))
    });
    faults.collect()
}

fn policy_breach(snapshot: &Snapshot, policy: &LeaderPolicy) -> Option<Verdict> {
    if policy.is_empty() {
        return None;
    }
    let racks = BTreeSet::from_iter(snapshot.brokers.iter().filter_map(|it| it.rack.as_ref()));
    if let Some(rack) = policy.preferred_racks.iter().find(|rack| !racks.contains(rack)) {
        let message = format!("No broker is in rack {rack:?}; correct leaderRebalance.preferRacks");
        return Some(Verdict::no("UnknownRack", message));
    }
    let misled = snapshot.partitions.iter().filter(|partition| {
        partition.replicas.iter().any(|&id| policy.prefers(id, partition, snapshot))
    });
    let misled: Few = misled.map(words::name).collect();
    let message = format!(
        "{}: led by a broker that is demoted or outside preferRacks, though another could lead; if \
         this lasts, the first replica is down or a plan places them so",
        misled.if_any()?
    );
    Some(Verdict::no("AgainstPolicy", message))
}

fn leader_balance(imbalance: &BTreeMap<BrokerId, Imbalance>, limit: u32) -> Verdict {
    let over = imbalance.iter().filter(|(_, it)| it.is_over(limit));
    let over: Few = over.map(|(id, it)| format!("broker {id} ({:.0}%)", it.percent())).collect();
    match over.if_any() {
        None => Verdict::yes("WithinLimit", format!("No broker's imbalance is over {limit}%")),
        Some(over) => Verdict::no(
            "OverLimit",
            format!(
                "The leader imbalance is over {limit}% on {over}; leaderRebalance, if enabled, \
                 puts it right once the first replicas are in sync, as does `kubectl evenkeel elect`"
            ),
        ),
    }
}

fn replica_balance(
    snapshot: &Snapshot,
    tolerance: u32,
    leaving: &BTreeSet<BrokerId>,
    policy: &LeaderPolicy,
) -> Verdict {
    let holding: Vec<_> =
        leaving.iter().copied().filter(|&id| snapshot.replicas_on(id) > 0).collect();
    if !holding.is_empty() {
        return Verdict::no("Draining", format!("Replicas remain on {}", words::brokers(holding)));
    }
    let assessment = if snapshot.brokers.iter().any(|broker| leaving.contains(&broker.id)) {
        let mut staying = snapshot.clone();
        staying.brokers.retain(|broker| !leaving.contains(&broker.id));
        balance::assess(&staying, tolerance, policy)
    } else {
        balance::assess(snapshot, tolerance, policy)
    };
    if assessment.is_balanced() {
        let message = format!("Every broker is within {tolerance}% of its fair share");
        return Verdict::yes("WithinTolerance", message);
    }
    // Names no figure, which would change the message with every record written.
    let outliers: BTreeSet<_> = assessment.outliers.iter().map(|outlier| outlier.broker).collect();
    let crowded = BTreeSet::from_iter(assessment.crowded_topics.iter().map(|it| &it.topic));
    let (reason, what) = match outliers.is_empty() {
        true => ("CrowdedTopics", format!("Crowded on a few brokers: {}", Few::from_iter(crowded))),
        false => (
            "OutsideTolerance",
            format!("More than {tolerance}% from the fair share: {}", words::brokers(outliers)),
        ),
    };
    let message = format!(
        "{what}; `kubectl evenkeel status` shows how, and `kubectl evenkeel plan` what would help"
    );
    Verdict::no(reason, message)
}
