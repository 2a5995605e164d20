//! Each disk of the brokers that have several.

use evenkeel_planner::balance::format_bytes;
use evenkeel_planner::{BrokerId, Snapshot, disks};
use serde::Serialize;

use super::BAR_WIDTH;
use crate::table;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiskRow {
    broker: BrokerId,
    path: String,
    state: &'static str,
    replicas: usize,
    bytes: u64,
    capacity_bytes: Option<u64>,
    free_bytes: Option<u64>,
}

pub fn rows(snapshot: &Snapshot) -> Vec<DiskRow> {
    let contents = disks::contents(snapshot);
    let brokers = snapshot.brokers.iter().filter(|broker| broker.has_several_disks());
    let all = brokers.flat_map(|broker| broker.disks.iter().map(|disk| (broker.id, disk)));
    let rows = all.map(|(broker, disk)| {
        let held = contents.get(&(broker, &*disk.path)).copied().unwrap_or_default();
        DiskRow {
            broker,
            path: disk.path.clone(),
            state: match disk {
                _ if disk.failed => "failed",
                _ if disk.free_bytes == Some(0) => "full",
                _ if disk.cordoned => "cordoned",
                _ => "up",
            },
            replicas: held.replicas,
            bytes: held.bytes,
            capacity_bytes: disk.capacity_bytes,
            free_bytes: disk.free_bytes,
        }
    });
    rows.collect()
}

pub fn render(rows: &[DiskRow], with_bars: bool) -> String {
    let cells = |row: &DiskRow| {
        let used = row.capacity_bytes.zip(row.free_bytes).map(|(capacity, free)| {
            let used = u128::from(capacity.saturating_sub(free));
            (used * 100).div_ceil(capacity.max(1).into()) as u64
        });
        let mut percent = used.map_or("-".into(), |percent| format!("{percent}%"));
        if with_bars {
            percent = format!("{percent} {}", table::bar(used.unwrap_or(0), 100, BAR_WIDTH));
        }
        let (bytes, free) =
            (format_bytes(row.bytes), row.free_bytes.map_or("-".into(), format_bytes));
        vec![
            row.broker.to_string(),
            row.path.clone(),
            row.state.into(),
            row.replicas.to_string(),
            bytes,
            free,
            percent,
        ]
    };
    let used = format!("{:<1$}", "USED", if with_bars { BAR_WIDTH + 5 } else { 0 });
    let header = ["BROKER", "LOG DIR", "STATE", "REPLICAS", "BYTES", "FREE", &used];
    table::render(&header, &Vec::from_iter(rows.iter().map(cells)), 3)
}
