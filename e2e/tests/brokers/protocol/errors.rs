//! The codes of passing troubles. These tests stop brokers, so each has a cluster of its own.

use anyhow::Result;
use evenkeel_e2e::client::topic_name;
use evenkeel_e2e::{Client, Cluster};
use kafka_protocol::messages::FetchRequest;
use uuid::Uuid;

use super::requests::{FETCH, PRODUCE, Scene, batch, records};
use super::start;

/// Any other code throws out of `poll()`.
const KNOWN_TO_JAVA: [i16; 13] = [-1, 1, 2, 3, 6, 9, 29, 56, 74, 75, 78, 100, 103];

/// Checks that these versions of a fetch of one partition are refused with `code`.
async fn refused(
    scene: &mut Scene,
    versions: impl IntoIterator<Item = i16>,
    request: &FetchRequest,
    code: i16,
) -> Result<()> {
    for version in versions {
        let found = scene.send_fetch(version, request).await?[0].error_code;
        assert!(KNOWN_TO_JAVA.contains(&found), "{found} for version {version} of {request:?}");
        assert_eq!(found, code, "version {version} of {request:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_fetch_fails_only_with_codes_that_javas_consumer_knows() -> Result<()> {
    let mut cluster = start(Cluster::evenkeel(3)).await?;
    let scene = &mut Scene::new(&cluster, "t").await?;
    for (partition, offset, code) in [(0, 99, 1), (0, -5, 1), (9, 0, 3), (-1, 0, 3)] {
        let request = scene.fetch_request(&[(partition, offset)]);
        refused(scene, 4..=17, &request, code).await?;
    }

    let plain = scene.fetch_request(&[(0, 0)]);
    let mut unknown = plain.clone();
    unknown.topics[0].topic = topic_name("unknown");
    unknown.topics[0].topic_id = Uuid::from_u128(77);
    refused(scene, 4..=FETCH, &unknown, 3).await?;
    refused(scene, FETCH + 1..=17, &unknown, 100).await?;

    scene.hand_over_to(1).await?;
    for (epoch, code) in [(0, 74), (99, 75)] {
        let mut request = plain.clone();
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        refused(scene, 9..=17, &request, code).await?;
    }
    // A follower serves only later versions.
    scene.leader = scene.client.connect_to(0).await?;
    refused(scene, 4..=10, &plain, 6).await?;

    scene.client.reassign("t", 0, &[2]).await?;
    scene.client.wait_for("t", 0, "the move ends", |p| p.replicas == [2]).await?;
    scene.client.wait_until_in_sync("t").await?;
    refused(scene, 4..=17, &plain, 6).await?;

    cluster.stop(2).await?;
    let broker_0 = Client::new(&cluster.broker(0).address());
    broker_0.wait_for("t", 0, "nobody leads", |p| p.leader.is_none()).await?;
    refused(scene, 4..=17, &plain, 6).await?;

    broker_0.delete_topic("t").await?;
    refused(scene, 4..=FETCH, &plain, 3).await?;
    refused(scene, FETCH + 1..=17, &plain, 100).await
}

#[tokio::test]
async fn a_write_that_a_paused_follower_holds_up_times_out_and_stays_hidden() -> Result<()> {
    // The follower must stay in the ISR, however slowly the test runs.
    let builder = Cluster::evenkeel(3)
        .set("broker.session.timeout.ms", 600_000)
        .set("replica.lag.time.max.ms", 600_000);
    let mut cluster = start(builder).await?;
    let mut scene = Scene::new(&cluster, "t").await?;
    assert_eq!(scene.produce(batch(&["committed"])).await?.error_code, 0);
    let follower = if scene.client.controller().await? == 1 { 2 } else { 1 };
    cluster.pause(follower)?;

    let request = scene.produce_request(&[(0, batch(&["held up"]))]).with_timeout_ms(100);
    let answer = scene.leader.send_at(PRODUCE, &request).await?;
    let result = &answer.responses[0].partition_responses[0];
    assert_eq!((result.error_code, result.base_offset), (7, -1));
    for read_committed in [false, true] {
        scene.read_committed = read_committed;
        assert_eq!(scene.list_offset(10, -1, -1).await?.offset, 1);
    }
    for offset in [1, 2] {
        let data = scene.fetch(offset).await?;
        assert_eq!((data.error_code, records(&data).len()), (0, 0), "offset {offset}");
    }

    cluster.resume(follower)?;
    assert_eq!(scene.produce(batch(&["next"])).await?.base_offset, 2);
    Ok(())
}
