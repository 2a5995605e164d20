//! Checks a snapshot file, and fills in what it may leave out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenkeel_crds::plain_path;
use evenkeel_planner::{Broker, Disk, Partition, Snapshot, disks};
use itertools::Itertools;

use crate::reassignment::{self, check_topic_name};
use crate::{input, output};

pub fn read(path: &Path) -> Result<Snapshot> {
    let name = || input::name(path);
    let (mut snapshot, notes) =
        reassignment::read_snapshot(&input::read(path)?).with_context(name)?;
    notes.iter().for_each(output::note);
    snapshot.sort();
    let disks = snapshot.brokers.iter_mut().flat_map(|broker| &mut broker.disks);
    let of_disks = disks.flat_map(|disk| disk.same_volume_as.iter_mut().chain([&mut disk.path]));
    let of_replicas = snapshot.partitions.iter_mut().flat_map(|it| it.log_dirs.values_mut());
    of_disks.chain(of_replicas).for_each(|path| *path = plain_path(path).to_owned());
    check(&snapshot).with_context(name)?;

    let contents = disks::contents(&snapshot).into_iter();
    let held =
        BTreeMap::from_iter(contents.map(|((id, path), it)| ((id, path.to_owned()), it.bytes)));
    for broker in &mut snapshot.brokers {
        for disk in &mut broker.disks {
            let held = held.get(&(broker.id, disk.path.clone())).copied().unwrap_or(0);
            disk.free_bytes =
                disk.free_bytes.or(disk.capacity_bytes.map(|it| it.saturating_sub(held)));
        }
        let [capacity, free] = broker.disks_in_sum();
        broker.capacity_bytes = broker.capacity_bytes.or(capacity);
        broker.free_bytes = broker.free_bytes.or(free);
    }
    let named = snapshot.partitions.iter().flat_map(|partition| &partition.replicas).copied();
    let unlisted: BTreeSet<_> = named.filter(|&id| snapshot.broker(id).is_none()).collect();
    if !unlisted.is_empty() {
        output::note(format_args!(
            "took broker {} to be down, since `brokers` leaves it out",
            output::list(&unlisted)
        ));
        snapshot.brokers.extend(unlisted.iter().map(|&id| Broker {
            id,
            down: true,
            ..Broker::default()
        }));
        snapshot.sort();
    }
    let mut partitions = std::mem::take(&mut snapshot.partitions);
    for partition in &mut partitions {
        partition.leader = match partition.leader {
            None => partition.isr().find(|&id| snapshot.is_up(id)),
            // Kafka writes "no leader" as -1.
            Some(id) => (id >= 0).then_some(id),
        };
    }
    Ok(Snapshot { partitions, ..snapshot })
}

fn check(snapshot: &Snapshot) -> Result<()> {
    ensure!(!snapshot.brokers.is_empty(), "it lists no brokers");
    ensure!(snapshot.brokers.len() <= 2000, "it lists more than 2,000 brokers");
    ensure!(snapshot.brokers[0].id >= 0, "broker {} has a negative id", snapshot.brokers[0].id);
    if let Some([twice, _]) = snapshot.brokers.array_windows().find(|[a, b]| a.id == b.id) {
        bail!("broker {} is listed twice", twice.id);
    }
    for broker @ Broker { id, disks, .. } in &snapshot.brokers {
        ensure!(disks.len() <= 1000, "broker {id} has more than 1,000 disks");
        if let Some(path) = disks.iter().map(|disk| &disk.path).duplicates().next() {
            bail!("broker {id} lists disk {path:?} twice");
        }
        for Disk { path, capacity_bytes, free_bytes, same_volume_as, .. } in disks {
            let fits = free_bytes.zip(*capacity_bytes).is_none_or(|(free, all)| free <= all);
            ensure!(fits, "disk {path:?} of broker {id} has more freeBytes than capacityBytes");
            if let Some(other) = same_volume_as.as_ref().filter(|it| broker.disk(it).is_none()) {
                bail!("sameVolumeAs names {other:?}, which is no disk of broker {id}");
            }
        }
    }
    let is_same = |[a, b]: &&[Partition; 2]| (&a.topic, a.partition) == (&b.topic, b.partition);
    if let Some([twice, _]) = snapshot.partitions.array_windows().find(is_same) {
        bail!("{} is listed twice", twice.key());
    }
    let mut total: u128 = 0;
    for partition in &snapshot.partitions {
        check_topic_name(&partition.topic).map_err(|cause| anyhow!(cause))?;
        let (replicas, key) = (&partition.replicas, || partition.key());
        ensure!(partition.partition >= 0, "topic {} has a negative partition", partition.topic);
        ensure!((1..=1000).contains(&replicas.len()), "{} has {} replicas", key(), replicas.len());
        for (at, id) in replicas.iter().enumerate() {
            ensure!(*id >= 0, "{} has a negative broker id", key());
            ensure!(!replicas[..at].contains(id), "{} lists broker {id} twice", key());
        }
        if let Some(leader) = partition.leader.filter(|id| *id >= 0 && !replicas.contains(id)) {
            bail!("{} is led by broker {leader}, which holds no replica of it", key());
        }
        for (&id, path) in &partition.log_dirs {
            ensure!(
                snapshot.broker(id).is_some_and(|broker| broker.disk(path).is_some()),
                "{} is in {path:?} on broker {id}, whose `disks` leave that out",
                key()
            );
        }
        total += u128::from(partition.size_bytes) * replicas.len() as u128;
    }
    ensure!(i64::try_from(total).is_ok(), "its sizes add up to more than 8EiB; are they in bytes?");
    Ok(())
}
