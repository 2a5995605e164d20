//! What Kafka's clients rely on, checked byte by byte.
//!
//! Each listed check is a test of its own against Evenkeel. One more test runs them all against Apache
//! Kafka, which shows that what they expect is Kafka's behaviour and not only ours. There, `CHECK=fetch`
//! runs only the checks whose module's name holds that word.

mod advertised;
mod connections;
mod errors;
mod fetch;
mod groups;
mod idempotence;
mod metadata;
mod offsets;
mod produce;
pub mod requests;
mod transactions;

use anyhow::{Context, Result};
use evenkeel_e2e::{Cluster, ClusterBuilder};

use requests::Scene;

async fn start(builder: ClusterBuilder) -> Result<Cluster> {
    let selector = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
    let builder = builder
        .set("offsets.topic.num.partitions", 3)
        .set("transaction.state.log.num.partitions", 3)
        .set("transaction.abort.timed.out.transaction.cleanup.interval.ms", 500)
        .set("group.initial.rebalance.delay.ms", 0)
        .set("group.min.session.timeout.ms", 100);
    builder.racks(&["a", "b", "c"]).set("replica.selector.class", selector).start().await
}

macro_rules! checks {
    ($($module:ident::$check:ident,)*) => {
        $(#[tokio::test]
        async fn $check() -> Result<()> {
            let cluster = start(Cluster::evenkeel(3)).await?;
            $module::$check(&mut Scene::new(&cluster, stringify!($check)).await?).await
        })*

        #[tokio::test]
        async fn apache_kafka_passes_the_same_checks() -> Result<()> {
            let cluster = start(Cluster::apache_kafka(3)).await?;
            let filter = std::env::var("CHECK").unwrap_or_default();
            $(if stringify!($module).contains(&filter) {
                let mut scene = Scene::new(&cluster, stringify!($check)).await?;
                Box::pin($module::$check(&mut scene)).await.context(stringify!($check))?;
            })*
            Ok(())
        }
    };
}

checks! {
    connections::too_new_an_api_versions_is_answered_in_the_oldest_layout,
    connections::api_versions_has_no_header_tags_and_unknown_tags_are_skipped,
    connections::the_versions_that_old_librdkafka_looks_for_are_advertised,
    connections::answers_leave_in_the_order_of_their_requests,
    connections::acks_0_gets_no_answer_and_its_error_closes_the_connection,
    connections::a_broken_request_costs_only_its_own_connection,
    metadata::a_null_topic_list_means_all_and_an_empty_one_none,
    metadata::topics_are_created_on_demand_only_if_the_request_allows,
    metadata::every_broker_names_the_same_cluster_and_a_listed_controller,
    metadata::a_topic_created_again_has_a_new_id,
    metadata::leader_epochs_agree_everywhere_and_fence_requests,
    produce::every_version_of_produce_and_fetch_carries_records,
    produce::bad_batches_are_refused_with_their_own_errors,
    produce::one_bad_partition_does_not_fail_the_others,
    produce::offsets_and_epochs_are_the_brokers_to_write,
    produce::the_max_timestamp_of_a_batch_is_not_trusted,
    produce::log_append_time_is_stamped_and_reported,
    produce::every_codec_is_stored_as_sent,
    produce::null_and_empty_stay_distinct,
    produce::duplicate_header_keys_keep_their_order,
    produce::a_misdirected_request_is_told_where_the_leader_is,
    idempotence::a_retry_of_the_last_five_batches_appends_nothing,
    idempotence::sequences_and_epochs_are_checked,
    idempotence::an_unknown_producer_may_start_anywhere_once_the_log_has_records,
    fetch::the_first_batch_comes_whole_above_any_limit,
    fetch::no_records_are_empty_bytes_and_never_null,
    fetch::a_long_poll_ends_when_min_bytes_are_there,
    fetch::a_long_poll_ends_when_leadership_is_lost,
    fetch::only_offsets_outside_the_log_are_out_of_range,
    fetch::a_session_reports_only_what_changed,
    fetch::a_session_starves_no_partition,
    fetch::a_consumer_is_sent_to_the_follower_in_its_rack,
    groups::a_new_member_is_given_its_id_first_from_version_4,
    groups::an_id_that_is_never_used_expires,
    groups::joins_and_syncs_wait_for_the_whole_group,
    groups::a_waiting_member_outlives_its_session_and_a_late_one_is_dropped,
    groups::the_protocol_is_chosen_by_vote_among_those_that_all_offer,
    groups::a_member_that_never_syncs_is_dropped,
    groups::a_static_member_comes_back_without_a_rebalance,
    groups::only_current_members_commit_unless_the_group_is_empty,
    groups::an_offset_keeps_its_metadata_and_leader_epoch,
    groups::another_broker_says_that_it_is_not_the_coordinator,
    groups::the_offsets_of_a_deleted_topic_go_with_it,
    offsets::offsets_are_found_by_position_and_by_time,
    offsets::read_committed_finds_offsets_up_to_the_stable_one,
    transactions::a_fenced_producer_gets_the_error_that_its_version_knows,
    transactions::a_new_producer_aborts_the_transaction_of_the_old_one,
    transactions::the_end_of_a_transaction_can_be_repeated_but_not_reversed,
    transactions::a_transaction_that_outlasts_its_timeout_is_aborted,
    transactions::a_first_generation_transaction_takes_only_enrolled_writes,
    transactions::a_second_generation_transaction_enrols_by_writing_and_ends_its_epoch,
    transactions::read_committed_stops_at_an_open_transaction_and_lists_the_aborted,
    transactions::the_end_of_a_transaction_wakes_a_long_poll,
    transactions::the_offsets_of_a_transaction_show_only_once_it_commits,
    transactions::a_transaction_commits_offsets_only_for_a_current_member,
}
