//! Brokers that stop or die.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_planner::{Gate, Health, LeaderRebalance, Reason, State, health, may_stop};

use crate::moves::balance_all;
use crate::rig::{BRISK, CRAWL, Rig};

fn health_of(rig: &Rig) -> Health {
    health(&rig.observed, 10, 10, &[].into(), &rig.desired.leader_policy)
}

fn leader(rig: &Rig, topic: &str, partition: i32) -> Option<i32> {
    rig.observed.snapshot.partition(topic, partition)?.leader
}

pub async fn leadership_returns_to_a_broker_that_was_away(rig: &mut Rig) -> Result<()> {
    let table = [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 0], [4, 0, 1]];
    rig.topic("ring", &table.each_ref().map(|list| &list[..]), &[("min.insync.replicas", "2")])
        .await?;
    (0..).zip(table).for_each(|(partition, list)| rig.place("ring", partition, &list));
    rig.run_until_ready().await?;
    let quorum = rig.observed.quorum.clone().context("the quorum is not described")?;
    assert_eq!(
        quorum.voters.iter().any(|voter| Some(voter.id) == quorum.leader && voter.caught_up),
        rig.cluster.kafka_release().is_none_or(|release| !release.uses_zookeeper),
        "{quorum:?}"
    );
    rig.run_until("broker 4 may stop", |rig| {
        may_stop(&rig.observed, Some(&quorum), 4) == Gate::Open { unprotected: None }
    })
    .await?;

    rig.cluster.stop(4).await?;
    rig.run_until("broker 4 is seen to be gone", |rig| {
        !rig.observed.snapshot.is_up(4) && rig.observed.is_agreed()
    })
    .await?;
    assert_eq!(
        (leader(rig, "ring", 4), health_of(rig).brokers[0].imbalance_percent),
        (Some(0), 33)
    );
    assert_eq!((rig.report().state, &*rig.report().reason()), (State::Ready, "InPlace"));
    for safety in [health_of(rig).safety, rig.report().safety.clone()] {
        let verdicts = [safety.available, safety.replicated, safety.fault_tolerant];
        assert_eq!(verdicts.map(|it| it.holds), [Some(true), Some(false), Some(false)]);
    }
    assert_eq!(
        may_stop(&rig.observed, Some(&quorum), 1),
        Gate::Closed("ring-4 would fall below the minimum ISR".into())
    );

    rig.cluster.start(4).await?;
    rig.run_until("broker 4 is back in sync", |rig| {
        rig.observed.is_agreed()
            && rig.observed.snapshot.partitions.iter().all(|p| p.out_of_sync.is_empty())
    })
    .await?;
    let policy =
        |imbalance_percent| Some(LeaderRebalance { imbalance_percent, interval: Duration::ZERO });
    for unmoved_by in [None, policy(100)] {
        rig.desired.leader_rebalance = unmoved_by;
        rig.pass().await?;
        assert_eq!((leader(rig, "ring", 4), rig.steps.len()), (Some(0), 0));
        assert_eq!(
            (
                health_of(rig).leaders_balanced.holds,
                rig.report().without_preferred_leader.as_deref()
            ),
            (Some(false), Some("ring-4"))
        );
    }
    rig.desired.leader_rebalance = policy(10);
    rig.run_until("broker 4 leads again", |rig| leader(rig, "ring", 4) == Some(4)).await?;
    assert_eq!(health_of(rig).leaders_balanced.holds, Some(true));
    Ok(())
}

pub async fn a_dead_broker_is_named_avoided_and_evacuated(rig: &mut Rig) -> Result<()> {
    rig.heavy_topic("bereft", &[&[0, 1], &[0, 1], &[4, 3]]).await?;
    rig.write("bereft", 2, b"kept").await?;
    (rig.desired.throttle, rig.desired.max_per_broker) = (CRAWL, 1);
    rig.place("bereft", 0, &[0, 4]);
    rig.place("bereft", 1, &[0, 2]);
    rig.run_until_copying("bereft", &[0, 4]).await?;
    rig.cluster.kill(4)?;
    rig.desired.throttle = BRISK;
    rig.run_until("the move among the living ends", |rig| rig.replicas("bereft", 1) == [0, 2])
        .await?;
    rig.run_until("the dead broker is named", |rig| {
        let named = rig.report().message.contains("bereft-0: broker 4 is down");
        named
            && matches!(
                rig.report().state,
                State::Progressing(Reason::BrokerDown) | State::Stalled(Reason::BrokerDown)
            )
    })
    .await?;

    rig.edit().placements.clear();
    rig.edit().balance = balance_all(&[4], None);
    rig.run_until_ready().await?;
    assert_eq!((rig.replicas("bereft", 0), rig.observed.snapshot.replicas_on(4)), (&[0, 1][..], 0));
    assert_eq!(rig.client.read_all("bereft", 2).await?.len(), 1);
    // It still has our rate, which can be lifted only now.
    rig.cluster.start(4).await?;
    rig.run_until("broker 4 answers", |rig| rig.observed.rates.contains_key(&4)).await
}
