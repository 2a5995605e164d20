//! `status`: each broker's load, and the replicas and consumers that lag.

mod disks;
mod groups;
pub(super) mod throttles;

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use evenkeel_crds::CapabilityStatus;
use evenkeel_planner::balance::{self, DEFAULT_TOLERANCE_PERCENT, format_bytes};
use evenkeel_planner::{
    BrokerId, Holding, LeaderPolicy, Observed, Partition, Snapshot, Verdict, backups, health,
};
use serde::Serialize;

use self::disks::DiskRow;
use self::groups::GroupLag;
use crate::args::{Global, RateWindow};
use crate::connect::LiveCluster;
use crate::{connect, output, table};

/// The default of `leaderRebalance.imbalancePercent`.
const IMBALANCE_PERCENT: u32 = 10;
const BAR_WIDTH: usize = 8;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    brokers: Vec<BrokerRow>,
    disks: Vec<DiskRow>,
    service: Option<String>,
    /// Empty for a snapshot file, which doesn't say.
    capabilities: Vec<CapabilityStatus>,
    conditions: Vec<Condition>,
    /// Disks that are full or have failed, in sentences.
    disk_faults: Vec<String>,
    /// The items of the brokers' `lost.records`.
    lost_records: Vec<String>,
    lagging_replicas: Vec<LaggingReplica>,
    groups: Vec<GroupLag>,
    /// Hot partitions, idle consumers and idle throttles, in sentences.
    findings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BrokerRow {
    id: BrokerId,
    rack: Option<String>,
    node: Option<String>,
    state: &'static str,
    #[serde(flatten)]
    holding: Holding,
    capacity_bytes: Option<u64>,
    imbalance_percent: u64,
}

#[derive(Serialize)]
struct Condition {
    r#type: &'static str,
    /// `None` is unknown.
    status: Option<bool>,
    reason: &'static str,
    message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LaggingReplica {
    topic: String,
    partition: i32,
    broker: BrokerId,
    bytes_behind: u64,
    reason: String,
}

pub async fn run(global: &Global, window: &RateWindow) -> Result<()> {
    let status = if global.snapshot.is_some() {
        let (observed, policy) = connect::look(global, window).await?;
        Status::of(&observed, &policy, Vec::new())
    } else {
        let live = LiveCluster::connect(global).await?;
        let observed = connect::look_at(&live, window).await?;
        let lost_records = live.admin.lost_records().await.unwrap_or_else(|error| {
            output::tell(format_args!("warning: can't read lost.records: {error}"));
            Vec::new()
        });
        let groups = group_lags(&live, &observed).await;
        let service = observed.capabilities.service.map(|it| it.to_string());
        let capabilities = observed.capabilities.status();
        Status {
            service,
            capabilities,
            lost_records,
            ..Status::of(&observed, &live.leader_policy, groups)
        }
    };
    match global.output {
        Some(format) => output::print_value(&status, format),
        None => {
            output::print(output::harmless(&status.render(output::can_draw(&std::io::stdout()))))
        }
    }
}

/// The brokers are worth showing even where the groups can't be read.
async fn group_lags(live: &LiveCluster, observed: &Observed) -> Vec<GroupLag> {
    let groups = live.admin.groups().await.unwrap_or_else(|error| {
        output::tell(format_args!("warning: can't read the consumer groups: {error}"));
        Vec::new()
    });
    if groups.is_empty() {
        return Vec::new();
    }
    let ranges = live.admin.offset_ranges(&observed.snapshot).await;
    groups.iter().map(|group| GroupLag::of(group, &ranges)).collect()
}

fn backed_up(Observed { remote, .. }: &Observed) -> Option<(&'static str, Verdict)> {
    let newest = remote.values().filter_map(|it| it.backup_ms).max();
    let taken = newest.map(|ms| UNIX_EPOCH + Duration::from_millis(ms.unsigned_abs()));
    let age = taken.map(|time| time.elapsed().unwrap_or_default());
    let mut verdict = backups::judge(remote, age);
    if let Some(age) = age.filter(|_| verdict.holds == Some(true)) {
        verdict.message = format!("The newest backup is {} s old.", age.as_secs());
    }
    (!remote.is_empty()).then_some(("BackedUp", verdict))
}

impl Status {
    fn of(observed: &Observed, policy: &LeaderPolicy, groups: Vec<GroupLag>) -> Self {
        let snapshot = &observed.snapshot;
        let health = health(
            observed,
            IMBALANCE_PERCENT,
            DEFAULT_TOLERANCE_PERCENT,
            &BTreeSet::new(),
            policy,
        );
        let brokers =
            health.brokers.into_iter().zip(&snapshot.brokers).map(|(row, broker)| BrokerRow {
                id: row.id,
                rack: row.rack,
                node: row.node,
                state: match broker {
                    _ if broker.down => "down",
                    _ if observed.silent.contains_key(&broker.id) => "silent",
                    _ if broker.disks.iter().any(|disk| disk.failed) => "disk-failed",
                    _ if broker.is_full() => "disk-full",
                    _ if broker.cordoned => "cordoned",
                    _ => "up",
                },
                holding: row.holding,
                capacity_bytes: broker.capacity_bytes,
                imbalance_percent: row.imbalance_percent.into(),
            });
        let condition = |(r#type, verdict): (&'static str, Verdict)| Condition {
            r#type,
            status: verdict.holds,
            reason: verdict.reason,
            message: verdict.message,
        };
        let verdicts = [
            ("Available", health.safety.available),
            ("Replicated", health.safety.replicated),
            ("FaultTolerant", health.safety.fault_tolerant),
            ("ReplicasBalanced", replica_balance(snapshot, policy, health.replicas_balanced)),
            ("LeadersBalanced", health.leaders_balanced),
        ];
        let lagging = snapshot.partitions.iter().flat_map(|partition| {
            let lags = |&&id: &&BrokerId| !partition.is_in_sync(id) || !snapshot.is_up(id);
            partition
                .replicas
                .iter()
                .filter(lags)
                .map(|&id| lagging_replica(observed, partition, id))
        });
        Self {
            brokers: brokers.collect(),
            disks: disks::rows(snapshot),
            service: None,
            capabilities: Vec::new(),
            conditions: verdicts.into_iter().chain(backed_up(observed)).map(condition).collect(),
            disk_faults: health.disk_faults.into_iter().map(|(_, text)| text).collect(),
            lost_records: Vec::new(),
            lagging_replicas: lagging.collect(),
            findings: groups::hot_partitions(snapshot)
                .into_iter()
                .chain(groups.iter().flat_map(GroupLag::findings))
                .chain(throttles::idle(observed))
                .collect(),
            groups,
        }
    }

