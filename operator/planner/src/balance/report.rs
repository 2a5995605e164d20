//! What the balancer answers.

use std::fmt;

use serde::Serialize;

use super::layout::Layout;
use super::leaders::LeaderShares;
use super::model::{BYTES, BYTES_IN, BYTES_OUT, LEADERS, RATE, REPLICAS};
use super::shares::Shares;
use super::topics::{self, CrowdedTopic};
use crate::snapshot::BrokerId;

/// The changes to make, and what they achieve.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    /// The partitions whose ordered replica list changes, by name.
    pub changes: Vec<Change>,
    /// The partitions that can't be made to obey their rule, and keep their replicas.
    pub blocked: Vec<Blocked>,
    /// The brokers without the changes. One that is to be drained has no share.
    pub before: Assessment,
    /// The brokers with them.
    pub after: Assessment,
    /// Sentences that say why brokers are still uneven afterwards, if they are.
    pub notes: Vec<String>,
}

/// A partition's new replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The partition's place in the snapshot.
    pub index: usize,
    /// The preferred leader first.
    pub replicas: Vec<BrokerId>,
    /// Its size, for each replica that is new.
    pub bytes_to_copy: u64,
}

/// A partition that can't obey its rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The partition's place in the snapshot.
    pub index: usize,
    /// Why not.
    pub cause: BlockReason,
}

/// Why a partition can't obey its rule. Displays as what follows the partition's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockReason {
    /// Too few brokers are allowed, up and staying.
    #[error("needs {needed} replicas, but only {usable} brokers can hold one")]
    TooFewBrokers {
        /// Its replication factor.
        needed: usize,
        /// The brokers that could hold a replica.
        usable: usize,
    },
    /// Every broker that could take the replica is too full.
    #[error("would fill the disk of every broker that could take it beyond 80%")]
    NotEnoughDisk,
    /// Its exact placement names a broker that is being drained.
    #[error("is placed on broker {broker} by an exact placement")]
    Pinned {
        /// The draining broker.
        broker: BrokerId,
    },
}

/// Every broker beside its fair share.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assessment {
    /// In order of id.
    pub brokers: Vec<BrokerLoad>,
    /// The loads that are outside the tolerance, the furthest first.
    pub outliers: Vec<Outlier>,
    /// The busy topics that are not spread over the brokers, the worst first.
    pub crowded_topics: Vec<CrowdedTopic>,
}

/// What one broker carries.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BrokerLoad {
    /// Its `node.id`.
    pub id: BrokerId,
    /// Its `broker.rack`.
    pub rack: Option<String>,
    /// The size of its replicas.
    pub bytes: Load,
    /// How many replicas it holds.
    pub replicas: Load,
    /// The bytes written to its replicas each second.
    pub write_rate: Load,
    /// How many partitions list it first.
    pub leaders: Load,
    /// The bytes that producers write to those each second.
    pub leader_bytes_in: Load,
    /// The bytes that consumers read from them each second.
    pub leader_bytes_out: Load,
}

/// One measure of one broker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Load {
    /// What it carries.
    pub actual: u64,
    /// What it would carry if the load were as even as racks, disks, topics' rules and the leader
    /// policy allow.
    pub fair: f64,
}

/// The six things that are evened out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    /// The size of a broker's replicas.
    Bytes,
    /// Their number.
    Replicas,
    /// The bytes written to them each second.
    WriteRate,
    /// The partitions that list it first.
    Leaders,
    /// The bytes that producers write to those each second.
    LeaderBytesIn,
    /// The bytes that consumers read from them each second.
    LeaderBytesOut,
}

/// A load that is too far from its fair share. Displays as a clause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outlier {
    /// Whose it is.
    pub broker: BrokerId,
    /// What it measures.
    pub measure: Measure,
    /// The figures.
    pub load: Load,
}

impl Proposal {
    /// What all the changes copy.
    pub fn bytes_to_copy(&self) -> u64 {
        self.changes.iter().fold(0, |sum, change| sum.saturating_add(change.bytes_to_copy))
    }
}

impl Assessment {
    /// Whether every broker is within the tolerance in every measure, and no topic is crowded.
    pub fn is_balanced(&self) -> bool {
        self.outliers.is_empty() && self.crowded_topics.is_empty()
    }

    /// The bytes that brokers lack of their fair shares: the least that perfect balance copies.
    pub fn bytes_lacking(&self) -> f64 {
        self.brokers.iter().map(|b| (b.bytes.fair - b.bytes.actual as f64).max(0.0)).sum()
    }
}

impl BrokerLoad {
    /// Picks one of its loads.
    pub fn load(&self, measure: Measure) -> Load {
        match measure {
            Measure::Bytes => self.bytes,
            Measure::Replicas => self.replicas,
            Measure::WriteRate => self.write_rate,
            Measure::Leaders => self.leaders,
            Measure::LeaderBytesIn => self.leader_bytes_in,
            Measure::LeaderBytesOut => self.leader_bytes_out,
        }
    }
}

impl Load {
    /// How far it is over (positive) or under its share. Anything is 100% over a share of nothing.
    pub fn deviation_percent(&self) -> f64 {
        match (self.actual, self.fair > 0.0) {
            (actual, true) => (actual as f64 / self.fair - 1.0) * 100.0,
            (0, false) => 0.0,
            (_, false) => 100.0,
        }
    }
}

impl Measure {
    /// All six.
    pub const ALL: [Self; 6] = [
        Self::Bytes,
        Self::Replicas,
        Self::WriteRate,
        Self::Leaders,
        Self::LeaderBytesIn,
        Self::LeaderBytesOut,
    ];

