//! Stock clients over TLS, and TLS turned on and off under them.

use std::process::Command;

use anyhow::Result;
use evenkeel_e2e::{
    Cluster, ClusterBuilder, Entry, Flavor, History, Process, StockClient, Writer, read_topic, run,
};

const TOPIC: &str = "orders";
const PARTITIONS: usize = 3;

fn with_tls(mut command: Command, stock: StockClient, cluster: &Cluster) -> Command {
    if stock == StockClient::Java {
        command.args(cluster.tls_properties());
    } else {
        command.arg("-Xsecurity.protocol=ssl");
        command.arg(format!("-Xssl.ca.location={}", cluster.ca_file().display()));
    }
    command
}

#[tokio::test]
async fn java_and_kcat_read_each_others_records_over_tls() -> Result<()> {
    let builder = ClusterBuilder::new(Flavor::under_test(), 3).tls();
    let cluster = builder.set("group.initial.rebalance.delay.ms", 0).start().await?;
    cluster.client().create_topic(TOPIC, PARTITIONS as i32, 3, &[]).await?;
    let stocks = [StockClient::Java, StockClient::Kcat];
    for stock in stocks {
        let lines: String =
            (0..100).map(|n| format!("{stock:?}-{n} {}\n", "x".repeat(9000))).collect();
        let produce =
            with_tls(stock.produce(&cluster.bootstrap(), TOPIC, "none")?, stock, &cluster);
        Process::start_with_input(produce, lines)?.finish().await?.success()?;
    }
    let mut read = Vec::new();
    for stock in stocks {
        let consume = stock.consume(&cluster.bootstrap(), TOPIC, &format!("{stock:?}"))?;
        let mut consumer = Process::start(with_tls(consume, stock, &cluster))?;
        let has_all = |output: &str| Entry::parse_all(output).ok().filter(|all| all.len() >= 200);
        read.push(consumer.wait_for_output("every record is read", has_all).await?);
    }
    History { acknowledged: read[0].clone(), consumed: Vec::new(), log: read[1].clone() }.check()
}

/// Restarts each broker into `mode`, once the one before it is back in sync.
async fn roll(
    cluster: &mut Cluster,
    mode: Option<&'static str>,
    writers: &mut [&mut Writer],
) -> Result<()> {
    for id in cluster.ids() {
        cluster.broker_mut(id).tls_mode = mode;
        cluster.restart(id).await?;
        cluster.client().wait_until_in_sync(TOPIC).await?;
    }
    for writer in writers {
        writer.wait_for_progress(PARTITIONS).await?;
    }
    Ok(())
}

#[tokio::test]
async fn tls_is_turned_on_and_off_by_rolls_and_no_write_fails() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).secret("hush").start().await?;
    cluster.client().create_topic(TOPIC, PARTITIONS as i32, 3, &[]).await?;
    let bootstrap = cluster.bootstrap();
    let java = || StockClient::Java.produce(&bootstrap, TOPIC, "none");

    let mut plain = Writer::start(java()?, "before", 20, 100)?;
    plain.wait_for_progress(PARTITIONS).await?;
    roll(&mut cluster, Some("accept"), &mut [&mut plain]).await?;
    let mut secure = Writer::start(with_tls(java()?, StockClient::Java, &cluster), "tls", 20, 100)?;
    secure.wait_for_progress(PARTITIONS).await?;
    roll(&mut cluster, Some("dial"), &mut [&mut plain, &mut secure]).await?;
    let mut acknowledged = plain.finish().await?;
    roll(&mut cluster, Some("require"), &mut [&mut secure]).await?;
    assert!(cluster.client().with_config(Default::default()).brokers().await.is_err());

    roll(&mut cluster, Some("dial"), &mut [&mut secure]).await?;
    let mut plain = Writer::start(java()?, "after", 20, 100)?;
    plain.wait_for_progress(PARTITIONS).await?;
    roll(&mut cluster, Some("accept"), &mut [&mut plain, &mut secure]).await?;
    acknowledged.extend(secure.finish().await?);
    roll(&mut cluster, None, &mut [&mut plain]).await?;
    acknowledged.extend(plain.finish().await?);

    let mut read_all = read_topic(&bootstrap, TOPIC)?;
    read_all.arg("-e");
    let log = Entry::parse_all(&run(read_all).await?)?;
    History { acknowledged, consumed: Vec::new(), log }.check()
}
