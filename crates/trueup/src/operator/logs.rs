//! Logs, as text or JSON, on standard error.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

/// Does nothing if the program has installed a subscriber of its own.
pub(super) fn init(format: Format, filter: Targets) {
    // kube's client logs a whole body when it cannot decode one, and that could be a Secret.
    let filter = filter.with_target("kube_client::client", Level::ERROR);
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let layer = match format {
        Format::Text => layer.with_ansi(std::io::stderr().is_terminal()).with_target(false).boxed(),
        Format::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    _ = tracing_subscriber::registry().with(layer).with(filter).try_init();
}
