//! Units, spreads, and how numbers are printed.

pub const KIBIBYTE: f64 = 1024.0;
pub const MEBIBYTE: f64 = 1024.0 * KIBIBYTE;
pub const GIBIBYTE: f64 = 1024.0 * MEBIBYTE;

/// The median of several measurements, and their extremes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    /// There must be a value.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = f64::midpoint(values[last / 2], values[values.len() / 2]);
        Self { median, least: values[0], most: values[last] }
    }

    /// Such as `412 MiB/s (390–433)`.
    pub fn show(self, unit: &str) -> String {
        let median = format!("{} {unit}", digits(self.median));
        if self.least == self.most {
            return median.trim_end().into();
        }
        format!("{} ({}–{})", median.trim_end(), digits(self.least), digits(self.most))
    }
}

/// Three digits, or two below 1.
pub fn digits(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        0.01.. => 3,
        _ => 4,
    };
    format!("{value:.decimals$}")
}

/// There must be a value.
pub fn p99(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() * 99 / 100]
}

/// Starts a Markdown table.
pub fn print_heading(columns: &[&str]) {
    println!("\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

/// A row for a measurement that failed. The whole error goes to standard error.
pub fn print_failure(name: &str, error: &anyhow::Error) {
    eprintln!("{name} failed: {error:?}");
    let cause = format!("{error:#}").replace('|', "/");
    let cause: String = cause.lines().next().unwrap_or_default().chars().take(200).collect();
    println!("| {name} | **failed**: {cause} |");
}
