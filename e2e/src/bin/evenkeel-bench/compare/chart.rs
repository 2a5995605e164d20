//! The ratios as bars on a logarithmic scale, in SVG.

use crate::figures::{Spread, digits};

const WIDTH: usize = 760;
const ROW: usize = 20;
const TOP: usize = 52;
const LABELS_END: f64 = 270.0;
const PER_DOUBLING: f64 = 48.0;
/// A bar that would be longer ends here; its label still says how long it is.
const SCALE: (f64, f64) = (0.25, 128.0);

/// How many times better than Apache Kafka's a figure is.
pub struct Advantage {
    pub name: String,
    pub times: Spread,
}

pub fn draw(advantages: &[Advantage]) -> String {
    let bottom = TOP + ROW * advantages.len();
    let height = bottom + 8;
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        r#"<text x="8" y="20"><tspan font-weight="bold">Times better than Apache Kafka.</tspan> A bar is the median, and a line spans the rounds.</text>"#.into(),
    ];
    for times in [0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0] {
        let (x, colour) = (position(times), if times == 1.0 { "black" } else { "gainsboro" });
        lines.push(format!(
            r#"<path d="M{x} {TOP}V{bottom}" stroke="{colour}"/><text x="{x}" y="{}" text-anchor="middle">{times}</text>"#,
            TOP - 6
        ));
    }
    let rows = advantages.iter().enumerate();
    lines.extend(rows.map(|(row, advantage)| bar(advantage, TOP + ROW * row + ROW / 2)));
    lines.push("</svg>\n".into());
    lines.join("\n")
}

fn bar(Advantage { name, times }: &Advantage, y: usize) -> String {
    let [even, end, least, most] = [1.0, times.median, times.least, times.most].map(position);
    let colour = if times.median >= 1.0 { "skyblue" } else { "orange" };
    let (baseline, label) = (y + 4, most.max(even) + 8.0);
    [
        format!(r#"<text x="{}" y="{baseline}" text-anchor="end">{name}</text>"#, LABELS_END - 8.0),
        format!(r#"<path d="M{even} {y}H{end}" stroke="{colour}" stroke-width="14"/>"#),
        format!(r#"<path d="M{least} {y}H{most}" stroke="black"/>"#),
        format!(r#"<text x="{label}" y="{baseline}">{}</text>"#, digits(times.median)),
    ]
    .concat()
}

fn position(times: f64) -> f64 {
    (LABELS_END + PER_DOUBLING * (times.clamp(SCALE.0, SCALE.1) / SCALE.0).log2()).round()
}
