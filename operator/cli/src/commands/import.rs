//! `import`: from a reassignment file to a PartitionPlan.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use evenkeel_crds::PlanMode;

use crate::args::{Format, Global};
use crate::manifest::{self, Naming};
use crate::{input, output};

#[derive(clap::Args)]
pub struct Args {
    /// Reassignment JSON or YAML, or the output of kafka-reassign-partitions or of kafka-topics
    /// --describe; - is standard input
    #[arg(default_value = "-", value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    /// Takes the old placement from the output of kafka-reassign-partitions
    #[arg(long)]
    rollback: bool,
    #[command(flatten)]
    naming: Naming,
}

pub fn run(global: &Global, args: &Args) -> Result<()> {
    let spec = input::reassignment(&args.file, args.rollback)?.spec;
    ensure!(
        spec.topics.is_empty() && spec.balance.is_none(),
        "{} is a PartitionPlan with `topics` or `balance`, which importing would drop; give it to `kubectl apply -f` as it is",
        input::name(&args.file),
    );
    if spec.mode != PlanMode::Once {
        output::note(format_args!(
            "left out `mode: {:?}`; what is printed moves replicas when applied",
            spec.mode
        ));
    }
    let cluster = global.cluster.as_ref().unwrap_or(&spec.cluster);
    ensure!(
        !cluster.is_empty() || global.output == Some(Format::Json),
        "pass --cluster NAME to say which KafkaCluster the plan is for, or -o json for reassignment JSON",
    );
    manifest::print(global, cluster, &args.naming, &spec.partitions)
}
