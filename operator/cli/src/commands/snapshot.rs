//! `snapshot`: prints what `plan` needs.

use anyhow::{Result, ensure};

use crate::args::{Format, Global, RateWindow};
use crate::{connect, output};

pub async fn run(global: &Global, window: &RateWindow) -> Result<()> {
    ensure!(global.output != Some(Format::Yaml), "a snapshot is always JSON; leave -o yaml out");
    output::print_value(&connect::look(global, window).await?.0.snapshot, Format::Json)
}
