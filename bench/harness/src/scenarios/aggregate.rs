//! One reconciler renders all Ingresses of its class into one ConfigMap, and they are edited one at a time. A tenth
//! of the Ingresses are of its class, since a ConfigMap holds only 1 MiB; a class cannot be watched, so all are cached.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{CPU_PER_EDIT, MEMORY, Plan, Scenario};
use crate::{
    cluster::{Changes, Cluster, each, name, text},
    contender::Job,
    inputs::pages::path,
    report::Report,
    running::Running,
};

const EDITS: usize = 40;
const BACKENDS: usize = 100;
const NAMESPACE: &str = "shop";
const ONE_IN: usize = 10;

pub(super) async fn run(plan: &Plan, report: &mut Report) -> Result<()> {
    let cluster = Cluster::seeded(&format!("ingresses-{}", plan.size), async || seed(plan.size).await).await?;
    cluster.warm([path(NAMESPACE, "ingresses")]).await?;
    let edited = |edit| edit * plan.size / EDITS / ONE_IN * ONE_IN;
    let mut first = None;
    for contender in plan.turns() {
        let mut changes = cluster.watch(&path("default", "configmaps")).await?;
        let mut ingresses = cluster.watch(&path(NAMESPACE, "ingresses")).await?;
        let mut running = Running::start(contender, Job::Aggregate, &cluster)?;
        let mut conf = running.during(rendered(&mut changes, "site-0.")).await?;
        // Each contender makes a new Service, so each must publish a new address in every Ingress of its class.
        let mut unpublished: HashSet<_> = (0..plan.size).step_by(ONE_IN).map(|index| format!("site-{index}")).collect();
        running.during(ingresses.until(|ingress| unpublished.remove(name(ingress)) && unpublished.is_empty())).await?;
        drop(ingresses);
        running.quiet().await?;
        let (writes, cpu) = (cluster.writes().await?, running.cpu()?);
        for edit in 0..EDITS {
            let route = format!("/edit-{edit:03}");
            reroute(&cluster, edited(edit), &route).await?;
            conf = running.during(rendered(&mut changes, &route)).await?;
        }
        running.quiet().await?;
        let figures = [
            (CPU_PER_EDIT, (running.cpu()? - cpu) * 1e3 / EDITS as f64),
            (MEMORY, running.peak_memory()?),
            ("writes per edit", (cluster.writes().await? - writes) / EDITS as f64),
        ];
        drop(running);
        let (other, expected) = first.get_or_insert_with(|| (contender, conf.clone()));
        let difference = conf.lines().zip(expected.lines()).find(|(ours, theirs)| ours != theirs);
        ensure!(conf == *expected, "{contender} and {other} rendered different configurations: {difference:?}");
        report.add(Scenario::Aggregate, plan.size, contender, &figures);
        for edit in 0..EDITS {
            reroute(&cluster, edited(edit), "/shop").await?;
        }
        for plural in ["configmaps", "deployments", "services"] {
            cluster.delete(&format!("{}/gateway", path("default", plural))).await?;
        }
    }
    Ok(())
}

/// The configuration from its first site on, once it mentions `expected`. What comes before does not depend on input.
async fn rendered(changes: &mut Changes, expected: &str) -> Result<String> {
    let mut conf = String::new();
    changes
        .until(|config_map| {
            conf = text(&config_map["data"]["nginx.conf"]).into();
            name(config_map) == "gateway" && conf.contains(expected)
        })
        .await?;
    Ok(conf.split_off(conf.find("site-0.").unwrap_or_default()))
}

async fn reroute(cluster: &Cluster, index: usize, route: &str) -> Result<Value> {
    let ingress = format!("{}/site-{index}", path(NAMESPACE, "ingresses"));
    cluster.merge(&ingress, "helm", &json!({"spec": {"rules": rules(index, route)}})).await
}

fn rules(index: usize, route: &str) -> Value {
    let backend =
        json!({"service": {"name": format!("backend-{}", index / ONE_IN % BACKENDS), "port": {"number": 80}}});
    let paths = [json!({"path": route, "pathType": "Prefix", "backend": backend})];
    json!([{"host": format!("site-{index}.example.com"), "http": {"paths": paths}}])
}

async fn seed(size: usize) -> Result<Cluster> {
    let cluster = Cluster::empty().await?;
    cluster.create_namespace(NAMESPACE, json!({})).await?;
    each(0..BACKENDS, async |index| {
        let name = format!("backend-{index}");
        let service = json!({"metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}});
        cluster.create(&path(NAMESPACE, "services"), "helm", &service).await
    })
    .await?;
    each(0..size, async |index| {
        let name = format!("site-{index}");
        let ingress = json!({
            "metadata": {
                "name": name,
                "labels": {"app.kubernetes.io/instance": name, "app.kubernetes.io/managed-by": "Helm"},
                "annotations": {"meta.helm.sh/release-name": name, "meta.helm.sh/release-namespace": NAMESPACE},
            },
            "spec": {"ingressClassName": if index % ONE_IN == 0 { "trueup" } else { "other" }, "rules": rules(index, "/shop")},
        });
        cluster.create(&path(NAMESPACE, "ingresses"), "helm", &ingress).await
    })
    .await?;
    Ok(cluster)
}
