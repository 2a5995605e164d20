//! Topics, their settings, and what is observed of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_e2e::eventually;
use evenkeel_planner::{Reason, State, Topic};

use crate::rig::Rig;

fn config(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn topic(name: &str, partitions: usize, factor: usize) -> Topic {
    Topic {
        name: name.into(),
        partitions: Some(partitions),
        replication_factor: Some(factor),
        ..Topic::default()
    }
}

pub async fn a_topic_is_created_grown_and_configured(rig: &mut Rig) -> Result<()> {
    let confined =
        |partitions| Topic { only_brokers: [3, 4].into(), ..topic("confined", partitions, 2) };
    let first = config(&[("retention.ms", "86400000")]);
    rig.edit().topics = vec![Topic { config: first, ..topic("grown", 2, 3) }, confined(1)];
    rig.place("grown", 1, &[4, 2]);
    rig.run_until_ready().await?;
    assert_eq!(rig.replicas("grown", 0).len(), 3);

    // Kafka gives these back in a spelling of its own.
    let second = config(&[
        ("cleanup.policy", "compact, delete"),
        ("min.cleanable.dirty.ratio", "0.50"),
        ("retention.ms", "1000000"),
    ]);
    rig.edit().topics = vec![Topic { config: second, ..topic("grown", 4, 2) }, confined(3)];
    rig.run_until_ready().await?;
    let partitions = rig.client.partitions("grown").await?;
    assert_eq!(Vec::from_iter(partitions.iter().map(|p| p.replicas.len())), [2; 4]);
    let partitions = rig.client.partitions("confined").await?;
    assert_eq!(Vec::from_iter(partitions.iter().map(|p| &*p.isr)), [[3, 4]; 3]);
    assert_eq!(rig.observed.topics["grown"].overrides["retention.ms"], "1000000");

    rig.client.set_topic_configs("grown", &[("retention.ms", "5")]).await?;
    rig.run_until_state(State::Progressing(Reason::UpdatingTopics), "grown").await?;
    rig.run_until_ready().await?;
    assert_eq!(rig.observed.topics["grown"].overrides["retention.ms"], "1000000");
    Ok(())
}

pub async fn what_cannot_be_done_is_named_and_recovers(rig: &mut Rig) -> Result<()> {
    rig.topic("picky", &[&[0, 1, 2]], &[("min.insync.replicas", "2")]).await?;
    rig.place("picky", 0, &[9, 1, 2]);
    rig.run_until_state(State::Stalled(Reason::UnknownBroker), "picky-0: broker 9").await?;
    rig.place("picky", 0, &[1]);
    rig.run_until_state(State::Stalled(Reason::BelowMinIsr), "picky-0").await?;
    assert_eq!(rig.steps, []);

    for (name, setting, value) in [
        ("picky", "retention.mss", "1"),
        ("picky", "retention.ms", "soon"),
        ("unborn", "segment.bytes", "-7"),
    ] {
        rig.edit().topics =
            vec![Topic { config: config(&[(setting, value)]), ..topic(name, 1, 3) }];
        rig.run_until_state(State::Stalled(Reason::InvalidConfig), setting).await?;
    }
    assert_eq!(rig.replicas("picky", 0), [0, 1, 2]);
    rig.edit().topics =
        vec![Topic { config: config(&[("min.insync.replicas", "1")]), ..topic("picky", 1, 3) }];
    rig.run_until_ready().await
}

pub async fn disks_sizes_and_write_rates_are_observed(rig: &mut Rig) -> Result<()> {
    rig.topic("busy", &[&[0, 1], &[1, 2]], &[]).await?;
    rig.admin.observe_with_rates(Duration::ZERO).await?;
    rig.write("busy", 0, &[b'x'; 100_000]).await?;
    let observed = rig.admin.observe_with_rates(Duration::ZERO).await?;
    let [busy, idle] = &observed.snapshot.partitions[..] else { panic!("{observed:?}") };
    assert!(
        (100_000..101_000).contains(&busy.size_bytes) && busy.bytes_in_per_second > 0,
        "{busy:?}"
    );
    assert_eq!((idle.size_bytes, idle.bytes_in_per_second), (0, 0));
    for broker in &observed.snapshot.brokers {
        assert!(
            broker.free_bytes > Some(0) && broker.free_bytes <= broker.capacity_bytes,
            "{broker:?}"
        );
    }

    for cordoned in [true, false] {
        rig.admin.cordon(3, cordoned).await?;
        eventually("the cordon shows", async || {
            let observed = rig.admin.observe(&BTreeSet::new()).await?;
            ensure!(observed.snapshot.brokers[3].cordoned == cordoned, "{observed:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