    /// Writes an amount for people: `12GiB`, `2MiB/s` or `40`.
    pub fn format(self, amount: u64) -> String {
        match self {
            Self::Bytes => format_bytes(amount),
            Self::WriteRate | Self::LeaderBytesIn | Self::LeaderBytesOut => {
                format!("{}/s", format_bytes(amount))
            }
            Self::Replicas | Self::Leaders => amount.to_string(),
        }
    }

    /// Whether only the first replica counts, and the measure's place in a weight.
    pub(super) fn place(self) -> (bool, usize) {
        match self {
            Self::Bytes => (false, BYTES),
            Self::Replicas => (false, REPLICAS),
            Self::WriteRate => (false, RATE),
            Self::Leaders => (true, LEADERS),
            Self::LeaderBytesIn => (true, BYTES_IN),
            Self::LeaderBytesOut => (true, BYTES_OUT),
        }
    }
}

impl fmt::Display for Outlier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { broker, measure, load } = *self;
        let (actual, fair) =
            (measure.format(load.actual), measure.format(load.fair.round() as u64));
        match measure {
            Measure::Bytes => write!(f, "broker {broker} holds {actual}")?,
            Measure::Replicas => write!(f, "broker {broker} holds {actual} replicas")?,
            Measure::WriteRate => write!(f, "broker {broker} is written {actual}")?,
            Measure::Leaders => write!(f, "broker {broker} is preferred leader of {actual}")?,
            Measure::LeaderBytesIn => write!(f, "broker {broker} takes {actual} from producers")?,
            Measure::LeaderBytesOut => write!(f, "broker {broker} sends {actual} to consumers")?,
        }
        let percent = load.deviation_percent();
        let side = if percent < 0.0 { "under" } else { "over" };
        write!(f, ", {:.0}% {side} its fair share of {fair}", percent.abs())
    }
}

/// Writes a size for people: `512B`, `1.5GiB`, `310MiB`.
pub fn format_bytes(bytes: u64) -> String {
    let mut amount = bytes as f64;
    for unit in ["B", "KiB", "MiB", "GiB", "TiB", "PiB"] {
        if amount < 1023.5 {
            let digits = format!("{amount:.*}", usize::from(amount < 9.95));
            return format!("{}{unit}", digits.trim_end_matches(".0"));
        }
        amount /= 1024.0;
    }
    format!("{amount:.0}EiB")
}

pub(super) fn assess(layout: &Layout, ideal: &Shares, ideal_leaders: &LeaderShares) -> Assessment {
    let (model, led) = (layout.model, layout.leader_loads(|part| part.leader_weight));
    // Water-filling leaves noise in the last digits.
    let load = |actual: f64, fair: f64| Load {
        actual: actual.round() as u64,
        fair: (fair.max(0.0) * 1e3).round() / 1e3,
    };
    let brokers = model.nodes.iter().enumerate().map(|(broker, node)| {
        let [bytes, replicas, write_rate] = [BYTES, REPLICAS, RATE]
            .map(|measure| load(layout.loads[broker][measure], ideal.loads[broker][measure]));
        let [leaders, leader_bytes_in, leader_bytes_out] = [LEADERS, BYTES_IN, BYTES_OUT]
            .map(|measure| load(led[broker][measure], ideal_leaders.loads[broker][measure]));
        let rack = node.rack_name.map(str::to_owned);
        BrokerLoad {
            id: node.id,
            rack,
            bytes,
            replicas,
            write_rate,
            leaders,
            leader_bytes_in,
            leader_bytes_out,
        }
    });
    let brokers: Vec<BrokerLoad> = brokers.collect();
    Assessment {
        outliers: outliers(&brokers, ideal, ideal_leaders, 1.0),
        crowded_topics: topics::crowded(layout, ideal, ideal_leaders),
        brokers,
    }
}

/// The loads outside `fraction` of the tolerance, the furthest first.
pub(super) fn outliers(
    brokers: &[BrokerLoad],
    replicas: &Shares,
    leaders: &LeaderShares,
    fraction: f64,
) -> Vec<Outlier> {
    let mut outliers = Vec::new();
    for (at, broker) in brokers.iter().enumerate() {
        for measure in Measure::ALL {
            let band = match measure.place() {
                (false, place) => replicas.band(at, place, fraction),
                (true, place) => leaders.band(at, place, fraction),
            };
            let load = broker.load(measure);
            if band.miss(load.actual as f64) > 0.0 {
                outliers.push(Outlier { broker: broker.id, measure, load });
            }
        }
    }
    let distance = |outlier: &Outlier| outlier.load.deviation_percent().abs();
    outliers.sort_by(|a, b| distance(b).total_cmp(&distance(a)));
    outliers
}

pub(super) fn changes(layout: &Layout) -> Vec<Change> {
    let (model, lists) = (layout.model, &layout.lists);
    let changed = model.parts.iter().filter(|p| !lists.brokers(p).eq(model.start.brokers(p)));
    let change = changed.map(|part| {
        let replicas: Vec<BrokerId> = lists.brokers(part).map(|b| model.nodes[b].id).collect();
        let copies = replicas.iter().filter(|id| !part.source.replicas.contains(id)).count();
        let bytes_to_copy = part.source.copy_bytes().saturating_mul(copies as u64);
        Change { index: part.index, replicas, bytes_to_copy }
    });
    change.collect()
}
