//! Benchmarks and the soak. They report figures; unlike tests, they run alone and may take long.

mod soak;

use anyhow::Result;
use clap::Parser;

/// Measures Evenkeel with real processes on this machine.
#[derive(Parser)]
enum Benchmark {
    /// Breaks five brokers at random under stock clients, then checks that nothing was lost.
    Soak(soak::Soak),
}

#[tokio::main]
async fn main() -> Result<()> {
    match Benchmark::parse() {
        Benchmark::Soak(soak) => soak.run().await,
    }
}
