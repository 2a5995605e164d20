//! Plans carried out on Evenkeel's brokers and on Apache Kafka's, without Kubernetes.
//!
//! Starting Apache Kafka is slow, so the scenarios take turns on one cluster of five brokers, and each
//! leaves it empty. `SCENARIO=cancel,dead` tells only those whose name holds one of these words.

mod disks;
mod faults;
mod healing;
mod logins;
mod moves;
mod offsets;
mod plugin;
mod rig;
mod services;
mod stand_in;
mod streams;
mod tiered;
mod topics;

use anyhow::Result;
use evenkeel_e2e::{ClusterBuilder, Flavor};

use self::rig::{Rig, scenarios};

async fn run_scenarios(flavor: Flavor) -> Result<()> {
    let builder = ClusterBuilder::new(flavor, 5).set("auto.leader.rebalance.enable", false);
    let mut rig = Rig::new(builder.start().await?);
    scenarios![
        rig:
        topics::a_topic_is_created_grown_and_configured,
        topics::what_cannot_be_done_is_named_and_recovers,
        topics::a_dry_run_has_the_cluster_check_its_changes,
        topics::a_local_topic_is_led_in_order_and_an_absent_one_deleted,
        topics::disks_sizes_and_write_rates_are_observed,
        moves::an_edit_changes_brokers_order_and_factor_and_loses_nothing,
        moves::no_step_is_taken_unless_the_record_is_stored,
        moves::throttles_hold_a_move_come_back_if_removed_and_restore_what_was_there,
        moves::an_automatic_throttle_rises_to_its_limit_and_is_lifted,
        moves::a_cancel_an_edit_or_a_deletion_starts_from_the_old_replicas,
        moves::a_foreign_move_is_left_to_finish_and_then_put_right,
        moves::a_topic_deleted_mid_plan_stops_nothing_else,
        moves::balancing_fills_empty_brokers_and_a_drain_copies_only_what_it_must,
        faults::leadership_returns_to_a_broker_that_was_away,
        faults::a_dead_broker_is_named_avoided_and_evacuated,
        healing::a_lost_broker_is_healed_unless_it_returns_or_another_is_missing,
        healing::a_slow_broker_is_demoted_through_new_topics_and_leads_again_afterwards,
        // Last, since the groups' topic stays.
        topics::read_rates_follow_from_committed_offsets,
    ];
    Ok(())
}

#[tokio::test]
async fn plans_are_carried_out_on_evenkeel() -> Result<()> {
    run_scenarios(Flavor::Evenkeel).await
}

#[tokio::test]
async fn plans_are_carried_out_on_apache_kafka() -> Result<()> {
    run_scenarios(Flavor::ApacheKafka).await
}
