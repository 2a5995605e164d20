//! From each side's turns to rows of Markdown.

use anyhow::Result;

use super::chart::Advantage;
use crate::figures::{Spread, print_heading};
use crate::load::Report;
use crate::usage::{Usage, cores};

#[derive(Debug, Clone, Copy)]
pub enum Target {
    /// For Evenkeel's figure divided by Kafka's.
    AtLeast(f64),
    AtMost(f64),
    /// For Evenkeel's figure alone.
    Over(f64),
    Under(f64),
}

/// What one side achieved in one round. Every turn at a work has the same figures.
#[derive(Default)]
pub struct Turn {
    figures: Vec<Figure>,
    shares: Vec<Shares>,
}

struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
    target: Target,
}

/// Who kept how many cores busy.
struct Shares {
    name: String,
    brokers: f64,
    compiling: f64,
    client: f64,
    idle: f64,
}

pub struct Table {
    pub advantages: Vec<Advantage>,
    /// For each work, the medians of each side.
    shares: Vec<Vec<Shares>>,
}

impl Turn {
    pub fn figure(mut self, name: &str, value: f64, unit: &'static str, target: Target) -> Self {
        self.figures.push(Figure { name: name.into(), value, unit, target });
        self
    }

    pub fn shares(mut self, name: &str, (report, usage): &(Report, Usage)) -> Self {
        let [brokers, compiling, client, idle] = [
            usage.cpu_seconds,
            usage.compiling_seconds,
            report.client_cpu_seconds,
            usage.idle_seconds,
        ]
        .map(|seconds| seconds / usage.seconds);
        self.shares.push(Shares { name: name.into(), brokers, compiling, client, idle });
        self
    }
}

impl Table {
    pub fn start() -> Self {
        print_heading(&["Work", "Evenkeel", "Apache Kafka", "Ratio", "Target", "Met"]);
        Self { advantages: Vec::new(), shares: Vec::new() }
    }

    /// Prints a work's rows. `sides` has Evenkeel's turns, and then perhaps Kafka's.
    pub fn add(&mut self, sides: &[Vec<Turn>]) {
        for (index, figure) in sides[0][0].figures.iter().enumerate() {
            let values = |turns: &Vec<Turn>| -> Vec<f64> {
                turns.iter().map(|turn| turn.figures[index].value).collect()
            };
            let (row, advantage) = compare(figure, values(&sides[0]), sides.get(1).map(values));
            println!("{row}");
            self.advantages.extend(advantage);
        }
        for (index, Shares { name, .. }) in sides[0][0].shares.iter().enumerate() {
            let medians = |turns: &Vec<Turn>| {
                let median = |part: fn(&Shares) -> f64| {
                    Spread::of(turns.iter().map(|turn| part(&turn.shares[index]))).median
                };
                Shares {
                    name: name.clone(),
                    brokers: median(|it| it.brokers),
                    compiling: median(|it| it.compiling),
                    client: median(|it| it.client),
                    idle: median(|it| it.idle),
                }
            };
            self.shares.push(sides.iter().map(medians).collect());
        }
    }

    pub fn print_shares(&self) -> Result<()> {
        if self.shares.is_empty() {
            return Ok(());
        }
        let all = cores()?;
        print_heading(&[
            "Cores used: brokers, client, idle",
            "Evenkeel",
            "Apache Kafka",
            "Its compilers",
        ]);
        for sides in &self.shares {
            let cell = |side: usize| {
                let Some(&Shares { brokers, compiling, client, idle, .. }) = sides.get(side) else {
                    return String::new();
                };
                let limit = match (idle > all / 4.0, client > brokers + compiling) {
                    (true, _) => "waiting",
                    (false, true) => "**the client is the limit**",
                    (false, false) => "the brokers are the limit",
                };
                format!("{brokers:.2}, {client:.2}, {idle:.2}: {limit}")
            };
            let compiling =
                sides.get(1).map(|it| format!("{:.2}", it.compiling)).unwrap_or_default();
            println!("| {} | {} | {} | {compiling} |", sides[0].name, cell(0), cell(1));
        }
        Ok(())
    }
}

/// A ratio is taken within each round, so that the machine's drift cancels out.
fn compare(
    figure: &Figure,
    ours: Vec<f64>,
    theirs: Option<Vec<f64>>,
) -> (String, Option<Advantage>) {
    let Figure { name, unit, target, .. } = figure;
    let ratio = theirs
        .as_ref()
        .map(|theirs| Spread::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs)));
    let (ours, theirs) = (Spread::of(ours), theirs.map(Spread::of));
    let (wanted, met) = match *target {
        Target::AtLeast(limit) => (format!("≥ {limit}"), ratio.map(|it| it.median >= limit)),
        Target::AtMost(limit) => (format!("≤ {limit}"), ratio.map(|it| it.median <= limit)),
        Target::Over(limit) => (format!("≥ {limit} {unit}"), Some(ours.median >= limit)),
        Target::Under(limit) => (format!("≤ {limit} {unit}"), Some(ours.median <= limit)),
    };
    let row = format!(
        "| {name} | {} | {} | {} | {wanted} | {} |",
        ours.show(unit),
        theirs.map(|theirs| theirs.show(unit)).unwrap_or_default(),
        ratio.map(|ratio| ratio.show("")).unwrap_or_default(),
        met.map(|met| if met { "yes" } else { "**no**" }).unwrap_or_default(),
    );
    let advantage = ratio.and_then(|ratio| {
        let times = match target {
            Target::AtLeast(_) => ratio,
            Target::AtMost(_) => {
                let Spread { median, least, most } = ratio;
                Spread { median: 1.0 / median, least: 1.0 / most, most: 1.0 / least }
            }
            Target::Over(_) | Target::Under(_) => return None,
        };
        Some(Advantage { name: name.clone(), times })
    });
    (row, advantage)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figure(target: Target) -> Figure {
        Figure { name: "Work".into(), value: 0.0, unit: "ms", target }
    }

    #[test]
    fn ratios_are_taken_within_each_round() {
        let (ours, theirs) = (vec![1.0, 4.0, 30.0], vec![4.0, 8.0, 30.0]);
        let (row, advantage) = compare(&figure(Target::AtMost(0.5)), ours, Some(theirs));
        assert_eq!(
            row,
            "| Work | 4.00 ms (1.00–30.0) | 8.00 ms (4.00–30.0) | 0.50 (0.25–1.00) | ≤ 0.5 | yes |"
        );
        let times = Spread { median: 2.0, least: 1.0, most: 4.0 };
        assert_eq!(advantage.map(|it| it.times), Some(times));
    }

    #[test]
    fn a_missed_target_stands_out() {
        use Target::*;
        for target in [AtLeast(1.3), AtMost(1.1), Over(7.0), Under(5.0)] {
            let (row, _) = compare(&figure(target), vec![6.0], Some(vec![5.0]));
            assert!(row.ends_with("| **no** |"), "{row}");
        }
    }
}
