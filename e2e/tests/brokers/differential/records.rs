//! The requests that write, read, find and delete records.

use anyhow::Result;
use bytes::Bytes;
use evenkeel_e2e::client::{check, text, topic_name};
use evenkeel_e2e::eventually;
use evenkeel_log::batch::HEADER_BYTES;
use evenkeel_log::{BatchBuilder, Compression};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiVersionsRequest, DeleteRecordsRequest, DescribeLogDirsRequest, DescribeProducersRequest,
    FetchRequest, InitProducerIdRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
    ProduceRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use uuid::Uuid;

use super::run::{Run, as_is};
use crate::protocol::requests::patched;

const TOPIC: &str = "records";
/// Fixed, so that both clusters store the same bytes.
const TIME: i64 = 1_700_000_000_000;
/// What broker 0 is asked about: by case, the topic and the partition.
const TARGETS: [(&str, &str, i32); 5] = [
    ("its own", TOPIC, 0),
    ("one that it follows", TOPIC, 1),
    ("one that it lacks", TOPIC, 2),
    ("no such partition", TOPIC, 9),
    ("no such topic", "absent", 0),
];

pub async fn all(run: &mut Run) -> Result<()> {
    run.client
        .create_topic_on(TOPIC, &[&[0, 1], &[1, 0], &[1, 2]], &[("retention.ms", "-1")])
        .await?;
    run.settle().await?;
    connections(run).await?;
    init_producer_id(run).await?;
    produce(run).await?;
    refused_records(run).await?;
    fetch(run).await?;
    list_offsets(run).await?;
    offset_for_leader_epoch(run).await?;
    describe_storage(run).await?;
    delete_records(run).await?;
    run.client.delete_topic(TOPIC).await?;
    run.settle().await
}

fn batch(mut builder: BatchBuilder, time: i64) -> Bytes {
    builder.push(time, Some(b"key"), Some(b"value"));
    builder.into_bytes().into()
}

async fn connections(run: &mut Run) -> Result<()> {
    for version in run.versions::<ApiVersionsRequest>() {
        for name in ["fine", "not fine"] {
            let request = ApiVersionsRequest::default()
                .with_client_software_name(text(name))
                .with_client_software_version(text("1"));
            let error = run.connection.send_at(version, &request).await?.error_code;
            run.note::<ApiVersionsRequest>(&format!("a name that is {name}"), version, error);
        }
    }
    for version in run.versions::<SaslHandshakeRequest>() {
        run.ask(
            "not asked for",
            version,
            &SaslHandshakeRequest::default().with_mechanism(text("PLAIN")),
            as_is,
        )
        .await?;
    }
    for version in run.versions::<SaslAuthenticateRequest>() {
        run.ask("not asked for", version, &SaslAuthenticateRequest::default(), as_is).await?;
    }
    Ok(())
}

async fn init_producer_id(run: &mut Run) -> Result<()> {
    let plain = InitProducerIdRequest::default().with_transactional_id(None);
    eventually("there are ids", async || {
        check(run.connection.send(&plain).await?.error_code, None)
    })
    .await?;
    for version in run.versions::<InitProducerIdRequest>() {
        let mut cases = vec![
            ("plain", plain.clone()),
            ("an empty name", plain.clone().with_transactional_id(Some(text("").into()))),
        ];
        if version >= 3 {
            cases.push(("again", plain.clone().with_producer_id(0.into()).with_producer_epoch(0)));
            cases.push(("no epoch", plain.clone().with_producer_id(0.into())));
        }
        for (case, request) in cases {
            run.ask(case, version, &request, |answer| {
                answer.producer_id = answer.producer_id.min(0.into())
            })
            .await?;
        }
    }
    Ok(())
}

fn producing(topic: &str, index: i32, bytes: Bytes) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(index).with_records(Some(bytes));
    let topic =
        TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![data]);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(25_000).with_topic_data(vec![topic])
}

