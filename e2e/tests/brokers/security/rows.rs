//! Each API's grants. `EVENKEEL_AGAINST_KAFKA=1` tries the same table on Apache Kafka.

use anyhow::Result;
use evenkeel_e2e::client::{Generation, Producer, check, encode_batch, record, text, topic_name};
use evenkeel_e2e::{Cluster, eventually};
use evenkeel_metadata::access::Operation::*;
use evenkeel_metadata::access::{Permission, Resource};
use kafka_protocol::ResponseError::{ClusterAuthorizationFailed, TopicAuthorizationFailed};
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::every_api::Refusal::{Error, Hides};
use super::every_api::{Row, row};
use super::{PASSWORD, acl, credential};

const CLUSTER: Resource = Resource::Cluster;
const TOPIC: Resource = Resource::Topic("orders");
const GROUP: Resource = Resource::Group("shop");
const TRANSACTION: Resource = Resource::TransactionalId("till");

const TOPIC_CONFIG: i8 = 2;
const BROKER_CONFIG: i8 = 4;
const LOGGER_CONFIG: i8 = 8;
const GROUP_CONFIG: i8 = 32;

fn orders() -> TopicName {
    topic_name("orders")
}

fn group(name: &str) -> GroupId {
    GroupId(text(name))
}

/// Makes what the rows touch. They run in this order.
pub async fn all(cluster: &Cluster) -> Result<Vec<Row>> {
    let client = cluster.client();
    for name in ["orders", "old-1", "old-2", "old-3"] {
        client.create_topic(name, 1, 1, &[]).await?;
    }
    let id_of =
        async |name: &str| anyhow::Ok(client.metadata(Some(&[name])).await?.topics[0].topic_id);
    eventually("the group's coordinator serves", async || {
        client.coordinator("shop").await?;
        let answer = client.connect().await?.send(&commit()).await?;
        check(answer.topics[0].partitions[0].error_code, None)
    })
    .await?;
    let tables = [
        records(id_of("orders").await?),
        topics(id_of("orders").await?, id_of("old-3").await?),
        configs(),
        moves(),
        access(),
        groups(),
        transactions(cluster).await?,
        offsets(),
    ];
    Ok(tables.into_iter().flatten().collect())
}

pub fn produce(topic: &str) -> ProduceRequest {
    let batch = Some(encode_batch([record("x")]));
    let data = produce_request::PartitionProduceData::default().with_records(batch);
    let topic = produce_request::TopicProduceData::default()
        .with_name(topic_name(topic))
        .with_partition_data(vec![data]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(25_000).with_topic_data(vec![topic])
}

pub fn fetch(topic: &str, offset: i64) -> FetchRequest {
    let partition = fetch_request::FetchPartition::default()
        .with_fetch_offset(offset)
        .with_partition_max_bytes(1 << 20);
    let topic = fetch_request::FetchTopic::default()
        .with_topic(topic_name(topic))
        .with_partitions(vec![partition]);
    FetchRequest::default().with_topics(vec![topic])
}

fn records(id: Uuid) -> Vec<Row> {
    let mut fetch = fetch("orders", 0);
    fetch.topics[0].topic_id = id;
    let latest = list_offsets_request::ListOffsetsPartition::default().with_timestamp(-1);
    let list = list_offsets_request::ListOffsetsTopic::default()
        .with_name(orders())
        .with_partitions(vec![latest]);
    let epoch = offset_for_leader_epoch_request::OffsetForLeaderTopic::default()
        .with_topic(orders())
        .with_partitions(vec![<_>::default()]);
    let delete = delete_records_request::DeleteRecordsTopic::default()
        .with_name(orders())
        .with_partitions(vec![<_>::default()]);
    let delete = DeleteRecordsRequest::default().with_timeout_ms(25_000).with_topics(vec![delete]);
    let producers = describe_producers_request::TopicRequest::default()
        .with_name(orders())
        .with_partition_indexes(vec![0]);
    let idempotent = InitProducerIdRequest::default().with_transactional_id(None);
    let list = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![list]);
    vec![
        row(produce("orders"), &[(Write, TOPIC)]).at(3..=12),
        row(fetch, &[(Read, TOPIC)]),
        row(list, &[(Describe, TOPIC)]),
        row(OffsetForLeaderEpochRequest::default().with_topics(vec![epoch]), &[(Describe, TOPIC)]),
        row(delete, &[(Delete, TOPIC)]),
        row(DescribeProducersRequest::default().with_topics(vec![producers]), &[(Read, TOPIC)]),
        row(DescribeLogDirsRequest::default().with_topics(None), &[(Describe, CLUSTER)]).at(3..=4),
        row(idempotent.clone(), &[(IdempotentWrite, CLUSTER)]).let_in(),
        row(idempotent, &[(Write, TOPIC)]).refused_with(Error(ClusterAuthorizationFailed)).let_in(),
    ]
}

