//! A broker in a cgroup of 256 MiB slows its clients, and is never killed.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use evenkeel_e2e::client::{
    check, decode_batches, encode_batch, fetch_from, produce_to, record, text, topic_name,
};
use evenkeel_e2e::{
    Cgroup, Cluster, ClusterBuilder, Minio, PATIENCE, eventually, kafka_error, skip,
};
use evenkeel_log::{BatchBuilder, Compression};
use evenkeel_protocol::client::{ClientConfig, Connection};
use evenkeel_protocol::{decode_response, encode_request};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, GroupId, JoinGroupRequest, ProduceRequest};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::member::{LONG_MS, Member};

const LIMIT_BYTES: u64 = 256 << 20;
const FETCH_VERSION: i16 = 12;

/// Runs `load` on one broker that has [`LIMIT_BYTES`], and prints what that took at its peak.
async fn confine(
    spec: ClusterBuilder,
    load: impl AsyncFnOnce(&Cluster) -> Result<()>,
) -> Result<()> {
    let cgroup = match Cgroup::new("memory") {
        Ok(cgroup) => cgroup,
        Err(error) => return skip(&format!("it can't create a memory cgroup: {error:#}")),
    };
    let (limit, swap) = match Cgroup::is_v2() {
        true => ("memory.max", "memory.swap.max"),
        false => ("memory.limit_in_bytes", "memory.swappiness"),
    };
    cgroup.set(limit, LIMIT_BYTES)?;
    if cgroup.get(swap).is_ok() {
        cgroup.set(swap, 0)?;
    }
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut cluster = spec.prepare().await?;
    cluster.broker_mut(0).wrapper = cgroup.wrapper();
    cluster.start_all().await?;

    let outcome = load(&cluster).await;
    cluster.ensure_none_ended()?;
    outcome?;
    let pid = cluster.broker(0).pid().context("it runs")?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let mebibytes = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
        anyhow::Ok(value.context("Linux lists it")?.trim().parse::<u64>()? / 1024)
    };
    let (peak, code) = (mebibytes("VmHWM:")?, mebibytes("RssFile:")?);
    println!("peak resident memory: {peak} MiB, of which the program's code is {code}");
    assert_eq!(cluster.metric(0, "evenkeel_memory_limit_bytes").await?, LIMIT_BYTES as f64);
    Ok(())
}

/// Connects `count` times, and sends each connection what `first` gives for its number.
async fn crowd(
    cluster: &Cluster,
    count: usize,
    first: impl Fn(usize) -> Bytes,
) -> Result<Vec<Connection>> {
    let config = ClientConfig { timeout: PATIENCE, ..cluster.client_config() };
    let connect = async |number| {
        let mut connection = Connection::connect(&cluster.broker(0).address(), &config).await?;
        connection.send_raw(&first(number)).await?;
        anyhow::Ok(connection)
    };
    stream::iter(0..count).map(connect).buffered(32).try_collect().await
}

/// Waits for a record in a topic's first partitions.
fn long_poll(topic: &str, partitions: i32) -> FetchRequest {
    let partition =
        |index| FetchPartition::default().with_partition(index).with_partition_max_bytes(i32::MAX);
    let topic = FetchTopic::default()
        .with_topic(topic_name(topic))
        .with_partitions((0..partitions).map(partition).collect());
    FetchRequest::default().with_min_bytes(1).with_max_wait_ms(LONG_MS).with_topics(vec![topic])
}

fn megabyte() -> Bytes {
    encode_batch([record(vec![b'x'; 1_000_000])])
}

async fn four_hundred_producers(cluster: &Cluster) -> Result<()> {
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    let data = PartitionProduceData::default().with_records(Some(megabyte()));
    let topic =
        TopicProduceData::default().with_name(topic_name("orders")).with_partition_data(vec![data]);
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(LONG_MS);
    let frame = encode_request(0, "large", 9, &request.with_topic_data(vec![topic]))?;
    let mut producers = crowd(cluster, 400, |_| Bytes::new()).await?;
    let writes = producers.iter_mut().map(async |producer| {
        // As over a network, all the requests are on their way at once.
        for piece in frame.chunks(100_000) {
            producer.send_raw(piece).await?;
            tokio::task::yield_now().await;
        }
        let (_, answer) = decode_response::<ProduceRequest>(producer.receive_raw().await?, 9)?;
        let written = &answer.responses[0].partition_responses[0];
        check(written.error_code, None).map(|()| written.base_offset)
    });
    let mut offsets = try_join_all(writes).await?;
    offsets.sort_unstable();
    assert_eq!(offsets, Vec::from_iter(0..400));
    Ok(())
}

