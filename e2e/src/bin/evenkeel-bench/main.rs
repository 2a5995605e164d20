//! Benchmarks and the soak. They report figures; unlike tests, they run alone and may take long.

mod failover;
mod soak;
mod throttle;

use anyhow::Result;
use clap::Parser;

/// Measures Evenkeel with real processes on this machine.
#[derive(Parser)]
enum Benchmark {
    /// Times how long writes stop when a leader is killed or falls silent.
    Failover(failover::Failover),
    /// Breaks five brokers at random under stock clients, then checks that nothing was lost.
    Soak(soak::Soak),
    /// Measures how near throttled moves come to their rates.
    Throttle(throttle::Throttle),
}

#[tokio::main]
async fn main() -> Result<()> {
    match Benchmark::parse() {
        Benchmark::Failover(failover) => failover.run().await,
        Benchmark::Soak(soak) => soak.run().await,
        Benchmark::Throttle(throttle) => throttle.run().await,
    }
}
