//! Who votes on the metadata as brokers come and go, and the way back from a lost majority.

use std::process::Command;

use anyhow::{Context, Result};
use evenkeel_e2e::{BrokerId, Cluster, binary, eventually, run, values};

const CORDON: &[(&str, &str)] = &[("cordoned.log.dirs", "*")];

#[tokio::test]
async fn voters_grow_from_one_to_three_to_five_as_brokers_join() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).start().await?;
    for (brokers, voters) in [(2, 1), (3, 3), (4, 3), (5, 5)] {
        cluster.add_broker().await?;
        let what = format!("{voters} of {brokers} brokers vote");
        let seats = (voters, brokers - voters);
        let client = cluster.client();
        client.wait_for_quorum(&what, |it| (it.voters.len(), it.observers.len()) == seats).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_broker_in_a_new_rack_takes_the_seat_of_one_that_shares_its_rack() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).racks(&["a", "a", "b", "c"]).start().await?;
    cluster.add_broker().await?;
    let spread = |voters: &[BrokerId]| matches!(voters, [0 | 1, 2, 3]);
    cluster.client().wait_for_quorum("each rack has a voter", |it| spread(&it.voters)).await?;
    Ok(())
}

#[tokio::test]
async fn a_voter_that_stays_dead_is_replaced_so_that_a_second_may_die() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    cluster.add_broker().await?;
    let client = cluster.client();
    cluster.kill(0)?;
    client.wait_for_quorum("the learner has its seat", |it| it.voters == [1, 2, 3]).await?;
    cluster.kill(1)?;
    client.wait_for_quorum("the rest have a controller", |it| it.leader >= 2).await?;
    client.create_topic_on("orders", &[&[2, 3]], &[]).await
}

#[tokio::test]
async fn cordoning_and_unregistering_shrink_a_cluster_from_three_to_one() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    let controller = client.quorum().await?.leader;
    let (leaving, staying) = ([controller, (controller + 1) % 3], (controller + 2) % 3);
    client.create_topic_on("orders", &[&[staying]], &[]).await?;
    client.produce("orders", 0, &["one"]).await?;

    for id in leaving {
        eventually("it is cordoned", async || client.set_broker_configs(Some(id), CORDON).await)
            .await?;
        let retired = format!("broker {id} neither votes nor controls");
        client.wait_for_quorum(&retired, |it| !it.voters.contains(&id) && it.leader != id).await?;
        cluster.stop(id).await?;
        client.unregister(id).await?;
    }
    let alone = client.wait_for_quorum("they are forgotten", |it| it.observers.is_empty()).await?;
    assert_eq!(alone.voters, [staying]);

    cluster.kill(staying)?;
    cluster.start(staying).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one"]);
    client.create_topic("stock", 1, 1, &[]).await
}

#[tokio::test]
async fn a_sole_voter_that_is_unregistered_while_it_runs_passes_on_its_seat_and_exits() -> Result<()>
{
    let mut cluster = Cluster::evenkeel(1).start().await?;
    let heir = cluster.add_broker().await?;
    let client = cluster.client();
    client.unregister(0).await?;
    assert_eq!(cluster.wait_for_exit(0).await?.code(), Some(1));
    assert!(cluster.broker(0).log().contains("broker 0 was removed from the cluster"));
    client
        .wait_for_quorum("it is alone", |it| it.voters == [heir] && it.observers.is_empty())
        .await?;
    client.create_topic("orders", 1, 1, &[]).await
}

pub async fn recover_quorum(cluster: &Cluster, id: BrokerId, flags: &[&str]) -> Result<String> {
    let mut command = Command::new(binary("evenkeel-broker")?);
    command.arg("recover-quorum").arg("--data-dir").arg(&cluster.broker(id).data_dir).args(flags);
    run(command).await
}

/// The term and index that `recover-quorum` reports.
async fn newness(cluster: &Cluster, id: BrokerId) -> Result<[u64; 2]> {
    let report = recover_quorum(cluster, id, &[]).await?;
    let field = |name| report.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    field("term:").zip(field("index:")).map(Into::into).with_context(|| report.clone())
}

#[tokio::test]
async fn a_cluster_that_lost_its_majority_for_good_is_recovered_from_its_newest_survivor()
-> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let learner = cluster.add_broker().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    client.produce("orders", 0, &["one", "two"]).await?;
    cluster.kill(learner)?;
    client.create_topic_on("unknown-to-the-learner", &[&[2]], &[]).await?;
    assert!(recover_quorum(&cluster, 2, &["--confirm"]).await.is_err(), "its broker still runs");

    cluster.kill_all()?;
    cluster.wipe(0)?;
    cluster.wipe(1)?;
    assert!(newness(&cluster, 2).await? > newness(&cluster, learner).await?);
    recover_quorum(&cluster, 2, &["--confirm"]).await?;
    cluster.start_all().await?;

    client.wait_until_in_sync("orders").await?;
    client.wait_until_in_sync("unknown-to-the-learner").await?;
    client.produce("orders", 0, &["three"]).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two", "three"]);
    let whole = |voters: usize, observers: usize| (voters, observers) == (3, 1);
    client
        .wait_for_quorum("three vote again", |it| whole(it.voters.len(), it.observers.len()))
        .await?;
    Ok(())
}
