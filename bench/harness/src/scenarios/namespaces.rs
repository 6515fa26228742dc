//! Many selected namespaces, a page in each, and then more namespaces gain the label. A first pass is seen from
//! outside by its first write, so the wait that is reported is an upper bound.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{MEMORY, Plan, Scenario};
use crate::{
    cluster::{Cluster, each},
    contender::Job,
    inputs::pages::{self, path},
    report::{Report, percentile},
    running::Running,
};

const LATECOMERS: usize = 20;
const SELECTED: Job = Job::WebPage(&["--watch-namespace-selector", "pages=on"]);

pub(super) async fn run(plan: &Plan, report: &mut Report) -> Result<()> {
    for contender in plan.turns() {
        let cluster = Cluster::seeded(&format!("namespaces-{}", plan.size), async || seed(plan.size).await).await?;
        pages::warm(&cluster).await?;
        let mut changes = cluster.watch("/apis/example.com/v1/webpages").await?;
        let mut running = Running::start(contender, SELECTED, &cluster)?;
        running.during(pages::served(&mut changes, plan.size)).await?;
        running.quiet().await?;
        let mut waits = Vec::new();
        for team in plan.size..plan.size + LATECOMERS {
            let namespace = format!("team-{team}");
            let config_maps = path(&namespace, "configmaps");
            ensure!(cluster.list(&config_maps).await?.is_empty(), "{namespace} was served before it was selected");
            let mut written = cluster.watch(&config_maps).await?;
            let sent = Instant::now();
            let label = json!({"metadata": {"labels": {"pages": "on"}}});
            cluster.merge(&format!("/api/v1/namespaces/{namespace}"), "kubectl-label", &label).await?;
            running.during(written.until(|_| true)).await?;
            waits.push(sent.elapsed().as_secs_f64() * 1e3);
            running
                .during(changes.until(|page| page["metadata"]["namespace"] == *namespace && pages::is_served(page)))
                .await?;
        }
        let figures = [
            ("connections", running.connections(cluster.port()?)? as f64),
            (MEMORY, running.peak_memory()?),
            ("label to first write, median (ms)", percentile(&waits, 50)),
            ("label to first write, worst (ms)", percentile(&waits, 100)),
        ];
        report.add(Scenario::Namespaces, plan.size, contender, &figures);
    }
    Ok(())
}

async fn seed(size: usize) -> Result<Cluster> {
    let cluster = pages::cluster_with_crd().await?;
    each(0..size + LATECOMERS, async |team| {
        let namespace = format!("team-{team}");
        cluster.create_namespace(&namespace, json!({"pages": if team < size { "on" } else { "off" }})).await?;
        pages::create_page(&cluster, &namespace, "home", None).await
    })
    .await?;
    Ok(cluster)
}
