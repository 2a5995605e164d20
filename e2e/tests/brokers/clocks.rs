//! A move makes no record younger. The log's own tests have the exact deadlines.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{encode_batch, produce_to, record};
use evenkeel_e2e::{Cluster, eventually};

const HOUR_MS: i64 = 60 * 60 * 1000;

#[tokio::test]
async fn a_moved_replica_closes_and_deletes_its_segments_by_their_true_age() -> Result<()> {
    let cluster = Cluster::evenkeel(2).set("log.retention.check.interval.ms", 100).start().await?;
    let client = cluster.client();
    let segment_ms = HOUR_MS.to_string();
    client.create_topic_on("orders", &[&[0]], &[("segment.ms", &segment_ms)]).await?;
    let mut old = record("old");
    old.timestamp -= 3 * HOUR_MS;
    produce_to(&mut client.connect_to(0).await?, "orders", 0, -1, encode_batch([old])).await?;

    client.reassign("orders", 0, &[1]).await?;
    eventually("the move ends", async || {
        let partition = client.partition("orders", 0).await?;
        ensure!(partition.replicas == [1] && partition.leader == Some(1), "it is {partition:?}");
        Ok(())
    })
    .await?;
    client.wait_until_agreed("orders").await?;
    // Were it to share the old record's segment, it would keep that record too.
    client.produce("orders", 0, &["new"]).await?;
    client.set_topic_configs("orders", &[("retention.ms", &(2 * HOUR_MS).to_string())]).await?;
    eventually("only the old record is deleted", async || {
        let start_offset = client.start_offset("orders", 0).await?;
        ensure!(start_offset == 1, "the log starts at {start_offset}");
        Ok(())
    })
    .await
}
