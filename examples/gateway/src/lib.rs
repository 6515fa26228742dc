//! An ingress controller with no CRD: renders every Ingress of the class `trueup` into one nginx, and runs that nginx.

mod addresses;
mod nginx;
mod routes;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, PodTemplateSpec, Service},
    networking::v1::Ingress,
    policy::v1::PodDisruptionBudget,
};
use trueup::{Context, Controller, Dependent, Failure, Operator, Query, Reconciler, Result, Scope, Watch, object};

use self::routes::Routes;

const CLASS: &str = "trueup";
const CONFIG_MAP_LIMIT: usize = 1 << 20;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Flags {
    /// Declare the Service `gateway-admin`, for nginx's health check
    #[arg(long, env = "GATEWAY_ADMIN_SERVICE")]
    pub admin_service: bool,
    /// Declare a PodDisruptionBudget for nginx
    #[arg(long, env = "GATEWAY_DISRUPTION_BUDGET")]
    pub disruption_budget: bool,
}

pub fn wire(operator: Operator, flags: Flags) -> Operator {
    // A pass finds Ingresses by this index, so those of other classes stay compressed and wake nothing.
    let ingresses = Watch::new().scope(Scope::operator()).index("class-or-address", |ingress: &Ingress| {
        let class = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_deref());
        let addresses = addresses::published(ingress).iter().map(addresses::key);
        addresses.chain((class == Some(CLASS)).then(|| CLASS.into())).collect::<Vec<_>>()
    });
    let mut gateway = Controller::singleton("gateway", Gateway)
        .scope(Scope::own_namespace())
        .reads_with(ingresses)
        .patches::<Ingress>()
        .reads_with(Watch::<Service>::new().scope(Scope::operator()))
        .owns::<ConfigMap>()
        .owns::<Deployment>()
        .formerly_owned::<PodDisruptionBudget>()
        .dependent(Dependent::new("service", |(), _| service("gateway", nginx::PORT)));
    if flags.admin_service {
        gateway = gateway.dependent(Dependent::new("admin", |(), _| service("gateway-admin", nginx::ADMIN_PORT)));
    }
    if flags.disruption_budget {
        gateway = gateway.dependent(Dependent::new("budget", |(), _| budget()));
    }
    operator.controller(gateway)
}

struct Gateway;

impl Reconciler for Gateway {
    type Primary = ();

    async fn reconcile(&self, (): &(), cx: &Context<()>) -> Result<()> {
        let mut ingresses = cx.list(Query::<Ingress>::all().index("class-or-address", CLASS))?;
        // The oldest wins a conflict, and of those from the same second, one that is served already.
        ingresses.sort_by_key(|ingress| {
            let created = ingress.metadata.creation_timestamp.as_ref().map(|time| time.0);
            (created, addresses::published(ingress).is_empty())
        });
        let (mut routes, mut served) = (Routes::default(), Vec::new());
        for ingress in &ingresses {
            match routes.add(ingress, cx) {
                Ok(()) => served.push(&**ingress),
                Err(refusal) => cx.warn_about(ingress, refusal.reason, refusal.message),
            }
        }

        let config = cx.apply(config(&routes)?).await?;
        cx.apply(deployment(&config, cx)?).await?;
        addresses::publish(&served, cx).await
    }
}

fn config(routes: &Routes) -> Result<ConfigMap> {
    let text = nginx::Config(routes).to_string();
    if text.len() > CONFIG_MAP_LIMIT {
        let why = "nginx.conf has outgrown the 1 MiB of a ConfigMap, so the last one stays in use";
        return Err(Failure::terminal(format!("{why}: move some Ingresses to another class")).reason("TooLarge"));
    }
    object!({"metadata": {"name": "gateway"}, "data": {"nginx.conf": text}})
}

fn deployment(config: &ConfigMap, cx: &Context<()>) -> Result<Deployment> {
    let mut template: PodTemplateSpec = object!({
        "metadata": {"labels": {"app": "gateway"}},
        "spec": {
            "automountServiceAccountToken": false,
            "containers": [{
                "name": "nginx",
                "image": "nginx:1.29-alpine",
                "ports": [{"containerPort": nginx::PORT}, {"containerPort": nginx::ADMIN_PORT}],
                "readinessProbe": {"httpGet": {"path": "/healthz", "port": nginx::ADMIN_PORT}},
                "volumeMounts": [{"name": "conf", "mountPath": "/etc/nginx"}],
            }],
            "volumes": [{"name": "conf", "configMap": {"name": "gateway"}}],
        },
    })?;
    cx.restart_on(&mut template, config)?;
    object!({
        "metadata": {"name": "gateway"},
        "spec": {"selector": {"matchLabels": {"app": "gateway"}}, "template": template},
    })
}

fn service(name: &str, port: u16) -> Result<Service> {
    object!({"metadata": {"name": name}, "spec": {"selector": {"app": "gateway"}, "ports": [{"port": port}]}})
}

fn budget() -> Result<PodDisruptionBudget> {
    object!({
        "metadata": {"name": "gateway"},
        "spec": {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "gateway"}}},
    })
}
