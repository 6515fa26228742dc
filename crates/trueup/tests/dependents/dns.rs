//! A DNS provider on loopback, and an operator's client for it. It assigns random IDs and has no idempotency, so each
//! needless create leaves a duplicate.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{Request, StatusCode},
    routing::post,
};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::RwLock};
use trueup::{Dependent, External, ExternalRef, Failure, Result};

use crate::stage::Widget;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) host: String,
    pub(crate) address: String,
}

#[derive(Default)]
pub(crate) struct Zone {
    /// By ID, each with the key that it was created under.
    pub(crate) records: BTreeMap<String, (Record, String)>,
    /// The host of each record that was ever created.
    pub(crate) created: Vec<String>,
    pub(crate) reads: usize,
    pub(crate) down: bool,
    /// Reads show no record.
    pub(crate) lagging: bool,
    /// The hosts whose records outlast their deletion.
    pub(crate) lingering: BTreeSet<String>,
}

#[derive(Clone)]
pub(crate) struct Provider {
    address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    /// While it is locked for writing, a create acts and is not answered.
    pub(crate) answers: Arc<RwLock<()>>,
}

impl Provider {
    pub(crate) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let provider = Self { address: listener.local_addr().unwrap(), zone: Arc::default(), answers: Arc::default() };
        let routes = Router::new().route("/{verb}", post(serve)).with_state(provider.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        provider
    }

    pub(crate) fn zone(&self) -> MutexGuard<'_, Zone> {
        self.zone.lock()
    }

    /// Each record as `host=address`, in order.
    pub(crate) fn records(&self) -> Vec<String> {
        let show = |(record, _): &(Record, String)| format!("{}={}", record.host, record.address);
        let mut all: Vec<_> = self.zone().records.values().map(show).collect();
        all.sort();
        all
    }

    /// A client that expects a new record to show within `LAG` seconds.
    pub(crate) fn client<const LAG: u64>(&self) -> Dns<LAG> {
        Dns(self.address)
    }
}

async fn serve(
    State(provider): State<Provider>,
    Path(verb): Path<String>,
    Json(call): Json<Value>,
) -> Result<Json<Value>, StatusCode> {
    let answer = provider.zone().answer(&verb, &call)?;
    if verb == "create" {
        drop(provider.answers.read().await);
    }
    Ok(Json(answer))
}

impl Zone {
    fn answer(&mut self, verb: &str, call: &Value) -> Result<Value, StatusCode> {
        let [id, key] = ["id", "key"].map(|field| call[field].as_str().unwrap_or_default().to_owned());
        self.reads += usize::from(verb == "observe");
        Ok(match (verb, Record::deserialize(&call["record"]).ok()) {
            _ if self.down => return Err(StatusCode::SERVICE_UNAVAILABLE),
            ("observe" | "find", _) if self.lagging => Value::Null,
            ("observe", _) => json!(self.records.get(&id).map(|(record, _)| record)),
            ("find", _) => json!(self.records.iter().find(|(_, (_, tag))| *tag == key).map(|(id, _)| id)),
            ("create", Some(record)) if !record.host.contains('!') => {
                let id = format!("{:016x}", fastrand::u64(..));
                self.created.push(record.host.clone());
                self.records.insert(id.clone(), (record, key));
                id.into()
            }
            ("update", Some(record)) => {
                self.records.get_mut(&id).ok_or(StatusCode::NOT_FOUND)?.0 = record;
                Value::Null
            }
            ("delete", _) => {
                self.records.retain(|known, (record, _)| *known != id || self.lingering.contains(&record.host));
                Value::Null
            }
            _ => return Err(StatusCode::BAD_REQUEST),
        })
    }
}

pub(crate) struct Dns<const LAG: u64 = 0>(SocketAddr);

async fn call<T: serde::de::DeserializeOwned>(provider: SocketAddr, verb: &str, body: Value) -> Result<T> {
    let request = Request::post(format!("http://{provider}/{verb}")).header("content-type", "application/json");
    let request = request.body(Full::new(Bytes::from(body.to_string())))?;
    let response = Client::builder(TokioExecutor::new()).build_http().request(request).await?;
    match response.status() {
        StatusCode::OK => Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?),
        StatusCode::BAD_REQUEST => Err(Failure::terminal("the provider refuses that host")),
        status => Err(format!("the provider says {status}").into()),
    }
}

impl<const LAG: u64> External for Dns<LAG> {
    type Desired = Record;
    type Observed = Record;

    const LAG: Duration = Duration::from_secs(LAG);

    fn identity(&self, record: &Record) -> String {
        record.host.clone()
    }

    async fn create(&self, resource: &ExternalRef, record: &Record) -> Result<String> {
        call(self.0, "create", json!({"key": resource.key, "record": record})).await
    }

    async fn find(&self, resource: &ExternalRef) -> Result<Option<String>> {
        call(self.0, "find", json!({"key": resource.key})).await
    }

    async fn observe(&self, id: &str) -> Result<Option<Record>> {
        call(self.0, "observe", json!({"id": id})).await
    }

    fn matches(&self, desired: &Record, observed: &Record) -> bool {
        desired == observed
    }

    async fn update(&self, id: &str, record: &Record, _: &Record) -> Result<()> {
        call(self.0, "update", json!({"id": id, "record": record})).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        call(self.0, "delete", json!({"id": id})).await
    }

    fn is_ready(&self, record: &Record) -> bool {
        !record.address.starts_with('-')
    }
}

/// A client that cannot look a record up by its key.
pub(crate) struct Blind(pub(crate) Dns);

impl External for Blind {
    type Desired = Record;
    type Observed = Record;

    fn identity(&self, record: &Record) -> String {
        self.0.identity(record)
    }

    async fn create(&self, resource: &ExternalRef, record: &Record) -> Result<String> {
        self.0.create(resource, record).await
    }

    async fn observe(&self, id: &str) -> Result<Option<Record>> {
        self.0.observe(id).await
    }

    fn matches(&self, desired: &Record, observed: &Record) -> bool {
        self.0.matches(desired, observed)
    }

    async fn update(&self, id: &str, desired: &Record, observed: &Record) -> Result<()> {
        self.0.update(id, desired, observed).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.0.delete(id).await
    }
}

/// A record for each word of the Widget's text, whose address is the Widget's count.
pub(crate) fn hosts<E: External<Desired = Record>>(name: &str, client: E) -> Dependent<Widget, E> {
    Dependent::external(name, client, |widget: &Widget, _| {
        let record = |host: &str| Record { host: host.into(), address: widget.spec.count.to_string() };
        Ok(widget.spec.text.split_whitespace().map(record).collect::<Vec<_>>())
    })
}
