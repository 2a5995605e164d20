//! Benchmarks and the soak. They report figures; unlike tests, they run alone and may take long.

use anyhow::Result;
use clap::Parser;

/// Measures Evenkeel with real processes on this machine.
#[derive(Parser)]
enum Benchmark {}

#[tokio::main]
async fn main() -> Result<()> {
    match Benchmark::try_parse().unwrap_or_else(|error| error.exit()) {}
}
