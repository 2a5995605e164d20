//! Clients turn features on by ApiVersions alone, so it must list only what works.

use anyhow::{Context, Result};
use evenkeel_e2e::{Client, Cluster};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

/// Sends `request` at its lowest and highest advertised version, and gives its API key.
fn ask<R: Request + 'static>(client: &Client, request: R) -> LocalBoxFuture<'_, Result<i16>> {
    let asking = async move {
        let name = std::any::type_name::<R>();
        let mut connection = client.connect().await?;
        let range = *connection.versions().get(&R::KEY).context(name)?;
        // Produce alone is advertised from below the first version that is served.
        let lowest = if R::KEY == ProduceRequest::KEY { 3 } else { range.min };
        for version in [lowest, range.max] {
            let answer = connection.send_at(version, &request).await;
            answer.with_context(|| format!("version {version} of {name}"))?;
        }
        anyhow::Ok(R::KEY)
    };
    asking.boxed_local()
}

#[tokio::test]
async fn every_advertised_api_answers_at_its_lowest_and_highest_version() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("offsets.topic.num.partitions", 1).start().await?;
    let client = &cluster.client();
    let questions = [
        // By default, the first would ask for no answer, and the second remove the broker.
        ask(client, ProduceRequest::default().with_acks(1)),
        ask(client, UnregisterBrokerRequest::default().with_broker_id(BrokerId(99))),
        ask(client, FetchRequest::default()),
        ask(client, ListOffsetsRequest::default()),
        ask(client, MetadataRequest::default()),
        ask(client, OffsetCommitRequest::default()),
        ask(client, OffsetFetchRequest::default()),
        ask(client, FindCoordinatorRequest::default()),
        ask(client, JoinGroupRequest::default()),
        ask(client, HeartbeatRequest::default()),
        ask(client, LeaveGroupRequest::default()),
        ask(client, SyncGroupRequest::default()),
        ask(client, DescribeGroupsRequest::default()),
        ask(client, ListGroupsRequest::default()),
        ask(client, SaslHandshakeRequest::default()),
        ask(client, ApiVersionsRequest::default()),
        ask(client, CreateTopicsRequest::default()),
        ask(client, DeleteTopicsRequest::default()),
        ask(client, DeleteRecordsRequest::default()),
        ask(client, InitProducerIdRequest::default()),
        ask(client, OffsetForLeaderEpochRequest::default()),
        ask(client, AddPartitionsToTxnRequest::default()),
        ask(client, AddOffsetsToTxnRequest::default()),
        ask(client, EndTxnRequest::default()),
        ask(client, WriteTxnMarkersRequest::default()),
        ask(client, TxnOffsetCommitRequest::default()),
        ask(client, DescribeTransactionsRequest::default()),
        ask(client, ListTransactionsRequest::default()),
        ask(client, DescribeConfigsRequest::default()),
        ask(client, DescribeAclsRequest::default()),
        ask(client, CreateAclsRequest::default()),
        ask(client, DeleteAclsRequest::default()),
        ask(client, DescribeClientQuotasRequest::default()),
        ask(client, AlterClientQuotasRequest::default()),
        ask(client, DescribeUserScramCredentialsRequest::default()),
        ask(client, AlterUserScramCredentialsRequest::default()),
        ask(client, AlterConfigsRequest::default()),
        ask(client, DescribeLogDirsRequest::default()),
        ask(client, SaslAuthenticateRequest::default()),
        ask(client, CreatePartitionsRequest::default()),
        ask(client, DeleteGroupsRequest::default()),
        ask(client, ElectLeadersRequest::default()),
        ask(client, IncrementalAlterConfigsRequest::default()),
        ask(client, AlterPartitionReassignmentsRequest::default()),
        ask(client, ListPartitionReassignmentsRequest::default()),
        ask(client, OffsetDeleteRequest::default()),
        ask(client, DescribeQuorumRequest::default()),
        ask(client, UpdateFeaturesRequest::default()),
        ask(client, DescribeClusterRequest::default()),
        ask(client, DescribeProducersRequest::default()),
        ask(client, ConsumerGroupHeartbeatRequest::default()),
        ask(client, ConsumerGroupDescribeRequest::default()),
        ask(client, ListConfigResourcesRequest::default()),
        ask(client, DescribeTopicPartitionsRequest::default()),
    ];
    let mut answered = Vec::new();
    for question in questions {
        answered.push(question.await?);
    }
    answered.sort_unstable();
    let advertised: Vec<_> = client.connect().await?.versions().keys().copied().collect();
    assert_eq!(answered, advertised);
    Ok(())
}

#[tokio::test]
async fn no_api_of_share_groups_is_advertised() -> Result<()> {
    let cluster = Cluster::evenkeel(1).start().await?;
    let connection = cluster.client().connect().await?;
    let keys: Vec<_> = ApiKey::iter().filter(|key| format!("{key:?}").contains("Share")).collect();
    assert!(!keys.is_empty(), "no API has Share in its name");
    for key in keys {
        assert!(!connection.versions().contains_key(&(key as i16)), "{key:?} is advertised");
    }
    Ok(())
}
