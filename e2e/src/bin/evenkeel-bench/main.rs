//! Benchmarks and the soak. They report figures; unlike tests, they run alone and may take long.

mod failover;
mod soak;

use anyhow::Result;
use clap::Parser;

/// Measures Evenkeel with real processes on this machine.
#[derive(Parser)]
enum Benchmark {
    /// Times how long writes stop when a leader is killed or falls silent.
    Failover(failover::Failover),
    /// Breaks five brokers at random under stock clients, then checks that nothing was lost.
    Soak(soak::Soak),
}

#[tokio::main]
async fn main() -> Result<()> {
    match Benchmark::parse() {
        Benchmark::Failover(failover) => failover.run().await,
        Benchmark::Soak(soak) => soak.run().await,
    }
}
