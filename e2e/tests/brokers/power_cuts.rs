//! Power cuts, on file systems that really lose what was not synced.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{Generation, Producer};
use evenkeel_e2e::{
    BrokerId, Client, Cluster, Disk, Entry, History, Process, StockClient, Writer, eventually,
    read_topic, run, values,
};

const CACHING: (&str, &str) = ("write.caching", "true");

/// `None` if this machine can't make disks.
async fn start(brokers: BrokerId) -> Result<Option<(Cluster, Client)>> {
    if !Disk::available()? {
        return Ok(None);
    }
    let cluster = Cluster::evenkeel(brokers)
        .disks(128)
        .set("offsets.topic.num.partitions", 1)
        .set("transaction.state.log.num.partitions", 1)
        .start()
        .await?;
    let client = cluster.client();
    Ok(Some((cluster, client)))
}

async fn cut_and_start(cluster: &mut Cluster, ids: &[BrokerId]) -> Result<()> {
    cluster.cut_power(ids).await?;
    cluster.start_all().await
}

async fn move_and_cut(configs: &[(&str, &str)]) -> Result<()> {
    let Some((mut cluster, client)) = start(6).await? else { return Ok(()) };
    let moves: [(_, &[_], &[_]); 2] = [("three", &[0, 1, 2], &[3, 4, 5]), ("one", &[0], &[3])];
    let written: Vec<_> = (0..20_000).map(|number| format!("record {number}")).collect();
    for (topic, from, _) in moves {
        client.create_topic_on(topic, &[from], configs).await?;
        for batch in written.chunks(2_000) {
            client.produce(topic, 0, batch).await?;
        }
    }
    (0..3).try_for_each(|id| cluster.disk(id).sync())?;
    for (topic, _, to) in moves {
        client.reassign(topic, 0, to).await?;
    }
    for (topic, from, to) in moves {
        client.wait_for(topic, 0, "the move ends", |found| found.replicas == to).await?;
        eventually("the old replicas are deleted", async || {
            ensure!(from.iter().all(|&id| !cluster.broker(id).first_segment(topic).exists()));
            Ok(())
        })
        .await?;
    }

    cut_and_start(&mut cluster, &[3, 4, 5]).await?;
    let mut kept = Vec::new();
    for (topic, ..) in moves {
        kept.push(values(&client.read_all(topic, 0).await?));
    }
    let counts: Vec<_> = kept.iter().map(Vec::len).collect();
    ensure!(
        kept.iter().all(|kept| *kept == written),
        "of 20,000 records each, {counts:?} are left"
    );
    Ok(())
}

#[tokio::test]
async fn records_that_were_just_moved_survive_a_cut_of_their_new_brokers() -> Result<()> {
    move_and_cut(&[]).await
}

#[tokio::test]
async fn synced_records_that_were_just_moved_survive_with_write_caching_too() -> Result<()> {
    move_and_cut(&[CACHING]).await
}

async fn write_commit_and_cut(brokers: BrokerId) -> Result<()> {
    let Some((mut cluster, client)) = start(brokers).await? else { return Ok(()) };
    let bootstrap = cluster.bootstrap();
    client.create_topic("t", 2, brokers as i16, &[]).await?;
    let producer = StockClient::Confluent.produce(&bootstrap, "t", "none")?;
    let mut writer = Writer::start(producer, "librdkafka", 200, 20)?;
    let reader = Process::start(read_topic(&bootstrap, "t")?)?;
    for offset in [1, 2] {
        writer.wait_for_progress(2).await?;
        eventually("the group commits", async || client.commit_offset("g", "t", offset).await)
            .await?;
        let ends = eventually("the ends are known", async || client.end_offsets("t").await).await?;

        cut_and_start(&mut cluster, &Vec::from_iter(0..brokers)).await?;
        let found = eventually("the log and the group are loaded", async || {
            Ok((client.end_offsets("t").await?, client.committed_offsets("g", "t").await?[0]))
        });
        let (kept, committed) = found.await?;
        ensure!(
            kept.iter().zip(&ends).all(|(kept, end)| kept >= end) && committed == offset,
            "the ends went from {ends:?} to {kept:?}, and the commit from {offset} to {committed}"
        );
    }

    writer.wait_for_progress(2).await?;
    let acknowledged = writer.finish().await?;
    let consumed = Entry::parse_all(&reader.stdout())?;
    History {
        acknowledged,
        consumed,
        log: Entry::parse_all(&read_committed(&cluster, "t").await?)?,
    }
    .check()?;
    for id in cluster.ids() {
        assert_eq!(cluster.metric(id, "evenkeel_lost_records_total").await?, 0.0);
    }
    Ok(())
}

#[tokio::test]
async fn a_lone_broker_keeps_acknowledged_records_and_commits_and_its_producer() -> Result<()> {
    write_commit_and_cut(1).await
}

