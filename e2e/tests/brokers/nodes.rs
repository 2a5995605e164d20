//! Brokers that share a machine.

use anyhow::{Result, ensure};
use evenkeel_e2e::{Cluster, eventually};

#[tokio::test]
async fn voters_and_new_replicas_avoid_a_shared_node_however_and_whenever_it_is_named() -> Result<()>
{
    let mut cluster = Cluster::evenkeel(4).prepare().await?;
    for id in [0, 1] {
        cluster.broker_mut(id).settings.insert("broker.node".into(), "left".into());
    }
    cluster.start_all().await?;
    let client = cluster.client();
    assert_eq!(client.format_level().await?, Some(2));
    let are_kept_apart = async |pair: [i32; 2], topic| {
        let has_one = |ids: &[i32]| pair.iter().filter(|id| ids.contains(id)).count() == 1;
        eventually("one of the pair votes", async || {
            let voters = client.quorum().await?.voters;
            ensure!(voters.len() == 3 && has_one(&voters), "the voters are {voters:?}");
            Ok(())
        })
        .await?;
        client.create_topic(topic, 8, 3, &[]).await?;
        let partitions = client.partitions(topic).await?;
        ensure!(partitions.iter().all(|it| has_one(&it.replicas)), "{partitions:?}");
        Ok(())
    };
    are_kept_apart([0, 1], "first").await?;

    for id in [1, 2, 3] {
        let node = if id == 1 { "middle" } else { "right" };
        client.set_broker_configs(Some(id), &[("broker.node", node)]).await?;
    }
    are_kept_apart([2, 3], "second").await
}
