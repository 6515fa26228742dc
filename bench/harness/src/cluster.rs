//! A control plane started from a seeded state, the harness's own requests to it, and the API server's request counts.
//! A state is an etcd data folder under `target/bench/states`, made once; runs change only a copy of it.

use std::{cell::Cell, fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream::LocalBoxStream};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::Client;
use serde_json::{Value, json};
use trueup_test::{ControlPlane, ScratchDir};

use crate::work_dir;

/// As many requests at a time as each contender has passes.
const CONCURRENCY: usize = 16;

/// The API server's housekeeping touches none of these once it is ready.
const COUNTED: [&str; 7] = ["webpages", "configmaps", "deployments", "services", "ingresses", "events", "pods"];

pub(crate) struct Cluster {
    pub(crate) plane: ControlPlane,
    client: Client,
    own_writes: Cell<u64>,
    data: ScratchDir,
}

impl Cluster {
    pub(crate) async fn empty() -> Result<Self> {
        Self::start(ScratchDir::new()?).await
    }

    /// Starts on a copy of the named state. If there is none yet, `seed` first makes a cluster that is in that state.
    pub(crate) async fn seeded(name: &str, seed: impl AsyncFnOnce() -> Result<Self>) -> Result<Self> {
        let state = work_dir("states")?.join(name);
        if !state.exists() {
            eprintln!("seeding {}", state.display());
            let Self { plane, data, .. } = seed().await.with_context(|| format!("could not seed {name}"))?;
            drop(plane);
            let partial = work_dir("states/partial")?;
            fs::remove_dir_all(&partial)?;
            copy(data.path(), &partial)?;
            fs::rename(partial, &state)?;
        }
        let data = ScratchDir::new()?;
        copy(&state.join("member"), data.path())?;
        Self::start(data).await
    }

    async fn start(data: ScratchDir) -> Result<Self> {
        let plane = ControlPlane::builder().api_server_only().data_dir(data.path());
        let plane = plane.api_server_flag("--enable-priority-and-fairness=false").start().await?;
        Ok(Self { client: plane.client(), plane, own_writes: Cell::new(0), data })
    }

    pub(crate) fn port(&self) -> Result<u16> {
        self.plane.config().cluster_url.port_u16().context("the API server's address has no port")
    }

    async fn send(&self, method: Method, path: &str, media: &str, body: Option<&Value>) -> Result<Value> {
        self.own_writes.update(|count| count + u64::from(method != Method::GET));
        let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let request = Request::builder().method(&method).uri(path).header(CONTENT_TYPE, media).body(body)?;
        self.client.request(request).await.with_context(|| format!("{method} {path}"))
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, "application/json", None).await
    }

    pub(crate) async fn create(&self, collection: &str, manager: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, &format!("{collection}?fieldManager={manager}"), "application/json", Some(object)).await
    }

    pub(crate) async fn apply(&self, path: &str, manager: &str, object: &Value) -> Result<Value> {
        let path = format!("{path}?fieldManager={manager}&force=true");
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", Some(object)).await
    }

    pub(crate) async fn merge(&self, path: &str, manager: &str, patch: &Value) -> Result<Value> {
        let path = format!("{path}?fieldManager={manager}");
        self.send(Method::PATCH, &path, "application/merge-patch+json", Some(patch)).await
    }

    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, "application/json", None).await.map(drop)
    }

    pub(crate) async fn create_namespace(&self, name: &str, labels: Value) -> Result<()> {
        let namespace = json!({"metadata": {"name": name, "labels": labels}});
        self.create("/api/v1/namespaces", "kubectl-create", &namespace).await.map(drop)
    }

    pub(crate) async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(collection).await?["items"].take())?)
    }

    /// Returns once the API server's own cache of each collection is loaded, so that no contender waits for that.
    pub(crate) async fn warm(&self, collections: impl IntoIterator<Item = String>) -> Result<()> {
        for collection in collections {
            let path = format!("{collection}?resourceVersion=0&fieldSelector=metadata.name=none");
            self.get(&path).await?;
        }
        Ok(())
    }

    /// Follows a collection from now on.
    pub(crate) async fn watch(&self, collection: &str) -> Result<Changes> {
        let now = self.get(&format!("{collection}?limit=1")).await?;
        let path = format!("{collection}?watch=true&resourceVersion={}", text(&now["metadata"]["resourceVersion"]));
        let lines = self.client.request_stream(Request::get(path).body(Vec::new())?).await?.lines();
        Ok(Changes(lines.boxed_local()))
    }

    /// The writes that the API server has counted, less the harness's.
    pub(crate) async fn writes(&self) -> Result<f64> {
        let metrics = self.client.request_text(Request::get("/metrics").body(Vec::new())?).await?;
        Ok(count_writes(&metrics) - self.own_writes.get() as f64)
    }
}

pub(crate) struct Changes(LocalBoxStream<'static, std::io::Result<String>>);

impl Changes {
    /// Returns when a created or changed object satisfies `done`.
    pub(crate) async fn until(&mut self, mut done: impl FnMut(&Value) -> bool) -> Result<()> {
        loop {
            let next = tokio::time::timeout(Duration::from_mins(1), self.0.try_next()).await;
            let line = next
                .context("the awaited write did not come in a minute")??
                .context("the API server closed the harness's watch")?;
            let event: Value = serde_json::from_str(&line)?;
            ensure!(event["type"] != "ERROR", "the harness's watch failed: {}", event["object"]["message"]);
            if event["type"] != "DELETED" && done(&event["object"]) {
                return Ok(());
            }
        }
    }
}

/// Does `work` for each item, several at a time.
pub(crate) async fn each<T, R>(items: impl IntoIterator<Item = T>, work: impl AsyncFn(T) -> Result<R>) -> Result<()> {
    let work = &work;
    futures::stream::iter(items)
        .map(Ok)
        .try_for_each_concurrent(CONCURRENCY, |item| async move { work(item).await.map(drop) })
        .await
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn count_writes(metrics: &str) -> f64 {
    let any = |labels: &str, label: &str, values: &[&str]| {
        values.iter().any(|value| labels.contains(&format!(",{label}=\"{value}\"")))
    };
    (metrics.lines())
        .filter_map(|line| line.strip_prefix("apiserver_request_total{")?.rsplit_once("} "))
        .filter(|(labels, _)| any(labels, "resource", &COUNTED) && !any(labels, "verb", &["GET", "LIST", "WATCH"]))
        .filter_map(|(_, count)| count.parse::<f64>().ok())
        .sum()
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let status = Command::new("cp").arg("-pR").args([from, to]).status()?;
    ensure!(status.success(), "could not copy {} to {}", from.display(), to.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn refused_writes_count_but_reads_and_housekeeping_do_not() {
        let metrics = r#"
apiserver_request_total{code="201",resource="services",subresource="",verb="APPLY"} 3
apiserver_request_total{code="409",resource="webpages",subresource="status",verb="PUT"} 1e+03
apiserver_request_total{code="200",resource="services",subresource="",verb="LIST"} 7
apiserver_request_total{code="200",resource="leases",subresource="",verb="PUT"} 9
"#;
        assert_eq!(super::count_writes(metrics), 1003.0);
    }
}
