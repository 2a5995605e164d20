//! Moves among healthy brokers.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use evenkeel_admin::{PassError, PlanLoop, RecordStore};
use evenkeel_e2e::{eventually, values};
use evenkeel_planner::{
    Balance, Decision, FOLLOWER_THROTTLED_RATE, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_RATE,
    LEADER_THROTTLED_REPLICAS, Mode, Observed, RateLimiter, Reason, Record, State, Step, Throttle,
    Upkeep,
};

use crate::rig::{BRISK, CRAWL, HEAVY_BYTES, Rig, admin_of};

pub fn balance_all(exclude: &[i32], tolerance_percent: Option<u32>) -> Option<Balance> {
    let exclude_brokers = exclude.iter().copied().collect();
    Some(Balance {
        topics: vec!["*".into()],
        exclude_brokers,
        exclude_log_dirs: [].into(),
        tolerance_percent,
        upkeep: Upkeep::None,
        yields: false,
    })
}

pub async fn an_edit_changes_brokers_order_and_factor_and_loses_nothing(
    rig: &mut Rig,
) -> Result<()> {
    rig.topic("orders", &[&[0, 1, 2], &[1, 2, 3], &[2, 3, 4]], &[]).await?;
    for partition in 0..3 {
        rig.write("orders", partition, b"before").await?;
    }
    rig.place("orders", 0, &[3, 1, 2]);
    rig.place("orders", 1, &[3, 2, 1]);
    rig.place("orders", 2, &[4, 3]);
    let edited = Instant::now();
    rig.run_until_ready().await?;
    println!("{:?}: an edit was ready in {:.2?}", rig.cluster.flavor(), edited.elapsed());

    rig.place("orders", 0, &[4, 0]);
    rig.place("orders", 2, &[0, 1, 2, 3]);
    rig.pass().await?;
    rig.restart_operator();
    rig.run_until_ready().await?;
    assert_eq!(rig.steps.iter().filter(|step| matches!(step, Step::Reassign { .. })).count(), 5);
    for partition in 0..3 {
        rig.write("orders", partition, b"after").await?;
        assert_eq!(values(&rig.client.read_all("orders", partition).await?), ["before", "after"]);
    }
    Ok(())
}

/// Fails to store any decision that has steps.
struct BrokenStore(Record);

impl RecordStore for BrokenStore {
    type Error = ();

    fn record(&self) -> &Record {
        &self.0
    }

    async fn save(&mut self, decision: &Decision, _: &Observed) -> Result<(), ()> {
        decision.steps.is_empty().then_some(()).ok_or(())
    }
}

pub async fn no_step_is_taken_unless_the_record_is_stored(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("unrecorded", &[&[0]]).await?;
    rig.place("unrecorded", 0, &[1]);
    rig.desired.throttle = CRAWL;
    let mut store = BrokenStore(Record::default());
    let passed = PlanLoop::default().pass(&rig.admin, &rig.desired, &mut store).await;
    ensure!(matches!(passed, Err(PassError::Store(()))), "{passed:?}");
    ensure!(rig.client.reassignments().await?.is_empty(), "a move was started");
    assert_eq!(rig.throttles().await?, BTreeMap::new());
    Ok(())
}

pub async fn wait_for_throttles(rig: &Rig, wanted: &BTreeMap<String, String>) -> Result<()> {
    eventually("the throttles are as they should be", async || {
        let found = rig.throttles().await?;
        ensure!(found == *wanted, "{found:?} is not {wanted:?}");
        Ok(())
    })
    .await
}