    fn render(&self, with_bars: bool) -> String {
        let mut text = self.broker_table(with_bars) + "\n";
        if !self.disks.is_empty() {
            text += &format!("\n{}\n", disks::render(&self.disks, with_bars));
        }
        for Condition { r#type, status, message, .. } in &self.conditions {
            let verdict = status.map_or("?  ", |holds| if holds { "yes" } else { "NO " });
            text += format!("\n{type:<16}  {verdict}  {message}").trim_end();
        }
        let lack = |it: &CapabilityStatus| Some(format!("{}: {}", it.name, it.message.as_ref()?));
        let lacks = Vec::from_iter(self.capabilities.iter().filter_map(lack));
        if !lacks.is_empty() {
            let service = self.service.as_deref().unwrap_or("This cluster");
            text += &format!("\n\n{service} lacks:\n{}", output::first_few(&lacks));
        }
        if !self.lost_records.is_empty() {
            text += &format!(
                "\n\nDataLost: committed records may be lost, from these offsets on (lost.records):\n{}",
                output::first_few(&self.lost_records)
            );
        }
        if !self.disk_faults.is_empty() {
            text += &format!("\n\nDiskFailed:\n{}", output::first_few(&self.disk_faults));
        }
        let line = |replica: &LaggingReplica| {
            format!(
                "{}-{} on broker {}: {}",
                replica.topic, replica.partition, replica.broker, replica.reason
            )
        };
        let lagging: Vec<String> = self.lagging_replicas.iter().map(line).collect();
        if !lagging.is_empty() {
            text += &format!(
                "\n\n{}:\n{}",
                output::count(lagging.len(), "lagging replica"),
                output::first_few(&lagging)
            );
        }
        for group in &self.groups {
            text += &format!("\n\n{}", group.render(with_bars));
        }
        if !self.findings.is_empty() {
            text += &format!("\n\nWorth a look:\n{}", output::first_few(&self.findings));
        }
        text
    }

