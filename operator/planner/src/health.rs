//! How a cluster is doing, whatever the plans say.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_placement::{Imbalance, imbalance};

use crate::{
    BrokerId, Snapshot, balance,
    words::{self, Few},
};

/// A cluster's load and its three conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    /// A row for each broker, by id.
    pub brokers: Vec<BrokerHealth>,
    /// Every partition has a leader and accepts `acks=all` writes.
    pub available: Verdict,
    /// No broker is over the imbalance limit.
    pub leaders_balanced: Verdict,
    /// Every broker that stays is within the tolerance of its fair share.
    pub replicas_balanced: Verdict,
}

/// One broker's load.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerHealth {
    /// Its node id.
    pub id: BrokerId,
    /// Its rack.
    pub rack: Option<String>,
    /// How many replicas it holds.
    pub replicas: usize,
    /// How many partitions it leads.
    pub leaders: usize,
    /// The size of its replicas.
    pub bytes: u64,
    /// Its leader imbalance, rounded.
    pub imbalance_percent: u32,
}

/// Whether something holds, in the shape of a condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// Whether it does.
    pub holds: bool,
    /// One word in camel case.
    pub reason: &'static str,
    /// What is wrong, where, and what to do.
    pub message: String,
}

/// Judges a cluster by the limit on leader imbalance and the tolerance on fair shares.
pub fn health(
    snapshot: &Snapshot,
    imbalance_percent: u32,
    tolerance_percent: u32,
    leaving: &BTreeSet<BrokerId>,
) -> Health {
    let imbalance = leader_imbalance(snapshot);
    let row = |id, rack: &Option<String>| BrokerHealth {
        id,
        rack: rack.clone(),
        imbalance_percent: imbalance.get(&id).map_or(0, |it| it.percent().round() as u32),
        ..BrokerHealth::default()
    };
    let mut rows: BTreeMap<_, _> =
        snapshot.brokers.iter().map(|b| (b.id, row(b.id, &b.rack))).collect();
    for partition in &snapshot.partitions {
        for &id in &partition.replicas {
            if let Some(row) = rows.get_mut(&id) {
                row.replicas += 1;
                row.leaders += usize::from(partition.leader == Some(id));
                row.bytes += partition.size_bytes - partition.bytes_missing_on(id);
            }
        }
    }
    Health {
        brokers: rows.into_values().collect(),
        available: availability(snapshot),
        leaders_balanced: leader_balance(&imbalance, imbalance_percent),
        replicas_balanced: replica_balance(snapshot, tolerance_percent, leaving),
    }
}

/// Leaves out moving partitions, whose first replica may not hold them yet.
pub(crate) fn leader_imbalance(snapshot: &Snapshot) -> BTreeMap<BrokerId, Imbalance> {
    let settled = snapshot.partitions.iter().filter(|partition| !partition.is_moving());
    imbalance(settled.map(|partition| (partition.replicas.as_slice(), partition.leader)))
}

fn verdict(holds: bool, reason: &'static str, message: impl Into<String>) -> Verdict {
    Verdict { holds, reason, message: message.into() }
}

fn availability(snapshot: &Snapshot) -> Verdict {
    let (mut offline, mut short, mut missed) = (Few::default(), Few::default(), BTreeSet::new());
    for partition in &snapshot.partitions {
        let replicas = partition.replicas.len() - partition.adding.len();
        if partition.leader.is_none() {
            offline.add(words::name(partition));
            missed.extend(&partition.replicas);
        } else if partition.isr().count() < partition.min_isr.unwrap_or(1).min(replicas) {
            short.add(words::name(partition));
            missed.extend(&partition.out_of_sync);
        }
    }
    let missed = words::brokers(missed);
    match (offline.if_any(), short.if_any()) {
        (Some(offline), _) => verdict(
            false,
            "PartitionsOffline",
            format!("{offline}: no leader; bring back {missed}"),
        ),
        (None, Some(short)) => verdict(
            false,
            "BelowMinIsr",
            format!("{short}: too few replicas in sync for acks=all; see to {missed}"),
        ),
        (None, None) => verdict(true, "Writable", "Every partition accepts acks=all writes"),
    }
}

fn leader_balance(imbalance: &BTreeMap<BrokerId, Imbalance>, limit: u32) -> Verdict {
    let over = imbalance.iter().filter(|(_, it)| it.is_over(limit));
    let over: Few = over.map(|(id, it)| format!("broker {id} ({:.0}%)", it.percent())).collect();
    match over.if_any() {
        None => verdict(true, "WithinLimit", format!("No broker's imbalance is over {limit}%")),
        Some(over) => verdict(
            false,
            "OverLimit",
            format!(
                "The leader imbalance is over {limit}% on {over}; leaderRebalance, if enabled, \
                 puts it right once the first replicas are in sync, as does `kubectl evenkeel elect`"
            ),
        ),
    }
}

fn replica_balance(snapshot: &Snapshot, tolerance: u32, leaving: &BTreeSet<BrokerId>) -> Verdict {
    let holding: Vec<_> =
        leaving.iter().copied().filter(|&id| snapshot.replicas_on(id) > 0).collect();
    if !holding.is_empty() {
        return verdict(
            false,
            "Draining",
            format!("Replicas remain on {}", words::brokers(holding)),
        );
    }
    let assessment = if snapshot.brokers.iter().any(|broker| leaving.contains(&broker.id)) {
        let mut staying = snapshot.clone();
        staying.brokers.retain(|broker| !leaving.contains(&broker.id));
        balance::assess(&staying, tolerance)
    } else {
        balance::assess(snapshot, tolerance)
    };
    if assessment.is_balanced() {
        let message = format!("Every broker is within {tolerance}% of its fair share");
        return verdict(true, "WithinTolerance", message);
    }
    // Names no figure, which would change the message with every record written.
    let outliers: BTreeSet<_> = assessment.outliers.iter().map(|outlier| outlier.broker).collect();
    let message = format!(
        "More than {tolerance}% from the fair share: {}; `kubectl evenkeel status` shows how, and \
         `kubectl evenkeel plan` what would help",
        words::brokers(outliers)
    );
    verdict(false, "OutsideTolerance", message)
}
