use anyhow::Result;
use evenkeel_e2e::client::{decode_batches, text, topic_name};
use evenkeel_e2e::{Cluster, values};
use evenkeel_protocol::{decode_response, encode_request};
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::requests::{FETCH, FOREVER_MS, Scene, batch, records};

fn read(data: &PartitionData) -> Result<Vec<String>> {
    Ok(decode_batches(records(data))?.iter().flat_map(|batch| values(&batch.records)).collect())
}

fn indexes(answer: &FetchResponse) -> Vec<i32> {
    answer
        .responses
        .iter()
        .flat_map(|topic| &topic.partitions)
        .map(|data| data.partition_index)
        .collect()
}

pub async fn the_first_batch_comes_whole_above_any_limit(scene: &mut Scene) -> Result<()> {
    for partition in [0, 1] {
        scene.client.produce(&scene.topic, partition, &["a", "b"]).await?;
        scene.client.produce(&scene.topic, partition, &["c"]).await?;
    }
    let whole_request = scene.fetch_request(&[(0, 1), (1, 0)]).with_max_bytes(1);
    let mut each_partition = scene.fetch_request(&[(0, 1), (1, 0)]);
    each_partition.topics[0]
        .partitions
        .iter_mut()
        .for_each(|wanted| wanted.partition_max_bytes = 1);
    for request in [whole_request, each_partition] {
        let answer = scene.send_fetch(FETCH, &request).await?;
        assert_eq!(read(&answer[0])?, ["a", "b"]);
        assert_eq!(read(&answer[1])?, [""; 0]);
    }
    let first_is_empty = scene.fetch_request(&[(0, 3), (1, 0)]).with_max_bytes(1);
    assert_eq!(read(&scene.send_fetch(FETCH, &first_is_empty).await?[1])?, ["a", "b"]);
    Ok(())
}

pub async fn no_records_are_empty_bytes_and_never_null(scene: &mut Scene) -> Result<()> {
    for version in [4, 11, 12, 17] {
        let answer =
            scene.send_fetch(version, &scene.fetch_request(&[(0, 0), (1, 99), (9, 0)])).await?;
        assert_eq!(answer.iter().map(|data| records(data).len()).collect::<Vec<_>>(), [0, 0, 0]);
    }
    Ok(())
}

