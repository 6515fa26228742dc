//! Two controllers: one runs each `Tomcat` with its `Webapp`s, the other tells each Webapp when it is deployed.

use std::collections::HashSet;

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{Container, Service},
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trueup::{Context, Controller, Dependent, Failure, Operator, Query, Reconciler, Result, Watch, object};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Tomcat", namespaced, status = "TomcatStatus")]
pub struct TomcatSpec {
    /// Tomcat's major version, such as 11.
    pub version: u16,
    #[serde(default = "one")]
    pub replicas: u16,
}

fn one() -> u16 {
    1
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TomcatStatus {
    pub ready_replicas: i32,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Webapp", namespaced, status = "WebappStatus")]
#[serde(rename_all = "camelCase")]
pub struct WebappSpec {
    /// The name of a Tomcat in this namespace.
    pub tomcat: String,
    /// Where to download the WAR file.
    #[schemars(length(max = 2048), pattern(r"^https?://[^\x00-\x1f]+$"))]
    pub url: String,
    /// Where it is served, such as `shop`, `/api/v2` or `/`.
    #[schemars(length(max = 200), pattern(r"^/?(\w[\w.-]*/?)*$"))]
    pub context_path: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WebappStatus {
    /// The URL that its Tomcat last rolled out with.
    pub deployed_artifact: Option<String>,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

pub fn operator() -> Operator {
    let tomcats = Controller::new("tomcats", Tomcats)
        .reads_with(Watch::new().index("tomcat", |webapp: &Webapp| [webapp.spec.tomcat.clone()]))
        .dependent(Dependent::new("server", server))
        .dependent(Dependent::new("service", service))
        .conditions();
    let webapps = Controller::new("webapps", Webapps).reads::<Tomcat>().reads::<Deployment>().conditions();
    Operator::new("tomcat-operator").crd::<Tomcat>().crd::<Webapp>().controller(tomcats).controller(webapps)
}

struct Tomcats;

impl Reconciler for Tomcats {
    type Primary = Tomcat;

    async fn reconcile(&self, tomcat: &Tomcat, cx: &Context<Tomcat>) -> Result<()> {
        let server = cx.owned::<Deployment>(tomcat.name_any())?;
        let ready = server.and_then(|server| server.status.as_ref()?.ready_replicas);
        cx.update_status(|status| status.ready_replicas = ready.unwrap_or(0));
        Ok(())
    }
}

fn server(tomcat: &Tomcat, cx: &Context<Tomcat>) -> Result<Deployment> {
    let name = tomcat.name_any();
    // From here on the Tomcat follows its Webapps: also new ones, and those that leave.
    let mut webapps = cx.list(Query::<Webapp>::all().local().index("tomcat", &name))?;
    // Of two with one context path, the older is deployed.
    webapps.sort_by_key(|webapp| webapp.creation_timestamp());
    let mut taken = HashSet::new();
    webapps.retain(|webapp| taken.insert(war_file(webapp)));
    let downloads = webapps.iter().enumerate().map(|(index, webapp)| -> Result<Container> {
        object!({
            "name": format!("download-{index}"),
            "image": "curlimages/curl:8.16.0",
            "command": download(webapp),
            "volumeMounts": [{"name": "webapps", "mountPath": "/webapps"}],
        })
    });
    object!({
        "metadata": {"name": name},
        "spec": {
            "replicas": tomcat.spec.replicas,
            "selector": {"matchLabels": {"tomcat": name}},
            "template": {
                "metadata": {"labels": {"tomcat": name}},
                "spec": {
                    "initContainers": downloads.collect::<Result<Vec<_>>>()?,
                    "containers": [{
                        "name": "tomcat",
                        "image": format!("tomcat:{}", tomcat.spec.version),
                        "readinessProbe": {"tcpSocket": {"port": 8080}},
                        "volumeMounts": [{"name": "webapps", "mountPath": "/usr/local/tomcat/webapps"}],
                    }],
                    "volumes": [{"name": "webapps", "emptyDir": {}}],
                },
            },
        },
    })
}

fn service(tomcat: &Tomcat, _: &Context<Tomcat>) -> Result<Service> {
    let name = tomcat.name_any();
    object!({
        "metadata": {"name": name},
        "spec": {"selector": {"tomcat": name}, "ports": [{"port": 80, "targetPort": 8080}]},
    })
}

/// Tomcat takes the context path from the file's name.
fn war_file(webapp: &Webapp) -> String {
    let name = webapp.spec.context_path.trim_matches('/').replace('/', "#");
    format!("/webapps/{}.war", if name.is_empty() { "ROOT" } else { &name })
}

/// No shell reads this. The kubelet would expand `$(NAME)`, and takes `$$` for a dollar sign.
fn download(webapp: &Webapp) -> Vec<String> {
    let (file, url) = (war_file(webapp), webapp.spec.url.replace('$', "$$"));
    ["curl", "--fail", "--location", "--globoff", "--output", &file, "--url", &url].map(String::from).into()
}

struct Webapps;

impl Reconciler for Webapps {
    type Primary = Webapp;

    async fn reconcile(&self, webapp: &Webapp, cx: &Context<Webapp>) -> Result<()> {
        let name = &webapp.spec.tomcat;
        cx.require::<Tomcat>(name)?;
        let server = cx.require::<Deployment>(name)?;
        let pod = server.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        let downloads = pod.into_iter().flat_map(|pod| pod.init_containers.iter().flatten());
        if !downloads.filter_map(|container| container.command.as_ref()).any(|command| *command == download(webapp)) {
            let why = format!("Tomcat {name} has not taken it up: if that lasts, an older Webapp has its context path");
            return Err(Failure::waiting(why));
        }
        if !has_rolled_out(&server) {
            return Err(Failure::waiting(format!("Tomcat {name} is rolling out")));
        }
        cx.update_status(|status| status.deployed_artifact = Some(webapp.spec.url.clone()));
        Ok(())
    }
}

fn has_rolled_out(server: &Deployment) -> bool {
    server.spec.as_ref().zip(server.status.as_ref()).is_some_and(|(spec, status)| {
        let counts = [status.replicas, status.updated_replicas, status.available_replicas];
        status.observed_generation >= server.metadata.generation
            && counts.iter().all(|count| count.unwrap_or(0) == spec.replicas.unwrap_or(1))
    })
}
