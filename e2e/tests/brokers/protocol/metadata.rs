use anyhow::{Result, ensure};
use evenkeel_e2e::client::{decode_batches, topic_name};
use evenkeel_e2e::eventually;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{MetadataRequest, OffsetForLeaderEpochRequest};

use super::requests::{FETCH, Scene, batch, records};

pub async fn a_null_topic_list_means_all_and_an_empty_one_none(scene: &mut Scene) -> Result<()> {
    for (version, topics, listed) in
        [(1, None, true), (1, Some(vec![]), false), (12, None, true), (0, Some(vec![]), true)]
    {
        let answer =
            scene.leader.send_at(version, &MetadataRequest::default().with_topics(topics)).await?;
        let ours = Some(topic_name(&scene.topic));
        assert_eq!(
            answer.topics.iter().any(|topic| topic.name == ours),
            listed,
            "version {version}"
        );
    }
    Ok(())
}

pub async fn topics_are_created_on_demand_only_if_the_request_allows(
    scene: &mut Scene,
) -> Result<()> {
    let ask = |name, allowed| {
        let topic = MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_allow_auto_topic_creation(allowed)
    };
    assert_eq!(scene.leader.send(&ask("unwanted", false)).await?.topics[0].error_code, 3);
    assert!(
        [0, 3, 5].contains(&scene.leader.send(&ask("wanted", true)).await?.topics[0].error_code)
    );
    scene.client.wait_until_in_sync("wanted").await?;
    assert_eq!(scene.leader.send(&ask("unwanted", false)).await?.topics[0].error_code, 3);
    Ok(())
}

pub async fn every_broker_names_the_same_cluster_and_a_listed_controller(
    scene: &mut Scene,
) -> Result<()> {
    let cluster_id = scene.client.metadata(None).await?.cluster_id;
    assert!(cluster_id.is_some());
    for (id, address) in scene.client.brokers().await? {
        let answer = scene.client.connect_to(id).await?.send(&MetadataRequest::default()).await?;
        assert_eq!(answer.cluster_id, cluster_id);
        assert!(answer.brokers.iter().any(|broker| broker.node_id == answer.controller_id));
        evenkeel_e2e::Client::new(&address)
            .create_topic(&format!("through-{id}"), 1, 1, &[])
            .await?;
    }
    Ok(())
}

pub async fn a_topic_created_again_has_a_new_id(scene: &mut Scene) -> Result<()> {
    let (name, old_id, by_old_id) =
        (scene.topic.clone(), scene.topic_id, scene.fetch_request(&[(0, 0)]));
    assert!(!old_id.is_nil());
    scene.produce(batch(&["old"])).await?;
    scene.client.delete_topic(&name).await?;
    for id in 0..3 {
        let mut broker = scene.client.connect_to(id).await?;
        eventually("the old id is unknown", async || {
            ensure!(
                broker.send_at(13, &by_old_id).await?.responses[0].partitions[0].error_code == 100
            );
            Ok(())
        })
        .await?;
    }
    scene.use_new_topic(&name, &[]).await?;
    assert_ne!(scene.topic_id, old_id);
    assert_eq!(scene.fetch(0).await?.high_watermark, 0);
    Ok(())
}

pub async fn leader_epochs_agree_everywhere_and_fence_requests(scene: &mut Scene) -> Result<()> {
    scene.produce(batch(&["a", "b"])).await?;
    scene.hand_over_to(1).await?;
    scene.produce(batch(&["c"])).await?;
    let epoch = scene.client.partition(&scene.topic, 0).await?.leader_epoch;
    assert!(epoch > 0);
    assert_eq!(
        decode_batches(records(&scene.fetch(2).await?))?[0].records[0].partition_leader_epoch,
        epoch
    );
    assert_eq!(scene.list_offset(7, -1, -1).await?.leader_epoch, epoch);

    for (believed, error) in [(epoch - 1, 74), (epoch + 1, 75), (epoch, 0), (-1, 0)] {
        let mut fetch = scene.fetch_request(&[(0, 0)]);
        fetch.topics[0].partitions[0].current_leader_epoch = believed;
        assert_eq!(scene.send_fetch(FETCH, &fetch).await?[0].error_code, error);
        assert_eq!(scene.list_offset(7, -1, believed).await?.error_code, error);
        assert_eq!(end_of_epoch(scene, -1, believed, 0).await?.0, error);
    }
    for replica in [-1, -2] {
        assert_eq!(end_of_epoch(scene, replica, epoch, 0).await?, (0, 0, 2));
        assert_eq!(end_of_epoch(scene, replica, epoch, epoch).await?, (0, epoch, 3));
        assert_eq!(end_of_epoch(scene, replica, epoch, epoch + 1).await?, (0, -1, -1));
    }
    Ok(())
}

/// The error, the epoch found, and its end.
async fn end_of_epoch(
    scene: &mut Scene,
    replica: i32,
    believed: i32,
    epoch: i32,
) -> Result<(i16, i32, i64)> {
    let wanted = OffsetForLeaderPartition::default()
        .with_current_leader_epoch(believed)
        .with_leader_epoch(epoch);
    let topic = OffsetForLeaderTopic::default()
        .with_topic(topic_name(&scene.topic))
        .with_partitions(vec![wanted]);
    let request = OffsetForLeaderEpochRequest::default()
        .with_replica_id(replica.into())
        .with_topics(vec![topic]);
    let answer = scene.leader.send(&request).await?.topics.remove(0).partitions.remove(0);
    Ok((answer.error_code, answer.leader_epoch, answer.end_offset))
}