#[tokio::test]
async fn four_hundred_producers_of_a_megabyte_take_turns() -> Result<()> {
    confine(Cluster::evenkeel(1), four_hundred_producers).await
}

#[tokio::test]
async fn so_do_they_over_tls_on_a_broker_that_has_all_its_connections() -> Result<()> {
    confine(Cluster::evenkeel(1).tls(), async |cluster| {
        cluster.client().create_topic("quiet", 20, 1, &[]).await?;
        let poll = encode_request(0, "idle", FETCH_VERSION, &long_poll("quiet", 20))?;
        let _polls = crowd(cluster, 4096 - 410, |_| poll.clone()).await?;
        four_hundred_producers(cluster).await?;
        let Err(_) = crowd(cluster, 411, |_| Bytes::new()).await else { bail!("all got in") };
        cluster.wait_for_log(0, "the memory limit allows (4096) is reached").await
    })
    .await
}

#[tokio::test]
async fn six_thousand_long_polls_starve_no_producer_and_no_heartbeat() -> Result<()> {
    let spec = Cluster::evenkeel(1).set("group.initial.rebalance.delay.ms", 0);
    confine(spec.set("offsets.topic.num.partitions", 1), async |cluster| {
        let client = cluster.client();
        client.create_topic("quiet", 100, 1, &[]).await?;
        client.create_topic("orders", 1, 1, &[]).await?;
        let mut member = Member::alone(&client, "shop").await?;
        // Most are large on the wire. Every seventh is large once parked, and not all of those fit.
        let padding = "x".repeat(30_000);
        let padded = long_poll("quiet", 1).with_rack_id(text(&padding));
        let padded = encode_request(0, &padding, FETCH_VERSION, &padded)?;
        let wide = encode_request(0, "wide", FETCH_VERSION, &long_poll("quiet", 100))?;
        let is_wide = |number: usize| number.is_multiple_of(7);
        let request = |number| if is_wide(number) { wide.clone() } else { padded.clone() };
        let mut polls = crowd(cluster, 6000, request).await?;

        let (mut producer, batch) = (client.connect().await?, megabyte());
        for offset in 0..10 {
            assert_eq!(produce_to(&mut producer, "orders", 0, -1, batch.clone()).await?, offset);
            assert_eq!(member.heartbeat().await?, 0);
            assert_eq!(member.commit("orders", offset).await?, 0);
        }

        client.produce("quiet", 0, &["wake up"]).await?;
        let mut answered_early = 0;
        for (number, poll) in polls.iter_mut().enumerate() {
            let frame = poll.receive_raw().await?;
            let (_, mut answer) = decode_response::<FetchRequest>(frame, FETCH_VERSION)?;
            let mut data = answer.responses.remove(0).partitions.remove(0);
            if is_wide(number) && data.high_watermark == 0 {
                answered_early += 1;
                data = fetch_from(poll, "quiet", 0, 0).await?;
            }
            check(data.error_code, None)?;
            assert_eq!(decode_batches(data.records.unwrap_or_default())?.len(), 1);
        }
        assert!((1..6000 / 7).contains(&answered_early), "{answered_early}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn consumers_that_read_nothing_over_tls_make_way_for_one_that_does() -> Result<()> {
    confine(Cluster::evenkeel(1).tls(), async |cluster| {
        let client = cluster.client();
        client.create_topic("orders", 1, 1, &[]).await?;
        let (mut reader, batch) = (client.connect().await?, megabyte());
        for _ in 0..16 {
            produce_to(&mut reader, "orders", 0, -1, batch.clone()).await?;
        }
        let fetch = encode_request(0, "asleep", FETCH_VERSION, &long_poll("orders", 1))?;
        let _asleep = crowd(cluster, 2000, |_| fetch.clone()).await?;
        assert_eq!(client.produce("orders", 0, &["small"]).await?, 16);
        cluster.wait_for_log(0, "an answer went unread").await?;
        eventually("records come", async || {
            let records = fetch_from(&mut reader, "orders", 0, 0).await?.records;
            ensure!(!decode_batches(records.unwrap_or_default())?.is_empty(), "none came");
            Ok(())
        })
        .await
    })
    .await
}

#[tokio::test]
async fn joins_that_wait_starve_no_producer_and_new_members_wait_for_room() -> Result<()> {
    let spec = Cluster::evenkeel(1).set("group.initial.rebalance.delay.ms", 0);
    let spec = spec.set("offsets.topic.num.partitions", 1);
    confine(spec.set("queued.max.request.bytes", 2_000_000), async |cluster| {
        let client = cluster.client();
        client.create_topic("orders", 1, 1, &[]).await?;
        // It doesn't join again yet, so those who come after it wait.
        let mut first = Member::alone(&client, "shop").await?;
        let mut join = first.join.clone().with_member_id(text(""));
        join.protocols[0].metadata = vec![0; 1_000_000].into();
        let request = |number: usize| {
            let group = if number < 8 { "shop".into() } else { format!("group-{number}") };
            let join = join.clone().with_group_id(GroupId(text(&group)));
            encode_request(0, "large", 3, &join).expect("it has this version")
        };
        let _waiting = crowd(cluster, 8, request).await?;
        first.hear_of_rebalance().await?;
        let mut codes = Vec::new();
        for mut other in crowd(cluster, 300, |number| request(8 + number)).await? {
            let frame = other.receive_raw().await?;
            codes.push(decode_response::<JoinGroupRequest>(frame, 3)?.1.error_code);
        }
        codes.sort_unstable();
        codes.dedup();
        assert_eq!(codes, [0, ResponseError::CoordinatorLoadInProgress.code()]);
        assert_eq!(produce_to(&mut client.connect().await?, "orders", 0, -1, megabyte()).await?, 0);
        assert_eq!(first.join().await?.error_code, 0, "a member keeps its place");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn what_could_never_fit_is_refused() -> Result<()> {
    confine(Cluster::evenkeel(1), async |cluster| {
        let client = cluster.client();
        client.create_topic("orders", 1, 1, &[]).await?;
        let zeros = |bytes: usize| {
            let mut batch = BatchBuilder::new(Compression::Zstd);
            batch.push(0, None, Some(&vec![0; bytes]));
            Bytes::from(batch.into_bytes())
        };
        let mut producers = crowd(cluster, 8, |_| Bytes::new()).await?;
        for (bytes, error) in [(120 << 20, Some(ResponseError::MessageTooLarge)), (15 << 20, None)]
        {
            let batch = zeros(bytes);
            let writes =
                producers.iter_mut().map(|it| produce_to(it, "orders", 0, 1, batch.clone()));
            for written in futures::future::join_all(writes).await {
                assert_eq!((kafka_error(&written), written.is_ok()), (error, error.is_none()));
            }
        }
        producers[0].send_raw(&(100u32 << 20).to_be_bytes()).await?;
        cluster.wait_for_log(0, "over the limit of 67108864").await
    })
    .await
}

#[tokio::test]
async fn one_fetch_of_more_history_than_there_is_memory_serves_every_partition() -> Result<()> {
    const PARTITIONS: i32 = 100;
    const RECORDS: i64 = 3;
    const MAX_BYTES: i32 = 8 << 20;
    let minio = Minio::start().await?;
    confine(Cluster::evenkeel(1).store(&minio).offloading_at_once(), async |cluster| {
        let (client, value) = (cluster.client(), vec![b'x'; 1_000_000]);
        client.create_topic("orders", PARTITIONS, 1, &[]).await?;
        let mut connection = client.connect().await?;
        let batch = encode_batch([record(value)]);
        for partition in (0..PARTITIONS).flat_map(|it| [it; RECORDS as usize]) {
            produce_to(&mut connection, "orders", partition, -1, batch.clone()).await?;
        }
        cluster.wait_until_offloaded("orders").await?;

        let mut next = Vec::from_iter((0..PARTITIONS).map(|partition| (partition, 0)));
        let deadline = std::time::Instant::now() + PATIENCE;
        while !next.is_empty() {
            ensure!(std::time::Instant::now() < deadline, "these are never served: {next:?}");
            let wanted = next.iter().map(|&(partition, offset)| {
                let wanted = FetchPartition::default().with_partition(partition);
                wanted.with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
            });
            let topic = FetchTopic::default().with_topic(topic_name("orders"));
            let request = FetchRequest::default().with_max_bytes(MAX_BYTES).with_min_bytes(1);
            let topics = vec![topic.with_partitions(wanted.collect())];
            let request = request.with_max_wait_ms(500).with_topics(topics);
            let mut answer = connection.send_at(FETCH_VERSION, &request).await?;
            let mut bytes = 0;
            for (data, (_, offset)) in
                answer.responses.remove(0).partitions.into_iter().zip(&mut next)
            {
                check(data.error_code, None)?;
                let records = data.records.unwrap_or_default();
                bytes += records.len();
                *offset += decode_batches(records)?.len() as i64;
            }
            assert!(bytes <= MAX_BYTES as usize, "{bytes}");
            next.retain(|&(_, offset)| offset < RECORDS);
        }
        Ok(())
    })
    .await
}
