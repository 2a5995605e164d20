//! Reading every stored record again, slowly, to find damage while other replicas can still repair it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::SliceRandom;
use tokio::time::sleep;

use super::{log_failure, with_log};
use crate::replicas::{Partition, Replicas};

/// A broker that has just started has better uses for its disk.
const FIRST_ROUND_AFTER: Duration = Duration::from_secs(60);
/// A smaller step is paid for as a whole one, since opening a file and waking a thread cost too.
const STEP_BYTES: u64 = 1 << 20;
/// How often a scrub that is turned off looks whether it still is.
const OFF_NAP: Duration = Duration::from_secs(1);

pub(super) async fn scrub_forever(replicas: Arc<Replicas>) {
    let interval = replicas.config().scrub_interval;
    sleep(interval.min(FIRST_ROUND_AFTER)).await;
    loop {
        let mut partitions = replicas.all();
        // So that a broker that restarts often doesn't check the same few each time.
        partitions.shuffle(&mut rand::rng());
        for partition in partitions {
            log_failure(&partition, "check a log", scrub(&replicas, &partition).await);
        }
        sleep(interval).await;
    }
}

async fn scrub(replicas: &Replicas, partition: &Arc<Partition>) -> io::Result<()> {
    // A log may grow faster than it is checked, so what comes later waits for the next round.
    let (mut offset, end_offset) =
        with_log(partition, |log| (log.start_offset(), log.end_offset()))?;
    while offset < end_offset {
        let Some(mut job) = with_log(partition, |log| log.scrub_job(offset))? else { break };
        loop {
            let rate = replicas.config().scrub_bytes_per_second;
            if rate == 0 {
                sleep(OFF_NAP).await;
                continue;
            }
            let step_bytes = STEP_BYTES.min(rate);
            let checked;
            (checked, job) =
                partition.volume().sync_elsewhere(move || Ok((job.run(step_bytes)?, job))).await?;
            if checked == 0 {
                break;
            }
            sleep(Duration::from_secs_f64(checked.max(step_bytes) as f64 / rate as f64)).await;
        }
        offset = with_log(partition, |log| log.finish_scrub(job))?;
    }
    Ok(())
}
