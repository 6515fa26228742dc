//! The figures of every run, as JSON and as a Markdown table of medians and ranges. Lower is better throughout.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{chart, contender::Contender, scenarios::Scenario};

/// One run's figures, each named with its unit.
pub(crate) type Figures = Vec<(&'static str, f64)>;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) scenario: Scenario,
    pub(crate) size: usize,
    pub(crate) figure: String,
    samples: Vec<Sample>,
}

#[derive(Serialize, Deserialize)]
struct Sample {
    contender: Contender,
    value: f64,
}

impl Report {
    /// Joins earlier reports. Where two have a contender's figure, the later one replaces the earlier.
    pub(crate) fn read(files: &[PathBuf]) -> Result<Self> {
        let mut joined = Self::default();
        for file in files {
            let json = fs::read(file).with_context(|| format!("could not read {}", file.display()))?;
            let report: Self = serde_json::from_slice(&json)
                .with_context(|| format!("{} is not the JSON of a benchmark run", file.display()))?;
            joined.join(report);
        }
        Ok(joined)
    }

    fn join(&mut self, later: Self) {
        for row in later.rows {
            let samples = &mut self.row(row.scenario, row.size, &row.figure).samples;
            samples.retain(|earlier| row.values(earlier.contender).is_empty());
            samples.extend(row.samples);
        }
    }

    fn row(&mut self, scenario: Scenario, size: usize, figure: &str) -> &mut Row {
        let same_work = |row: &Row| (row.scenario, row.size) == (scenario, size);
        let index = self.rows.iter().position(|row| same_work(row) && row.figure == figure).unwrap_or_else(|| {
            let index = self.rows.iter().rposition(same_work).map_or(self.rows.len(), |last| last + 1);
            self.rows.insert(index, Row { scenario, size, figure: figure.into(), samples: Vec::new() });
            index
        });
        &mut self.rows[index]
    }

    pub(crate) fn add(&mut self, scenario: Scenario, size: usize, contender: Contender, figures: &[(&str, f64)]) {
        let progress: Vec<_> = figures.iter().map(|(figure, value)| format!("{figure} {}", round(*value))).collect();
        eprintln!("{scenario}, {contender}: {}", progress.join("; "));
        for &(figure, value) in figures {
            self.row(scenario, size, figure).samples.push(Sample { contender, value });
        }
    }

    pub(crate) fn discard(&mut self, scenarios: &[Scenario]) {
        self.rows.retain(|row| !scenarios.contains(&row.scenario));
    }

    pub(crate) fn write(&self, stem: &Path) -> Result<()> {
        for (extension, contents) in [("json", self.json()?), ("md", self.table()), ("svg", chart::svg(self))] {
            let file = stem.with_added_extension(extension);
            fs::write(&file, contents + "\n").with_context(|| format!("could not write {}", file.display()))?;
        }
        Ok(())
    }

    pub(crate) fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)?)
    }

    pub(crate) fn table(&self) -> String {
        let ran = |contender: &Contender| self.rows.iter().any(|row| row.median(*contender).is_some());
        let contenders: Vec<_> = Contender::ALL.iter().copied().filter(ran).collect();
        let heads: String = contenders.iter().map(|contender| format!(" {contender} |")).collect();
        let mut table = format!("| Scenario | Figure |{heads} trueup ÷ best peer |\n|---|---|");
        table += &"--:|".repeat(contenders.len() + 1);
        for row in &self.rows {
            let cells: String = contenders.iter().map(|&contender| format!(" {} |", row.cell(contender))).collect();
            let ratio = row.ratio().map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
            table += &format!("\n| {} {} | {} |{cells} {ratio} |", row.scenario, row.size, row.figure);
        }
        table
    }
}

impl Row {
    fn values(&self, contender: Contender) -> Vec<f64> {
        self.samples.iter().filter(|sample| sample.contender == contender).map(|sample| sample.value).collect()
    }

    pub(crate) fn median(&self, contender: Contender) -> Option<f64> {
        let values = self.values(contender);
        // The two differ only for an even count, whose median lies between the middle two.
        let negated: Vec<_> = values.iter().map(|value| -value).collect();
        (!values.is_empty()).then(|| (percentile(&values, 50) - percentile(&negated, 50)) / 2.0)
    }

    pub(crate) fn ratio(&self) -> Option<f64> {
        let peers = Contender::ALL.iter().filter(|contender| contender.is_peer());
        let best = peers.filter_map(|&peer| self.median(peer)).min_by(f64::total_cmp).filter(|best| *best > 0.0)?;
        Some(self.median(Contender::Trueup)? / best)
    }

    fn cell(&self, contender: Contender) -> String {
        let Some(median) = self.median(contender).map(round) else { return String::new() };
        let [low, high] = [0, 100].map(|percent| round(percentile(&self.values(contender), percent)));
        if low == high { median } else { format!("{median} ({low}–{high})") }
    }
}

/// The least value that at least `percent` of the values do not exceed.
pub(crate) fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

/// Three significant digits, or a whole number as it is.
pub(crate) fn round(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).max(0.0) };
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(samples: &[(Contender, f64)]) -> Report {
        let mut report = Report::default();
        for &(contender, value) in samples {
            report.add(Scenario::Create, 10, contender, &[("time (s)", value)]);
        }
        report
    }

    #[test]
    fn the_ratio_is_of_medians_and_against_the_best_peer_but_not_the_bare_client() {
        use Contender::*;
        let report = report(&[
            (Trueup, 1.0),
            (Trueup, 9.0),
            (Trueup, 2.0),
            (KubeRuntime, 8.0),
            (Josdk, 3.0),
            (Josdk, 5.0),
            (BareClient, 0.5),
        ]);
        let last = "| create 10 | time (s) | 2 (1–9) | 8 | 4 (3–5) | 0.500 | 0.50 |";
        assert_eq!(report.table().lines().last(), Some(last));
    }

    #[test]
    fn a_later_report_replaces_only_the_contenders_that_it_has() {
        let mut joined = report(&[(Contender::Trueup, 8.0), (Contender::Josdk, 4.0)]);
        joined.join(report(&[(Contender::Trueup, 1.0)]));
        assert_eq!(joined.rows[0].ratio(), Some(0.25));
    }

    #[test]
    fn the_99th_percentile_of_300_leaves_out_the_worst_three() {
        let values: Vec<_> = (1..=300).rev().map(f64::from).collect();
        assert_eq!([0, 99, 100].map(|percent| percentile(&values, percent)), [1.0, 297.0, 300.0]);
    }
}