pub async fn a_long_poll_ends_when_min_bytes_are_there(scene: &mut Scene) -> Result<()> {
    let brief = scene.fetch_request(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(50);
    let empty = scene.send_fetch(FETCH, &brief).await?.remove(0);
    assert_eq!((empty.error_code, empty.high_watermark, empty.log_start_offset), (0, 0, 0));

    let patient = brief.with_min_bytes(1000).with_max_wait_ms(FOREVER_MS);
    scene.leader.send_raw(&encode_request(1, "test", FETCH, &patient)?).await?;
    let large = "x".repeat(1000);
    for value in ["too little", &large] {
        scene.client.produce(&scene.topic, 0, &[value]).await?;
    }
    let (_, answer) = decode_response::<FetchRequest>(scene.leader.receive_raw().await?, FETCH)?;
    assert_eq!(read(&answer.responses[0].partitions[0])?, ["too little", &large]);
    Ok(())
}

pub async fn a_long_poll_ends_when_leadership_is_lost(scene: &mut Scene) -> Result<()> {
    let mut former = scene.client.connect_to(0).await?;
    let request = scene.fetch_request(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
    former.send_raw(&encode_request(1, "test", 10, &request)?).await?;
    scene.hand_over_to(1).await?;
    let (_, answer) = decode_response::<FetchRequest>(former.receive_raw().await?, 10)?;
    assert_eq!(answer.responses[0].partitions[0].error_code, 6);
    Ok(())
}

pub async fn only_offsets_outside_the_log_are_out_of_range(scene: &mut Scene) -> Result<()> {
    scene.produce(batch(&["a", "b"])).await?;
    for (offset, error) in [(-5, 1), (0, 0), (2, 0), (3, 1)] {
        assert_eq!(scene.fetch(offset).await?.error_code, error, "offset {offset}");
    }
    Ok(())
}

pub async fn a_session_reports_only_what_changed(scene: &mut Scene) -> Result<()> {
    let opened = scene
        .leader
        .send_at(FETCH, &scene.fetch_request(&[(0, 0), (1, 0)]).with_session_epoch(0))
        .await?;
    assert_eq!(indexes(&opened), [0, 1]);
    assert_ne!(opened.session_id, 0);
    let next = |epoch| {
        FetchRequest::default().with_session_id(opened.session_id).with_session_epoch(epoch)
    };

    assert_eq!(indexes(&scene.leader.send_at(FETCH, &next(1)).await?), [0; 0]);
    scene.client.produce(&scene.topic, 1, &["v"]).await?;
    assert_eq!(indexes(&scene.leader.send_at(FETCH, &next(2)).await?), [1]);
    let forgotten =
        ForgottenTopic::default().with_topic(topic_name(&scene.topic)).with_partitions(vec![1]);
    let answer =
        scene.leader.send_at(FETCH, &next(3).with_forgotten_topics_data(vec![forgotten])).await?;
    assert_eq!((indexes(&answer), answer.session_id), (vec![], opened.session_id));

    assert_eq!(scene.leader.send_at(FETCH, &next(9)).await?.error_code, 71);
    assert_eq!(scene.leader.send_at(FETCH, &next(-1)).await?.session_id, 0);
    assert_eq!(scene.leader.send_at(FETCH, &next(4)).await?.error_code, 70);
    Ok(())
}

pub async fn a_session_starves_no_partition(scene: &mut Scene) -> Result<()> {
    for partition in [0, 1] {
        scene.client.produce(&scene.topic, partition, &["v"]).await?;
    }
    let mut request =
        scene.fetch_request(&[(0, 0), (1, 0)]).with_session_epoch(0).with_max_bytes(1);
    let mut served = Vec::new();
    for epoch in 1..=4 {
        let answer = scene.leader.send_at(FETCH, &request).await?;
        let partitions = answer.responses.iter().flat_map(|topic| &topic.partitions);
        served.extend(
            partitions.filter(|data| !records(data).is_empty()).map(|data| data.partition_index),
        );
        request = request
            .with_topics(vec![])
            .with_session_id(answer.session_id)
            .with_session_epoch(epoch);
    }
    assert!(served.contains(&0) && served.contains(&1), "{served:?}");
    Ok(())
}

pub async fn a_consumer_is_sent_to_the_follower_in_its_rack(scene: &mut Scene) -> Result<()> {
    scene.produce(batch(&["v"])).await?;
    let request = scene.fetch_request(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
    for (rack, sent_to, values) in [("c", 2, 0), ("a", -1, 1), ("elsewhere", -1, 1)] {
        let answer =
            scene.send_fetch(FETCH, &request.clone().with_rack_id(text(rack))).await?.remove(0);
        assert_eq!(
            (*answer.preferred_read_replica, read(&answer)?.len()),
            (sent_to, values),
            "rack {rack}"
        );
    }
    scene.leader = scene.client.connect_to(2).await?;
    assert_eq!(read(&scene.send_fetch(FETCH, &request.with_rack_id(text("c"))).await?[0])?, ["v"]);
    Ok(())
}

/// Evenkeel's own, so not among the checks that Apache Kafka must pass.
#[tokio::test]
async fn a_consumer_that_names_a_broker_is_sent_there_with_no_selector() -> Result<()> {
    let cluster = Cluster::evenkeel(3).racks(&["a", "b", "c"]).start().await?;
    let mut scene = Scene::new(&cluster, "beside").await?;
    scene.produce(batch(&["v"])).await?;
    let request = scene.fetch_request(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
    for (rack, sent_to) in [("@1", 1), ("c@1", 1), ("c@0", -1), ("c@7", 2), ("c", -1)] {
        let answer =
            scene.send_fetch(FETCH, &request.clone().with_rack_id(text(rack))).await?.remove(0);
        assert_eq!(*answer.preferred_read_replica, sent_to, "rack {rack}");
    }
    Ok(())
}
