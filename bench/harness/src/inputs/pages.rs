//! WebPages, each naming a theme of its own, and the objects that every contender must make of them. The bare client
//! writes those very objects, and the audit looks for them.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use kube::CustomResourceExt;
use serde_json::{Value, json};
use trueup_glue::{Glue, GlueOperator};
use trueup_test::Manifest;
use webpage_operator::WebPage;

use super::settings;
use crate::{
    cluster::{Changes, Cluster, each, name, text},
    contender::Contender,
};

pub(crate) const NAMESPACE: &str = "pages";
/// How many ConfigMaps in the namespace `apps` have nothing to do with any page.
pub(crate) const BYSTANDERS: usize = 100;
/// The field manager and label that all peers use.
const PEER: &str = "peer";

/// The path of a collection.
pub(crate) fn path(namespace: &str, plural: &str) -> String {
    let group = match plural {
        "webpages" => "apis/example.com",
        "deployments" => "apis/apps",
        "ingresses" => "apis/networking.k8s.io",
        _ => "api",
    };
    format!("/{group}/v1/namespaces/{namespace}/{plural}")
}

pub(crate) async fn warm(cluster: &Cluster) -> Result<()> {
    cluster.warm(["webpages", "configmaps", "deployments", "services"].map(|plural| path(NAMESPACE, plural))).await
}

pub(crate) async fn cluster_with_crd() -> Result<Cluster> {
    let cluster = Cluster::empty().await?;
    cluster.plane.install_crd(WebPage::crd()).await?;
    Ok(cluster)
}

/// Installs what a contender needs besides its program.
pub(crate) async fn prepare(cluster: &Cluster, contender: Contender) -> Result<()> {
    if contender == Contender::TrueupGlue {
        cluster.plane.install_crd(Glue::crd()).await?;
        cluster.plane.install_crd(GlueOperator::crd()).await?;
        for manifest in Manifest::from_yaml(include_str!("../../../../examples/glue/webpage.yaml"))? {
            manifest.apply(&cluster.plane.client()).await?;
        }
    }
    Ok(())
}

/// A cluster with `size` pages that no operator has seen.
pub(crate) async fn new_pages(size: usize) -> Result<Cluster> {
    let cluster = Cluster::seeded(&format!("pages-{size}"), async || {
        let cluster = cluster_with_crd().await?;
        each([NAMESPACE, "apps"], async |namespace| cluster.create_namespace(namespace, json!({})).await).await?;
        each(0..BYSTANDERS, async |index| {
            let data = json!({"app.conf": settings(&mut Rng::with_seed(index as u64), 1000)});
            let bystander = json!({"metadata": {"name": format!("app-{index}")}, "data": data});
            cluster.create(&path("apps", "configmaps"), "helm", &bystander).await
        })
        .await?;
        each(0..size, async |index| {
            let theme = json!({"metadata": {"name": format!("theme-{index}")}, "data": {"style.css": css(index, "")}});
            cluster.create(&path(NAMESPACE, "configmaps"), "helm", &theme).await?;
            create_page(&cluster, NAMESPACE, &format!("page-{index}"), Some(index)).await
        })
        .await?;
        Ok(cluster)
    })
    .await?;
    warm(&cluster).await?;
    Ok(cluster)
}

pub(crate) async fn create_page(cluster: &Cluster, namespace: &str, name: &str, theme: Option<usize>) -> Result<Value> {
    let html = format!(
        "<!doctype html><html><head><title>{name}</title><link rel=\"stylesheet\" href=\"style.css\"></head>\
         <body><h1>{name}</h1><p>Opening hours, prices and directions for {name}.</p></body></html>"
    );
    let mut page = json!({
        "apiVersion": "example.com/v1", "kind": "WebPage", "metadata": {"name": name}, "spec": {"html": html},
    });
    if let Some(index) = theme {
        page["spec"]["theme"] = format!("theme-{index}").into();
    }
    cluster.create(&path(namespace, "webpages"), "kubectl-create", &page).await
}

pub(crate) fn css(theme: usize, edit: &str) -> String {
    let [ink, paper] = [0, 1].map(|salt| Rng::with_seed(theme as u64 * 2 + salt).u32(..1 << 24));
    format!("body {{ color: #{ink:06x}; background: #{paper:06x}; font: 16px/1.5 sans-serif }} /* {edit} */")
}

