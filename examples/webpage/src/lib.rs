//! Serves the HTML of each `WebPage` with nginx.

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Service},
        networking::v1::Ingress,
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trueup::{Context, Controller, Dependent, Operator, Reconciler, Result, object};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "WebPage", namespaced, status = "WebPageStatus")]
pub struct WebPageSpec {
    pub html: String,
    #[serde(default = "one")]
    pub replicas: u16,
    /// The name of a ConfigMap whose `style.css` is served beside the page.
    pub theme: Option<String>,
    /// Whether the page gets an Ingress.
    #[serde(default)]
    pub exposed: bool,
}

fn one() -> u16 {
    1
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WebPageStatus {
    pub ready_replicas: i32,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

pub fn operator() -> Operator {
    let html = Dependent::new("html", html);
    let server = Dependent::new("server", server).after(&html);
    let ingress = Dependent::new("ingress", ingress).after(&server).when(|page, _| Ok(page.spec.exposed));
    let pages = Controller::new("pages", Pages)
        .reads::<ConfigMap>()
        .dependent(html)
        .dependent(server)
        .dependent(Dependent::new("service", service))
        .dependent(ingress)
        .conditions();
    Operator::new("webpage-operator").crd::<WebPage>().controller(pages)
}

struct Pages;

impl Reconciler for Pages {
    type Primary = WebPage;

    async fn reconcile(&self, page: &WebPage, cx: &Context<WebPage>) -> Result<()> {
        let server = cx.owned::<Deployment>(page.name_any())?;
        let ready = server.and_then(|server| server.status.as_ref()?.ready_replicas);
        cx.update_status(|status| status.ready_replicas = ready.unwrap_or(0));
        Ok(())
    }
}

fn html(page: &WebPage, cx: &Context<WebPage>) -> Result<ConfigMap> {
    // From here on the page follows its theme, and waits while there is none.
    let theme = page.spec.theme.as_ref().map(|name| cx.require::<ConfigMap>(name)).transpose()?;
    let style = theme.as_ref().and_then(|theme| theme.data.as_ref()?.get("style.css"));
    object!({
        "metadata": {"name": format!("{}-html", page.name_any())},
        "data": {"index.html": page.spec.html, "style.css": style.map_or("", |style| style)},
    })
}

fn server(page: &WebPage, _: &Context<WebPage>) -> Result<Deployment> {
    let name = page.name_any();
    object!({
        "metadata": {"name": name},
        "spec": {
            "replicas": page.spec.replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": {
                "metadata": {"labels": {"app": name}},
                "spec": {
                    "containers": [{
                        "name": "nginx",
                        "image": "nginx:1.29-alpine",
                        "ports": [{"containerPort": 80}],
                        "volumeMounts": [{"name": "html", "mountPath": "/usr/share/nginx/html"}],
                    }],
                    "volumes": [{"name": "html", "configMap": {"name": format!("{name}-html")}}],
                },
            },
        },
    })
}

fn service(page: &WebPage, _: &Context<WebPage>) -> Result<Service> {
    let name = page.name_any();
    object!({"metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}})
}

fn ingress(page: &WebPage, _: &Context<WebPage>) -> Result<Ingress> {
    let name = page.name_any();
    let host = format!("{name}.{}.example.com", page.namespace().unwrap_or_default());
    let path = serde_json::json!({"path": "/", "pathType": "Prefix", "backend": {"service": {"name": name, "port": {"number": 80}}}});
    object!({"metadata": {"name": name}, "spec": {"rules": [{"host": host, "http": {"paths": [path]}}]}})
}
