//! `cargo bench-peers`: runs trueup and its peers on the same work, on a real control plane, and measures each from
//! outside its process.

mod chart;
mod cluster;
mod contender;
mod inputs;
mod report;
mod running;
mod scenarios;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::{
    contender::Contender,
    report::Report,
    scenarios::{Plan, Scenario},
};

/// Runs trueup and its peers on the same work, and prints each figure's median and range.
#[derive(Parser)]
#[command(name = "cargo bench-peers")]
struct Flags {
    /// What to run [default: from cache to namespaces]
    scenarios: Vec<Scenario>,
    /// How many objects [default: each scenario's own]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    size: Option<u32>,
    /// Each scenario's size, as a percentage of its default
    #[arg(long, default_value_t = 100, conflicts_with = "size", value_parser = clap::value_parser!(u32).range(1..=1000))]
    percent: u32,
    /// Rounds; each runs every contender once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Who runs [default: all that the scenario has]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Print JSON instead of the table
    #[arg(long)]
    json: bool,
    /// Write NAME.json, NAME.md and NAME.svg [default: target/bench/results]
    #[arg(long, value_name = "NAME")]
    out: Option<PathBuf>,
    /// Run nothing: report on the JSON of earlier runs
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "scenarios")]
    from: Vec<PathBuf>,
    /// Use the contenders as they were last built
    #[arg(long)]
    no_build: bool,
}

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// A folder under `target/bench`, made if it is missing.
fn work_dir(name: &str) -> Result<PathBuf> {
    let dir = repository().join("target/bench").join(name);
    fs::create_dir_all(&dir).with_context(|| format!("could not make {}", dir.display()))?;
    Ok(dir.canonicalize()?)
}

impl Flags {
    fn plans(&self) -> Vec<Plan> {
        let chosen = if self.scenarios.is_empty() { Scenario::USUAL } else { &self.scenarios };
        let mut plans: Vec<Plan> = Vec::new();
        for &scenario in chosen {
            let contenders = (scenario.contenders().iter().copied())
                .filter(|contender| self.contenders.is_empty() || self.contenders.contains(contender));
            match plans.iter_mut().find(|plan| scenario.starts_settled() && plan.scenarios[0].starts_settled()) {
                Some(shared) => {
                    shared.scenarios.push(scenario);
                    let more: Vec<_> = contenders.filter(|contender| !shared.contenders.contains(contender)).collect();
                    shared.contenders.extend(more);
                }
                None => plans.push(Plan {
                    scenarios: vec![scenario],
                    size: self.size.unwrap_or((scenario.default_size() * self.percent).div_ceil(100)) as usize,
                    runs: self.runs as usize,
                    contenders: contenders.collect(),
                }),
            }
        }
        plans.retain(|plan| !plan.contenders.is_empty());
        plans
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    let out = flags.out.clone().unwrap_or(work_dir("")?.join("results"));
    let mut report = Report::read(&flags.from)?;
    let mut failures = 0;
    if flags.from.is_empty() {
        let plans = flags.plans();
        ensure!(!plans.is_empty(), "none of these contenders runs these scenarios: see bench/README.md");
        // An unusable --out should fail now, not after the work.
        report.write(&out)?;
        for contender in Contender::ALL {
            let jobs: Vec<_> = plans.iter().filter(|plan| plan.contenders.contains(contender)).map(Plan::job).collect();
            if !flags.no_build && !jobs.is_empty() {
                contender.build(&jobs)?;
            }
        }
        for plan in plans {
            let started = Instant::now();
            match plan.run(&mut report).await {
                Ok(()) => eprintln!("{plan} took {:.0} s", started.elapsed().as_secs_f64()),
                Err(error) => {
                    eprintln!("{plan} failed: {error:#}");
                    report.discard(&plan.scenarios);
                    failures += 1;
                }
            }
            report.write(&out)?;
        }
    } else {
        report.write(&out)?;
    }
    println!("{}", if flags.json { report.json()? } else { report.table() });
    ensure!(failures == 0, "{failures} of the scenarios failed, and are left out of the report");
    Ok(())
}
