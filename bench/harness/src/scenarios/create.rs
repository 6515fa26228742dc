//! An operator starts on pages that nobody has served. The clock runs from its launch to the last page's status.

use std::time::Instant;

use anyhow::{Context, Result};

use super::{CPU, MEMORY, Plan, Scenario};
use crate::{
    contender::{Contender, Job},
    inputs::pages::{self, NAMESPACE, path},
    report::Report,
    running::Running,
};

pub(super) async fn run(plan: &Plan, report: &mut Report) -> Result<()> {
    for contender in plan.turns() {
        let cluster = pages::new_pages(plan.size).await?;
        pages::prepare(&cluster, contender).await?;
        let before = cluster.writes().await?;
        let mut changes = cluster.watch(&path(NAMESPACE, "webpages")).await?;
        let served = pages::served(&mut changes, plan.size);
        let figures = if contender == Contender::BareClient {
            let started = Instant::now();
            tokio::try_join!(pages::serve_with_bare_client(&cluster), served)?;
            vec![("time (s)", started.elapsed().as_secs_f64())]
        } else {
            let mut running = Running::start(contender, Job::WebPage(&[]), &cluster)?;
            running.during(served).await?;
            let time = running.started.elapsed().as_secs_f64();
            running.quiet().await?;
            let (cpu, memory) = (running.cpu()?, running.peak_memory()?);
            let writes = (cluster.writes().await? - before) / plan.size as f64;
            vec![(CPU, cpu), (MEMORY, memory), ("writes per page", writes), ("time (s)", time)]
        };
        pages::audit(&cluster).await.with_context(|| format!("{contender} left the wrong state"))?;
        report.add(Scenario::Create, plan.size, contender, &figures);
    }
    Ok(())
}
