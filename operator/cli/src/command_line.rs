//! The list of commands. Doc comments here are their help.

use clap::{Parser, Subcommand};

use crate::args::{Global, RateWindow};
use crate::commands::{apply, elect, export, import, plan, recover, undo, watch};

const EXAMPLES: &str = "\
Examples:
  kubectl evenkeel status --cluster demo
  kubectl evenkeel plan --cluster demo --remove-brokers 3 | kubectl apply -f -
  kubectl evenkeel import reassignment.json --cluster demo | kubectl apply -f -
  kubectl-evenkeel apply plan.yaml --bootstrap-server localhost:9092 --throttle 50Mi";

/// Shows, plans and moves the replicas of an Evenkeel or Apache Kafka cluster.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Subcommand)]
pub enum Command {
    /// Draws each broker's load, and lists lagging replicas and why
    Status(RateWindow),
    /// Prints the moves that balance the cluster, as a PartitionPlan; changes nothing
    Plan(plan::Args),
    /// Turns a reassignment file into a PartitionPlan; needs no connection
    Import(import::Args),
    /// Prints the topics and their configs as PartitionPlans, for Git; applied, they change nothing
    Export(export::Args),
    /// Carries out a plan or a reassignment file without the operator; resumes if run again
    Apply(apply::Args),
    /// Follows a PartitionPlan in Kubernetes; exits 0 on Ready and 1 on Stalled
    Watch(watch::Args),
    /// Prints a plan that puts back the placements from before a PartitionPlan's last edit
    Undo(undo::Args),
    /// Gives leadership back to the preferred replicas now
    Elect(elect::Args),
    /// After QuorumLost or DataLost: shows what survives and what is lost, asks, and has the operator go on
    Recover(recover::Args),
    /// Prints the cluster's brokers and partitions, for --snapshot
    Snapshot(RateWindow),
    /// Prints a shell's completion script
    #[command(alias = "completions")]
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::CommandLine::command().debug_assert();
    }
}
