//! How near a throttled move comes to its rate.

use std::time::Instant;

use anyhow::Result;
use evenkeel_e2e::{ClusterBuilder, Flavor};

use crate::figures::MEBIBYTE;

const RECORD_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Throttle {
    /// Measure Apache Kafka instead.
    #[arg(long)]
    apache_kafka: bool,

    /// How long each move should take.
    #[arg(long, default_value_t = 8)]
    seconds: usize,
}

impl Throttle {
    pub async fn run(self) -> Result<()> {
        let flavor = if self.apache_kafka { Flavor::ApacheKafka } else { Flavor::Evenkeel };
        let cluster = ClusterBuilder::new(flavor, 3).start().await?;
        let client = cluster.client();
        println!("| Rate | Measured | Off by |\n|---|---|---|");
        for rate in [1usize << 20, 10 << 20, 50 << 20] {
            let (topic, rate_text) = (format!("at-{rate}"), rate.to_string());
            // As kafka-reassign-partitions and the operator set them.
            let listed = [
                ("leader.replication.throttled.replicas", "0:0,0:1"),
                ("follower.replication.throttled.replicas", "0:2"),
            ];
            client.create_topic_on(&topic, &[&[0, 1]], &listed).await?;
            let batch = vec![vec![b'x'; RECORD_BYTES]; 4];
            for _ in 0..rate * self.seconds / (RECORD_BYTES * batch.len()) {
                client.produce(&topic, 0, &batch).await?;
            }
            let rates = [
                ("leader.replication.throttled.rate", rate_text.as_str()),
                ("follower.replication.throttled.rate", rate_text.as_str()),
            ];
            for broker in cluster.ids() {
                client.set_broker_configs(Some(broker), &rates).await?;
            }

            let began = Instant::now();
            client.reassign(&topic, 0, &[0, 2]).await?;
            client.wait_for(&topic, 0, "the move ends", |p| p.replicas == [0, 2]).await?;
            let share = self.seconds as f64 / began.elapsed().as_secs_f64();
            let wanted = rate as f64 / MEBIBYTE;
            println!(
                "| {wanted} MiB/s | {:.2} MiB/s | {:+.1}% |",
                wanted * share,
                (share - 1.0) * 100.0
            );
            client.delete_topic(&topic).await?;
        }
        Ok(())
    }
}
