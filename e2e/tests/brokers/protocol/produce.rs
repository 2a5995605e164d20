use std::io::Read;

use anyhow::Result;
use bytes::Bytes;
use evenkeel_e2e::client::{decode_batches, encode_batch, record, text, topic_name};
use evenkeel_e2e::{Cluster, values};
use evenkeel_log::batch::Header;
use evenkeel_log::{BatchBuilder, Compression};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use super::requests::{PRODUCE, Scene, batch, fill, now_ms, patched, records};

/// Where a batch's header has these fields.
const BASE_OFFSET: usize = 0;
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const MAX_TIMESTAMP: usize = 35;
const RECORDS: usize = 61;

pub async fn every_version_of_produce_and_fetch_carries_records(scene: &mut Scene) -> Result<()> {
    for version in 3..=PRODUCE {
        let request = scene.produce_request(&[(0, batch(&[&version.to_string()]))]);
        let answer = scene
            .leader
            .send_at(version, &request)
            .await?
            .responses
            .remove(0)
            .partition_responses
            .remove(0);
        assert_eq!((answer.error_code, answer.base_offset), (0, i64::from(version) - 3));
    }
    let written: Vec<_> = (3..=PRODUCE).map(|version| version.to_string()).collect();
    for (version, isolation) in (4..=17).flat_map(|version| [(version, 0), (version, 1)]) {
        let request =
            scene.fetch_request(&[(0, 0), (1, 0), (9, 0)]).with_isolation_level(isolation);
        let mut answer = scene.send_fetch(version, &request).await?;
        answer.sort_by_key(|data| data.partition_index);
        let read: Vec<_> = decode_batches(records(&answer[0]))?
            .into_iter()
            .flat_map(|batch| batch.records)
            .collect();
        assert_eq!(values(&read), written, "version {version}");
        assert_eq!(answer[0].aborted_transactions, (isolation == 1).then(Vec::new));
        let seen: Vec<_> = answer
            .iter()
            .map(|data| (data.error_code, data.high_watermark, data.last_stable_offset))
            .collect();
        assert_eq!(seen, [(0, 9, 9), (0, 0, 0), (3, -1, -1)], "version {version}");
    }
    Ok(())
}

pub async fn bad_batches_are_refused_with_their_own_errors(scene: &mut Scene) -> Result<()> {
    let good = batch(&["a", "b"]);
    let mut flipped = good.to_vec();
    flipped[good.len() - 2] ^= 1;
    let bad = [
        ("two batches", [&good[..], &good].concat(), 87),
        ("a wrong checksum", flipped, 2),
        ("a wrong last offset", patched(&good, LAST_OFFSET_DELTA, &5i32.to_be_bytes()), 87),
        ("a control batch", patched(&good, ATTRIBUTES, &0x20i16.to_be_bytes()), 87),
        ("too large", batch(&[&"x".repeat(2 << 20)]).to_vec(), 10),
    ];
    for (what, bytes, error) in bad {
        let answer = scene.produce(bytes).await?;
        assert_eq!((answer.error_code, answer.base_offset), (error, -1), "{what}");
    }
    let zstd =
        scene.produce_request(&[(0, fill(BatchBuilder::new(Compression::Zstd), &["v"]).into())]);
    assert_eq!(
        scene.leader.send_at(6, &zstd).await?.responses[0].partition_responses[0].error_code,
        76
    );
    assert_eq!(scene.fetch(0).await?.high_watermark, 0);

    scene.use_new_topic("needs-keys", &[("cleanup.policy", "compact")]).await?;
    assert_eq!(scene.produce(good).await?.error_code, 87);
    Ok(())
}

