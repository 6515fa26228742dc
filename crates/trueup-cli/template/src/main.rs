//! For each `Greeting`, keeps a ConfigMap of the same name that says hello.

use std::process::ExitCode;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trueup::{Context, Controller, Dependent, Operator, Reconciler, Result, object};

#[cfg(test)]
mod tests;

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Greeting", namespaced, status = "GreetingStatus")]
pub struct GreetingSpec {
    /// Whom to greet.
    to: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GreetingStatus {
    /// The ConfigMap that holds the message.
    config_map: Option<String>,
    conditions: Vec<Condition>,
}

/// What should exist for a greeting. The SDK creates it, repairs it, and removes it.
fn message(greeting: &Greeting, _: &Context<Greeting>) -> Result<ConfigMap> {
    object!({
        "metadata": {"name": greeting.name_any()},
        "data": {"message": format!("Hello, {}!", greeting.spec.to)},
    })
}

struct Greetings;

impl Reconciler for Greetings {
    type Primary = Greeting;

    async fn reconcile(&self, greeting: &Greeting, cx: &Context<Greeting>) -> Result<()> {
        let message = cx.owned::<ConfigMap>(&greeting.name_any())?;
        cx.update_status(|status| status.config_map = message.map(|message| message.name_any()));
        Ok(())
    }
}

fn operator() -> Operator {
    let greetings = Controller::new("greetings", Greetings).dependent(Dependent::new("message", message));
    Operator::new(env!("CARGO_PKG_NAME")).crd::<Greeting>().controller(greetings.conditions())
}

#[tokio::main]
async fn main() -> ExitCode {
    operator().main().await
}