fn topics(id: Uuid, old_id: Uuid) -> Vec<Row> {
    let wanted = metadata_request::MetadataRequestTopic::default;
    let metadata = |topic| MetadataRequest::default().with_topics(Some(vec![topic]));
    let named = |name| metadata(wanted().with_name(Some(topic_name(name))));
    let partitions = describe_topic_partitions_request::TopicRequest::default().with_name(orders());
    let create = |name| {
        let topic = create_topics_request::CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(1)
            .with_replication_factor(1);
        CreateTopicsRequest::default().with_topics(vec![topic])
    };
    let grow = create_partitions_request::CreatePartitionsTopic::default()
        .with_name(topic_name("old-1"))
        .with_count(2)
        .with_assignments(None);
    let grow = CreatePartitionsRequest::default().with_timeout_ms(25_000).with_topics(vec![grow]);
    let delete = || DeleteTopicsRequest::default().with_timeout_ms(25_000);
    let doomed = delete_topics_request::DeleteTopicState::default;
    let [old_1, old_2, old_3, new_1, new_2, new_3] =
        ["old-1", "old-2", "old-3", "new-1", "new-2", "new-3"].map(Resource::Topic);
    let operations =
        DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
    vec![
        row(named("orders"), &[(Describe, TOPIC)]),
        row(metadata(wanted().with_name(None).with_topic_id(id)), &[(Describe, TOPIC)]).at(12..=13),
        row(MetadataRequest::default().with_topics(None), &[(Describe, TOPIC)])
            .at(1..=13)
            .refused_with(Hides("orders")),
        // On first use.
        row(named("new-1"), &[(Describe, new_1), (Create, new_1)]).let_in(),
        row(
            DescribeTopicPartitionsRequest::default().with_topics(vec![partitions]),
            &[(Describe, TOPIC)],
        ),
        row(DescribeTopicPartitionsRequest::default(), &[(Describe, TOPIC)])
            .refused_with(Hides("orders")),
        row(DescribeClusterRequest::default(), &[]),
        row(operations, &[(Describe, CLUSTER)]).refused_with(Hides("operations: 256")),
        row(create("new-2"), &[(Create, new_2)]).at(2..=4),
        // Later versions answer with the topic's configs, which takes a grant of its own.
        row(create("new-3").with_validate_only(true), &[(Create, new_3), (DescribeConfigs, new_3)])
            .at(5..=7),
        row(create("new-4"), &[(Create, CLUSTER)])
            .at(2..=4)
            .refused_with(Error(TopicAuthorizationFailed)),
        row(grow, &[(Alter, old_1)]),
        row(delete().with_topic_names(vec![topic_name("old-1")]), &[(Delete, old_1)]).at(1..=5),
        row(
            delete().with_topics(vec![doomed().with_name(Some(topic_name("old-2")))]),
            &[(Delete, old_2)],
        )
        .at(6..=6),
        row(delete().with_topics(vec![doomed().with_topic_id(old_id)]), &[(Delete, old_3)])
            .at(6..=6),
    ]
}

fn configs() -> Vec<Row> {
    let owners = [
        (TOPIC_CONFIG, "orders", TOPIC),
        (BROKER_CONFIG, "", CLUSTER),
        (GROUP_CONFIG, "shop", GROUP),
        (LOGGER_CONFIG, "0", CLUSTER),
    ];
    let rows = owners.into_iter().flat_map(|(kind, name, resource)| {
        let describe = describe_configs_request::DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let replace = alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let change = incremental_alter_configs_request::AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name));
        let replace = row(
            AlterConfigsRequest::default().with_resources(vec![replace]),
            &[(AlterConfigs, resource)],
        );
        [
            row(
                DescribeConfigsRequest::default().with_resources(vec![describe]),
                &[(DescribeConfigs, resource)],
            ),
            if kind == LOGGER_CONFIG { replace.let_in() } else { replace },
            row(
                IncrementalAlterConfigsRequest::default().with_resources(vec![change]),
                &[(AlterConfigs, resource)],
            ),
        ]
    });
    let list = row(ListConfigResourcesRequest::default(), &[(DescribeConfigs, CLUSTER)]);
    rows.chain([list]).collect()
}

