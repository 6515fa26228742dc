//! The inspection page and its JSON: why each primary ran, and why it is not ready. It is read-only, and knows names
//! and reasons but no object's contents.

mod graph;
mod history;
mod html;
mod page;

use std::{net::IpAddr, sync::Arc};

use axum::{
    Json, Router,
    extract::{Query, Request, State},
    middleware::{self, Next},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use http::{HeaderValue, StatusCode, header, uri::Authority};
use serde::{Deserialize, Serialize};

pub(super) use self::history::History;
use self::history::{Primary, Summary};
use super::{Handle, health::Health};

#[derive(Serialize)]
struct Overview {
    #[serde(flatten)]
    health: Health,
    primaries: Vec<Summary>,
}

#[derive(Deserialize)]
struct Which {
    controller: String,
    /// Empty for a global reconciler.
    #[serde(default)]
    name: String,
}

type Shown = (Handle, Arc<History>);

pub(super) fn routes(handle: &Handle, history: Arc<History>, on_loopback: bool) -> Router<Handle> {
    Router::new()
        .route("/", get(async |state| Html(page::overview(&overview(state)).into_string())))
        .route("/index.json", get(async |state| Json(overview(state))))
        .route(
            "/primary",
            get(async |state, which| primary(state, which).map(|it| Html(page::primary(&it).into_string()))),
        )
        .route("/primary.json", get(async |state, which| primary(state, which).map(Json)))
        .layer(middleware::from_fn_with_state(on_loopback, guard))
        .with_state((handle.clone(), history))
}

fn overview(State((handle, history)): State<Shown>) -> Overview {
    let (health, mut primaries) = (Health::of(&handle), history.summaries());
    primaries.retain(|primary| health.controllers.iter().any(|controller| controller.name == primary.controller));
    Overview { health, primaries }
}

fn primary(
    State((_, history)): State<Shown>,
    Query(which): Query<Which>,
) -> Result<Primary, (StatusCode, &'static str)> {
    let unknown =
        "No pass of this primary is on record: it is gone, has not run on this replica, or made way for others.";
    history.primary(&which.controller, &which.name).ok_or((StatusCode::NOT_FOUND, unknown))
}

/// A web site can point its own name at loopback, and so read the page through a visitor's browser. Its name gives it
/// away.
async fn guard(State(on_loopback): State<bool>, request: Request, next: Next) -> Response {
    if on_loopback && !request.headers().get(header::HOST).is_none_or(names_loopback) {
        return (StatusCode::FORBIDDEN, "This page is served only as localhost or a loopback address.").into_response();
    }
    let headers = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, next.run(request).await).into_response()
}

fn names_loopback(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
