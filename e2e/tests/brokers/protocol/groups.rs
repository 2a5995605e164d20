//! Classic groups and their offsets. Each check's group is named after its topic.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::text;
use evenkeel_e2e::eventually;

use super::requests::Scene;
use crate::member::{Member, fetch_all, protocols};

async fn member(scene: &Scene) -> Result<Member> {
    Member::new(&scene.client, &scene.topic).await
}

pub async fn a_new_member_is_given_its_id_first_from_version_4(scene: &mut Scene) -> Result<()> {
    for version in 0..=9 {
        let mut member = Member::new(&scene.client, &format!("first-id-{version}")).await?;
        if version >= 4 {
            assert_eq!(member.join_at(version).await?.error_code, 79);
            assert!(!member.id().is_empty());
        }
        let joined = member.join_at(version).await?;
        assert_eq!((joined.error_code, joined.generation_id), (0, 1), "at version {version}");
        assert_eq!(joined.leader, member.id());
    }
    Ok(())
}

pub async fn an_id_that_is_never_used_expires(scene: &mut Scene) -> Result<()> {
    let mut first = Member::alone(&scene.client, &scene.topic).await?;
    let mut absent = member(scene).await?;
    absent.join.session_timeout_ms = 500;
    assert_eq!(absent.join_at(5).await?.error_code, 79);
    // The barrier waits for the promised id, until that expires.
    assert_eq!(first.join().await?.members.len(), 1);
    assert_eq!(absent.join_at(5).await?.error_code, 25);
    Ok(())
}

pub async fn joins_and_syncs_wait_for_the_whole_group(scene: &mut Scene) -> Result<()> {
    let mut leader = Member::alone(&scene.client, &scene.topic).await?;
    let mut second = member(scene).await?;
    let (leaders, seconds) = leader.admit(&mut second).await?;
    assert_eq!((leaders.generation_id, seconds.generation_id), (2, 2));
    assert_eq!((&leaders.leader, &seconds.leader), (&leader.id(), &leader.id()));
    assert_eq!((leaders.members.len(), seconds.members.len()), (2, 0));
    assert!(leaders.members.iter().all(|it| it.metadata == "about first"));

    let parts = [(leader.id(), "left"), (second.id(), "right")];
    let (seconds, leaders) = tokio::try_join!(second.sync(&[]), leader.sync(&parts))?;
    assert_eq!((leaders, seconds), ("left".into(), "right".into()));
    assert_eq!((leader.heartbeat().await?, second.heartbeat().await?), (0, 0));
    Ok(())
}

pub async fn a_waiting_member_outlives_its_session_and_a_late_one_is_dropped(
    scene: &mut Scene,
) -> Result<()> {
    let (mut late, mut waiting) = (member(scene).await?, member(scene).await?);
    late.join.rebalance_timeout_ms = 3000;
    (waiting.join.session_timeout_ms, waiting.join.rebalance_timeout_ms) = (1000, 3000);
    late.join().await?;
    late.sync(&[]).await?;
    let joined = waiting.join().await?;
    assert_eq!((joined.error_code, joined.members.len(), joined.leader), (0, 1, waiting.id()));
    assert_eq!(late.heartbeat().await?, 25);
    Ok(())
}

pub async fn the_protocol_is_chosen_by_vote_among_those_that_all_offer(
    scene: &mut Scene,
) -> Result<()> {
    let [mut a, mut b, mut c] = [member(scene).await?, member(scene).await?, member(scene).await?];
    a.join.protocols = protocols(&["only mine", "few", "most"]);
    b.join.protocols = protocols(&["most", "few"]);
    assert_eq!(a.join().await?.protocol_name, Some(text("only mine")));
    a.admit(&mut b).await?;
    assert_eq!(c.join().await?.error_code, 23);

    c.join.protocols = protocols(&["only mine", "most", "few"]);
    let second = async {
        b.hear_of_rebalance().await?;
        b.join().await
    };
    let ((joined, _), _) = tokio::try_join!(a.admit(&mut c), second)?;
    assert_eq!(joined.protocol_name, Some(text("most")));
    assert_eq!(joined.members.iter().filter(|it| it.metadata == "about most").count(), 3);
    Ok(())
}

