//! The gauges, which are read off the metadata, the logs and the disk at each scrape.

use std::sync::atomic::Ordering;

use evenkeel_metadata::Partition;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::broker::Broker;
use crate::memory::LIMITS;
use crate::transactions::max_ids;

type Reading = (&'static str, &'static str, u64);

pub(super) fn register(broker: &Broker, registry: &mut Registry) {
    let expiry = broker.settings.tls.as_ref().map(|tls| {
        let help = "When the first of the certificates in use expires";
        ("tls_certificate_expiry_timestamp_seconds", help, tls.expiry_seconds())
    });
    for (name, help, value) in partitions(broker)
        .into_iter()
        .chain(disk(broker))
        .chain(logs(broker))
        .chain(clients(broker))
        .chain(expiry)
    {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
}

pub(super) fn register_process(registry: &mut Registry) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    if let Some(kibibytes) = resident.and_then(|text| text.trim().parse::<i64>().ok()) {
        let help = "The broker's memory, without the page cache";
        registry.register("process_resident_memory_bytes", help, ConstGauge::new(kibibytes * 1024));
    }
}

fn clients(broker: &Broker) -> [Reading; 7] {
    let memory = &broker.memory;
    let is_hung = broker.replicas.volume.is_hung();
    let shards = if is_hung { Vec::new() } else { broker.transactions.shards.all() };
    let ids = shards.iter().filter_map(|shard| shard.peek(|it, _| it.counted_ids()).ok());
    [
        ("connections", "Open client connections", broker.client_connections() as u64),
        ("connections_limit", "The most that are taken", broker.max_connections() as u64),
        (
            "transactional_ids",
            "Transactional ids in the fullest partition that is coordinated here",
            ids.max().unwrap_or(0) as u64,
        ),
        (
            "transactional_ids_limit",
            "The most that a partition takes",
            max_ids(&broker.config()) as u64,
        ),
        ("memory_limit_bytes", "The memory that budgets are shares of", LIMITS.bytes as u64),
        (
            "request_memory_bytes",
            "What requests over 64 KiB hold of their budget",
            memory.large_requests.used() as u64,
        ),
        ("requests_waiting_for_memory", "Requests held back by a budget", memory.waiting() as u64),
    ]
}

fn partitions(broker: &Broker) -> [Reading; 7] {
    let (cluster, me) = (broker.control.state(), broker.settings.node_id);
    let held: Vec<_> = cluster.partitions_on(me).map(|(_, partition)| partition).collect();
    let led = |counts: fn(&Partition) -> bool| {
        held.iter().filter(|p| p.leader == Some(me) && counts(p)).count() as u64
    };
    [
        ("replicas", "Replicas on this broker", held.len() as u64),
        ("leaders", "Partitions that this broker leads", led(|_| true)),
        (
            "under_replicated_partitions",
            "Partitions led here that have a replica out of sync, other than one being added",
            led(|p| p.replicas.iter().any(|id| !p.isr.contains(id) && !p.adding.contains(id))),
        ),
        (
            "under_min_isr_partitions",
            "Partitions led here that refuse acks=all writes",
            led(Partition::is_under_min_isr),
        ),
        (
            "offline_partitions",
            "Partitions in the cluster that have no leader",
            cluster.leaderless().count() as u64,
        ),
        (
            "moving_partitions",
            "Partitions led here that are being moved",
            led(Partition::is_moving),
        ),
        (
            "is_controller",
            "1 on the controller, while it has a majority",
            broker.control.is_in_control().into(),
        ),
    ]
}

fn disk(broker: &Broker) -> Vec<Reading> {
    let volume = &broker.replicas.volume;
    let space = volume.usage();
    let mut readings = vec![
        (
            "stray_replicas",
            "Replicas that this broker has set aside, and keeps until a person removes them",
            broker.replicas.strays.load(Ordering::Relaxed),
        ),
        (
            "journal_bytes",
            "The room that the journal takes, all of which a start after a crash reads",
            broker.replicas.journal().size_bytes(),
        ),
        (
            "deferred_bytes",
            "The memory of appends that are yet to be written to their segments",
            broker.replicas.journal().deferred_bytes(),
        ),
        (
            "disk_failed",
            "1 while the data directory's disk returns errors or hangs",
            volume.health().failure.is_some().into(),
        ),
        (
            "disk_full",
            "1 while writes are refused because the disk is down to its reserve",
            space.is_some_and(|(_, is_full)| is_full).into(),
        ),
    ];
    if let Some((space, _)) = space {
        readings.extend([
            ("disk_total_bytes", "The size of the data directory's file system", space.total_bytes),
            ("disk_usable_bytes", "What is free of it", space.usable_bytes),
        ]);
    }
    readings
}

fn logs(broker: &Broker) -> Vec<Reading> {
    if broker.replicas.volume.is_hung() {
        return Vec::new();
    }
    let (mut log_bytes, mut damaged) = (0, 0);
    for partition in broker.replicas.all() {
        let _ = partition.read(|replica| {
            log_bytes += replica.log().size_bytes();
            damaged += u64::from(replica.log().is_suspect());
        });
    }
    vec![
        ("log_bytes", "The size of all replicas on this broker", log_bytes),
        (
            "damaged_replicas",
            "Replicas on this broker with a damaged segment that is yet to be repaired",
            damaged,
        ),
    ]
}
