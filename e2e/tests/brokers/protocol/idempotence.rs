use anyhow::Result;
use evenkeel_e2e::client::check;
use evenkeel_e2e::{Cluster, eventually};
use evenkeel_log::{BatchBuilder, Compression};
use kafka_protocol::messages::InitProducerIdRequest;

use super::requests::{Scene, batch, fill};

async fn new_producer(scene: &mut Scene) -> Result<i64> {
    eventually("a producer id is given", async || {
        let answer = scene
            .leader
            .send(&InitProducerIdRequest::default().with_transactional_id(None))
            .await?;
        check(answer.error_code, None)?;
        assert_eq!(answer.producer_epoch, 0);
        Ok(*answer.producer_id)
    })
    .await
}

/// Writes one record, and returns the error and the offset.
async fn send(scene: &mut Scene, producer: i64, epoch: i16, sequence: i32) -> Result<(i16, i64)> {
    let batch =
        fill(BatchBuilder::new(Compression::None).producer(producer, epoch, sequence), &["v"]);
    scene.produce(batch).await.map(|answer| (answer.error_code, answer.base_offset))
}

pub async fn a_retry_of_the_last_five_batches_appends_nothing(scene: &mut Scene) -> Result<()> {
    let producer = new_producer(scene).await?;
    for sequence in 0..6 {
        assert_eq!(send(scene, producer, 0, sequence).await?, (0, sequence.into()));
    }
    for leader in [1, 2] {
        for sequence in 1..6 {
            assert_eq!(send(scene, producer, 0, sequence).await?, (0, sequence.into()));
        }
        scene.hand_over_to(leader).await?;
    }
    assert_eq!(send(scene, producer, 0, 0).await?, (45, -1));
    assert_eq!(send(scene, producer, 0, 6).await?, (0, 6));
    Ok(())
}

pub async fn sequences_and_epochs_are_checked(scene: &mut Scene) -> Result<()> {
    let producer = new_producer(scene).await?;
    assert_eq!(send(scene, producer, 0, 0).await?, (0, 0));
    assert_eq!(send(scene, producer, 0, 2).await?, (45, -1), "a gap");
    assert_eq!(send(scene, producer, 1, 1).await?, (45, -1), "a new epoch starts at 0");
    assert_eq!(send(scene, producer, 1, 0).await?, (0, 1));
    assert_eq!(send(scene, producer, 0, 1).await?, (47, -1), "an old epoch");

    let other = new_producer(scene).await?;
    assert_ne!(other, producer);
    assert_eq!(send(scene, other, 0, i32::MAX).await?, (0, 2));
    assert_eq!(send(scene, other, 0, 0).await?, (0, 3), "sequences wrap");
    Ok(())
}

pub async fn an_unknown_producer_may_start_anywhere_once_the_log_has_records(
    scene: &mut Scene,
) -> Result<()> {
    let producer = new_producer(scene).await?;
    scene.produce(batch(&["v"])).await?;
    assert_eq!(send(scene, producer, 0, 7).await?, (0, 1));
    Ok(())
}

/// Kafka 4.4 takes that batch, and can then never take the ones before it.
#[tokio::test]
async fn the_first_batch_of_a_partition_must_start_its_producers_sequence() -> Result<()> {
    let cluster = Cluster::evenkeel(3).start().await?;
    let scene = &mut Scene::new(&cluster, "orders").await?;
    let producer = new_producer(scene).await?;
    assert_eq!(send(scene, producer, 0, 1).await?, (45, -1));
    assert_eq!(send(scene, producer, 0, 0).await?, (0, 0));
    Ok(())
}
