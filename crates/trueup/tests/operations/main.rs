//! What running an operator in production takes: leadership, probes, metrics, manifests, `plan`, `release` and the
//! inspection page. The command line is tested on the WebPage example's program.

mod browser;
#[path = "../fixture/mod.rs"]
mod fixture;
mod inspection;
mod leadership;
mod manifests;
mod metrics;
mod plan;
mod probes;
mod release;
mod web;

use trueup::{Operator, Scope};

/// Keeps an operator to one namespace, with leader election left on.
fn confined(operator: Operator, namespace: &str) -> Operator {
    operator.namespace(namespace).scope(Scope::namespaces([namespace]))
}

#[track_caller]
fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
