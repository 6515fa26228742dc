//! The report's CPU and memory figures as an SVG: a small bar chart of medians for each, on a scale of its own.

use crate::{
    contender::Contender,
    report::{Report, Row, round},
};

const COLUMNS: usize = 2;
const WIDTH: usize = 440;
const HEIGHT: usize = 144;
const LONGEST_BAR: f64 = 230.0;

pub(crate) fn svg(report: &Report) -> String {
    let is_cost = |row: &&Row| row.figure.contains("CPU") || row.figure.contains("memory");
    let rows: Vec<_> = report.rows.iter().filter(is_cost).filter(|row| row.ratio().is_some()).collect();
    let (width, height) = (COLUMNS * WIDTH, rows.len().div_ceil(COLUMNS) * HEIGHT + 16);
    let panels: String = rows.iter().enumerate().map(|(index, row)| panel(index, row)).collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='13' fill='#1f2328'>\n\
         <title>CPU and memory of trueup and its peers; shorter is better</title>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n{panels}</svg>"
    )
}

fn panel(index: usize, row: &Row) -> String {
    let bars: Vec<_> = Contender::ALL.iter().filter_map(|&who| Some((who, row.median(who)?))).collect();
    let most = bars.iter().map(|&(_, value)| value).fold(f64::MIN_POSITIVE, f64::max);
    let (x, y) = (index % COLUMNS * WIDTH + 16, index / COLUMNS * HEIGHT + 28);
    let title = format!("{} {}: {}", row.scenario, row.size, row.figure).replace('&', "&amp;").replace('<', "&lt;");
    let mut panel = format!("<g transform='translate({x} {y})'><text font-weight='bold'>{title}</text>\n");
    for (line, (who, value)) in bars.into_iter().enumerate() {
        let (top, length) = (10 + line * 21, (value / most * LONGEST_BAR).max(1.0));
        let (baseline, label) = (top + 12, round(value));
        let colour = if who.is_peer() { "#9aa4af" } else { "#0969da" };
        panel += &format!(
            "<text x='120' y='{baseline}' text-anchor='end'>{who}</text>\
             <rect x='128' y='{top}' width='{length:.1}' height='15' fill='{colour}'/>\
             <text x='{:.1}' y='{baseline}'>{label}</text>\n",
            length + 134.0
        );
    }
    panel + "</g>\n"
}