/// Apache Kafka has no such limit.
#[tokio::test]
async fn one_answer_lists_at_most_ten_thousand_bad_records() -> Result<()> {
    let cluster = Cluster::evenkeel(1).start().await?;
    cluster.client().create_topic("keyed", 2, 1, &[("cleanup.policy", "compact")]).await?;
    let data = PartitionProduceData::default().with_records(Some(batch(&["v"; 6000])));
    let topic = TopicProduceData::default()
        .with_name(topic_name("keyed"))
        .with_partition_data(vec![data.clone(), data.with_index(1)]);
    let request = ProduceRequest::default().with_acks(1).with_topic_data(vec![topic]);
    let answer = cluster.client().connect().await?.send(&request).await?;
    let results = answer.responses[0].partition_responses.iter();
    let listed = Vec::from_iter(results.map(|it| (it.error_code, it.record_errors.len())));
    assert_eq!(listed, [(87, 6000), (87, 4000)]);
    Ok(())
}

pub async fn one_bad_partition_does_not_fail_the_others(scene: &mut Scene) -> Result<()> {
    let good = batch(&["v"]);
    let bad = patched(&good, LAST_OFFSET_DELTA, &5i32.to_be_bytes());
    let request = scene.produce_request(&[(0, bad.into()), (1, good.clone()), (9, good)]);
    let answer = scene.leader.send_at(PRODUCE, &request).await?;
    let mut results: Vec<_> = answer.responses[0]
        .partition_responses
        .iter()
        .map(|p| (p.index, p.error_code, p.base_offset))
        .collect();
    results.sort_unstable();
    assert_eq!(results, [(0, 87, -1), (1, 0, 0), (9, 3, -1)]);
    Ok(())
}

pub async fn offsets_and_epochs_are_the_brokers_to_write(scene: &mut Scene) -> Result<()> {
    for (expected, claimed_epoch) in [(0, -1i32), (1, 0), (2, 99)] {
        let sent = patched(&batch(&["v"]), LEADER_EPOCH, &claimed_epoch.to_be_bytes());
        assert_eq!(scene.produce(sent.clone()).await?.base_offset, expected);
        let stored =
            patched(&patched(&sent, BASE_OFFSET, &expected.to_be_bytes()), LEADER_EPOCH, &[0; 4]);
        assert_eq!(records(&scene.fetch(expected).await?), stored);
    }
    Ok(())
}

pub async fn the_max_timestamp_of_a_batch_is_not_trusted(scene: &mut Scene) -> Result<()> {
    let sent = batch(&["v"]);
    scene.produce(patched(&sent, MAX_TIMESTAMP, &(-1i64).to_be_bytes())).await?;
    let stored = records(&scene.fetch(0).await?);
    assert_eq!(Header::parse(&stored)?.max_timestamp(), Header::parse(&sent)?.max_timestamp());
    assert_eq!(values(&decode_batches(stored)?[0].records), ["v"], "its checksum holds");
    Ok(())
}

pub async fn log_append_time_is_stamped_and_reported(scene: &mut Scene) -> Result<()> {
    assert_eq!(scene.produce(batch(&["v"])).await?.log_append_time_ms, -1);
    scene.use_new_topic("stamped", &[("message.timestamp.type", "LogAppendTime")]).await?;
    let mut old = BatchBuilder::new(Compression::None);
    old.push(1000, None, Some(b"v"));
    let before = now_ms();
    let stamp = scene.produce(old.into_bytes()).await?.log_append_time_ms;
    assert!((before..=now_ms()).contains(&stamp));
    let stored = records(&scene.fetch(0).await?);
    let header = Header::parse(&stored)?;
    assert_eq!((header.has_log_append_time(), header.max_timestamp()), (true, stamp));
    Ok(())
}

pub async fn every_codec_is_stored_as_sent(scene: &mut Scene) -> Result<()> {
    use Compression::{Gzip, Lz4, Snappy, Zstd};
    // Large enough to go out by sendfile, whatever the codec.
    let noise: String = (0..20_000u64)
        .map(|n| format!("{:x}", n.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40))
        .collect();
    for codec in [Compression::None, Gzip, Snappy, Lz4, Zstd] {
        let sent = fill(BatchBuilder::new(codec), &["small", &noise]);
        let offset = scene.produce(sent.clone()).await?.base_offset;
        let stored = records(&scene.fetch(offset).await?);
        assert!(stored[ATTRIBUTES..] == sent[ATTRIBUTES..], "{codec:?} was rewritten");
    }
    Ok(())
}

