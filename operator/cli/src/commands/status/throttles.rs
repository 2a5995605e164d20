//! Names the throttles that no move needs, each with the command that lifts it.

use evenkeel_planner::{
    DISK_MOVE_RATE, FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_RATE,
    LEADER_THROTTLED_REPLICAS, Observed, Partition, Throttle,
};

/// Such throttles may be meant to stay, so they are reported and never lifted.
pub fn idle(observed: &Observed) -> Vec<String> {
    let moves = |it: &Partition| it.is_moving() || !it.future_replicas.is_empty();
    if observed.snapshot.partitions.iter().any(moves) {
        return Vec::new();
    }
    let brokers = observed.rates.iter().filter(|(_, rates)| **rates != Throttle::default());
    let rates = [LEADER_THROTTLED_RATE, FOLLOWER_THROTTLED_RATE];
    let brokers = brokers.map(|(id, _)| advice("broker", &id.to_string(), &rates));
    let disks =
        observed.disk_rates.keys().map(|id| advice("broker", &id.to_string(), &[DISK_MOVE_RATE]));
    let lists = [LEADER_THROTTLED_REPLICAS, FOLLOWER_THROTTLED_REPLICAS];
    let topics = observed.topics.iter().filter(|(_, settings)| {
        lists.iter().filter_map(|name| settings.overrides.get(*name)).any(|list| !list.is_empty())
    });
    brokers.chain(disks).chain(topics.map(|(name, _)| advice("topic", name, &lists))).collect()
}

fn advice(kind: &str, name: &str, configs: &[&str]) -> String {
    let configs = configs.join(",");
    format!(
        "{kind} {name} is throttled though nothing moves; to lift that: kafka-configs \
         --bootstrap-server HOST:PORT --alter --entity-type {kind}s --entity-name {name} \
         --delete-config {configs}"
    )
}
