//! What tiered storage gains and costs. `docs/performance.md` gives the method.

mod history;
mod moves;
mod writes;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use evenkeel_e2e::ClusterBuilder;
use tempfile::TempDir;

use crate::usage::describe_machine;

#[derive(clap::Args)]
pub struct Tiering {
    /// Run only these.
    #[arg(long, value_delimiter = ',', default_value = "moves,writes,history")]
    only: Vec<Work>,
    /// How often each is measured.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// The size of the larger partition that is moved. The smaller has a tenth of it.
    #[arg(long, default_value_t = 8192, value_parser = value_parser!(u32).range(10..))]
    move_mib: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Work {
    Moves,
    Writes,
    History,
}

impl Tiering {
    pub async fn run(self) -> Result<()> {
        println!("{}", describe_machine()?);
        for work in self.only {
            match work {
                Work::Moves => moves::measure(self.move_mib.into(), self.rounds).await?,
                Work::Writes => writes::measure(self.rounds).await?,
                Work::History => history::measure(self.rounds).await?,
            }
        }
        Ok(())
    }
}

fn with_directory(builder: ClusterBuilder, store: &TempDir) -> ClusterBuilder {
    builder.flags(&[&format!("--remote-url=file://{}", store.path().display())])
}
