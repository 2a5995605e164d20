use anyhow::Result;
use bytes::{Buf, BufMut};
use evenkeel_e2e::values;
use evenkeel_protocol::{decode_response, encode_request};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, FetchRequest, ProduceRequest};

use super::requests::{FETCH, PRODUCE, Scene, batch};

fn frame(key: ApiKey, version: i16, rest: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    frame.put_i32(10 + rest.len() as i32);
    frame.put_i16(key as i16);
    frame.put_i16(version);
    frame.put_i32(7);
    frame.put_i16(-1);
    frame.put_slice(rest);
    frame
}

pub async fn too_new_an_api_versions_is_answered_in_the_oldest_layout(
    scene: &mut Scene,
) -> Result<()> {
    scene.leader.send_raw(&frame(ApiKey::ApiVersions, 99, &[0, 2, b'a', 2, b'1', 0])).await?;
    let (id, answer) = decode_response::<ApiVersionsRequest>(scene.leader.receive_raw().await?, 0)?;
    assert_eq!((id, answer.error_code), (7, 35));
    assert_eq!(
        answer.api_keys.iter().map(|api| api.api_key).collect::<Vec<_>>(),
        [ApiKey::ApiVersions as i16]
    );
    assert_eq!(scene.leader.send_at(0, &ApiVersionsRequest::default()).await?.error_code, 0);
    Ok(())
}

pub async fn api_versions_has_no_header_tags_and_unknown_tags_are_skipped(
    scene: &mut Scene,
) -> Result<()> {
    let unknown_tag = [1, 77, 2, 0xAB, 0xCD];
    let rest = [&unknown_tag[..], &[2, b'a', 2, b'1'], &unknown_tag].concat();
    scene.leader.send_raw(&frame(ApiKey::ApiVersions, 3, &rest)).await?;
    let mut answer = scene.leader.receive_raw().await?;
    assert_eq!((answer.get_i32(), answer.get_i16()), (7, 0));
    assert_eq!(usize::from(answer.get_u8()), scene.leader.versions().len() + 1);
    Ok(())
}

pub async fn the_versions_that_old_librdkafka_looks_for_are_advertised(
    scene: &mut Scene,
) -> Result<()> {
    use ApiKey::*;
    let wanted = [
        (Produce, 0),
        (Produce, 3),
        (Produce, 7),
        (Fetch, 4),
        (Fetch, 10),
        (InitProducerId, 0),
        (ListOffsets, 1),
        (SaslHandshake, 0),
        (SaslHandshake, 1),
        (SaslAuthenticate, 0),
        (OffsetForLeaderEpoch, 2),
        (CreateTopics, 2),
        (DeleteTopics, 1),
        (DescribeConfigs, 1),
        (FindCoordinator, 0),
        (JoinGroup, 0),
        (SyncGroup, 0),
        (Heartbeat, 0),
        (LeaveGroup, 0),
        (OffsetCommit, 2),
        (OffsetFetch, 1),
        (Metadata, 0),
        (Metadata, 10),
    ];
    for (key, version) in wanted {
        let range = scene.leader.versions()[&(key as i16)];
        assert!((range.min..=range.max).contains(&version), "{key:?} {version} is not in {range}");
    }
    Ok(())
}

pub async fn answers_leave_in_the_order_of_their_requests(scene: &mut Scene) -> Result<()> {
    let parked = scene.fetch_request(&[(1, 0)]).with_min_bytes(1).with_max_wait_ms(200);
    let mut frames = encode_request(0, "test", FETCH, &parked)?.to_vec();
    for id in 1..=50 {
        let write = scene.produce_request(&[(0, batch(&["v"]))]).with_acks(if id % 2 == 0 {
            1
        } else {
            -1
        });
        frames.extend(encode_request(id, "test", PRODUCE, &write)?);
    }
    frames.extend(encode_request(51, "test", 0, &ApiVersionsRequest::default())?);
    scene.leader.send_raw(&frames).await?;

    assert_eq!(decode_response::<FetchRequest>(scene.leader.receive_raw().await?, FETCH)?.0, 0);
    for expected in 1..=50 {
        let (id, answer) =
            decode_response::<ProduceRequest>(scene.leader.receive_raw().await?, PRODUCE)?;
        assert_eq!(
            (id, answer.responses[0].partition_responses[0].base_offset),
            (expected, i64::from(expected) - 1)
        );
    }
    assert_eq!(scene.leader.receive_raw().await?.get_i32(), 51);
    Ok(())
}

pub async fn acks_0_gets_no_answer_and_its_error_closes_the_connection(
    scene: &mut Scene,
) -> Result<()> {
    let write = scene.produce_request(&[(0, batch(&["unanswered"]))]);
    let refused = scene.leader.send_at(PRODUCE, &write.clone().with_acks(2)).await?;
    assert_eq!(refused.responses[0].partition_responses[0].error_code, 21);

    scene.leader.send_raw(&encode_request(-1, "test", PRODUCE, &write.with_acks(0))?).await?;
    assert_eq!(scene.produce(batch(&["answered"])).await?.base_offset, 1);
    assert_eq!(values(&scene.client.read_all(&scene.topic, 0).await?), ["unanswered", "answered"]);

    let astray = scene.produce_request(&[(9, batch(&["v"]))]).with_acks(0);
    scene.leader.send_raw(&encode_request(-1, "test", PRODUCE, &astray)?).await?;
    assert!(scene.leader.send_at(0, &ApiVersionsRequest::default()).await.is_err());
    Ok(())
}

pub async fn a_broken_request_costs_only_its_own_connection(scene: &mut Scene) -> Result<()> {
    let claims_two_billion_topics = frame(ApiKey::Metadata, 1, &i32::MAX.to_be_bytes());
    let too_new = frame(ApiKey::Fetch, 999, &[0]);
    for broken in
        [claims_two_billion_topics, too_new, vec![0x7F, 0xFF, 0xFF, 0xFF], vec![0, 0, 0, 1, 0]]
    {
        let mut other = scene.client.connect_to(0).await?;
        other.send_raw(&broken).await?;
        assert!(
            other.send_at(0, &ApiVersionsRequest::default()).await.is_err(),
            "{broken:?} was taken"
        );
    }
    assert_eq!(scene.produce(batch(&["v"])).await?.error_code, 0);
    Ok(())
}
