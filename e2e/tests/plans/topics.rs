//! Topics, their settings, and what is observed of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_e2e::eventually;
use evenkeel_planner::{Capability, Mode, ReadRates, Reason, State, Topic};

use crate::rig::{HEAVY_BYTES, Rig};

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
        let is_measured = broker.free_bytes > Some(0) && broker.free_bytes <= broker.capacity_bytes;
        assert_eq!(is_measured, rig.is_at_least((3, 3)), "{broker:?}");
    }
    let lacks = Vec::from_iter(observed.capabilities.lacks);
    assert_eq!(lacks, Vec::from_iter((!rig.is_at_least((3, 3))).then_some(Capability::DiskSpace)));
    if !rig.is_at_least((4, 3)) {
        return Ok(());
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

pub async fn a_dry_run_has_the_cluster_check_its_changes(rig: &mut Rig) -> Result<()> {
    rig.topic("kept", &[&[0]], &[]).await?;
    let topic = |name: &str, partitions, setting: &str| Topic {
        name: name.into(),
        partitions: Some(partitions),
        config: [(setting.into(), "1000".into())].into(),
        ..Topic::default()
    };
    rig.place("kept", 0, &[1]);
    rig.edit().mode = Mode::DryRun;
    rig.edit().topics = vec![topic("kept", 2, "retention.ms"), topic("unborn", 1, "retention.ms")];
    rig.run_until_state(State::Held(Reason::DryRun), "").await?;
    assert_eq!(rig.report().problems, []);
    rig.edit().topics = vec![topic("kept", 1, "retention.mss"), topic("unborn", 1, "no.such")];
    rig.run_until_state(State::Stalled(Reason::InvalidConfig), "retention.mss").await?;
    assert!(rig.report().message.contains("no.such"), "{}", rig.report().message);

    let observed = rig.admin.observe(&["retention.ms".into()].into()).await?;
    assert_eq!((rig.replicas("kept", 0), observed.snapshot.partitions.len()), (&[0][..], 1));
    assert!(observed.topics["kept"].overrides.is_empty());
    Ok(())
}

pub async fn read_rates_follow_from_committed_offsets(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("read", &[&[0], &[1]]).await?;
    let client = rig.client.clone();
    let commit = async |offset| {
        for group in ["one", "two"] {
            eventually("a commit is taken", async || {
                client.commit_offset(group, "read", offset).await
            })
            .await?;
        }
        anyhow::Ok(())
    };
    commit(0).await?;
    rig.restart_operator();
    let began = std::time::Instant::now();
    rig.pass().await?;
    commit(client.read_all("read", 0).await?.len() as i64).await?;
    let rate =
        |rig: &Rig, at| rig.observed.snapshot.partition("read", at).map(|p| p.bytes_out_per_second);
    rig.run_until("a read rate is known", |rig| rate(rig, 0) > Some(0)).await?;
    let (both, found) = (2 * HEAVY_BYTES, rate(rig, 0).unwrap_or(0));
    let possible =
        both / (began.elapsed().as_secs() + 1)..=both * 101 / 100 / ReadRates::LEAST_SPAN.as_secs();
    assert!(possible.contains(&found) && rate(rig, 1) == Some(0), "{found}, not in {possible:?}");
    Ok(())
}

pub async fn a_local_topic_is_led_in_order_and_an_absent_one_deleted(rig: &mut Rig) -> Result<()> {
    rig.topic("near", &[&[3, 4], &[0, 1]], &[]).await?;
    rig.edit().topics = vec![Topic { has_local_partitions: true, ..topic("near", 1, 2) }];
    rig.run_until_ready().await?;
    let partitions = rig.client.partitions("near").await?;
    let led = Vec::from_iter(partitions.iter().map(|it| (it.replicas[0], it.replicas.len())));
    assert_eq!(led, [0, 1, 2, 3, 4].map(|id| (id, 2)));

    let plan = rig.edit();
    plan.topics = vec![Topic { name: "near".into(), is_absent: true, ..Topic::default() }];
    plan.mode = Mode::DryRun;
    rig.run_until_state(State::Held(Reason::DryRun), "near (5 partitions").await?;
    rig.edit().mode = Mode::Keep;
    rig.run_until_ready().await?;
    ensure!(rig.observed.snapshot.topic_range("near").is_empty());
    Ok(())
}
