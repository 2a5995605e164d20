//! Aligned columns and bar charts.

use itertools::Itertools;

use crate::output::harmless;

/// Lines up the rows under their header. Columns before `first_number` are aligned left.
pub fn render(header: &[&str], rows: &[Vec<String>], first_number: usize) -> String {
    let header: Vec<String> = header.iter().map(ToString::to_string).collect();
    let rows = || std::iter::once(&header).chain(rows);
    let widths: Vec<usize> = (0..header.len())
        .map(|column| rows().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    let line = |row: &Vec<String>| {
        let mut cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            let cell = harmless(cell).replace('\n', " ");
            if column < first_number {
                format!("{cell:<width$}")
            } else {
                format!("{cell:>width$}")
            }
        });
        cells.join("  ").trim_end().to_owned()
    };
    rows().map(line).join("\n")
}

/// `3 -> 4`, or `3` if it stays.
pub fn change(was: String, is: String) -> String {
    if was == is { is } else { format!("{was} -> {is}") }
}

/// A bar of `width` characters, to an eighth of one. Anything over zero shows.
pub fn bar(value: u64, full: u64, width: usize) -> String {
    let eighths =
        (value.min(full) as f64 / full.max(1) as f64 * (8 * width) as f64).round() as usize;
    let eighths = eighths.max(usize::from(value > 0));
    let tip = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
    format!("{:<width$}", "█".repeat(eighths / 8) + tip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_keeps_its_width_and_shows_the_smallest_value() {
        let bars = [0, 1, 550, 1000, 5000].map(|value| bar(value, 1000, 4));
        assert_eq!(bars, ["    ", "▏   ", "██▎ ", "████", "████"]);
    }
}
