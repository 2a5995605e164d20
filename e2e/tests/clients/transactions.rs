//! Stock clients and Kafka's tools in transactions.

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::StockClient::{Confluent, FranzGo, Java, KafkaJs};
use evenkeel_e2e::client::{Generation, Producer};
use evenkeel_e2e::{
    Cluster, ClusterBuilder, Entry, Flavor, Outcome, Process, TransactionHistory, Transactor,
    eventually, kafka_tool_command, read_topic, run, values,
};

use crate::tools;

fn three_brokers() -> ClusterBuilder {
    ClusterBuilder::new(Flavor::under_test(), 3)
        .set("offsets.topic.num.partitions", 1)
        .set("transaction.state.log.num.partitions", 1)
        .set("transaction.abort.timed.out.transaction.cleanup.interval.ms", 500)
}

async fn read_committed(cluster: &Cluster, topic: &str) -> Result<Vec<Entry>> {
    cluster.client().wait_until_stable(topic).await?;
    let mut reader = read_topic(&cluster.bootstrap(), topic)?;
    reader.arg("-e");
    Entry::parse_all(&run(reader).await?)
}

#[tokio::test]
async fn four_clients_commit_and_abort_in_their_own_protocols() -> Result<()> {
    let cluster = three_brokers().start().await?;
    let (client, bootstrap) = (cluster.client(), cluster.bootstrap());
    client.create_topic("ledger", Transactor::PARTITIONS, 3, &[]).await?;
    let follower = Process::start(read_topic(&bootstrap, "ledger")?)?;
    let clients = [
        (Confluent, "librdkafka", Generation::First),
        (KafkaJs, "kafkajs", Generation::First),
        (Java, "java", Generation::Second),
        (FranzGo, "franz", Generation::Second),
    ];
    let mut transactors = Vec::new();
    for (stock, name, _) in clients {
        transactors.push(Transactor::start(stock.transact(&bootstrap, "ledger", name)?, name, 3)?);
    }
    let mut history = TransactionHistory::default();
    for mut transactor in transactors {
        transactor.wait_for(Outcome::Aborted).await?;
        transactor.wait_for(Outcome::Committed).await?;
        transactor.finish(&mut history).await?;
    }
    history.log = read_committed(&cluster, "ledger").await?;
    history.consumed = Entry::parse_all(&follower.stdout())?;
    history.check()?;
    assert_eq!(history.count(Outcome::Failed) + history.count(Outcome::Unknown), 0);

    let stored = client.read_all("ledger", 0).await?;
    assert_eq!(stored.len(), history.count(Outcome::Committed) + history.count(Outcome::Aborted));
    for (stock, name, generation) in clients {
        let own = stored.iter().zip(values(&stored)).filter(|(_, value)| value.starts_with(name));
        let epochs: Vec<_> = own.map(|(record, _)| record.producer_epoch).collect();
        let bumps = epochs.is_sorted_by(|earlier, later| earlier < later);
        assert_eq!(bumps, generation == Generation::Second, "{name} wrote in epochs {epochs:?}");
        if stock != FranzGo {
            history.check_offset(&client, "ledger", name).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn kafkas_copier_copies_once_and_in_order_through_aborts_and_kills() -> Result<()> {
    const RECORDS: u64 = 20_000;
    let mut cluster = three_brokers().start().await?;
    let (client, bootstrap) = (cluster.client(), cluster.bootstrap());
    client.create_topic_on("original", &[&[0, 1, 2]], &[]).await?;
    client.create_topic_on("copy", &[&[1, 2, 0]], &[]).await?;
    let lines: Vec<_> = (0..RECORDS).map(|number| format!("n-{number}")).collect();
    client.produce("original", 0, &lines).await?;
    let copier = |size: u32| {
        let args = format!(
            "--broker-list {bootstrap} --input-topic original --input-partition 0 --output-topic copy \
             --consumer-group copier --transactional-id copier --transaction-size {size} \
             --transaction-timeout 30000 --enable-random-aborts"
        );
        let args: Vec<_> = args.split(' ').collect();
        Process::start(kafka_tool_command("TransactionalMessageCopier", &args)?)
    };
    let copies_more = async |copier: &Process| {
        let copied = async || anyhow::Ok(client.committed_offsets("copier", "original").await?[0]);
        let from = eventually("the group's coordinator serves", &copied).await?;
        let more = eventually("the copier commits more", async || {
            ensure!(copied().await? > from + 50);
            Ok(())
        });
        more.await.with_context(|| copier.stderr())
    };

    for role in ["transactions", "offsets", "records"] {
        // Small transactions, so that it is far from done when it is dropped, which kills it.
        let copier = copier(5)?;
        copies_more(&copier).await?;
        for topic in ["copy", "__consumer_offsets", "__transaction_state"] {
            client.wait_until_in_sync(topic).await?;
        }
        let victim = match role {
            "transactions" => client.transaction_coordinator("copier").await?,
            "offsets" => client.coordinator("copier").await?,
            _ => client.leader("copy", 0).await?,
        };
        cluster.kill(victim)?;
        copies_more(&copier).await.with_context(|| format!("without the leader of the {role}"))?;
        drop(copier);
        cluster.start(victim).await?;
    }
    copier(500)?.finish().await?.success()?;

    let copy = read_committed(&cluster, "copy").await?;
    let misplaced = copy.iter().zip(0..).find(|(entry, number)| entry.number != *number);
    assert_eq!((misplaced, copy.len() as u64), (None, RECORDS));
    assert!(client.read_all("copy", 0).await?.len() > copy.len(), "nothing was aborted");
    Ok(())
}

/// The only way to leave a transaction hanging is to lose its coordinator's log.
#[tokio::test]
async fn kafka_transactions_lists_describes_and_aborts_one_that_hangs() -> Result<()> {
    const LOG: &str = "__transaction_state";
    let builder = three_brokers()
        .set("transaction.state.log.replication.factor", 1)
        .set("transaction.state.log.min.isr", 1);
    let mut cluster = builder.start().await?;
    let client = cluster.client();
    let mut lost = Producer::start(&client, "lost", Generation::Second).await?;
    let coordinator = client.transaction_coordinator("lost").await?;
    client.create_topic_on("ledger", &[&[(coordinator + 1) % 3]], &[]).await?;
    lost.age_ms = 3_600_000;
    lost.write("ledger", 0).await?;

    cluster.kill(coordinator)?;
    client.wait_for(LOG, 0, "the coordinator is missed", |it| it.leader.is_none()).await?;
    cluster.wipe(coordinator)?;
    cluster.start(coordinator).await?;
    eventually("an empty log takes over", async || {
        if client.leader(LOG, 0).await.is_err() {
            client.elect_unclean(LOG, 0).await?;
        }
        Ok(())
    })
    .await?;
    let mut slow = Producer::start(&client, "slow", Generation::First).await?;
    slow.age_ms = lost.age_ms;
    slow.write("ledger", 0).await?;

    let table = async |args: &str| {
        let output = tools::run(&cluster, "TransactionsCommand", args).await?;
        let words = |line: &str| line.split_whitespace().map(String::from).collect::<Vec<_>>();
        anyhow::Ok(output.lines().skip(1).map(words).collect::<Vec<_>>())
    };
    let (slow_id, lost_id) = (slow.id.to_string(), lost.id.to_string());
    assert_eq!(table("list").await?, [["slow", &coordinator.to_string(), &slow_id, "Ongoing"]]);
    let described = table("describe --transactional-id slow").await?.remove(0);
    assert_eq!(described[1..6], ["slow", &slow_id, "0", "Ongoing", "900000"]);
    assert_eq!(described.last().map(String::as_str), Some("ledger-0"));
    let hanging = table("find-hanging --topic ledger").await?;
    assert_eq!(hanging.len(), 1, "{hanging:?}");
    assert_eq!((&hanging[0][2], hanging[0][5].as_str()), (&lost_id, "0"), "its id and offset");

    table("abort --topic ledger --partition 0 --start-offset 0").await?;
    assert_eq!(slow.end(true).await?, 0);
    client.wait_until_stable("ledger").await?;
    let mut reader = read_topic(&cluster.bootstrap(), "ledger")?;
    reader.arg("-e");
    assert_eq!(run(reader).await?, "0 1 slow\n");
    Ok(())
}
