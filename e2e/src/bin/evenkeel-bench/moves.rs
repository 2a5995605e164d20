//! What the plan loop and the brokers spend on a move, as the cluster around it grows.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_admin::{Admin, PlanLoop};
use evenkeel_e2e::{Cluster, PATIENCE};
use evenkeel_planner::{Balance, Desired, PartitionKey, Plan, Record, State, Step, Upkeep};

use crate::figures::{digits, print_heading};
use crate::probe::write_to_all;
use crate::usage::{Meter, cpu_seconds, describe_machine, settle_disk};

const PARTITIONS_PER_TOPIC: u32 = 20;

#[derive(clap::Args)]
pub struct Moves {
    /// Numbers of partitions, with one replica each, in topics of 20.
    #[arg(long, value_delimiter = ',', default_value = "2000,20000")]
    partitions: Vec<u32>,

    /// How many of them get a record, and are moved by exact placements.
    #[arg(long, default_value_t = 400)]
    moves: u32,
}

impl Moves {
    pub async fn run(self) -> Result<()> {
        println!("{}", describe_machine()?);
        print_heading(&["Partitions", "Work", "Moves", "Time", "Plan loop's CPU", "Brokers' CPU"]);
        for &partitions in &self.partitions {
            let builder = Cluster::evenkeel(3).set("log.scrub.bytes.per.second", 0);
            let mut cluster = builder.start().await?;
            let client = cluster.client();
            let mut placements = Vec::new();
            for first in (0..partitions).step_by(PARTITIONS_PER_TOPIC as usize) {
                let topic = format!("from-{first:06}");
                client.create_topic(&topic, PARTITIONS_PER_TOPIC as i32, 1, &[]).await?;
                if first < self.moves {
                    write_to_all(&client, &topic, PARTITIONS_PER_TOPIC as usize, None).await?;
                    for (index, partition) in (0..).zip(client.partitions(&topic).await?) {
                        let next = (partition.replicas[0] + 1) % 3;
                        placements.push((PartitionKey::new(&topic, index), vec![next]));
                    }
                }
            }
            let exact = Plan { placements, ..Plan::default() };
            measure(&cluster, &format!("{partitions} | Exact placements"), exact).await?;

            cluster.add_broker().await?;
            let balance = Some(Balance {
                exclude_log_dirs: [].into(),
                topics: vec!["*".into()],
                exclude_brokers: [].into(),
                tolerance_percent: Some(10),
                upkeep: Upkeep::None,
                yields: false,
            });
            let rebalance = Plan { balance, ..Plan::default() };
            measure(&cluster, &format!("{partitions} | Onto a fourth broker"), rebalance).await?;
        }
        Ok(())
    }
}

/// Carries the plan out with the default limits, and prints a row.
async fn measure(cluster: &Cluster, row: &str, plan: Plan) -> Result<()> {
    let admin = Admin::new(vec![cluster.broker(0).address()], Arc::new(cluster.client_config()));
    let (mut plan_loop, mut record) = (PlanLoop::default(), Record::default());
    // An operator has been watching before the plan comes.
    plan_loop.pass(&admin, &Desired::default(), &mut record).await?;
    settle_disk().await?;

    let plans = vec![plan];
    let desired = Desired { plans, throttle: Some(1 << 30), paces: true, ..Desired::default() };
    let (meter, own_before) = (Meter::start(cluster)?, cpu_seconds(&[std::process::id()])?);
    let mut moves = 0;
    loop {
        let (_, decision) = plan_loop.pass(&admin, &desired, &mut record).await?;
        moves += decision.steps.iter().filter(|it| matches!(it, Step::Reassign { .. })).count();
        let report = &decision.plans[0];
        if report.state == State::Ready {
            break;
        }
        ensure!(meter.elapsed() < 3 * PATIENCE, "after {moves} moves: {}", report.message);
        tokio::time::sleep(decision.again_in.unwrap_or(Duration::from_secs(1))).await;
    }
    let (usage, own) = (meter.read()?, cpu_seconds(&[std::process::id()])? - own_before);
    let [own, theirs] = [own, usage.cpu_seconds].map(|it| digits(1000.0 * it / moves as f64));
    println!("| {row} | {moves} | {} s | {own} ms | {theirs} ms |", digits(usage.seconds));
    Ok(())
}
