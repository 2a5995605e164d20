//! The `evenkeel-broker` program.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand, ValueEnum};
use evenkeel_broker::{Flags, Settings};

/// The code that clap, too, exits with.
const BAD_SETTINGS: u8 = 2;

const EXAMPLES: &str = "\
Examples:
  A lone broker on 127.0.0.1:9092, with its data in ./evenkeel-data:
    evenkeel-broker

  Broker 0 of three, on hosts a, b and c:
    evenkeel-broker --node-id 0 --listen a:9092 --internal-listen a:9093 \\
      --peers a:9093,b:9093,c:9093 --cluster-secret-file secret

RUST_LOG sets what is logged; the default is `info`.";

/// A replicated log that speaks Kafka's protocol
#[derive(Parser)]
#[command(name = "evenkeel-broker", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,

    /// How log lines are written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", env = "EVENKEEL_LOG_FORMAT")]
    log_format: LogFormat,

    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Revive a cluster that has lost most of its voters for good
    ///
    /// Stop every broker that is left, and run this on each to see how new its metadata is. Run it
    /// again with --confirm on the newest alone, then start them all.
    RecoverQuorum {
        /// The data directory of a stopped broker
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,

        /// Make this broker the only voter; without this, nothing is changed
        #[arg(long)]
        confirm: bool,
    },
}

fn main() -> ExitCode {
    let Arguments { command, log_format, flags } = Arguments::parse();
    evenkeel_broker::start_logging(matches!(log_format, LogFormat::Json));
    let fail = |error: anyhow::Error, code: u8| {
        match log_format {
            LogFormat::Text => eprintln!("error: {error:#}"),
            LogFormat::Json => tracing::error!("{error:#}"),
        }
        ExitCode::from(code)
    };
    let outcome = match command {
        Some(Command::RecoverQuorum { data_dir, confirm }) => {
            evenkeel_broker::recover_quorum(&data_dir, confirm).map(|report| println!("{report}"))
        }
        None => match Settings::new(flags) {
            Ok(settings) => serve(settings),
            Err(error) => return fail(error, BAD_SETTINGS),
        },
    };
    outcome.map_or_else(|error| fail(error, 1), |()| ExitCode::SUCCESS)
}

fn serve(settings: Settings) -> anyhow::Result<()> {
    for warning in settings.warnings() {
        tracing::warn!("{warning}");
    }
    evenkeel_broker::run(settings)
}
