//! The controller and partitions' leaders die, stop and fall silent. How fast the cluster recovers
//! is for `evenkeel-bench failover` to say.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::decode_batches;
use evenkeel_e2e::{BrokerId, Client, Cluster, eventually, values};
use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};

use crate::storage::files;

/// Three brokers and a topic `orders` that holds "one". Also returns their ids, from the
/// controller on; the one at `leader` in that order leads the partition.
async fn trio(leader: usize) -> Result<(Cluster, Client, [BrokerId; 3])> {
    trio_of(Cluster::evenkeel(3).start().await?, leader).await
}

async fn trio_of(cluster: Cluster, leader: usize) -> Result<(Cluster, Client, [BrokerId; 3])> {
    let client = cluster.client();
    let controller = client.quorum().await?.leader;
    let ids = [0, 1, 2].map(|step| (controller + step) % 3);
    let mut replicas = ids;
    replicas.rotate_left(leader);
    client.create_topic_on("orders", &[&replicas], &[]).await?;
    client.produce("orders", 0, &["one"]).await?;
    Ok((cluster, client, ids))
}

async fn write_goes_on_without(client: &Client, lost: BrokerId) -> Result<()> {
    let moved = |leader: Option<BrokerId>| leader.is_some_and(|id| id != lost);
    client.wait_for("orders", 0, "another broker leads", |it| moved(it.leader)).await?;
    eventually("a write is acknowledged", async || client.produce("orders", 0, &["two"]).await)
        .await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two"]);
    Ok(())
}

fn logs(cluster: &Cluster) -> String {
    cluster.ids().into_iter().map(|id| cluster.broker(id).log()).collect()
}

#[tokio::test]
async fn a_killed_broker_is_fenced_without_waiting_for_its_session_even_the_controller()
-> Result<()> {
    for victim in [1, 0] {
        let patient = Cluster::evenkeel(3).set("broker.session.timeout.ms", 3_600_000);
        let (mut cluster, client, ids) = trio_of(patient.start().await?, victim).await?;
        cluster.kill(ids[victim])?;
        write_goes_on_without(&client, ids[victim]).await?;
        cluster.start(ids[victim]).await?;
        client.wait_until_in_sync("orders").await?;
    }
    Ok(())
}