#[tokio::test]
async fn three_brokers_cut_at_once_keep_acknowledged_records_and_commits_and_their_producer()
-> Result<()> {
    write_commit_and_cut(3).await
}

/// What librdkafka prints of a topic.
async fn read_committed(cluster: &Cluster, topic: &str) -> Result<String> {
    let mut reader = read_topic(&cluster.bootstrap(), topic)?;
    reader.arg("-e");
    run(reader).await
}

/// Opens a transaction in each protocol, on a topic named as its producer, and cuts all brokers.
async fn open_and_cut(
    cluster: &mut Cluster,
    config: (&str, &str),
    timeout_ms: i32,
) -> Result<Vec<Producer>> {
    let client = cluster.client();
    let mut producers = Vec::new();
    for generation in Generation::ALL {
        let name = format!("{generation:?}");
        client.create_topic(&name, 1, 3, &[config]).await?;
        producers.push(Producer::with_timeout(&client, &name, generation, timeout_ms).await?);
    }
    // The coordinator is to remember the producers, whatever it forgets of their transactions.
    (0..3).try_for_each(|id| cluster.disk(id).sync())?;
    for producer in &mut producers {
        producer.write(&producer.name.to_string(), 0).await?;
    }
    cut_and_start(cluster, &[0, 1, 2]).await?;
    for producer in &producers {
        client.wait_until_in_sync(&producer.name).await?;
    }
    Ok(producers)
}

#[tokio::test]
async fn a_transaction_that_a_cut_left_open_is_aborted_when_its_producer_returns() -> Result<()> {
    let Some((mut cluster, client)) = start(3).await? else { return Ok(()) };
    for old in open_and_cut(&mut cluster, ("flush.messages", "1"), 900_000).await? {
        let name = old.name.to_string();
        let mut producer = Producer::start(&client, &name, old.generation).await?;
        producer.write(&name, 0).await?;
        assert_eq!(producer.end(true).await?, 0);
        // The first record and its abort come before.
        assert_eq!(read_committed(&cluster, &name).await?, format!("0 2 {name}\n"));
    }
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_a_cut_left_open_is_aborted_when_it_times_out() -> Result<()> {
    let Some((mut cluster, client)) = start(3).await? else { return Ok(()) };
    for gone in open_and_cut(&mut cluster, ("flush.messages", "1"), 4_000).await? {
        client.wait_until_stable(&gone.name).await?;
        assert_eq!(client.read_all(&gone.name, 0).await?.len(), 1);
        assert_eq!(read_committed(&cluster, &gone.name).await?, "");
    }
    Ok(())
}

#[tokio::test]
async fn a_transaction_is_whole_across_cuts_with_write_caching_too() -> Result<()> {
    let Some((mut cluster, client)) = start(3).await? else { return Ok(()) };
    let mut producers = open_and_cut(&mut cluster, CACHING, 900_000).await?;
    for producer in &mut producers {
        assert_eq!(producer.end(true).await?, 0);
    }
    cut_and_start(&mut cluster, &[0, 1, 2]).await?;
    for name in producers.iter().map(|producer| producer.name.to_string()) {
        client.wait_until_stable(&name).await?;
        assert_eq!(read_committed(&cluster, &name).await?, format!("0 0 {name}\n"));
    }
    Ok(())
}

#[tokio::test]
async fn records_that_only_the_journal_has_survive_a_cut_of_every_broker() -> Result<()> {
    const PARTITIONS: i32 = 24;
    let Some((mut cluster, client)) = start(3).await? else { return Ok(()) };
    client.set_broker_configs(None, &[("log.journal.min.logs", "1")]).await?;
    client.create_topic("t", PARTITIONS, 3, &[]).await?;
    let mut written = Vec::new();
    for _ in 0..2 {
        for _ in 0..10 {
            let value = format!("record {}", written.len());
            let write = |partition| {
                eventually("a write is taken", {
                    let (client, value) = (&client, &value);
                    async move || client.produce("t", partition, &[value]).await
                })
            };
            futures::future::try_join_all((0..PARTITIONS).map(write)).await?;
            written.push(value);
        }
        for id in cluster.ids() {
            assert!(cluster.metric(id, "evenkeel_journal_entries_total").await? > 0.0);
        }
        cut_and_start(&mut cluster, &[0, 1, 2]).await?;
        client.wait_until_in_sync("t").await?;
        for partition in 0..PARTITIONS {
            let mut found = values(&client.read_all("t", partition).await?);
            found.dedup();
            assert_eq!(found, written, "in partition {partition}");
        }
    }

    client.produce("t", 0, &["one"]).await?;
    client.produce("t", 0, &["two"]).await?;
    cluster.stop(0).await?;
    let left = std::fs::read_dir(cluster.broker(0).data_dir.join(".journal"))?.count();
    assert_eq!(left, 0, "a clean stop empties the journal");
    Ok(())
}