pub async fn null_and_empty_stay_distinct(scene: &mut Scene) -> Result<()> {
    let sent = [None, Some(Bytes::new())].map(|bytes| {
        let mut record = record("");
        record.headers.insert(text("header"), bytes.clone());
        (record.key, record.value) = (bytes.clone(), bytes);
        record
    });
    // A codec of the topic's own makes the broker write the records anew.
    scene.use_new_topic("rewritten", &[("compression.type", "gzip")]).await?;
    scene.produce(encode_batch(sent.clone())).await?;
    let stored = records(&scene.fetch(0).await?);
    assert_eq!(Header::parse(&stored)?.compression()?, Compression::Gzip);
    let read = decode_batches(stored)?.remove(0).records;
    assert_eq!(read.len(), sent.len());
    for (read, sent) in read.iter().zip(&sent) {
        assert_eq!(
            (&read.key, &read.value, &read.headers),
            (&sent.key, &sent.value, &sent.headers)
        );
    }
    Ok(())
}

pub async fn duplicate_header_keys_keep_their_order(scene: &mut Scene) -> Result<()> {
    // By hand, since `kafka-protocol` keeps headers in a map. A varint holds twice its number, and
    // 1 for null: no key, the value `v`, and the headers h=2, a=null, h=1 and h=2.
    let fields = b"\0\0\0\x01\x02v\x08\x02h\x022\x02a\x01\x02h\x021\x02h\x022";
    let body = [&[2 * fields.len() as u8][..], &fields[..]].concat();
    let sent = [&batch(&["v"])[..RECORDS], &body[..]].concat();
    let sent = patched(&sent, LENGTH, &((sent.len() - LEADER_EPOCH) as i32).to_be_bytes());

    assert_eq!(scene.produce(sent.clone()).await?.error_code, 0);
    assert_eq!(records(&scene.fetch(0).await?)[RECORDS..], body[..]);

    scene.use_new_topic("recompressed", &[("compression.type", "gzip")]).await?;
    assert_eq!(scene.produce(sent).await?.error_code, 0);
    let stored = records(&scene.fetch(0).await?);
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(&stored[RECORDS..]).read_to_end(&mut plain)?;
    assert_eq!(plain, body);
    Ok(())
}

pub async fn a_misdirected_request_is_told_where_the_leader_is(scene: &mut Scene) -> Result<()> {
    scene.hand_over_to(1).await?;
    let epoch = scene.client.partition(&scene.topic, 0).await?.leader_epoch;
    let address = scene.leader.address().to_owned();
    let mut former = scene.client.connect_to(0).await?;

    let answer = former.send_at(PRODUCE, &scene.produce_request(&[(0, batch(&["v"]))])).await?;
    let (refusal, endpoint) =
        (&answer.responses[0].partition_responses[0], &answer.node_endpoints[0]);
    assert_eq!(
        (
            refusal.error_code,
            *refusal.current_leader.leader_id,
            refusal.current_leader.leader_epoch
        ),
        (6, 1, epoch)
    );
    assert_eq!(format!("{}:{}", endpoint.host, endpoint.port), address);

    let mut fetch = scene.fetch_request(&[(0, 0)]);
    fetch.topics[0].partitions[0].current_leader_epoch = 0;
    let answer = former.send_at(16, &fetch).await?;
    let (refusal, endpoint) = (&answer.responses[0].partitions[0], &answer.node_endpoints[0]);
    assert_eq!(
        (
            refusal.error_code,
            *refusal.current_leader.leader_id,
            refusal.current_leader.leader_epoch
        ),
        (74, 1, epoch)
    );
    assert_eq!(
        (format!("{}:{}", endpoint.host, endpoint.port), endpoint.rack.as_deref()),
        (address, Some("b"))
    );
    Ok(())
}
