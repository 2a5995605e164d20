use anyhow::Result;
use evenkeel_e2e::client::{Generation, Producer, decode_batches, text};
use evenkeel_e2e::{Flavor, eventually, kafka_error};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiVersionsRequest;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::requests::{FETCH, FOREVER_MS, Scene, batch, records};
use crate::member::{Member, fetch_all};

const COMMIT: bool = true;
const ABORT: bool = false;

/// A new producer, named after the scene's topic.
async fn producer(scene: &Scene, name: &str, generation: Generation) -> Result<Producer> {
    let name = format!("{}-{name}-{generation:?}", scene.topic);
    Producer::start(&scene.client, &name, generation).await
}

async fn read_committed(scene: &mut Scene, offset: i64) -> Result<PartitionData> {
    let request = scene.fetch_request(&[(0, offset)]).with_isolation_level(1);
    Ok(scene.send_fetch(FETCH, &request).await?.remove(0))
}

/// Each with its producer id and first offset.
fn aborted(data: &PartitionData) -> Vec<(i64, i64)> {
    let listed = data.aborted_transactions.as_ref().expect("read_committed always gets a list");
    listed.iter().map(|it| (it.producer_id.0, it.first_offset)).collect()
}

/// A letter for each record: `d` for data, and `A` or `C` for a marker.
fn kinds(data: &PartitionData) -> Result<String> {
    let all = decode_batches(records(data))?.into_iter().flat_map(|batch| batch.records);
    Ok(all
        .map(|record| match record.key.as_deref().filter(|_| record.control) {
            None => 'd',
            Some([0, 0, 0, 0]) => 'A',
            Some([0, 0, 0, 1]) => 'C',
            Some(_) => '?',
        })
        .collect())
}

pub async fn a_fenced_producer_gets_the_error_that_its_version_knows(
    scene: &mut Scene,
) -> Result<()> {
    let old = producer(scene, "p", Generation::First).await?;
    producer(scene, "p", Generation::First).await?;
    let mut coordinator = old.coordinator().await?;
    let fenced = |version, since| if version >= since { 90 } else { 47 };
    for version in 0..=5 {
        let answer = coordinator.send_at(version, &old.end_request(COMMIT)).await?;
        assert_eq!(answer.error_code, fenced(version, 2), "EndTxn {version}");
    }
    for version in 0..=4 {
        let answer = coordinator.send_at(version, &old.enrol_group_request("g")).await?;
        assert_eq!(answer.error_code, fenced(version, 2), "AddOffsetsToTxn {version}");
    }
    for version in 0..=3 {
        let answer = coordinator.send_at(version, &old.enrol_request(&scene.topic, &[0])).await?;
        let code =
            answer.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code;
        assert_eq!(code, fenced(version, 2), "AddPartitionsToTxn {version}");
    }
    for version in 3..=5 {
        let answer = coordinator.send_at(version, &old.init_request()).await?;
        assert_eq!(answer.error_code, fenced(version, 4), "InitProducerId {version}");
    }
    Ok(())
}

pub async fn a_new_producer_aborts_the_transaction_of_the_old_one(scene: &mut Scene) -> Result<()> {
    for (generation, offset) in Generation::ALL.into_iter().zip([0, 2]) {
        let mut old = producer(scene, "p", generation).await?;
        old.write(&scene.topic, 0).await?;
        let anew = old.init_request().with_producer_id((-1).into()).with_producer_epoch(-1);
        assert_eq!(old.coordinator().await?.send_at(5, &anew).await?.error_code, 51);
        let new = producer(scene, "p", generation).await?;
        assert!(new.id == old.id && new.epoch > old.epoch, "{new:?} follows {old:?}");
        assert_eq!(old.produce(&scene.topic, 0).await?, 47, "{generation:?}");
        assert_eq!(old.produce(&scene.topic, 1).await?, 47, "where no marker went");
        assert_eq!(old.end(COMMIT).await?, 90, "{generation:?}");
        let data = read_committed(scene, offset).await?;
        assert_eq!((kinds(&data)?.as_str(), aborted(&data)), ("dA", vec![(old.id, offset)]));
    }
    Ok(())
}