fn moves() -> Vec<Row> {
    let stay = alter_partition_reassignments_request::ReassignablePartition::default()
        .with_replicas(Some(vec![0.into()]));
    let stay = alter_partition_reassignments_request::ReassignableTopic::default()
        .with_name(orders())
        .with_partitions(vec![stay]);
    let elect = elect_leaders_request::TopicPartitions::default()
        .with_topic(orders())
        .with_partitions(vec![0]);
    let quorum = describe_quorum_request::TopicData::default()
        .with_topic_name(topic_name("__cluster_metadata"))
        .with_partitions(vec![<_>::default()]);
    let (alter, describe) = (&[(Alter, CLUSTER)], &[(Describe, CLUSTER)]);
    vec![
        row(AlterPartitionReassignmentsRequest::default().with_topics(vec![stay]), alter),
        row(ListPartitionReassignmentsRequest::default(), describe),
        row(ElectLeadersRequest::default().with_topic_partitions(Some(vec![elect])), alter)
            .let_in(),
        row(UnregisterBrokerRequest::default().with_broker_id(99.into()), alter).let_in(),
        row(UpdateFeaturesRequest::default(), alter).let_in(),
        row(DescribeQuorumRequest::default().with_topics(vec![quorum]), describe),
    ]
}

fn access() -> Vec<Row> {
    const ANY: i8 = 1;
    let list = DescribeAclsRequest::default()
        .with_resource_type_filter(ANY)
        .with_operation(ANY)
        .with_permission_type(ANY);
    let delete = delete_acls_request::DeleteAclsFilter::default()
        .with_resource_type_filter(ANY)
        .with_operation(ANY)
        .with_permission_type(ANY);
    let create = acl("newcomer", Permission::Allow, (Read, TOPIC));
    let users = AlterUserScramCredentialsRequest::default()
        .with_upsertions(vec![credential("newcomer", PASSWORD)]);
    let entity = alter_client_quotas_request::EntityData::default()
        .with_entity_type(text("user"))
        .with_entity_name(Some(text("newcomer")));
    let quota = alter_client_quotas_request::EntryData::default().with_entity(vec![entity]);
    let (alter, describe) = (&[(Alter, CLUSTER)], &[(Describe, CLUSTER)]);
    vec![
        row(CreateAclsRequest::default().with_creations(vec![create]), alter),
        row(list, describe),
        row(DeleteAclsRequest::default().with_filters(vec![delete]), alter),
        row(users, alter),
        row(DescribeUserScramCredentialsRequest::default(), describe),
        row(
            AlterClientQuotasRequest::default().with_entries(vec![quota]),
            &[(AlterConfigs, CLUSTER)],
        ),
        row(DescribeClientQuotasRequest::default(), &[(DescribeConfigs, CLUSTER)]),
    ]
}

pub fn joining(group_id: &str) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group(group_id))
        .with_member_id(text("member"))
        .with_rebalance_timeout_ms(60_000)
        .with_topic_partitions(Some(Vec::new()))
}

fn groups() -> Vec<Row> {
    let (read, describe) = (&[(Read, GROUP)], &[(Describe, GROUP)]);
    let (shop, stranger) = (|| group("shop"), || text("stranger"));
    let sync = SyncGroupRequest::default()
        .with_group_id(shop())
        .with_member_id(stranger())
        .with_protocol_type(Some(text("consumer")))
        .with_protocol_name(Some(text("range")));
    let modern = Resource::Group("modern");
    let join = joining("modern").with_subscribed_topic_names(Some(vec![orders()]));
    let consumers = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group("modern")]);
    vec![
        row(FindCoordinatorRequest::default().with_key(text("shop")), describe).at(0..=3),
        row(FindCoordinatorRequest::default().with_coordinator_keys(vec![text("shop")]), describe)
            .at(4..=6),
        row(JoinGroupRequest::default().with_group_id(shop()).with_member_id(stranger()), read)
            .let_in(),
        row(sync, read).let_in(),
        row(HeartbeatRequest::default().with_group_id(shop()).with_member_id(stranger()), read)
            .let_in(),
        row(LeaveGroupRequest::default().with_group_id(shop()), read).let_in(),
        row(DescribeGroupsRequest::default().with_groups(vec![shop()]), describe),
        row(ListGroupsRequest::default(), describe).refused_with(Hides("shop")),
        row(ListGroupsRequest::default(), &[(Describe, CLUSTER)]).refused_with(Hides("shop")),
        row(join, &[(Read, modern), (Describe, TOPIC)]),
        row(consumers, &[(Describe, modern), (Describe, TOPIC)]),
    ]
}

