//! Plain HTTP, for the endpoints that an operator serves.

use std::net::SocketAddr;

use http::Request;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::Value;

/// The status and the body of the answer.
pub(crate) async fn send(request: Request<String>) -> (u16, String) {
    let response = Client::builder(TokioExecutor::new()).build_http().request(request).await.unwrap();
    let status = response.status().as_u16();
    (status, String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap())
}

pub(crate) async fn get(address: SocketAddr, path: &str) -> (u16, String) {
    send(Request::get(format!("http://{address}{path}")).body(String::new()).unwrap()).await
}

/// Null if the answer is not JSON.
pub(crate) async fn json(address: SocketAddr, path: &str) -> Value {
    serde_json::from_str(&get(address, path).await.1).unwrap_or_default()
}
