//! The scenarios that start on settled pages: restart, then references, then churn, in one life of each contender.
//! The peers take turns on one control plane. Each of ours has its own, since it adopts nobody's objects.

use std::{collections::HashSet, time::Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{CPU, CPU_PER_EDIT, MEMORY, Plan, Scenario};
use crate::{
    cluster::{Cluster, each, name, text},
    contender::{Contender, Job},
    inputs::pages::{self, BYSTANDERS, NAMESPACE, css, path},
    report::{Figures, Report, percentile},
    running::Running,
};

const EDITS: usize = 300;
/// The writes that serve one new page.
const NEW_PAGE: f64 = 4.0;

pub(super) async fn run(plan: &Plan, report: &mut Report) -> Result<()> {
    let (mut ours, mut glued, mut theirs) = (None, None, None);
    for (turn, contender) in plan.turns().enumerate() {
        let runs =
            |scenario: Scenario| plan.scenarios.contains(&scenario) && scenario.contenders().contains(&contender);
        let cluster = match contender {
            Contender::Trueup => &mut ours,
            Contender::TrueupGlue => &mut glued,
            _ => &mut theirs,
        };
        let cluster = match cluster {
            Some(cluster) => cluster,
            unstarted => unstarted.insert(settled(plan.size, contender).await?),
        };
        let before = cluster.writes().await?;
        let running = Running::start(contender, Job::WebPage(&[]), cluster)?;
        let mut turn = Turn { cluster, running, size: plan.size, number: turn };
        let (restart, newcomer) = turn.restart(before).await?;
        if runs(Scenario::Restart) {
            report.add(Scenario::Restart, plan.size, contender, &restart);
        }
        if runs(Scenario::References) {
            report.add(Scenario::References, plan.size, contender, &turn.references().await?);
        }
        if runs(Scenario::Churn) {
            report.add(Scenario::Churn, plan.size, contender, &turn.churn().await?);
        }
        drop(turn);
        for (plural, object) in pages::children(&newcomer, "").into_iter().chain([("webpages", newcomer.clone())]) {
            cluster.delete(&format!("{}/{}", path(NAMESPACE, plural), name(&object))).await?;
        }
    }
    for (cluster, who) in [(ours, "trueup"), (glued, "trueup-glue"), (theirs, "a peer")] {
        if let Some(cluster) = cluster {
            pages::audit(&cluster).await.with_context(|| format!("{who} left the wrong state"))?;
        }
    }
    Ok(())
}

async fn settled(size: usize, contender: Contender) -> Result<Cluster> {
    let state = format!("settled-{size}-{}", if contender.is_peer() { "peers".into() } else { contender.to_string() });
    let cluster = Cluster::seeded(&state, async || {
        let cluster = pages::new_pages(size).await?;
        if contender.is_peer() {
            pages::serve_with_bare_client(&cluster).await?;
        } else {
            pages::prepare(&cluster, contender).await?;
            let mut changes = cluster.watch(&path(NAMESPACE, "webpages")).await?;
            let mut running = Running::start(contender, Job::WebPage(&[]), &cluster)?;
            running.during(pages::served(&mut changes, size)).await?;
            running.quiet().await?;
        }
        Ok(cluster)
    })
    .await?;
    pages::warm(&cluster).await?;
    Ok(cluster)
}

struct Turn<'a> {
    cluster: &'a Cluster,
    running: Running,
    size: usize,
    number: usize,
}

impl Turn<'_> {
    /// Also returns the page that was created the moment the contender had synced, with its backlog still before it.
    async fn restart(&mut self, writes_before: f64) -> Result<(Figures, Value)> {
        let mut changes = self.cluster.watch(&path(NAMESPACE, "webpages")).await?;
        self.running.synced().await?;
        let synced = Instant::now();
        let newcomer = pages::create_page(self.cluster, NAMESPACE, "newcomer", None).await?;
        self.running.during(changes.until(|page| name(page) == "newcomer" && pages::is_served(page))).await?;
        let wait = synced.elapsed().as_secs_f64();
        let settled = self.running.quiet().await? - self.running.started;
        let figures = vec![
            (CPU, self.running.cpu()?),
            (MEMORY, self.running.peak_memory()?),
            ("time to settle (s)", settled.as_secs_f64()),
            ("writes, less a new page's four", self.cluster.writes().await? - writes_before - NEW_PAGE),
            ("sync to a new page served (ms)", wait * 1e3),
        ];
        Ok((figures, newcomer))
    }

    async fn references(&mut self) -> Result<Figures> {
        let mut changes = self.cluster.watch(&path(NAMESPACE, "configmaps")).await?;
        let (writes, cpu) = (self.cluster.writes().await?, self.running.cpu()?);
        let mut waits = Vec::new();
        for edit in 0..EDITS {
            let theme = edit * self.size / EDITS;
            let css = css(theme, &format!("edit {edit} of turn {}", self.number));
            let sent = Instant::now();
            edit_theme(self.cluster, theme, &css).await?;
            self.running.during(changes.until(|written| served_css(written) == Some(&css))).await?;
            waits.push(sent.elapsed().as_secs_f64() * 1e3);
        }
        self.running.quiet().await?;
        Ok(vec![
            (CPU_PER_EDIT, (self.running.cpu()? - cpu) * 1e3 / EDITS as f64),
            ("edit to write, p99 (ms)", percentile(&waits, 99)),
            ("writes per edit", (self.cluster.writes().await? - writes) / EDITS as f64),
        ])
    }

    /// Every hundredth update is to a theme, and so is the last: serving that one shows that all were read.
    async fn churn(&mut self) -> Result<Figures> {
        let (cluster, number) = (self.cluster, self.number);
        let themes = (self.size * 2).div_ceil(100);
        let updates = themes * 100;
        let new_css = |theme| css(theme, &format!("churn of turn {number}"));
        let mut awaited: HashSet<_> = (0..themes).map(new_css).collect();
        let mut changes = cluster.watch(&path(NAMESPACE, "configmaps")).await?;
        let cpu = self.running.cpu()?;
        let send = each(0..updates, async |update| {
            if update % 100 == 99 {
                return edit_theme(cluster, update / 100, &new_css(update / 100)).await;
            }
            let bystander = format!("{}/app-{}", path("apps", "configmaps"), update % BYSTANDERS);
            cluster.merge(&bystander, "helm", &json!({"data": {"revision": format!("{number}.{update}")}})).await
        });
        let served =
            changes.until(|written| served_css(written).is_some_and(|css| awaited.remove(css)) && awaited.is_empty());
        self.running.during(async { tokio::try_join!(send, served) }).await?;
        self.running.quiet().await?;
        Ok(vec![("CPU per event (µs)", (self.running.cpu()? - cpu) * 1e6 / updates as f64)])
    }
}

async fn edit_theme(cluster: &Cluster, theme: usize, css: &str) -> Result<Value> {
    let theme = format!("{}/theme-{theme}", path(NAMESPACE, "configmaps"));
    cluster.merge(&theme, "helm", &json!({"data": {"style.css": css}})).await
}

fn served_css(config_map: &Value) -> Option<&str> {
    name(config_map).ends_with("-html").then(|| text(&config_map["data"]["style.css"]))
}