pub async fn the_end_of_a_transaction_can_be_repeated_but_not_reversed(
    scene: &mut Scene,
) -> Result<()> {
    for generation in Generation::ALL {
        let mut producer = producer(scene, "p", generation).await?;
        for outcome in [COMMIT, ABORT] {
            producer.write(&scene.topic, 0).await?;
            let mut unanswered = producer.clone();
            assert_eq!(producer.end(outcome).await?, 0);
            assert_eq!(unanswered.end(!outcome).await?, 48, "{generation:?}, {outcome}");
            assert_eq!((unanswered.end(outcome).await?, unanswered.epoch), (0, producer.epoch));
        }
    }
    assert_eq!(kinds(&read_committed(scene, 0).await?)?, "dCdAdCdA");
    Ok(())
}

pub async fn a_transaction_that_outlasts_its_timeout_is_aborted(scene: &mut Scene) -> Result<()> {
    for timeout_ms in [0, 900_001] {
        let refused =
            Producer::with_timeout(&scene.client, "t", Generation::First, timeout_ms).await;
        assert_eq!(kafka_error(&refused), Some(ResponseError::InvalidTransactionTimeout));
    }
    let mut producers = Vec::new();
    for generation in Generation::ALL {
        let name = format!("slow-{generation:?}");
        let mut producer = Producer::with_timeout(&scene.client, &name, generation, 3000).await?;
        producer.write(&scene.topic, 0).await?;
        producers.push(producer);
    }
    scene.client.wait_until_stable(&scene.topic).await?;
    assert_eq!(aborted(&read_committed(scene, 0).await?).len(), 2);
    for mut producer in producers {
        assert_eq!(producer.state().await?.transaction_state.as_str(), "CompleteAbort");
        assert_ne!(producer.end(COMMIT).await?, 0, "{producer:?}");
        assert_eq!(producer.produce(&scene.topic, 0).await?, 47, "{producer:?}");
    }
    Ok(())
}

pub async fn a_first_generation_transaction_takes_only_enrolled_writes(
    scene: &mut Scene,
) -> Result<()> {
    let mut producer = producer(scene, "p", Generation::First).await?;
    assert_eq!(producer.produce(&scene.topic, 0).await?, 120, "before the transaction");
    let answer = scene.leader.send_at(7, &producer.produce_request(&scene.topic, 0)).await?;
    assert_eq!(answer.responses[0].partition_responses[0].error_code, 48, "for an older client");
    producer.write(&scene.topic, 0).await?;
    assert_eq!(producer.produce(&scene.topic, 1).await?, 120, "beside it");
    assert_eq!(producer.end(COMMIT).await?, 0);
    assert_eq!(producer.produce(&scene.topic, 0).await?, 120, "after it");
    assert_eq!(producer.state().await?.producer_epoch, producer.epoch);
    assert_eq!(scene.client.end_offsets(&scene.topic).await?, [2, 0]);
    Ok(())
}

pub async fn a_second_generation_transaction_enrols_by_writing_and_ends_its_epoch(
    scene: &mut Scene,
) -> Result<()> {
    let features = scene.leader.send_at(2, &ApiVersionsRequest::default()).await?;
    assert!(features.finalized_features.is_empty(), "version 2 has no room for them");
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("test"))
        .with_client_software_version(text("1"));
    let features = scene.leader.send_at(4, &request).await?;
    let level = features.finalized_features.iter().find(|it| &*it.name == "transaction.version");
    assert_eq!(level.map(|it| it.max_version_level), Some(2));
    assert!(features.finalized_features_epoch >= 0, "or Java ignores them");

    let mut producer = producer(scene, "p", Generation::Second).await?;
    assert_eq!(producer.produce(&scene.topic, 0).await?, 0);
    assert_eq!(producer.state().await?.topics[0].partitions, [0]);
    let mut late = producer.clone();
    assert_eq!((producer.end(COMMIT).await?, producer.epoch), (0, late.epoch + 1));
    assert_eq!(producer.produce(&scene.topic, 0).await?, 0);
    for partition in [0, 1] {
        assert_eq!(late.produce(&scene.topic, partition).await?, 47, "it can't join the next one");
    }
    assert_eq!(scene.client.end_offsets(&scene.topic).await?, [3, 0]);
    Ok(())
}