#[tokio::test]
async fn librdkafka_alone_is_told_of_a_killed_broker_for_a_while_longer() -> Result<()> {
    let (mut cluster, _, [controller, victim, _]) = trio(1).await?;
    let client = Client::new(&cluster.broker(controller).address());
    let mut connection = client.connect().await?;
    let hello = ApiVersionsRequest::default()
        .with_client_software_name("confluent-kafka-go".into())
        .with_client_software_version("2.10.0".into());
    connection.send_at(3, &hello).await?;
    cluster.kill(victim)?;
    let mut ask = async || {
        let answer = connection.send(&MetadataRequest::default().with_topics(None)).await?;
        let is_listed = answer.brokers.iter().any(|broker| broker.node_id == victim);
        anyhow::Ok((is_listed, answer.topics[0].partitions[0].leader_id == victim))
    };
    let is_listed = eventually("it no longer leads", async || {
        let (is_listed, leads) = ask().await?;
        ensure!(!leads);
        Ok(is_listed)
    });
    assert!(is_listed.await? && !client.brokers().await?.contains_key(&victim));
    eventually("it is no longer listed", async || {
        ensure!(!ask().await?.0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn sigterm_hands_over_the_partitions_and_then_the_controllers_seat() -> Result<()> {
    let (mut cluster, client, [controller, ..]) = trio(0).await?;
    cluster.stop(controller).await?;
    write_goes_on_without(&client, controller).await?;
    assert_ne!(client.quorum().await?.leader, controller);
    assert!(
        cluster
            .broker(controller)
            .log()
            .contains("transferring the leadership of the metadata quorum")
    );

    cluster.start(controller).await?;
    client.wait_until_in_sync("orders").await?;
    let logs = logs(&cluster);
    assert!(
        !logs.contains("fenced broker") && !logs.contains("did not shut down cleanly"),
        "{logs}"
    );
    Ok(())
}

#[tokio::test]
async fn sigterm_ends_a_broker_cleanly_when_no_controller_is_left() -> Result<()> {
    let (mut cluster, _, ids) = trio(0).await?;
    cluster.kill(ids[1])?;
    cluster.kill(ids[2])?;
    cluster.stop(ids[0]).await
}

#[tokio::test]
async fn a_paused_controller_is_replaced_and_fenced_and_comes_back_fencing_nobody() -> Result<()> {
    let (mut cluster, client, [controller, others @ ..]) = trio(0).await?;
    cluster.pause(controller)?;
    write_goes_on_without(&client, controller).await?;
    cluster.resume(controller)?;
    client.wait_until_in_sync("orders").await?;

    let logs = logs(&cluster);
    assert!(logs.contains(&format!("fenced broker {controller}: it has gone silent")));
    assert!(others.iter().all(|id| !logs.contains(&format!("fenced broker {id}"))), "{logs}");
    Ok(())
}

#[tokio::test]
async fn a_voter_that_returns_from_a_pause_or_a_crash_does_not_depose_the_controller() -> Result<()>
{
    let (mut cluster, client, [_, _, voter]) = trio(0).await?;
    let before = client.quorum().await?;
    cluster.pause(voter)?;
    client.wait_for("orders", 0, "it leaves the ISR", |it| it.isr.len() == 2).await?;
    cluster.resume(voter)?;
    client.wait_until_in_sync("orders").await?;
    cluster.kill(voter)?;
    client.wait_for("orders", 0, "it leaves the ISR", |it| it.isr.len() == 2).await?;
    cluster.start(voter).await?;
    client.wait_until_in_sync("orders").await?;
    assert_eq!(client.quorum().await?, before);
    Ok(())
}

#[tokio::test]
async fn a_controller_that_hears_nobody_fences_nobody() -> Result<()> {
    let (mut cluster, client, [controller, others @ ..]) = trio(1).await?;
    others.iter().try_for_each(|id| cluster.pause(*id))?;
    // It takes longer than a session to give up on this.
    let alone = Client::new(&cluster.broker(controller).address());
    ensure!(alone.quorum().await.is_err(), "one voter of three is no quorum");
    others.iter().try_for_each(|id| cluster.resume(*id))?;

    client.create_topic("stock", 1, 3, &[]).await?;
    assert_eq!(client.partition("orders", 0).await?.leader_epoch, 0);
    assert!(!logs(&cluster).contains("fenced broker"));
    Ok(())
}

#[tokio::test]
async fn a_partition_says_whom_it_waits_for_and_an_unclean_election_is_logged_and_counted()
-> Result<()> {
    let mut cluster = Cluster::evenkeel(5).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[3, 4]], &[]).await?;
    client.produce("orders", 0, &["kept"]).await?;
    cluster.stop(4).await?;
    client.wait_for("orders", 0, "one replica is in sync", |it| it.isr == [3]).await?;
    client.produce("orders", 0, &["lost"]).await?;
    cluster.stop(3).await?;
    cluster.start(4).await?;
    eventually("the controller names the broker", async || {
        ensure!(logs(&cluster).contains("orders-0 waits for broker 3"));
        Ok(())
    })
    .await?;

    client.set_topic_configs("orders", &[("unclean.leader.election.enable", "true")]).await?;
    client.wait_for("orders", 0, "the live replica leads", |it| it.leader == Some(4)).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["kept"]);
    eventually("the election is logged and counted", async || {
        ensure!(logs(&cluster).contains("broker 4 leads orders-0, and any records from offset 1 "));
        let mut metrics = String::new();
        for id in cluster.running() {
            metrics.push_str(&cluster.broker(id).http_get("/metrics").await?.1);
        }
        ensure!(metrics.contains("evenkeel_unclean_elections_total 1"));
        ensure!(metrics.contains("evenkeel_lost_records_total 1"));
        Ok(())
    })
    .await?;

    let is_listed = async || {
        let listed = client.lost_records().await?;
        ensure!(listed.as_deref() == Some("orders-0:1"), "lost.records is {listed:?}");
        Ok(())
    };
    eventually("the controller lists the loss", is_listed).await?;

    // Accepted as a possibility, it is listed again once the old leader finds it to be a fact.
    client.set_broker_configs(None, &[("lost.records", "")]).await?;
    cluster.start(3).await?;
    client.wait_until_in_sync("orders").await?;
    eventually("the replica's loss is listed", is_listed).await?;
    let loss = "lost 1 committed record(s) of orders-0, at offsets 1 to 1";
    assert!(cluster.broker(3).log().contains(loss));
    assert_eq!(cluster.metric(3, "evenkeel_lost_records_total").await?, 1.0);

    let [kept] = &files(&cluster, 3, "orders", ".lost")?[..] else { panic!("it is not kept") };
    let batches = decode_batches(std::fs::read(kept)?.into())?;
    assert_eq!(values(&batches[1].records), ["lost"]);
    Ok(())
}

#[tokio::test]
async fn writes_go_on_while_no_controller_can_be_elected() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).start().await?;
    let learner = cluster.add_broker().await?;
    let client = Client::new(&cluster.broker(learner).address());
    client.create_topic_on("orders", &[&[learner]], &[]).await?;
    cluster.kill(0)?;
    ensure!(client.quorum().await.is_err(), "the sole voter is dead");
    client.produce("orders", 0, &["one"]).await?;
    cluster.start(0).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one"]);
    Ok(())
}
