//! Serves a proxy's connections, and carries each request to the API server and back through the scripted faults.
//! Headers pass unchanged, so the server sees the caller's own identity.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use http::{StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use kube::client::ConfigExt;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
    time::Instant,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer},
};

use super::{Fault, Request, faults::Script, traffic::Traffic};
use crate::{
    Access,
    access::{HttpClient, http_client},
};

/// What kube-apiserver allows on one HTTP/2 connection by default.
const MAX_STREAMS: u32 = 100;

pub(super) type Response = http::Response<UnsyncBoxBody<Bytes, anyhow::Error>>;

#[derive(Clone)]
pub(super) struct Relay {
    pub(super) traffic: Traffic,
    pub(super) script: Script,
    /// Freezes the connections that are open when it is notified.
    pub(super) freeze: Arc<Notify>,
    tls: TlsAcceptor,
    upstream: HttpClient,
    upstream_url: String,
}

impl Relay {
    pub(super) fn new(server: &Access) -> Result<Self> {
        let identity = &server.site.tls;
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        // Whichever cryptography the user chose for `kube`.
        let provider = server.config().rustls_client_config()?.crypto_provider().clone();
        let mut tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self {
            traffic: Traffic::default(),
            script: Script::default(),
            freeze: Arc::default(),
            tls: Arc::new(tls).into(),
            upstream: http_client(&server.config())?,
            upstream_url: server.url(),
        })
    }

    /// Accepts connections. Dropping the future closes them all.
    pub(super) async fn serve(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = connections.spawn(self.clone().connection(stream)),
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
            while connections.try_join_next().is_some() {}
        }
    }

    async fn connection(self, stream: TcpStream) -> Result<()> {
        let _open = self.traffic.connection();
        let frozen = self.freeze.notified();
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(self.tls.accept(stream).await?);
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http2().max_concurrent_streams(MAX_STREAMS);
        let relay = self.clone();
        let serving = server.serve_connection(stream, service_fn(move |request| relay.clone().exchange(request)));
        tokio::pin!(serving);
        tokio::select! {
            biased;
            () = frozen => std::future::pending().await,
            _ = &mut serving => Ok(()),
        }
    }

    /// An error breaks the caller's connection, or its HTTP/2 stream.
    async fn exchange(self, incoming: http::Request<Incoming>) -> Result<Response> {
        let (head, body) = incoming.into_parts();
        let mut request = Request::parse(&head, body.collect().await?.to_bytes());
        self.traffic.arrive(&mut request);
        let _in_flight = self.traffic.in_flight(&request);
        let Some((fault, scripted)) = self.script.fault_for(&request) else {
            return self.forward(&head, &mut request).await;
        };

        let response = match fault {
            Fault::DelayResponse(_) | Fault::HoldResponse | Fault::DropResponse => {
                Some(self.forward(&head, &mut request).await?)
            }
            _ => None,
        };
        match fault {
            Fault::DelayRequest(delay) | Fault::DelayResponse(delay) => {
                scripted.detain(&request, Some(Instant::now() + delay)).await;
            }
            Fault::HoldRequest | Fault::HoldResponse => scripted.detain(&request, None).await,
            Fault::DropRequest | Fault::DropResponse => {
                scripted.record(&request);
                bail!("the test dropped this exchange");
            }
            Fault::Status(code) => {
                request.status = Some(code);
                self.traffic.amend(request.id, |record| record.status = Some(code));
                scripted.record(&request);
                return refusal(&request, code);
            }
        }
        match response {
            Some(response) => Ok(response),
            None => self.forward(&head, &mut request).await,
        }
    }

    async fn forward(&self, head: &http::request::Parts, request: &mut Request) -> Result<Response> {
        let mut head = head.clone();
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        head.uri = format!("{}{path}", self.upstream_url).parse()?;
        head.version = http::Version::HTTP_11;
        head.extensions.clear();
        head.headers.remove(header::HOST);
        head.headers.remove(header::TRANSFER_ENCODING);
        let outgoing = http::Request::from_parts(head, Full::new(request.body.clone()));
        // In a task of its own, so that a write whose caller dies is still seen through, and recorded.
        let response = tokio::spawn(self.clone().fetch(outgoing, request.clone())).await??;
        request.status = Some(response.status().as_u16());
        Ok(response)
    }

    async fn fetch(self, outgoing: http::Request<Full<Bytes>>, request: Request) -> Result<Response> {
        let _in_flight = self.traffic.in_flight(&request);
        let mut response = self.upstream.request(outgoing).await?;
        response.headers_mut().remove(header::TRANSFER_ENCODING);
        self.traffic.amend(request.id, |record| record.status = Some(response.status().as_u16()));
        if request.verb == "watch" && response.status().is_success() {
            return Ok(self.stream(request, response));
        }
        let (head, body) = response.into_parts();
        let body = body.collect().await?.to_bytes();
        self.traffic.amend(request.id, |record| record.response_bytes = body.len());
        Ok(Response::from_parts(head, whole(body)))
    }
}

fn whole(body: Bytes) -> UnsyncBoxBody<Bytes, anyhow::Error> {
    Full::new(body).map_err(|never| match never {}).boxed_unsync()
}

fn refusal(request: &Request, code: u16) -> Result<Response> {
    let mut response = http::Response::builder().header(header::CONTENT_TYPE, "application/json");
    if code == 410 && request.verb == "watch" {
        return Ok(response.body(whole(expired_event()))?);
    }
    if code == 429 {
        response = response.header(header::RETRY_AFTER, "1");
    }
    let reason = match code {
        410 => "Expired".into(),
        422 => "Invalid".into(),
        500 => "InternalError".into(),
        504 => "Timeout".into(),
        _ => StatusCode::from_u16(code)?.canonical_reason().unwrap_or_default().replace(' ', ""),
    };
    let status = failure(code, &reason, &format!("the test's proxy refused to {request}: {reason}"));
    Ok(response.status(code).body(whole(status.to_string().into()))?)
}

pub(super) fn expired_event() -> Bytes {
    format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", failure(410, "Expired", "too old resource version")).into()
}

fn failure(code: u16, reason: &str, message: &str) -> Value {
    json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {},
        "status": "Failure", "message": message, "reason": reason, "code": code,
    })
}