/// A page's children, by their plural.
pub(crate) fn children(page: &Value, css: &str) -> [(&'static str, Value); 3] {
    let app = name(page);
    let html = format!("{app}-html");
    let owner = json!({
        "apiVersion": "example.com/v1", "kind": "WebPage", "name": app, "uid": page["metadata"]["uid"], "controller": true,
    });
    let metadata = |name: &str| json!({"name": name, "ownerReferences": [owner]});
    let data = json!({"index.html": page["spec"]["html"], "style.css": css});
    let server = json!({
        "replicas": 1,
        "selector": {"matchLabels": {"app": app}},
        "template": {"metadata": {"labels": {"app": app}}, "spec": {
            "containers": [{
                "name": "nginx", "image": "nginx:1.29-alpine", "ports": [{"containerPort": 80}],
                "volumeMounts": [{"name": "html", "mountPath": "/usr/share/nginx/html"}],
            }],
            "volumes": [{"name": "html", "configMap": {"name": html}}],
        }},
    });
    let service = json!({"selector": {"app": app}, "ports": [{"port": 80}]});
    [
        ("configmaps", json!({"metadata": metadata(&html), "data": data})),
        ("deployments", json!({"metadata": metadata(app), "spec": server})),
        ("services", json!({"metadata": metadata(app), "spec": service})),
    ]
}

/// Sends the four writes for each new page, and leaves the cluster as any of the peers would.
pub(crate) async fn serve_with_bare_client(cluster: &Cluster) -> Result<()> {
    each(cluster.list(&path(NAMESPACE, "webpages")).await?, async |page| {
        let theme = text(&page["spec"]["theme"]).trim_start_matches("theme-").parse()?;
        let types = [("v1", "ConfigMap"), ("apps/v1", "Deployment"), ("v1", "Service")];
        for ((plural, mut child), (version, kind)) in children(&page, &css(theme, "")).into_iter().zip(types) {
            (child["apiVersion"], child["kind"]) = (version.into(), kind.into());
            child["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": PEER});
            cluster.apply(&format!("{}/{}", path(NAMESPACE, plural), name(&child)), PEER, &child).await?;
        }
        let conditions = [("Ready", "False"), ("Reconciling", "True"), ("Stalled", "False")].map(|(kind, status)| {
            json!({
                "type": kind, "status": status, "reason": "Progressing", "message": "", "observedGeneration": 1,
                "lastTransitionTime": page["metadata"]["creationTimestamp"],
            })
        });
        let status = json!({
            "apiVersion": "example.com/v1", "kind": "WebPage",
            "status": {"readyReplicas": 0, "observedGeneration": 1, "conditions": conditions},
        });
        cluster.apply(&format!("{}/{}/status", path(NAMESPACE, "webpages"), name(&page)), PEER, &status).await
    })
    .await
}

/// With no kubelet a Deployment is never ready, so a served page says that it is not.
pub(crate) fn is_served(page: &Value) -> bool {
    let conditions = page["status"]["conditions"].as_array().map(Vec::as_slice).unwrap_or_default();
    page["status"]["observedGeneration"] == page["metadata"]["generation"]
        && conditions.iter().any(|condition| condition["type"] == "Ready" && condition["status"] == "False")
}

/// Returns once `count` pages have been served.
pub(crate) async fn served(pages: &mut Changes, count: usize) -> Result<()> {
    let mut done = HashSet::new();
    pages
        .until(|page| is_served(page) && done.insert(text(&page["metadata"]["uid"]).to_owned()) && done.len() == count)
        .await
}

/// Fails unless each page is served and has exactly its children, with its theme as that is now.
pub(crate) async fn audit(cluster: &Cluster) -> Result<()> {
    let mut live = HashMap::new();
    for plural in ["configmaps", "deployments", "services", "ingresses"] {
        for mut object in cluster.list(&path(NAMESPACE, plural)).await? {
            object["metadata"]["managedFields"].take();
            live.insert((plural, name(&object).to_owned()), object);
        }
    }
    for page in cluster.list(&path(NAMESPACE, "webpages")).await? {
        ensure!(is_served(&page), "{} has the status {}", name(&page), page["status"]);
        let theme = live.remove(&("configmaps", text(&page["spec"]["theme"]).to_owned())).context("a theme is gone")?;
        for (plural, wanted) in children(&page, text(&theme["data"]["style.css"])) {
            let found = live.remove(&(plural, name(&wanted).to_owned())).unwrap_or_default();
            ensure!(covers(&found, &wanted), "{plural}/{} should cover {wanted}, but is {found}", name(&wanted));
        }
    }
    ensure!(live.is_empty(), "no page asks for {:?}", live.keys().take(5).collect::<Vec<_>>());
    Ok(())
}

/// Whether `found` has all of `wanted`. It may have more fields (defaults, stamps), but not more list items.
fn covers(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(key, value)| covers(&found[key], value)),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(found, wanted)| covers(found, wanted))
        }
        _ => found == wanted,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_audit_allows_defaults_but_no_missing_changed_or_extra_item() {
        let wanted = json!({"ports": [{"port": 80}]});
        assert!(covers(&json!({"type": "ClusterIP", "ports": [{"port": 80, "protocol": "TCP"}]}), &wanted));
        for found in [json!(null), json!({}), json!({"ports": [{"port": 81}]}), json!({"ports": [{"port": 80}, {}]})] {
            assert!(!covers(&found, &wanted), "{found}");
        }
    }
}
