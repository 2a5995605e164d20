//! What plans do on services that differ from Apache Kafka, against their stand-ins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use evenkeel_e2e::Cluster;
use evenkeel_planner::{
    Capability, FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_RATE,
    Reason, State, Step, Throttle, Topic,
};

use crate::moves::{balance_all, lift_by_hand, wait_for_throttles};
use crate::plugin::{Plugin, placing};
use crate::rig::{BRISK, CRAWL, HEAVY_BYTES, Rig, admin_of, scenarios};
use crate::stand_in::{Service, StandIn};

#[tokio::test]
async fn plans_do_what_each_services_stand_in_allows() -> Result<()> {
    let builder = Cluster::evenkeel(4).set("auto.leader.rebalance.enable", false);
    let mut rig = Rig::new(builder.start().await?);
    scenarios![
        rig:
        throttles_that_strimzi_removes_are_put_back,
        a_rate_that_cannot_be_read_is_left_alone,
        redpanda_moves_with_no_throttle_election_or_order,
        msk_express_is_told_to_pause_its_own_rebalancing,
        with_no_log_directories_topics_are_still_managed,
        observers_are_not_waited_for_and_not_moved,
        zookeeper_is_asked_about_a_few_topics_at_a_time,
    ];
    Ok(())
}

/// Has the rig's plans go through a stand-in, and checks what the first pass makes of it.
async fn attach(
    rig: &mut Rig,
    service: Service,
    name: Option<&str>,
    lacks: &[Capability],
) -> Result<StandIn> {
    let stand_in = StandIn::start(service, &rig.cluster).await?;
    rig.restart_operator();
    rig.admin = stand_in.admin();
    rig.pass().await?;
    let found = &rig.observed.capabilities;
    assert_eq!(found.service.map(|it| it.to_string()).as_deref(), name);
    assert_eq!(found.lacks, BTreeSet::from_iter(lacks.iter().copied()));
    Ok(stand_in)
}

fn topic(name: &str, partitions: usize) -> Topic {
    let config = [("retention.ms".into(), "1000000".into())].into();
    Topic { name: name.into(), partitions: Some(partitions), config, ..Topic::default() }
}

async fn throttles_that_strimzi_removes_are_put_back(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("managed", &[&[0, 1]]).await?;
    let _strimzi =
        attach(rig, Service::Strimzi, Some("Strimzi"), &[Capability::TopicConfigs]).await?;
    rig.desired.throttle = CRAWL;
    rig.place("managed", 0, &[0, 2]);
    rig.run_until_copying("managed", &[0, 2]).await?;
    let is_throttled = |rig: &Rig| {
        rig.observed.topics["managed"].overrides.contains_key(FOLLOWER_THROTTLED_REPLICAS)
    };
    // More often than other changes are repeated. The sending side stays, so that the move is held.
    for _ in 0..5 {
        let lists = Throttle { leader: Some("0:0,0:1".into()), follower: None };
        rig.admin.apply(&[Step::ThrottleTopic { topic: "managed".into(), lists }]).await;
        rig.run_until("the list is gone", |rig| !is_throttled(rig)).await?;
        rig.run_until("the list is back", is_throttled).await?;
    }
    rig.desired.throttle = BRISK;
    rig.run_until_ready().await
}

async fn a_rate_that_cannot_be_read_is_left_alone(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("old", &[&[0, 1]]).await?;
    rig.client.set_broker_configs(Some(0), &[(LEADER_THROTTLED_RATE, "77000000")]).await?;
    let theirs = BTreeMap::from([(format!("0 {LEADER_THROTTLED_RATE}"), "77000000".to_owned())]);
    wait_for_throttles(rig, &theirs).await?;
    let _kafka = attach(rig, Service::Kafka24, None, &[]).await?;
    rig.desired.throttle = CRAWL;
    rig.place("old", 0, &[0, 2]);
    rig.run_until_copying("old", &[0, 2]).await?;
    let ours = rig.throttles().await?.remove(&format!("2 {FOLLOWER_THROTTLED_RATE}"));
    assert_eq!(ours.as_deref(), Some("1024"));
    rig.run_until("nothing is written again", |rig| rig.last_steps == 0).await?;
    rig.desired.throttle = BRISK;
    rig.run_until_ready().await?;
    assert_eq!(rig.throttles().await?, theirs);
    lift_by_hand(rig, "old", 0).await
}

