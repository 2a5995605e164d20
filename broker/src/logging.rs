//! The process's log, whose levels can be changed while it runs (KIP-412).

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};

use evenkeel_metadata::{ApiError, ConfigOperation};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

const ROOT: &str = "root";
/// It logs every missed heartbeat as an error. What matters in it is logged by the quorum too.
const RAFT: &str = "openraft";

/// The modules that log. One that has no level of its own takes its parent's. Kafka's tool allows no
/// colon in a name, so a dot stands for `::`.
const LOGGERS: &[&str] = &[
    ROOT,
    RAFT,
    "evenkeel_broker",
    "evenkeel_broker.access",
    "evenkeel_broker.groups",
    "evenkeel_broker.handlers",
    "evenkeel_broker.maintenance",
    "evenkeel_broker.net",
    "evenkeel_broker.replicas",
    "evenkeel_broker.shards",
    "evenkeel_broker.tiering",
    "evenkeel_broker.transactions",
    "evenkeel_disk",
    "evenkeel_log",
    "evenkeel_oauth",
    "evenkeel_peer",
    "evenkeel_protocol",
    "evenkeel_quorum",
    "evenkeel_replication",
    "evenkeel_tier",
];

/// Kafka's levels, wordiest first. Nothing is logged as fatal.
const LEVELS: [(&str, Option<Level>); 7] = [
    ("TRACE", Some(Level::TRACE)),
    ("DEBUG", Some(Level::DEBUG)),
    ("INFO", Some(Level::INFO)),
    ("WARN", Some(Level::WARN)),
    ("ERROR", Some(Level::ERROR)),
    ("FATAL", None),
    ("OFF", None),
];

/// `None` where the process's log is not the broker's, as in a simulation.
static STATE: Mutex<Option<Loggers>> = Mutex::new(None);

struct Loggers {
    at_start: Targets,
    changed: BTreeMap<&'static str, (&'static str, Option<Level>)>,
    installed: reload::Handle<Targets, Registry>,
}

impl Loggers {
    fn filter(&self) -> Targets {
        self.changed.iter().fold(self.at_start.clone(), |filter, (&name, &(_, level))| match name {
            ROOT => filter.with_default(level),
            _ => filter.with_target(module(name), level),
        })
    }
}

fn module(logger: &str) -> String {
    logger.replace('.', "::")
}

/// Logs to standard error, at the levels of `RUST_LOG`.
pub fn start_logging(as_json: bool) {
    let wanted = std::env::var("RUST_LOG").unwrap_or_default().replace(' ', "");
    let wanted = Some(wanted.trim_matches(',')).filter(|it| !it.is_empty()).unwrap_or("info");
    let parsed = format!("{RAFT}=off,{wanted}").parse::<Targets>();
    let usual = Targets::new().with_target(RAFT, LevelFilter::OFF).with_default(Level::INFO);
    let at_start = parsed.as_ref().unwrap_or(&usual).clone();
    let (filter, installed) = reload::Layer::new(at_start.clone());
    let lines = fmt::layer().with_writer(io::stderr);
    let lines = match as_json {
        true => lines.json().flatten_event(true).boxed(),
        false => lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
    *STATE.lock() = Some(Loggers { at_start, changed: BTreeMap::new(), installed });
    if let Err(error) = parsed {
        tracing::warn!("RUST_LOG is ignored: {error}");
    }
}

/// Each logger with the level that it logs at.
pub fn levels() -> Vec<(&'static str, &'static str)> {
    let Some(loggers) = &*STATE.lock() else { return Vec::new() };
    let filter = loggers.filter();
    let level_of = |name| {
        let logs = |(_, level): &&(_, Option<Level>)| {
            level.is_some_and(|it| filter.would_enable(&module(name), &it))
        };
        loggers.changed.get(name).or(LEVELS.iter().find(logs)).map_or("OFF", |(word, _)| *word)
    };
    LOGGERS.iter().map(|&name| (name, level_of(name))).collect()
}

/// Makes all of these changes, or none.
pub fn alter(asked: Vec<(String, ConfigOperation)>, validate_only: bool) -> Result<(), ApiError> {
    let invalid_config = |why: String| ApiError::new(ResponseError::InvalidConfig, why);
    let invalid_request = |why| ApiError::new(ResponseError::InvalidRequest, why);
    let mut state = STATE.lock();
    let loggers = state.as_mut().ok_or_else(|| invalid_request("This broker has no loggers."))?;
    let mut changed = loggers.changed.clone();
    for (name, operation) in &asked {
        let Some(&name) = LOGGERS.iter().find(|it| *it == name) else {
            let all = LOGGERS.join(", ");
            return Err(invalid_config(format!(
                "Logger {name:.255} does not exist! There are {all}."
            )));
        };
        match operation {
            ConfigOperation::Set(word) => {
                let level = LEVELS.into_iter().find(|(it, _)| it == word).ok_or_else(|| {
                    let all = LEVELS.map(|(word, _)| word).join(", ");
                    invalid_config(format!("{word:.255} is no log level. The levels are {all}."))
                })?;
                changed.insert(name, level)
            }
            ConfigOperation::Delete if name != ROOT => changed.remove(name),
            ConfigOperation::Delete => {
                return Err(invalid_request("The root logger needs a level."));
            }
            ConfigOperation::Append(_) | ConfigOperation::Subtract(_) => {
                return Err(invalid_request("A logger's level can only be set or deleted."));
            }
        };
    }
    if !validate_only && changed != loggers.changed {
        // Before the change, which may silence it.
        tracing::warn!(changes = ?asked, "log levels change until this broker stops");
        loggers.changed = changed;
        loggers.installed.reload(loggers.filter()).expect("the subscriber is never dropped");
    }
    Ok(())
}
