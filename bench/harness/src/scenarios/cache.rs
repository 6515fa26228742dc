//! What it costs to hold every object of a kind: from a list, from a watch alone, and through a second list.

use anyhow::Result;
use serde_json::json;
use trueup_test::Signal;

use super::{CPU, MEMORY, Plan};
use crate::{cluster::each, contender::Job, inputs::cached::Cached, report::Report, running::Running};

pub(super) async fn sync(plan: &Plan, kind: Cached, report: &mut Report) -> Result<()> {
    let cluster = kind.cluster(plan.size).await?;
    let marker = kind.marker_line(&cluster).await?;
    for contender in plan.turns() {
        let mut running = Running::start(contender, Job::Cache(kind.plural()), &cluster)?;
        running.prints(&marker).await?;
        let time = running.started.elapsed().as_secs_f64();
        running.quiet().await?;
        let figures = [(CPU, running.cpu()?), (MEMORY, running.peak_memory()?), ("time to sync (s)", time)];
        report.add(plan.scenarios[0], plan.size, contender, &figures);
    }
    Ok(())
}

pub(super) async fn from_empty(plan: &Plan, report: &mut Report) -> Result<()> {
    for contender in plan.turns() {
        let cluster = Cached::Pods.cluster(0).await?;
        let mut running = Running::start(contender, Job::Cache("pods"), &cluster)?;
        running.synced().await?;
        Cached::Pods.fill(&cluster, plan.size).await?;
        running.prints(&Cached::Pods.marker_line(&cluster).await?).await?;
        running.quiet().await?;
        report.add(plan.scenarios[0], plan.size, contender, &[(CPU, running.cpu()?), (MEMORY, running.peak_memory()?)]);
    }
    Ok(())
}

pub(super) async fn relist(plan: &Plan, report: &mut Report) -> Result<()> {
    let pods = Cached::Pods;
    let cluster = pods.cluster(plan.size).await?;
    for contender in plan.turns() {
        let mut running = Running::start(contender, Job::Cache("pods"), &cluster)?;
        running.synced().await?;
        running.quiet().await?;
        let before = running.cpu()?;
        // A restarted API server refuses a watch from before the last write, of whatever kind. The contender sleeps
        // through the restart, so that it is not backing off when the changes begin.
        running.signal(Signal::STOP);
        cluster
            .merge(
                "/api/v1/namespaces/default",
                "kubectl-label",
                &json!({"metadata": {"labels": {"run": fastrand::u64(..).to_string()}}}),
            )
            .await?;
        cluster.plane.restart_api_server().await?;
        cluster.warm([pods.collection("default")]).await?;
        running.signal(Signal::CONT);
        each((1..plan.size).step_by(10), async |index| pods.touch(&cluster, index).await).await?;
        pods.touch(&cluster, 0).await?;
        running.prints(&pods.marker_line(&cluster).await?).await?;
        running.quiet().await?;
        let figures = [(CPU, running.cpu()? - before), (MEMORY, running.peak_memory()?)];
        report.add(plan.scenarios[0], plan.size, contender, &figures);
    }
    Ok(())
}
