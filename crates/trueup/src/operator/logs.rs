//! Logs, as text or JSON, on standard error.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::IsTerminal,
    panic::PanicHookInfo,
};

use tracing::{Level, field::display};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::redact;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

/// Does nothing if the program has installed a subscriber of its own.
pub(super) fn init(format: Format, filter: Targets) {
    // kube's client logs a whole body when it cannot decode one, and that could be a Secret.
    let filter = filter.with_target("kube_client::client", Level::ERROR);
    // Any word is a valid target, so a misspelt level would otherwise silence everything.
    let filter = if filter.default_level().is_none() { filter.with_default(Level::INFO) } else { filter };
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let layer = match format {
        Format::Text => layer.with_ansi(std::io::stderr().is_terminal()).with_target(false).boxed(),
        Format::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
    };
    if tracing_subscriber::registry().with(layer).with(filter).try_init().is_ok() {
        std::panic::set_hook(Box::new(log_panic));
    }
}

/// The default hook would print the values that an `unwrap` quotes, and not as JSON.
fn log_panic(panic: &PanicHookInfo<'_>) {
    let (location, backtrace) = (panic.location().map(display), Backtrace::capture());
    let backtrace = (backtrace.status() == BacktraceStatus::Captured).then(|| display(backtrace));
    tracing::error!(
        location,
        backtrace,
        "panicked: {}",
        redact::values(panic.payload_as_str().unwrap_or("no message"))
    );
}
