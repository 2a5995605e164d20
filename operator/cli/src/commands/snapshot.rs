//! `snapshot`: prints what `plan` needs.

use anyhow::{Result, ensure};

use crate::args::{Format, Global, RateWindow};
use crate::{connect, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    window: RateWindow,
}

pub async fn run(global: &Global, args: &Args) -> Result<()> {
    ensure!(global.output != Some(Format::Yaml), "a snapshot is always JSON; leave -o yaml out");
    output::print_value(&connect::look(global, &args.window).await?.snapshot, Format::Json)
}
