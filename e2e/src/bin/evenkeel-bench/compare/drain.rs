//! A turn at reading with a client that only counts bytes, so that the brokers are the limit.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::PATIENCE;
use evenkeel_e2e::client::topic_name;
use evenkeel_protocol::encode_request;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use rustix::net::{RecvFlags, recv};

use super::side::Side;
use super::table::Target::{AtLeast, AtMost};
use super::table::Turn;
use crate::figures::{GIBIBYTE, MEBIBYTE};
use crate::load::{Length, Load, Pace};
use crate::usage::{Meter, settle_disk};

const TOPIC_BYTES: f64 = 768.0 * MEBIBYTE;
/// A consumer's default `max.partition.fetch.bytes`, and about as many records.
const FETCH_BYTES: i32 = 1 << 20;
const FETCH_RECORDS: usize = 1000;
/// The last that names topics.
const FETCH_VERSION: i16 = 12;

pub async fn read(side: &mut Side, seconds: f64) -> Result<Turn> {
    let (topic, client, load) =
        (side.new_topic_name(), side.cluster.client(), Load::new(Pace::FlatOut));
    client.create_topic(&topic, load.partitions, 3, &[]).await?;
    let (written, _) = load.write(&side.cluster, &topic, Length::Bytes(TOPIC_BYTES)).await?;
    settle_disk().await?;
    load.verify(&side.cluster, &topic, &written).await?;
    let mut readers = Vec::new();
    for (partition, end) in (0..).zip(client.end_offsets(&topic).await?) {
        let leader = client.leader(&topic, partition).await?;
        readers.push((TcpStream::connect(side.cluster.broker(leader).address())?, partition, end));
    }

    let (meter, name) = (Meter::start(&side.cluster)?, topic.as_str());
    let until = Instant::now() + Duration::from_secs_f64(seconds);
    let bytes: usize = thread::scope(|scope| {
        let start = |(socket, partition, end)| {
            scope.spawn(move || drain(socket, name, partition, end, until))
        };
        let threads = Vec::from_iter(readers.into_iter().map(start));
        threads.into_iter().map(|it| it.join().expect("a reader doesn't panic")).sum::<Result<_>>()
    })?;
    let (usage, bytes) = (meter.read()?, bytes as f64);
    side.delete_topic(&topic).await?;
    let name = "Read from the start, counting bytes";
    Ok(Turn::default()
        .figure(name, bytes / MEBIBYTE / usage.seconds, "MiB/s", AtLeast(1.0))
        .figure(
            &format!("{name}: CPU"),
            usage.cpu_seconds / (bytes / GIBIBYTE),
            "s/GiB",
            AtMost(0.6),
        ))
}

/// Reads a partition over and over. The kernel drops the answers without copying them.
fn drain(
    mut socket: TcpStream,
    topic: &str,
    partition: i32,
    end: i64,
    until: Instant,
) -> Result<usize> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let (mut total, mut unused) = (0, vec![0; FETCH_BYTES as usize]);
    for offset in (0..end).step_by(FETCH_RECORDS).cycle().take_while(|_| Instant::now() < until) {
        let wanted = FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(FETCH_BYTES);
        let topic =
            FetchTopic::default().with_topic(topic_name(topic)).with_partitions(vec![wanted]);
        let request = FetchRequest::default().with_topics(vec![topic]);
        socket.write_all(&encode_request(0, "drain", FETCH_VERSION, &request)?)?;
        let mut size = [0; 4];
        socket.read_exact(&mut size)?;
        let mut left = u32::from_be_bytes(size) as usize;
        ensure!(left > 1024, "the answer for offset {offset} has no record");
        total += left;
        while left > 0 {
            let most = left.min(unused.len());
            let (_, dropped) = recv(&socket, &mut unused[..most], RecvFlags::TRUNC)?;
            ensure!(dropped > 0, "the broker hung up");
            left -= dropped;
        }
    }
    Ok(total)
}