    fn broker_table(&self, with_bars: bool) -> String {
        let cell =
            |row: &BrokerRow, figure: fn(&BrokerRow) -> u64, text: String, least_full: u64| {
                let full = self.brokers.iter().map(figure).fold(least_full, u64::max);
                if with_bars {
                    format!("{text} {}", table::bar(figure(row), full, BAR_WIDTH))
                } else {
                    text
                }
            };
        let traffic = |BrokerRow { holding: it, .. }: &BrokerRow| {
            [it.bytes_in_per_second, it.leader_bytes_in_per_second, it.leader_bytes_out_per_second]
        };
        let has_traffic = self.brokers.iter().any(|row| traffic(row) != [0; 3]);
        let has_nodes = self.brokers.iter().any(|row| row.node.is_some());
        let rows = self.brokers.iter().map(|row| {
            let mut cells = vec![
                row.id.to_string(),
                row.rack.clone().unwrap_or("-".into()),
                row.state.into(),
                cell(row, |row| row.holding.replicas, row.holding.replicas.to_string(), 1),
                cell(row, |row| row.holding.leaders, row.holding.leaders.to_string(), 1),
                cell(row, |row| row.holding.bytes, format_bytes(row.holding.bytes), 1),
                cell(row, |row| row.imbalance_percent, format!("{}%", row.imbalance_percent), 100),
            ];
            cells.extend(
                traffic(row)
                    .map(|it| format!("{}/s", format_bytes(it)))
                    .into_iter()
                    .filter(|_| has_traffic),
            );
            if has_nodes {
                cells.insert(2, row.node.clone().unwrap_or("-".into()));
            }
            cells
        });
        let titles = ["REPLICAS", "LEADERS", "BYTES", "IMBALANCE"];
        let width = if with_bars { BAR_WIDTH } else { 0 };
        let titles = titles.map(|title| format!("{title:<width$}"));
        let labels: &[&str] = match has_nodes {
            true => &["BROKER", "RACK", "NODE", "STATE"],
            false => &["BROKER", "RACK", "STATE"],
        };
        let header = labels.iter().copied().chain(titles.iter().map(String::as_str));
        let header =
            header.chain(["WRITES", "LEADER IN", "LEADER OUT"].into_iter().filter(|_| has_traffic));
        table::render(&header.collect::<Vec<_>>(), &rows.collect::<Vec<_>>(), labels.len())
    }
}

/// The operator's message points to this command for the details.
fn replica_balance(snapshot: &Snapshot, policy: &LeaderPolicy, verdict: Verdict) -> Verdict {
    let assessment = balance::assess(snapshot, DEFAULT_TOLERANCE_PERCENT, policy);
    let crowded = || assessment.crowded_topics.first().map(ToString::to_string);
    match assessment.outliers.first().map(ToString::to_string).or_else(crowded) {
        Some(worst) => Verdict {
            message: format!("At worst, {worst}; `plan` shows what would help"),
            ..verdict
        },
        None => verdict,
    }
}

fn lagging_replica(observed: &Observed, partition: &Partition, id: BrokerId) -> LaggingReplica {
    let bytes_behind = partition.bytes_missing_on(id);
    let behind = format_bytes(bytes_behind);
    let throttle = observed.rates.get(&id).and_then(|rates| rates.follower.as_ref()?.parse().ok());
    let throttled =
        throttle.map_or(String::new(), |rate| format!(", throttled to {}/s", format_bytes(rate)));
    let reason = if !observed.snapshot.is_up(id) {
        "the broker is down".into()
    } else if let Some(paths) = observed.snapshot.failed_disks_under(partition, id) {
        format!("its log directory {paths} has failed")
    } else if !observed.snapshot.takes_writes(id) {
        "the broker's disk is full or has failed".into()
    } else if partition.leader.is_none() {
        "the partition has no leader to copy from".into()
    } else if observed.silent.contains_key(&id) {
        "the broker does not answer".into()
    } else if partition.adding.contains(&id) {
        format!("a move is copying it, {behind} to go{throttled}")
    } else {
        format!("it is catching up, {behind} behind{throttled}")
    };
    LaggingReplica {
        topic: partition.topic.clone(),
        partition: partition.partition,
        broker: id,
        bytes_behind,
        reason,
    }
}