async fn transactions(cluster: &Cluster) -> Result<Vec<Row>> {
    let mut producer = Producer::start(&cluster.client(), "till", Generation::First).await?;
    producer.write("orders", 0).await?;
    let (write, describe) = ((Write, TRANSACTION), (Describe, TRANSACTION));
    let find = FindCoordinatorRequest::default().with_key_type(1).with_key(text("till"));
    let one =
        DescribeTransactionsRequest::default().with_transactional_ids(vec![producer.name.clone()]);
    let topic = write_txn_markers_request::WritableTxnMarkerTopic::default()
        .with_name(topic_name("absent"))
        .with_partition_indexes(vec![0]);
    let marker = write_txn_markers_request::WritableTxnMarker::default().with_topics(vec![topic]);
    let markers = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
    let offset = producer.offset_request("ledger", "orders", 1);
    let its_group = (Read, Resource::Group("ledger"));
    Ok(vec![
        row(find, &[describe]).at(1..=3),
        row(producer.enrol_request("orders", &[0]), &[write, (Write, TOPIC)]).at(0..=3),
        row(producer.produce_request("orders", 0), &[write, (Write, TOPIC)]).at(3..=11),
        row(producer.enrol_group_request("ledger"), &[write, its_group]),
        row(offset, &[write, its_group, (Read, TOPIC)]).at(0..=4),
        row(one, &[describe]),
        row(ListTransactionsRequest::default(), &[describe]).refused_with(Hides("till")),
        row(producer.end_request(true), &[write]).at(0..=4),
        row(producer.init_request(), &[write]).at(3..=5).let_in(),
        row(markers.clone(), &[(Alter, CLUSTER)]).or_another().let_in(),
        row(markers, &[(ClusterAction, CLUSTER)]).or_another().let_in(),
    ])
}

fn commit() -> OffsetCommitRequest {
    let topic = offset_commit_request::OffsetCommitRequestTopic::default()
        .with_name(orders())
        .with_partitions(vec![<_>::default()]);
    OffsetCommitRequest::default().with_group_id(group("shop")).with_topics(vec![topic])
}

fn offsets() -> Vec<Row> {
    let single = offset_fetch_request::OffsetFetchRequestTopic::default()
        .with_name(orders())
        .with_partition_indexes(vec![0]);
    let single =
        OffsetFetchRequest::default().with_group_id(group("shop")).with_topics(Some(vec![single]));
    let topic = offset_fetch_request::OffsetFetchRequestTopics::default()
        .with_name(orders())
        .with_partition_indexes(vec![0]);
    let batch = offset_fetch_request::OffsetFetchRequestGroup::default()
        .with_group_id(group("shop"))
        .with_topics(Some(vec![topic]));
    let delete = offset_delete_request::OffsetDeleteRequestTopic::default()
        .with_name(orders())
        .with_partitions(vec![<_>::default()]);
    let delete =
        OffsetDeleteRequest::default().with_group_id(group("shop")).with_topics(vec![delete]);
    let describe = &[(Describe, GROUP), (Describe, TOPIC)];
    vec![
        row(single, describe).at(1..=7),
        row(OffsetFetchRequest::default().with_groups(vec![batch]), describe).at(8..=9),
        row(delete, &[(Delete, GROUP), (Read, TOPIC)]),
        row(commit(), &[(Read, GROUP), (Read, TOPIC)]).at(2..=9),
        row(
            DeleteGroupsRequest::default().with_groups_names(vec![group("shop")]),
            &[(Delete, GROUP)],
        ),
    ]
}
