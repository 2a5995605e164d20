//! A cluster of the last release is rolled to this one under stock clients.

use std::path::Path;

use anyhow::{Result, ensure};
use evenkeel_e2e::StockClient::{Confluent, FranzGo};
use evenkeel_e2e::{
    BrokerId, Cluster, Entry, History, Outcome, Process, TransactionHistory, Transactor, Writer,
    eventually, kafka_tool, last_release, read_topic, run,
};

const PARTITIONS: i32 = Transactor::PARTITIONS;
const TOPICS: [&str; 4] = ["orders", "ledger", "__consumer_offsets", "__transaction_state"];

/// A producer, a consumer in a group, and a producer of transactions.
struct Load {
    writer: Writer,
    consumer: Process,
    transactor: Transactor,
}

impl Load {
    async fn start(cluster: &Cluster) -> Result<Self> {
        let bootstrap = cluster.bootstrap();
        for topic in ["orders", "ledger"] {
            cluster.client().create_topic(topic, PARTITIONS, 3, &[]).await?;
        }
        Ok(Self {
            writer: Writer::start(FranzGo.produce(&bootstrap, "orders", "lz4")?, "w", 200, 100)?,
            consumer: Process::start(Confluent.consume(&bootstrap, "orders", "shop")?)?,
            transactor: Transactor::start(Confluent.transact(&bootstrap, "ledger", "t")?, "t", 20)?,
        })
    }

    /// Waits until new writes are acknowledged, and every replica is in sync.
    async fn goes_on(&mut self, cluster: &Cluster) -> Result<()> {
        self.writer.wait_for_progress(PARTITIONS as usize).await?;
        self.transactor.wait_for(Outcome::Committed).await?;
        for topic in TOPICS {
            cluster.client().wait_until_in_sync(topic).await?;
        }
        Ok(())
    }

    /// Restarts a broker with another program, or for `None` with this checkout's.
    async fn across(
        &mut self,
        cluster: &mut Cluster,
        id: BrokerId,
        to: Option<&Path>,
    ) -> Result<()> {
        cluster.broker_mut(id).program = to.map(Into::into);
        cluster.restart(id).await?;
        self.goes_on(cluster).await
    }

    /// Fails unless every write succeeded and is there once, and the group has read them all.
    async fn check(self, cluster: &Cluster) -> Result<()> {
        let client = cluster.client();
        let read = async |topic| {
            client.wait_until_stable(topic).await?;
            let mut reader = read_topic(&cluster.bootstrap(), topic)?;
            reader.arg("-e");
            Entry::parse_all(&run(reader).await?)
        };
        let acknowledged = self.writer.finish().await?;
        let mut transactions = TransactionHistory::default();
        self.transactor.finish(&mut transactions).await?;
        transactions.log = read("ledger").await?;
        transactions.check()?;
        assert_eq!(transactions.count(Outcome::Failed) + transactions.count(Outcome::Unknown), 0);
        transactions.check_offset(&client, "ledger", "t").await?;

        let ends = client.end_offsets("orders").await?;
        eventually("the group has committed everything", async || {
            let committed = client.committed_offsets("shop", "orders").await?;
            ensure!(committed == ends, "it is at {committed:?} of {ends:?}");
            Ok(())
        })
        .await?;
        let consumed = Entry::parse_all(&self.consumer.stdout())?;
        assert!(acknowledged.iter().all(|entry| consumed.contains(entry)));
        History { acknowledged, consumed, log: read("orders").await? }.check()
    }
}

async fn features(cluster: &Cluster, args: &str) -> Result<String> {
    let args = format!("--bootstrap-server {} {args}", cluster.bootstrap());
    kafka_tool("FeatureCommand", &Vec::from_iter(args.split(' '))).await
}

#[tokio::test]
async fn the_last_release_is_rolled_forward_back_and_forward_again_with_no_failed_write()
-> Result<()> {
    let Some(release) = last_release()? else { return Ok(()) };
    let old = release.join("debug/evenkeel-broker");
    let builder = Cluster::evenkeel(3)
        .secret("hush")
        .set("group.initial.rebalance.delay.ms", 0)
        .set("offsets.topic.num.partitions", 3)
        .set("transaction.state.log.num.partitions", 3);
    let mut cluster = builder.prepare().await?;
    (0..3).for_each(|id| cluster.broker_mut(id).program = Some(old.clone()));
    cluster.start_all().await?;
    let mut load = Load::start(&cluster).await?;
    load.goes_on(&cluster).await?;

    for id in 0..3 {
        load.across(&mut cluster, id, None).await?;
    }
    // It has led and controlled as this release, and now copies from the others as the last one.
    let controller = cluster.client().quorum().await?.leader;
    load.across(&mut cluster, controller, Some(&old)).await?;
    load.across(&mut cluster, controller, None).await?;

    let said = features(&cluster, "upgrade --feature metadata.version=2").await?;
    assert_eq!(said.trim(), "metadata.version was upgraded to 2.");
    load.goes_on(&cluster).await?;
    // Connections that open from now on negotiate.
    load.across(&mut cluster, 0, None).await?;
    let described = features(&cluster, "describe").await?;
    let described = Vec::from_iter(described.split_whitespace()).join(" ");
    let row = "metadata.version SupportedMinVersion: UNKNOWN 1 SupportedMaxVersion: UNKNOWN 2 \
               FinalizedVersionLevel: UNKNOWN 2";
    assert!(described.contains(row), "{described}");

    load.check(&cluster).await?;
    assert_eq!(cluster.client().lost_records().await?, None);
    cluster.ensure_none_ended()
}
