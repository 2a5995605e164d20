//! A kubectl plugin that shows, plans and moves a Kafka cluster's replicas.

mod args;
mod command_line;
mod commands;
mod connect;
mod input;
mod kubernetes;
mod manifest;
mod output;
mod progress;
pub mod reassignment;
mod snapshot_file;
mod table;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::command_line::{Command, CommandLine};

/// Runs the command line. Exits with 1 on a failure, 2 on wrong usage, and 130 if interrupted.
pub fn main() -> ExitCode {
    run(CommandLine::parse()).unwrap_or_else(|error| {
        output::tell(format_args!("error: {}", output::describe(&error)));
        ExitCode::FAILURE
    })
}

#[tokio::main(flavor = "current_thread")]
async fn run(CommandLine { command, global }: CommandLine) -> Result<ExitCode> {
    match command {
        Command::Status(args) => commands::status::run(&global, &args).await?,
        Command::Plan(args) => commands::plan::run(&global, &args).await?,
        Command::Import(args) => commands::import::run(&global, &args)?,
        Command::Export(args) => commands::export::run(&global, &args).await?,
        Command::Apply(args) => return commands::apply::run(&global, &args).await,
        Command::Watch(args) => commands::watch::run(&global, &args).await?,
        Command::Undo(args) => commands::undo::run(&global, &args).await?,
        Command::Elect(args) => commands::elect::run(&global, &args).await?,
        Command::Recover(args) => commands::recover::run(&global, &args).await?,
        Command::Snapshot(args) => commands::snapshot::run(&global, &args).await?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut CommandLine::command(),
                "kubectl-evenkeel",
                &mut script,
            );
            output::print(String::from_utf8_lossy(&script).trim_end())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