async fn refused_records(run: &mut Run) -> Result<()> {
    const STRICT: &str = "strict";
    let limits = [
        ("cleanup.policy", "compact"),
        ("max.message.bytes", "2000"),
        ("max.decompressed.message.bytes", "1000"),
    ];
    run.client.create_topic_on(STRICT, &[&[0]], &limits).await?;
    run.settle().await?;
    let good = (TIME, Some(&b"key"[..]), 1);
    let (keyless, early, both) = ((TIME, None, 1), (4 * TIME, good.1, 1), (4 * TIME, None, 1));
    let cases: [(&str, &[_]); 7] = [
        ("two without keys", &[good, keyless, good, keyless, good]),
        ("one from the future", &[good, good, early]),
        ("a fault of each kind", &[keyless, good, early, keyless]),
        ("both faults in one", &[good, both]),
        ("a large record", &[good, (TIME, good.1, 1500)]),
        ("a large record after a fault", &[keyless, (TIME, good.1, 1500)]),
        ("a huge record", &[(TIME, good.1, 2500)]),
    ];
    for version in run.versions::<ProduceRequest>() {
        for codec in [Compression::None, Compression::Gzip] {
            for (case, records) in cases {
                let mut builder = BatchBuilder::new(codec);
                for &(time, key, bytes) in records {
                    builder.push(time, key, Some(&vec![0; bytes]));
                }
                let request = producing(STRICT, 0, builder.into_bytes().into());
                run.ask(&format!("{case}, {codec:?}"), version, &request, as_is).await?;
            }
        }
    }
    // Last, as Kafka appends it. The first record's offset delta becomes 1.
    let one = batch(BatchBuilder::new(Compression::None), TIME);
    let request = producing(STRICT, 0, patched(&one, HEADER_BYTES + 3, &[2]).into());
    run.ask("offsets that skip", 8, &request, as_is).await?;
    run.client.delete_topic(STRICT).await
}

async fn produce(run: &mut Run) -> Result<()> {
    let plain = || BatchBuilder::new(Compression::None);
    for version in run.versions::<ProduceRequest>() {
        let time = TIME + i64::from(version);
        let good = batch(plain(), time);
        let mut corrupt = good.to_vec();
        corrupt[good.len() - 2] ^= 1;
        let idempotent =
            |epoch, sequence| batch(plain().producer(version.into(), epoch, sequence), time);
        let own = |case, acks, bytes| (case, TOPIC, 0, acks, bytes);
        let mut cases =
            TARGETS.map(|(case, topic, index)| (case, topic, index, -1, good.clone())).to_vec();
        cases.extend([
            own("acks=1", 1, good.clone()),
            own("acks=2", 2, good.clone()),
            own("corrupt", -1, corrupt.into()),
            own("two batches", -1, [&good[..], &good].concat().into()),
            own("no batch", -1, Bytes::new()),
            own("from the future", -1, batch(plain(), 4 * TIME)),
            own("zstd", -1, batch(BatchBuilder::new(Compression::Zstd), time)),
            own("idempotent", -1, idempotent(1, 0)),
            own("a retry", -1, idempotent(1, 0)),
            own("a gap", -1, idempotent(1, 5)),
            own("an old epoch", -1, idempotent(0, 1)),
        ]);
        for (case, topic, index, acks, bytes) in cases {
            let request = producing(topic, index, bytes).with_acks(acks);
            run.ask(case, version, &request, |answer| {
                let result = &mut answer.responses[0].partition_responses[0];
                if case == "a retry" {
                    result.log_append_time_ms = -1;
                }
            })
            .await?;
        }
    }
    Ok(())
}

async fn fetch(run: &mut Run) -> Result<()> {
    let topic_id = run.client.metadata(Some(&[TOPIC])).await?.topics[0].topic_id;
    for version in run.versions::<FetchRequest>() {
        let at = |index, offset| {
            FetchPartition::default()
                .with_partition(index)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(1 << 20)
        };
        let request = |topic: &str, wanted| {
            let id = if topic == TOPIC { topic_id } else { Uuid::from_u128(7) };
            let topic = FetchTopic::default()
                .with_topic(topic_name(topic))
                .with_topic_id(id)
                .with_partitions(vec![wanted]);
            FetchRequest::default().with_topics(vec![topic])
        };
        let mut cases =
            TARGETS.map(|(case, topic, index)| (case, request(topic, at(index, 0)))).to_vec();
        cases.extend([
            ("committed", request(TOPIC, at(0, 3)).with_isolation_level(1)),
            ("past the end", request(TOPIC, at(0, 9999))),
            ("past the end, committed", request(TOPIC, at(0, 9999)).with_isolation_level(1)),
            ("nothing", FetchRequest::default()),
        ]);
        if version >= 7 {
            cases.push((
                "no such session",
                request(TOPIC, at(0, 0)).with_session_id(7).with_session_epoch(1),
            ));
        }
        if version >= 9 {
            cases.push(("a later epoch", request(TOPIC, at(0, 0).with_current_leader_epoch(5))));
        }
        if version >= 12 {
            cases.push(("diverged", request(TOPIC, at(0, 9999).with_last_fetched_epoch(0))));
        }
        for (case, request) in cases {
            run.ask(case, version, &request, as_is).await?;
        }
    }
    Ok(())
}