async fn redpanda_moves_with_no_throttle_election_or_order(rig: &mut Rig) -> Result<()> {
    use Capability::*;
    rig.heavy_topic("raft", &[&[0, 1]]).await?;
    rig.topic("spread", &[&[0, 1][..]; 8], &[]).await?;
    let lacks = [Elections, Throttles, DiskSpace, Isr];
    let redpanda = attach(rig, Service::Redpanda, Some("Redpanda"), &lacks).await?;
    let size = rig.observed.snapshot.partition("raft", 0).map_or(0, |it| it.size_bytes);
    ensure!((HEAVY_BYTES..2 * HEAVY_BYTES).contains(&size), "the bucket counts: {size}");
    rig.place("raft", 0, &[1, 0]);
    rig.run_until_state(State::Ready, "").await?;
    rig.place("raft", 0, &[3, 2]);
    rig.run_until_state(State::Stalled(Reason::Unsupported), "a fixed rate is refused").await?;
    assert_eq!(rig.steps, []);

    // Behind the stand-in, so that the move is seen while it runs.
    rig.client.set_topic_configs("raft", &[(FOLLOWER_THROTTLED_REPLICAS, "0:2")]).await?;
    rig.client.set_broker_configs(Some(2), &[(FOLLOWER_THROTTLED_RATE, "1024")]).await?;
    rig.desired.paces = true;
    rig.run_until_copying("raft", &[2, 3]).await?;
    assert_eq!(rig.replicas("raft", 0), [0, 1, 2, 3]);
    assert_eq!((&*rig.report().moves[0].from, &rig.report().moves[0].reason), (&[0, 1][..], &None));
    lift_by_hand(rig, "raft", 2).await?;
    rig.run_until_state(State::Ready, "").await?;
    ensure!(matches!(rig.steps[..], [Step::Reassign { .. }]), "{:?}", rig.steps);

    rig.edit().placements.clear();
    rig.edit().balance = balance_all(&[], Some(10));
    rig.run_until_state(State::Ready, "").await?;
    let counts = [0, 1, 2, 3].map(|id| rig.observed.snapshot.replicas_on(id));
    ensure!(counts.iter().all(|count| (4..=5).contains(count)), "{counts:?}");
    rig.steps.clear();
    rig.edit();
    rig.run_until_state(State::Ready, "").await?;
    assert_eq!(rig.steps, []);

    let plugin = Plugin::at(redpanda.bootstrap())?;
    let status = plugin.wait_for_status("Redpanda").await?;
    ensure!(status.contains(Elections.consequence()) && !status.contains("remote://"), "{status}");
    plugin.fail("apply - --throttle 5Mi", &placing("raft", 0), "(Unsupported)").await?;
    plugin.run("apply -", &placing("raft", 0)).await?.success().map(drop)
}

async fn msk_express_is_told_to_pause_its_own_rebalancing(rig: &mut Rig) -> Result<()> {
    rig.topic("express", &[&[0, 1]], &[]).await?;
    let msk = attach(rig, Service::MskExpress, Some("Amazon MSK"), &[]).await?;
    rig.place("express", 0, &[0, 2]);
    rig.run_until_state(State::Stalled(Reason::Refused), "intelligent rebalancing").await?;
    rig.run_until_idle().await?;
    assert_eq!(rig.throttles().await?, BTreeMap::new());
    msk.proxy.is_paused.store(true, Relaxed);
    rig.edit();
    rig.run_until_ready().await
}

async fn with_no_log_directories_topics_are_still_managed(rig: &mut Rig) -> Result<()> {
    use Capability::*;
    let serverless = [Moves, Elections, Throttles, Sizes, DiskSpace];
    for (service, name, lacks, reason) in [
        (Service::MskServerless, Some("Amazon MSK"), &serverless[..], Reason::Unsupported),
        (Service::ConfluentCloud, None, &[Sizes, DiskSpace], Reason::NotAuthorized),
    ] {
        rig.desired.plans.clear();
        let _service = attach(rig, service, name, lacks).await?;
        let name = format!("{service:?}");
        for partitions in [2, 4] {
            rig.edit().topics = vec![topic(&name, partitions)];
            rig.run_until_ready().await?;
            assert_eq!(rig.client.partitions(&name).await?.len(), partitions);
        }
        let mut replicas = rig.replicas(&name, 0).to_vec();
        replicas[0] = (0..).find(|id| !replicas.contains(id)).unwrap_or_default();
        rig.place(&name, 0, &replicas);
        rig.run_until_state(State::Stalled(reason), &format!("{name}-0")).await?;
        rig.run_until_idle().await?;
    }
    Ok(())
}

async fn observers_are_not_waited_for_and_not_moved(rig: &mut Rig) -> Result<()> {
    rig.topic("watched", &[&[0, 1, 2], &[0, 1, 2], &[0, 1, 2], &[0, 1, 2]], &[]).await?;
    let _confluent = attach(rig, Service::ConfluentObservers, None, &[]).await?;
    rig.place("watched", 0, &[0, 1, 2]);
    rig.edit().balance = balance_all(&[], Some(10));
    rig.run_until_state(State::Ready, "").await?;
    rig.place("watched", 0, &[0, 1, 3]);
    rig.run_until_state(State::Stalled(Reason::Unsupported), "has observers").await?;
    assert_eq!(rig.steps, []);
    Ok(())
}

async fn zookeeper_is_asked_about_a_few_topics_at_a_time(rig: &mut Rig) -> Result<()> {
    let names = (0..110).map(|number| format!("t{number:03}"));
    let single = |name: String| Topic { replication_factor: Some(1), ..topic(&name, 1) };
    rig.edit().topics = names.map(single).collect();
    rig.run_until_ready().await?;
    let zookeeper = attach(rig, Service::ZooKeeper, None, &[]).await?;
    assert_eq!(zookeeper.proxy.topics_described.swap(0, Relaxed), 110);
    for _ in 0..3 {
        rig.pass().await?;
        assert_eq!(zookeeper.proxy.topics_described.swap(0, Relaxed), 100);
        assert_eq!((rig.report().state, rig.observed.topics.len()), (State::Ready, 110));
    }

    // A change behind the plan's back is seen in its turn.
    rig.client.set_topic_configs("t109", &[("retention.ms", "5000")]).await?;
    rig.run_until_state(State::Progressing(Reason::UpdatingTopics), "t109").await?;
    rig.run_until_ready().await?;
    let overrides = admin_of(&rig.cluster).topic_overrides(&["t109"]).await?.remove("t109");
    ensure!(overrides.is_some_and(|it| it.is_ok_and(|it| it["retention.ms"] == "1000000")));

    let elsewhere = (rig.replicas("t075", 0)[0] + 1) % 4;
    rig.place("t075", 0, &[elsewhere]);
    rig.run_until_ready().await
}