pub async fn a_member_that_never_syncs_is_dropped(scene: &mut Scene) -> Result<()> {
    let mut idler = member(scene).await?;
    idler.join.rebalance_timeout_ms = 500;
    assert_eq!(idler.join().await?.error_code, 0);
    eventually("it is dropped despite its heartbeats", async || {
        ensure!(idler.heartbeat().await? == 25);
        Ok(())
    })
    .await
}

pub async fn a_static_member_comes_back_without_a_rebalance(scene: &mut Scene) -> Result<()> {
    let [mut old, mut new, mut other] =
        [member(scene).await?, member(scene).await?, member(scene).await?];
    old.join.group_instance_id = Some(text("pod-0"));
    new.join.group_instance_id = Some(text("pod-0"));
    assert_eq!(old.join().await?.error_code, 0);
    assert!(old.id().starts_with("pod-0-"), "{:?}", old.id());
    old.admit(&mut other).await?;
    old.sync(&[(old.id(), "kept")]).await?;

    let joined = new.join().await?;
    assert_eq!((joined.generation_id, joined.skip_assignment), (old.generation, true));
    assert_eq!(new.sync(&[]).await?, "kept");
    assert_eq!((old.heartbeat().await?, old.commit(&scene.topic, 1).await?), (82, 82));
    assert_eq!((new.heartbeat().await?, other.heartbeat().await?), (0, 0));
    Ok(())
}

pub async fn only_current_members_commit_unless_the_group_is_empty(
    scene: &mut Scene,
) -> Result<()> {
    let topic = &scene.topic;
    let mut outsider = member(scene).await?;
    assert_eq!(outsider.commit(topic, 1).await?, 0);
    let mut first = Member::alone(&scene.client, topic).await?;
    assert_eq!(outsider.commit(topic, 2).await?, 25);

    let commit_and_rejoin = async {
        first.hear_of_rebalance().await?;
        assert_eq!(first.commit(topic, 3).await?, 0);
        first.join().await
    };
    tokio::try_join!(commit_and_rejoin, outsider.join())?;
    assert_eq!(first.commit(topic, 4).await?, 27);
    first.generation -= 1;
    assert_eq!(first.commit(topic, 5).await?, 22);
    assert_eq!(scene.client.committed_offsets(topic, topic).await?, [3, -1]);
    Ok(())
}

pub async fn an_offset_keeps_its_metadata_and_leader_epoch(scene: &mut Scene) -> Result<()> {
    let mut member = member(scene).await?;
    let mut commit = member.commit_request(&scene.topic, 42);
    commit.topics[0].partitions[0].committed_metadata = Some(text("naïve"));
    commit.topics[0].partitions[0].committed_leader_epoch = 7;
    member.connection.send_at(8, &commit).await?;

    let all = member.connection.send_at(7, &fetch_all(&scene.topic)).await?.topics;
    assert_eq!((all.len(), all[0].partitions.len()), (1, 1));
    let found = &all[0].partitions[0];
    assert_eq!((found.committed_offset, found.committed_leader_epoch), (42, 7));
    assert_eq!(found.metadata, Some(text("naïve")));
    Ok(())
}

pub async fn another_broker_says_that_it_is_not_the_coordinator(scene: &mut Scene) -> Result<()> {
    let mut member = member(scene).await?;
    let other = (scene.client.coordinator(&scene.topic).await? + 1) % 3;
    member.connection = scene.client.connect_to(other).await?;
    assert_eq!(member.connection.send_at(7, &fetch_all(&scene.topic)).await?.error_code, 16);
    assert_eq!(member.commit(&scene.topic, 1).await?, 16);
    assert_eq!(member.join().await?.error_code, 16);
    assert_eq!(member.heartbeat().await?, 16);
    Ok(())
}

pub async fn the_offsets_of_a_deleted_topic_go_with_it(scene: &mut Scene) -> Result<()> {
    let mut member = member(scene).await?;
    assert_eq!(member.commit(&scene.topic, 9).await?, 0);
    scene.client.delete_topic(&scene.topic).await?;
    eventually("the group has no offsets", async || {
        let answer = member.connection.send_at(7, &fetch_all(&scene.topic)).await?;
        ensure!(answer.error_code == 0 && answer.topics.is_empty(), "{answer:?}");
        Ok(())
    })
    .await
}
