//! What a move costs producers, and how much of the spare capacity it uses, under each kind of throttle.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evenkeel_admin::{Admin, PlanLoop};
use evenkeel_e2e::{Cgroup, Cluster, ClusterBuilder, Flavor, tool};
use evenkeel_planner::{Desired, PartitionKey, Plan, Record};

use crate::figures::MEBIBYTE;
use crate::load::{self, Length, Load, Pace};
use crate::network::{self, Network};

/// The parts of the limit that producers take, one after another.
const STEPS: [f64; 3] = [0.2, 0.5, 0.2];
/// What is left of the limit after packets' headers, or after the file system's journal.
const GOODPUT: f64 = 0.95;
/// The Java client's default. No throttle can send a batch in pieces.
const BATCH_BYTES: u32 = 16 << 10;

#[derive(clap::Args)]
pub struct Pacing {
    /// Measure Apache Kafka instead. Its controller can't be reached over the limited links.
    #[arg(long, requires = "disks")]
    apache_kafka: bool,

    /// Limit the speed at which each disk writes, and not the links. That needs root.
    #[arg(long)]
    disks: bool,

    /// The limits, in MiB a second.
    #[arg(long, value_delimiter = ',', default_value = "8,80")]
    limits: Vec<u64>,

    /// How long each step of the load lasts.
    #[arg(long, default_value_t = 20)]
    seconds: u32,

    /// The fixed rates to compare with, in percent of the limit.
    #[arg(long, value_delimiter = ',', default_value = "30,60", num_args = 0..)]
    fixed: Vec<u64>,
}

/// What one run showed.
struct Outcome {
    p99_ms: Vec<f64>,
    /// The part of the spare capacity that the move used.
    used: f64,
    /// How many in-sync followers dropped out.
    dropped: usize,
}

impl Pacing {
    pub async fn run(self) -> Result<()> {
        let flavor = if self.apache_kafka { Flavor::ApacheKafka } else { Flavor::Evenkeel };
        tool("network").and(load::program())?;
        if self.apache_kafka {
            tool("kafka")?;
        }
        let (builder, cgroup);
        let (network, mut cluster) = if self.disks {
            cgroup = Some(Cgroup::new(if Cgroup::is_v2() { "io" } else { "blkio" })?);
            builder = ClusterBuilder::new(flavor, 3).disks(5500);
            (None, builder.prepare().await?)
        } else {
            network::isolate_this_process()?;
            (builder, cgroup) =
                (ClusterBuilder::new(flavor, 3).secret("the secret of a benchmark"), None);
            Network::build(builder).await.map(|(network, cluster)| (Some(network), cluster))?
        };
        if let Some(cgroup) = &cgroup {
            (0..3).for_each(|id| cluster.broker_mut(id).wrapper = cgroup.wrapper());
        }
        cluster.start_all().await?;
        let client = cluster.client();
        client.create_topic_on("history", &[&[0]], &[]).await?;
        // More than any run can copy.
        let fastest = self.limits.iter().max().copied().unwrap_or(1) as f64 * MEBIBYTE;
        let spare: f64 = STEPS.iter().map(|step| GOODPUT - step).sum();
        let bytes = Length::Bytes(fastest * f64::from(self.seconds) * spare);
        Load { partitions: 1, batch_bytes: Some(BATCH_BYTES), ..Load::new(Pace::FlatOut) }
            .write(&cluster, "history", bytes)
            .await?;

        println!(
            "| Limit | Throttle | p99 at 20%, 50% and 20% load | Spare capacity used | Followers dropped |"
        );
        println!("|---|---|---|--:|--:|");
        for limit in self.limits.iter().map(|mebibytes| mebibytes << 20) {
            if let Some(network) = &network {
                network.limit_links(limit).await?;
            }
            if let Some(cgroup) = &cgroup {
                (0..3).try_for_each(|id| cluster.disk(id).limit_speed(cgroup, limit))?;
            }
            let auto = Desired { throttle: Some(1 << 30), paces: true, ..moving() };
            let fixed = self.fixed.iter().map(|percent| {
                let throttle = Some(limit * percent / 100);
                (format!("{percent}% of the limit"), Desired { throttle, ..moving() })
            });
            let others = [("no move".to_owned(), Desired::default()), ("auto".to_owned(), auto)];
            for (name, desired) in others.into_iter().chain(fixed) {
                let Outcome { p99_ms, used, dropped } =
                    self.measure(&cluster, limit as f64, desired).await?;
                let p99_ms = Vec::from_iter(p99_ms.iter().map(|ms| format!("{ms:.1}"))).join(", ");
                println!(
                    "| {} MiB/s | {name} | {p99_ms} ms | {:.0}% | {dropped} |",
                    limit >> 20,
                    100.0 * used
                );
            }
        }
        Ok(())
    }

    /// Broker 2 receives all that is written, and the move too, so it is the first to reach the limit.
    async fn measure(&self, cluster: &Cluster, limit: f64, desired: Desired) -> Result<Outcome> {
        let bootstrap = cluster.bootstrap().split(',').map(String::from).collect();
        let admin = Admin::new(bootstrap, Arc::new(cluster.client_config()));
        let (mut plan_loop, mut record) = (PlanLoop::default(), Record::default());
        let (mut p99_ms, mut spare, mut copied, mut dropped) =
            (Vec::new(), 0.0, 0, BTreeSet::new());
        cluster.client().create_topic("live", 6, 3, &[]).await?;
        for step in STEPS {
            // Smaller records would make the processor the limit.
            let pace = Pace::PerSecond((step * limit / f64::from(BATCH_BYTES)) as u32);
            let load = Load { record_bytes: BATCH_BYTES, ..Load::new(pace) };
            let writing = load.start(cluster, "live").await?;
            let began = Instant::now();
            while began.elapsed().as_secs() < self.seconds.into() {
                let (observed, decision) = plan_loop.pass(&admin, &desired, &mut record).await?;
                let history = observed.snapshot.partition("history", 0).context("no history")?;
                copied = history.size_bytes - history.bytes_missing_on(2);
                let live = observed.snapshot.partitions.iter().filter(|it| it.topic == "live");
                dropped.extend(
                    live.flat_map(|it| it.out_of_sync.iter().map(|&id| (it.partition, id))),
                );
                tokio::time::sleep(decision.again_in.unwrap_or(Duration::from_millis(250))).await;
            }
            spare += (GOODPUT - step) * limit * began.elapsed().as_secs_f64();
            p99_ms.push(writing.stop().await?.p99_ms);
        }
        cluster.client().delete_topic("live").await?;
        loop {
            let (observed, _) = plan_loop.pass(&admin, &Desired::default(), &mut record).await?;
            if !record.has_work_to_undo(&observed.snapshot) {
                return Ok(Outcome { p99_ms, used: copied as f64 / spare, dropped: dropped.len() });
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

fn moving() -> Desired {
    let placements = vec![(PartitionKey::new("history", 0), vec![2])];
    Desired {
        plans: vec![Plan { id: "move".into(), placements, ..Plan::default() }],
        ..Desired::default()
    }
}
