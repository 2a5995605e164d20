use anyhow::Result;
use evenkeel_log::{BatchBuilder, Compression};

use super::requests::{Scene, batch, now_ms};

pub async fn offsets_are_found_by_position_and_by_time(scene: &mut Scene) -> Result<()> {
    let t = now_ms() - 1000;
    for times in [[10, 20, 30], [50, 90, 40]] {
        let mut batch = BatchBuilder::new(Compression::Gzip);
        for time in times {
            batch.push(t + time, None, Some(b"v"));
        }
        scene.produce(batch.into_bytes()).await?;
    }
    // The first version that knows it, the timestamp asked for, and the offset and timestamp found.
    let cases = [
        (1, -2, (0, -1)),
        (1, -1, (6, -1)),
        (7, -3, (4, t + 90)),
        (8, -4, (0, -1)),
        (9, -5, (-1, -1)),
        (1, t + 20, (1, t + 20)),
        (1, t + 31, (3, t + 50)),
        (1, t + 91, (-1, -1)),
    ];
    for version in 1..=10 {
        for (since, timestamp, found) in cases {
            let answer = scene.list_offset(version, timestamp, -1).await?;
            let expected = if version >= since { (0, found) } else { (35, (-1, -1)) };
            assert_eq!(
                (answer.error_code, (answer.offset, answer.timestamp)),
                expected,
                "{timestamp} at version {version}"
            );
        }
    }
    Ok(())
}

pub async fn read_committed_finds_offsets_up_to_the_stable_one(scene: &mut Scene) -> Result<()> {
    scene.read_committed = true;
    assert_eq!(scene.list_offset(2, -1, -1).await?.offset, 0);
    scene.produce(batch(&["a", "b"])).await?;
    let stable = scene.fetch(0).await?.last_stable_offset;
    assert_eq!(stable, 2);
    for version in 2..=10 {
        for (timestamp, offset) in [(-2, 0), (-1, stable), (0, 0), (i64::MAX, -1)] {
            let answer = scene.list_offset(version, timestamp, -1).await?;
            let found = (answer.error_code, answer.offset);
            assert_eq!(found, (0, offset), "{timestamp} at version {version}");
        }
    }
    Ok(())
}
