//! Shows how far a plan has come: as bars on a terminal, and as lines anywhere else.

use std::time::{Duration, Instant};

use anyhow::Result;
use evenkeel_planner::BrokerId;
use evenkeel_planner::balance::format_bytes;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

use crate::args::Format;
use crate::{output, table};

/// While only its figures change, a plan gets a line no more often than this.
const LINE_EVERY: Duration = Duration::from_secs(2);
const MOVES_DRAWN: usize = 10;

/// A plan at one moment.
#[derive(Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanProgress {
    pub reason: String,
    pub message: String,
    pub in_place: u64,
    pub total: u64,
    pub bytes_remaining: u64,
    pub seconds_remaining: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle_bytes_per_second: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle_limited_by: Option<String>,
    pub moves: Vec<MoveProgress>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveProgress {
    pub topic: String,
    pub partition: i32,
    pub from: Vec<BrokerId>,
    pub to: Vec<BrokerId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_dir: Option<String>,
    pub bytes_total: u64,
    pub bytes_remaining: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

pub struct ProgressDisplay {
    format: Option<Format>,
    /// Used as a region of the screen that can be redrawn.
    screen: Option<ProgressBar>,
    most_bytes: u64,
    last_line: Option<(Instant, PlanProgress)>,
}

impl ProgressDisplay {
    pub fn new(format: Option<Format>) -> Self {
        let screen = (format.is_none() && output::can_draw(&std::io::stdout())).then(|| {
            let style = ProgressStyle::with_template("{msg}").expect("the template is valid");
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout()).with_style(style)
        });
        Self { format, screen, most_bytes: 0, last_line: None }
    }

    pub fn update(&mut self, progress: &PlanProgress) -> Result<()> {
        self.most_bytes = self.most_bytes.max(progress.bytes_remaining);
        if let Some(screen) = &self.screen {
            screen.set_message(output::harmless(&draw(progress, self.most_bytes)));
            return Ok(());
        }
        let is_due = |(at, last): &(Instant, PlanProgress)| {
            last.reason != progress.reason || (last != progress && at.elapsed() >= LINE_EVERY)
        };
        if self.last_line.as_ref().is_none_or(is_due) {
            self.print_line(progress)?;
        }
        Ok(())
    }

    /// Shows the last state, and leaves it on the screen.
    pub fn finish(mut self, progress: &PlanProgress) -> Result<()> {
        if let Some(screen) = self.screen.take() {
            screen.finish_and_clear();
            return output::print(output::harmless(&draw(progress, self.most_bytes)));
        }
        if self.last_line.as_ref().is_none_or(|(_, last)| last != progress) {
            self.print_line(progress)?;
        }
        Ok(())
    }

    /// Writes to standard error, above the bars.
    pub fn tell(&self, text: impl std::fmt::Display) {
        match &self.screen {
            Some(screen) => screen.suspend(|| output::tell(text)),
            None => output::tell(text),
        }
    }

    fn print_line(&mut self, progress: &PlanProgress) -> Result<()> {
        self.last_line = Some((Instant::now(), progress.clone()));
        match self.format {
            Some(format) => output::print_value(progress, format),
            None => output::print(output::harmless(&progress.line())),
        }
    }
}

impl PlanProgress {
    /// `Moving: 5/6 in place, 310MiB left, about 6s. 1 partition moving, 0 waiting`.
    pub fn line(&self) -> String {
        match self.total {
            0 => format!("{}: {}", self.reason, self.message),
            _ => format!("{}: {}. {}", self.reason, figures(self), self.message),
        }
    }
}

impl MoveProgress {
    /// `orders-0  [0, 1] -> [2, 1]`, or between disks `orders-0  [0, 1] -> 1:/data/2`.
    pub fn label(&self) -> String {
        let to = self.log_dir.clone().unwrap_or_else(|| format!("{:?}", self.to));
        format!("{}-{}  {:?} -> {to}", self.topic, self.partition, self.from)
    }
}

fn figures(progress: &PlanProgress) -> String {
    let mut figures = format!("{}/{} in place", progress.in_place, progress.total);
    if progress.bytes_remaining > 0 {
        figures += &format!(", {} left", format_bytes(progress.bytes_remaining));
        figures.extend(
            progress.seconds_remaining.map(|seconds| format!(", about {}", duration(seconds))),
        );
    }
    if let Some((rate, why)) =
        progress.throttle_bytes_per_second.zip(progress.throttle_limited_by.as_ref())
    {
        figures += &format!(", at {}/s ({why})", format_bytes(rate));
    }
    figures
}

fn draw(progress: &PlanProgress, most_bytes: u64) -> String {
    let overall = match most_bytes {
        0 => table::bar(progress.in_place, progress.total, 24),
        most => table::bar(most.saturating_sub(progress.bytes_remaining), most, 24),
    };
    let mut lines = vec![format!("▕{overall}▏ {}: {}", progress.reason, figures(progress))];
    for running in progress.moves.iter().take(MOVES_DRAWN) {
        let done = running.bytes_total.saturating_sub(running.bytes_remaining);
        let (bar, left) =
            (table::bar(done, running.bytes_total, 16), format_bytes(running.bytes_remaining));
        let stuck = running.reason.as_ref().map_or(String::new(), |reason| format!("  {reason}"));
        lines.push(format!("▕{bar}▏ {left:>7}  {}{stuck}", running.label()));
    }
    if progress.moves.len() > MOVES_DRAWN {
        lines.push(format!(" and {} more", progress.moves.len() - MOVES_DRAWN));
    }
    lines.push(progress.message.clone());
    lines.join("\n")
}

fn duration(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        _ => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_a_bar_for_the_plan_and_one_for_each_move() {
        let running = MoveProgress {
            topic: "orders".into(),
            partition: 0,
            from: vec![0, 1],
            to: vec![2, 1],
            log_dir: None,
            bytes_total: 4 << 20,
            bytes_remaining: 3 << 20,
            reason: Some("broker 2 is down".into()),
        };
        let progress = PlanProgress {
            reason: "Moving".into(),
            message: "1 moving".into(),
            in_place: 5,
            total: 6,
            bytes_remaining: 3 << 20,
            seconds_remaining: Some(75),
            moves: vec![running],
            ..PlanProgress::default()
        };
        assert_eq!(
            draw(&progress, 6 << 20),
            "▕████████████            ▏ Moving: 5/6 in place, 3MiB left, about 1m15s\n\
             ▕████            ▏    3MiB  orders-0  [0, 1] -> [2, 1]  broker 2 is down\n\
             1 moving"
        );
    }
}