pub async fn throttles_hold_a_move_come_back_if_removed_and_restore_what_was_there(
    rig: &mut Rig,
) -> Result<()> {
    rig.heavy_topic("held", &[&[0, 1], &[0, 1]]).await?;
    rig.client.set_broker_configs(None, &[(FOLLOWER_THROTTLED_RATE, "88000000")]).await?;
    rig.client.set_broker_configs(Some(0), &[(LEADER_THROTTLED_RATE, "77000000")]).await?;
    rig.client.set_topic_configs("held", &[(LEADER_THROTTLED_REPLICAS, "1:0")]).await?;
    let entry =
        |owner: &str, name: &str, value: &str| (format!("{owner} {name}"), value.to_owned());
    let before = [
        entry("0", LEADER_THROTTLED_RATE, "77000000"),
        entry("held", LEADER_THROTTLED_REPLICAS, "1:0"),
    ]
    .into();
    wait_for_throttles(rig, &before).await?;

    rig.desired.throttle = CRAWL;
    rig.place("held", 0, &[2, 1]);
    rig.run_until_copying("held", &[2, 1]).await?;
    let report = rig.report();
    assert!(
        report.bytes_remaining > HEAVY_BYTES / 2 && report.time_remaining.is_some(),
        "{report:?}"
    );
    let mut during = BTreeMap::from([
        entry("held", LEADER_THROTTLED_REPLICAS, "0:0,0:1,1:0"),
        entry("held", FOLLOWER_THROTTLED_REPLICAS, "0:2"),
    ]);
    for id in ["0", "1", "2"] {
        during.extend(
            [LEADER_THROTTLED_RATE, FOLLOWER_THROTTLED_RATE].map(|name| entry(id, name, "1024")),
        );
    }
    wait_for_throttles(rig, &during).await?;

    // Only the fetching side, so that the move stays held.
    let lists = Throttle { leader: Some("0:0,0:1,1:0".into()), follower: None };
    let removal = [
        Step::ThrottleTopic { topic: "held".into(), lists },
        Step::ThrottleBroker { broker: 2, rates: Throttle::default() },
    ];
    assert_eq!(rig.admin.apply(&removal).await, [Ok(()), Ok(())]);
    let mut removed = during.clone();
    removed.retain(|key, _| !key.starts_with("2 ") && !key.ends_with(FOLLOWER_THROTTLED_REPLICAS));
    wait_for_throttles(rig, &removed).await?;
    rig.restart_operator();
    rig.pass().await?;
    wait_for_throttles(rig, &during).await?;

    rig.desired.throttle = BRISK;
    rig.run_until_ready().await?;
    assert_eq!(rig.throttles().await?, before);
    let default = &rig.admin.broker_configs(None).await?[FOLLOWER_THROTTLED_RATE];
    assert_eq!(default.value.as_deref(), Some("88000000"));

    rig.admin.alter_broker_configs(None, &[(FOLLOWER_THROTTLED_RATE.into(), None)].into()).await?;
    lift_by_hand(rig, "held", 0).await
}

pub async fn lift_by_hand(rig: &Rig, topic: &str, broker: i32) -> Result<()> {
    let lists = Step::ThrottleTopic { topic: topic.into(), lists: Throttle::default() };
    let rates = Step::ThrottleBroker { broker, rates: Throttle::default() };
    admin_of(&rig.cluster).apply(&[lists, rates]).await;
    wait_for_throttles(rig, &BTreeMap::new()).await
}

pub async fn a_cancel_an_edit_or_a_deletion_starts_from_the_old_replicas(
    rig: &mut Rig,
) -> Result<()> {
    let old = [3, 2, 1];
    rig.heavy_topic("undone", &[&old]).await?;
    rig.desired.throttle = CRAWL;
    rig.place("undone", 0, &[0, 1, 2]);
    rig.run_until_copying("undone", &[0, 1, 2]).await?;
    rig.edit().mode = Mode::Cancel;
    rig.run_until_state(State::Held(Reason::Cancelled), "").await?;
    assert_eq!((rig.replicas("undone", 0), rig.throttles().await?.len()), (&old[..], 0));

    rig.edit().mode = Mode::Keep;
    rig.run_until_copying("undone", &[0, 1, 2]).await?;
    rig.place("undone", 0, &[4, 1, 2]);
    rig.run_until_copying("undone", &[4, 1, 2]).await?;
    assert_eq!(
        (rig.replicas("undone", 0), &*rig.report().moves[0].from),
        (&[4, 1, 2, 3][..], &old[..])
    );

    rig.restart_operator();
    rig.desired.plans.clear();
    rig.run_until_idle().await?;
    let partition = rig.client.partition("undone", 0).await?;
    assert_eq!((&*partition.replicas, partition.leader), (&old[..], Some(3)));
    Ok(())
}