async fn list_offsets(run: &mut Run) -> Result<()> {
    for version in run.versions::<ListOffsetsRequest>() {
        let at = |index, timestamp| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(timestamp)
        };
        let mut cases = TARGETS
            .map(|(case, topic, index)| (case.to_owned(), topic, vec![at(index, -1)]))
            .to_vec();
        for timestamp in [-9, -5, -4, -3, -2, 0, TIME + 5, TIME + 99] {
            cases.push((format!("at {timestamp}"), TOPIC, vec![at(0, timestamp)]));
        }
        cases.push(("twice".into(), TOPIC, vec![at(0, -1), at(0, -2)]));
        for (case, topic, wanted) in cases {
            let topic =
                ListOffsetsTopic::default().with_name(topic_name(topic)).with_partitions(wanted);
            let request =
                ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
            run.ask(
                &case,
                version,
                &request.with_timeout_ms(if version >= 10 { 25_000 } else { 0 }),
                |answer| {
                    answer.topics[0].partitions.dedup();
                },
            )
            .await?;
        }
    }
    Ok(())
}

async fn offset_for_leader_epoch(run: &mut Run) -> Result<()> {
    for version in run.versions::<OffsetForLeaderEpochRequest>() {
        let epochs = [("no epoch", TOPIC, 0, -1), ("a later epoch", TOPIC, 0, 5)];
        for (case, topic, index, epoch) in
            TARGETS.map(|(case, topic, index)| (case, topic, index, 0)).into_iter().chain(epochs)
        {
            let wanted =
                OffsetForLeaderPartition::default().with_partition(index).with_leader_epoch(epoch);
            let topic = OffsetForLeaderTopic::default()
                .with_topic(topic_name(topic))
                .with_partitions(vec![wanted]);
            run.ask(
                case,
                version,
                &OffsetForLeaderEpochRequest::default().with_topics(vec![topic]),
                as_is,
            )
            .await?;
        }
    }
    Ok(())
}

async fn describe_storage(run: &mut Run) -> Result<()> {
    for (case, topic, index) in TARGETS {
        for version in run.versions::<DescribeLogDirsRequest>() {
            let topic = DescribableLogDirTopic::default()
                .with_topic(topic_name(topic))
                .with_partitions(vec![index]);
            run.ask(
                case,
                version,
                &DescribeLogDirsRequest::default().with_topics(Some(vec![topic])),
                |answer| {
                    for dir in &mut answer.results {
                        (dir.log_dir, dir.usable_bytes) = (text("DIR"), dir.usable_bytes.signum());
                    }
                },
            )
            .await?;
        }
        for version in run.versions::<DescribeProducersRequest>() {
            let topic = TopicRequest::default()
                .with_name(topic_name(topic))
                .with_partition_indexes(vec![index]);
            run.ask(
                case,
                version,
                &DescribeProducersRequest::default().with_topics(vec![topic]),
                |answer| {
                    answer.topics[0].partitions[0]
                        .active_producers
                        .sort_by_key(|producer| producer.producer_id);
                },
            )
            .await?;
        }
    }
    Ok(())
}

async fn delete_records(run: &mut Run) -> Result<()> {
    for version in run.versions::<DeleteRecordsRequest>() {
        let offsets = [
            ("some", TOPIC, 0, 2 + i64::from(version)),
            ("too many", TOPIC, 0, 9999),
            ("below zero", TOPIC, 0, -7),
        ];
        for (case, topic, index, offset) in
            TARGETS.map(|(case, topic, index)| (case, topic, index, 0)).into_iter().chain(offsets)
        {
            let wanted =
                DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset);
            let topic = DeleteRecordsTopic::default()
                .with_name(topic_name(topic))
                .with_partitions(vec![wanted]);
            run.ask(
                case,
                version,
                &DeleteRecordsRequest::default().with_timeout_ms(25_000).with_topics(vec![topic]),
                as_is,
            )
            .await?;
        }
    }
    Ok(())
}
