//! Groups and their offsets while coordinators die, restart and move.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{check, text};
use evenkeel_e2e::{Client, Cluster, ClusterBuilder, eventually, kafka_error, kafka_tool};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DeleteGroupsRequest, GroupId, ListGroupsRequest};

use crate::member::{Member, coordinator, fetch_all};

const OFFSETS: &str = "__consumer_offsets";
const GROUP: &str = "shop";
const TOPIC: &str = "orders";

async fn start(builder: ClusterBuilder) -> Result<(Cluster, Client)> {
    let builder = builder.set("group.initial.rebalance.delay.ms", 0);
    let cluster = builder.set("offsets.topic.num.partitions", 1).start().await?;
    let client = cluster.client();
    client.create_topic(TOPIC, 1, cluster.ids().len().min(3) as _, &[]).await?;
    Ok((cluster, client))
}

/// The first answer that is no error. An error must be one that clients retry.
async fn first_answer(client: &Client) -> Result<i64> {
    use ResponseError::*;
    eventually("the coordinator answers", async || {
        let offsets = client.committed_offsets(GROUP, TOPIC).await;
        let passing = [CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator];
        assert!(kafka_error(&offsets).is_none_or(|it| passing.contains(&it)), "{offsets:?}");
        Ok(offsets?[0])
    })
    .await
}

/// Commits rising offsets until one fails, and gives the last that was answered.
async fn commit_until_it_fails(member: &mut Member, mut offset: i64) -> i64 {
    while member.commit(TOPIC, offset + 1).await.is_ok_and(|code| code == 0) {
        offset += 1;
    }
    offset
}

#[tokio::test]
async fn an_answered_commit_and_its_group_survive_kills_and_a_full_restart() -> Result<()> {
    let (mut cluster, client) = start(Cluster::evenkeel(3)).await?;
    let mut member = Member::alone(&client, GROUP).await?;
    let mut offset = 0;
    for everyone in [false, false, true] {
        client.wait_until_in_sync(OFFSETS).await?;
        let victim = client.coordinator(GROUP).await?;
        member.connection = coordinator(&client, GROUP).await?;
        let kill = async {
            eventually("commits flow", async || {
                ensure!(first_answer(&client).await? > offset + 20);
                Ok(())
            })
            .await?;
            if everyone { cluster.kill_all() } else { cluster.kill(victim) }
        };
        let (answered, killed) = tokio::join!(commit_until_it_fails(&mut member, offset), kill);
        killed?;
        if everyone {
            cluster.start_all().await?;
        }
        offset = first_answer(&client).await?;
        assert!((answered..=answered + 1).contains(&offset), "{offset} after {answered}");
        member.connection = coordinator(&client, GROUP).await?;
        assert_eq!(member.heartbeat().await?, 0, "it is still a member of its generation");
        if !everyone {
            cluster.start(victim).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_commit_that_only_the_coordinator_holds_is_neither_answered_nor_read() -> Result<()> {
    let builder = Cluster::evenkeel(3).set("offsets.commit.timeout.ms", 1000);
    let (mut cluster, client) = start(builder).await?;
    let mut member = Member::alone(&client, GROUP).await?;
    client.wait_until_in_sync(OFFSETS).await?;
    let leader = client.coordinator(GROUP).await?;
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    followers.iter().try_for_each(|&id| cluster.pause(id))?;

    assert_eq!(member.commit(TOPIC, 5).await?, 15);
    assert_eq!(member.connection.send_at(7, &fetch_all(GROUP)).await?.error_code, 15);
    assert_eq!(member.heartbeat().await?, 0, "heartbeats don't wait for the log");

    followers.iter().try_for_each(|&id| cluster.resume(id))?;
    eventually("commits work again", async || {
        member.connection = coordinator(&client, GROUP).await?;
        check(member.commit(TOPIC, 6).await?, None)
    })
    .await?;
    assert_eq!(first_answer(&client).await?, 6);
    Ok(())
}

#[tokio::test]
async fn a_waiting_join_is_sent_to_the_new_coordinator() -> Result<()> {
    let (_cluster, client) = start(Cluster::evenkeel(3)).await?;
    let mut first = Member::alone(&client, GROUP).await?;
    let mut second = Member::new(&client, GROUP).await?;
    let old = client.coordinator(GROUP).await?;
    let hand_over = async {
        first.hear_of_rebalance().await?;
        client.reassign(OFFSETS, 0, &[(old + 1) % 3, (old + 2) % 3]).await
    };
    let (joined, ()) = tokio::try_join!(second.join(), hand_over)?;
    assert_eq!(joined.error_code, 16);
    Ok(())
}

#[tokio::test]
async fn a_compacted_log_loads_the_last_offset_and_no_deleted_group() -> Result<()> {
    let builder = Cluster::evenkeel(1).set("offsets.topic.segment.bytes", 1024);
    let (mut cluster, client) = start(builder.set("log.cleaner.backoff.ms", 50)).await?;
    let mut deleted = Member::new(&client, "deleted").await?;
    assert_eq!(deleted.commit(TOPIC, 1).await?, 0);
    let delete = DeleteGroupsRequest::default().with_groups_names(vec![GroupId(text("deleted"))]);
    assert_eq!(deleted.connection.send(&delete).await?.results[0].error_code, 0);
    let mut member = Member::alone(&client, GROUP).await?;
    for offset in 1..=200 {
        assert_eq!(member.commit(TOPIC, offset).await?, 0);
    }
    eventually("the log is compacted", async || {
        let records = client.read_all(OFFSETS, 0).await?.len();
        ensure!(records < 50, "it has {records} records");
        Ok(())
    })
    .await?;

    cluster.restart(0).await?;
    assert_eq!(first_answer(&client).await?, 200);
    let listed = coordinator(&client, GROUP).await?.send(&ListGroupsRequest::default()).await?;
    let listed: Vec<_> =
        listed.groups.iter().map(|it| (&**it.group_id, &*it.group_state)).collect();
    assert_eq!(listed, [(GROUP, "Stable")]);
    Ok(())
}

#[tokio::test]
async fn kafkas_decoder_reads_the_records_of_groups_and_offsets() -> Result<()> {
    let (cluster, client) = start(Cluster::evenkeel(1)).await?;
    let mut member = Member::alone(&client, GROUP).await?;
    assert_eq!(member.commit(TOPIC, 1234).await?, 0);

    let segment = cluster.broker(0).first_segment(OFFSETS).display().to_string();
    let dump = kafka_tool("DumpLogSegments", &["--offsets-decoder", "--files", &segment]).await?;
    let member_id = format!(r#""memberId":"{}""#, member.id());
    for wanted in [r#""protocol":"first""#, &member_id, r#""topic":"orders""#, r#""offset":1234"#] {
        assert!(dump.contains(wanted), "{wanted} is not in {dump}");
    }
    Ok(())
}
