//! Benchmarks and the soak. They report figures; unlike tests, they run alone and may take long.

mod compare;
mod failover;
mod figures;
mod growth;
mod load;
mod moves;
mod network;
mod operator;
mod pacing;
mod probe;
mod soak;
mod throttle;
mod tiering;
mod usage;

use anyhow::Result;
use clap::Parser;

/// Measures Evenkeel with real processes on this machine.
#[derive(Parser)]
enum Benchmark {
    /// Runs Evenkeel and Apache Kafka in turns, and prints their ratios.
    Compare(compare::Compare),
    /// Times how long writes stop when a leader is killed or falls silent.
    Failover(failover::Failover),
    /// Measures how costs grow with partitions, connections and logs.
    Growth(growth::Growth),
    /// Measures what a move costs beside few partitions and beside many.
    Moves(moves::Moves),
    /// Measures the operator, attached to a stand-in for a large cluster.
    Operator(operator::Operator),
    /// Measures `throttle: auto` beside fixed rates, on limited links or disks and under a load that steps.
    Pacing(pacing::Pacing),
    /// Breaks five brokers at random under stock clients, then checks that nothing was lost.
    Soak(soak::Soak),
    /// Measures how near throttled moves come to their rates.
    Throttle(throttle::Throttle),
    /// Measures tiered storage: moves beside Apache Kafka's, the cost to writes, and reads of history.
    Tiering(tiering::Tiering),
}

#[tokio::main]
async fn main() -> Result<()> {
    match Benchmark::parse() {
        Benchmark::Compare(compare) => compare.run().await,
        Benchmark::Failover(failover) => failover.run().await,
        Benchmark::Growth(growth) => growth.run().await,
        Benchmark::Moves(moves) => moves.run().await,
        Benchmark::Operator(operator) => operator.run().await,
        Benchmark::Pacing(pacing) => pacing.run().await,
        Benchmark::Soak(soak) => soak.run().await,
        Benchmark::Throttle(throttle) => throttle.run().await,
        Benchmark::Tiering(tiering) => tiering.run().await,
    }
}