pub async fn a_foreign_move_is_left_to_finish_and_then_put_right(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("shared", &[&[0, 1], &[0, 1]]).await?;
    rig.client.set_topic_configs("shared", &[(FOLLOWER_THROTTLED_REPLICAS, "0:4")]).await?;
    rig.client.set_broker_configs(Some(4), &[(FOLLOWER_THROTTLED_RATE, "1024")]).await?;
    let theirs = [
        (format!("shared {FOLLOWER_THROTTLED_REPLICAS}"), "0:4".to_owned()),
        (format!("4 {FOLLOWER_THROTTLED_RATE}"), "1024".to_owned()),
    ];
    wait_for_throttles(rig, &theirs.into()).await?;
    rig.client.reassign("shared", 0, &[4, 1]).await?;
    rig.place("shared", 0, &[0, 1]);
    rig.place("shared", 1, &[2, 1]);
    rig.run_until("the other partition has moved", |rig| rig.replicas("shared", 1) == [2, 1])
        .await?;
    rig.run_until_idle().await?;
    let report = rig.report();
    assert_eq!(
        (report.state, &*report.moves[0].to),
        (State::Progressing(Reason::Moving), &[4, 1][..])
    );
    assert!(report.moves[0].reason.as_ref().is_some_and(|reason| reason.starts_with("foreign")));
    assert_eq!(rig.throttles().await?.len(), 2, "the other tool's throttle stays");

    lift_by_hand(rig, "shared", 4).await?;
    rig.run_until_ready().await?;
    assert!(!rig.steps.iter().any(|step| matches!(step, Step::Cancel { .. })), "{:?}", rig.steps);
    Ok(())
}

pub async fn a_topic_deleted_mid_plan_stops_nothing_else(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("doomed", &[&[0, 1]]).await?;
    rig.topic("spared", &[&[0, 1]], &[]).await?;
    (rig.desired.throttle, rig.desired.max_per_broker) = (CRAWL, 1);
    rig.place("doomed", 0, &[0, 2]);
    rig.place("spared", 0, &[0, 3]);
    rig.run_until_copying("doomed", &[0, 2]).await?;
    assert_eq!((rig.report().partitions.moving, rig.report().partitions.waiting), (1, 1));
    rig.client.delete_topic("doomed").await?;
    rig.desired.throttle = BRISK;
    rig.run_until("the other topic has moved", |rig| rig.replicas("spared", 0) == [0, 3]).await?;
    rig.run_until_idle().await?;
    rig.run_until_state(State::Stalled(Reason::UnknownTopic), "doomed-0").await
}

pub async fn balancing_fills_empty_brokers_and_a_drain_copies_only_what_it_must(
    rig: &mut Rig,
) -> Result<()> {
    rig.topic("spread", &[&[0, 1][..]; 10], &[]).await?;
    rig.edit().balance = balance_all(&[], Some(10));
    rig.run_until_ready().await?;
    let before = rig.client.partitions("spread").await?;
    for id in 0..5 {
        assert_eq!(before.iter().filter(|p| p.replicas.contains(&id)).count(), 4, "{before:?}");
        assert_eq!(before.iter().filter(|p| p.leader == Some(id)).count(), 2, "{before:?}");
    }

    rig.steps.clear();
    rig.edit();
    rig.run_until_ready().await?;
    assert_eq!(rig.steps, []);

    rig.edit().balance = balance_all(&[2], Some(10));
    rig.run_until_ready().await?;
    let after = rig.client.partitions("spread").await?;
    let copies = before
        .iter()
        .zip(&after)
        .flat_map(|(old, new)| new.replicas.iter().filter(|id| !old.replicas.contains(id)));
    assert_eq!((copies.count(), rig.observed.snapshot.replicas_on(2)), (4, 0), "{after:?}");
    Ok(())
}

pub async fn an_automatic_throttle_rises_to_its_limit_and_is_lifted(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("paced", &[&[0, 1]]).await?;
    (rig.desired.throttle, rig.desired.paces) = (CRAWL, true);
    rig.place("paced", 0, &[0, 2]);
    let is_capped = |rig: &Rig| matches!(rig.report().limiter, Some((_, RateLimiter::MaxThrottle)));
    rig.run_until("the rate is at its limit", is_capped).await?;
    assert_eq!(rig.report().throttle, CRAWL);
    rig.desired.throttle = BRISK;
    rig.run_until("the rate rises", |rig| rig.report().throttle > CRAWL).await?;
    rig.run_until_ready().await
}
