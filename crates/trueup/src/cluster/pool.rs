//! Connections to one server. Requests and watches share HTTP/2 connections, each filled to the limit that the server
//! announces on it: a stream beyond that would wait for a watch to end.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{Request, Response, Uri};
use hyper::{body::Incoming, client::conn::http2};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connection as _, HttpConnector},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::client::{Body, ConfigExt};
use parking_lot::Mutex;
use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};

use super::{
    Timeouts,
    socket::{Load, Socket, Waiting},
};

type Connector = HttpsConnector<BoxCloneSyncService<Uri, TokioIo<Socket>, std::io::Error>>;
type Driver = http2::Connection<<Connector as Service<Uri>>::Response, Body, TokioExecutor>;

/// Each open stream holds a reference to its connection, which is how they are counted.
struct Connection {
    sender: http2::SendRequest<Body>,
    driver: Arc<Mutex<Driver>>,
}

impl Connection {
    /// 0 until the server has said. kube-apiserver's default is 100.
    fn limit(&self) -> usize {
        self.driver.lock().current_max_send_streams()
    }
}

pub(super) struct Pool {
    connector: Connector,
    settings: http2::Builder<TokioExecutor>,
    connections: Mutex<Vec<Arc<Connection>>>,
    dialling: tokio::sync::Mutex<()>,
    load: Arc<Mutex<Load>>,
    /// For a server that declines HTTP/2: a connection for each request under way.
    http1: Client<HttpsConnector<HttpConnector>, Body>,
    declined: AtomicBool,
}

impl Pool {
    pub(super) fn new(config: &kube::Config, timeouts: Timeouts) -> Result<Self, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let tls = || -> Result<_, BoxError> {
            let tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
            Ok(match &config.tls_server_name {
                Some(name) => tls.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?)),
                None => tls,
            })
        };
        let mut settings = http2::Builder::new(TokioExecutor::new());
        // Pings find a dead connection before its watches give up, or they would be opened on it again.
        settings
            .timer(TokioTimer::new())
            .keep_alive_interval((timeouts.silence / 3).min(Duration::from_secs(30)))
            .keep_alive_timeout((timeouts.request / 2).min(Duration::from_secs(15)))
            .keep_alive_while_idle(true)
            .initial_max_send_streams(0)
            .initial_stream_window_size(512 << 10)
            .max_frame_size(64 << 10);
        let http1 = tls()?.enable_http1().wrap_connector(tcp.clone());
        let http1 = Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(http1);
        let (connections, dialling, declined) = Default::default();
        let load = Arc::<Mutex<Load>>::default();
        let shared = load.clone();
        let tcp = tcp.map_response(move |stream| TokioIo::new(Socket::new(stream.into_inner(), shared)));
        let connector =
            tls()?.enable_all_versions().wrap_connector(BoxCloneSyncService::new(tcp.map_err(std::io::Error::other)));
        Ok(Self { connector, settings, connections, dialling, load, http1, declined })
    }

    /// The response's extensions hold its place on the connection: keep them for as long as the body.
    pub(super) async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (mut resent, _waiting) = (false, Waiting::new(&self.load));
        while let Some(connection) = self.connection(request.uri()).await? {
            let mut error = match connection.sender.clone().try_send_request(request).await {
                Ok(mut response) => {
                    response.extensions_mut().insert(connection);
                    return Ok(response);
                }
                Err(error) => error,
            };
            // A connection that the server has just closed gives the request back unsent.
            match error.take_message().filter(|_| !resent) {
                Some(unsent) => (request, resent) = (unsent, true),
                None => return Err(error.into_error().into()),
            }
        }
        Ok(self.http1.request(request).await?)
    }

    /// A connection with room for one more stream, or `None` if the server has no HTTP/2.
    async fn connection(&self, server: &Uri) -> Result<Option<Arc<Connection>>, BoxError> {
        if let Some(connection) = self.with_room() {
            return Ok(Some(connection));
        }
        // One at a time, or a burst of requests would open a connection each.
        let _alone = self.dialling.lock().await;
        match self.with_room() {
            None if !self.declined.load(Ordering::Relaxed) => Box::pin(self.dial(server)).await,
            found => Ok(found),
        }
    }

    /// Also lets go of the connections that are closed, and of all idle ones but the first.
    fn with_room(&self) -> Option<Arc<Connection>> {
        let (mut connections, mut has_spare) = (self.connections.lock(), false);
        connections.retain(|connection| {
            !connection.sender.is_closed()
                && (Arc::strong_count(connection) > 1 || !std::mem::replace(&mut has_spare, true))
        });
        connections.iter().find(|connection| Arc::strong_count(connection) <= connection.limit()).cloned()
    }

    async fn dial(&self, server: &Uri) -> Result<Option<Arc<Connection>>, BoxError> {
        let stream = self.connector.clone().oneshot(server.clone()).await?;
        if !stream.connected().is_negotiated_h2() {
            self.declined.store(true, Ordering::Relaxed);
            return Ok(None);
        }
        let (sender, driver) = self.settings.handshake(stream).await?;
        let driver = Arc::new(Mutex::new(driver));
        let connection = Arc::new(Connection { sender, driver: driver.clone() });
        tokio::spawn(std::future::poll_fn(move |cx| Pin::new(&mut *driver.lock()).poll(cx).map(drop)));
        // The limit is in the server's first frame, of whose arrival hyper gives no notice.
        while connection.limit() == 0 && !connection.sender.is_closed() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.connections.lock().push(connection.clone());
        Ok(Some(connection))
    }
}