pub async fn read_committed_stops_at_an_open_transaction_and_lists_the_aborted(
    scene: &mut Scene,
) -> Result<()> {
    let mut a = producer(scene, "a", Generation::First).await?;
    let mut b = producer(scene, "b", Generation::Second).await?;
    scene.produce(batch(&["before"])).await?;
    a.write(&scene.topic, 0).await?;
    b.write(&scene.topic, 0).await?;
    a.write(&scene.topic, 0).await?;
    assert_eq!(b.end(ABORT).await?, 0);
    scene.hand_over_to(1).await?;
    let data = read_committed(scene, 0).await?;
    assert_eq!((kinds(&data)?.as_str(), data.last_stable_offset, data.high_watermark), ("d", 1, 5));
    scene.read_committed = true;
    assert_eq!(scene.list_offset(7, -1, -1).await?.offset, 1);

    assert_eq!(a.end(ABORT).await?, 0);
    b.write(&scene.topic, 0).await?;
    assert_eq!(b.end(COMMIT).await?, 0);
    scene.hand_over_to(2).await?;
    let both = [(a.id, 1), (b.id, 2)];
    for (offset, expected) in [(0, &both[..]), (3, &both), (5, &both[..1]), (6, &[])] {
        let data = read_committed(scene, offset).await?;
        let mut listed = aborted(&data);
        if scene.flavor == Flavor::ApacheKafka {
            // It lists them in the order of their markers.
            listed.sort_by_key(|&(_, first_offset)| first_offset);
        }
        assert_eq!(listed, expected, "from {offset}");
        assert_eq!(kinds(&data)?, "ddddAAdC"[offset as usize..]);
    }
    assert_eq!(scene.fetch(0).await?.aborted_transactions, None);
    Ok(())
}

pub async fn the_end_of_a_transaction_wakes_a_long_poll(scene: &mut Scene) -> Result<()> {
    let mut producer = producer(scene, "p", Generation::Second).await?;
    producer.write(&scene.topic, 0).await?;
    let request = (scene.fetch_request(&[(0, 0)]).with_isolation_level(1))
        .with_min_bytes(1)
        .with_max_wait_ms(FOREVER_MS);
    let (data, _) = tokio::try_join!(scene.send_fetch(FETCH, &request), producer.end(COMMIT))?;
    assert_eq!(kinds(&data[0])?, "dC");
    Ok(())
}

pub async fn the_offsets_of_a_transaction_show_only_once_it_commits(
    scene: &mut Scene,
) -> Result<()> {
    for generation in Generation::ALL {
        let group = format!("pending-{generation:?}");
        let mut member = Member::new(&scene.client, &group).await?;
        assert_eq!(member.commit(&scene.topic, 1).await?, 0);
        let mut fetch = async |stable| {
            let request = fetch_all(&group).with_require_stable(stable);
            let found =
                member.connection.send_at(7, &request).await?.topics.remove(0).partitions.remove(0);
            anyhow::Ok((found.error_code, found.committed_offset))
        };
        let mut producer = producer(scene, "p", generation).await?;
        for (offset, outcome, after) in [(2, ABORT, 1), (3, COMMIT, 3)] {
            let request = producer.offset_request(&group, &scene.topic, offset);
            assert_eq!(producer.send_offsets(&request).await?, 0);
            assert_eq!((fetch(false).await?, fetch(true).await?), ((0, 1), (88, -1)));
            assert_eq!(producer.end(outcome).await?, 0);
            let stable = eventually("the offset is stable", async || match fetch(true).await? {
                (88, _) => anyhow::bail!("it is pending"),
                found => Ok(found),
            });
            assert_eq!(stable.await?, (0, after), "{generation:?}");
        }
    }
    Ok(())
}

pub async fn a_transaction_commits_offsets_only_for_a_current_member(
    scene: &mut Scene,
) -> Result<()> {
    let member = Member::alone(&scene.client, "zombies").await?;
    for generation in Generation::ALL {
        let mut producer = producer(scene, "p", generation).await?;
        let anonymous = producer.offset_request("zombies", &scene.topic, 5);
        let current =
            anonymous.clone().with_member_id(member.id()).with_generation_id(member.generation);
        let cases = [
            (current.clone().with_member_id(text("nobody")), 25),
            (current.clone().with_generation_id(member.generation + 1), 22),
            (current, 0),
            // As from a client that predates these fields.
            (anonymous, 0),
        ];
        for (request, code) in cases {
            assert_eq!(producer.send_offsets(&request).await?, code, "{request:?}");
        }
        assert_eq!(producer.end(COMMIT).await?, 0);
    }
    Ok(())
}
