//! Keeps the gateway's address in the status of the Ingresses that it serves, and out of all others'.

use std::collections::HashSet;

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    core::v1::Service,
    networking::v1::{Ingress, IngressLoadBalancerIngress as Address},
};
use trueup::{Context, Query, Result};

pub(crate) fn published(ingress: &Ingress) -> &[Address] {
    ingress.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref()).unwrap_or_default()
}

/// Stands for an address in the index.
pub(crate) fn key(address: &Address) -> String {
    format!("at {}", address.ip.as_deref().or(address.hostname.as_deref()).unwrap_or_default())
}

/// Those of the Service's load balancer if it has one, or else its cluster IP.
fn of(service: &Service) -> Vec<Address> {
    let balancer = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    let address = |ip: &Option<String>, hostname| Address { ip: ip.clone(), hostname, ports: None };
    match balancer.filter(|points| !points.is_empty()) {
        Some(points) => points.iter().map(|point| address(&point.ip, point.hostname.clone())).collect(),
        None => service.spec.iter().map(|spec| address(&spec.cluster_ip, None)).collect(),
    }
}

pub(crate) async fn publish(served: &[&Ingress], cx: &Context<()>) -> Result<()> {
    let Some(service) = cx.owned::<Service>("gateway")? else { return Ok(()) };
    let ours = of(&service);
    let mut holders = Vec::new();
    for address in &ours {
        holders.extend(cx.list(Query::<Ingress>::all().index("class-or-address", key(address)))?);
    }
    let uids: HashSet<_> = served.iter().map(|ingress| &ingress.metadata.uid).collect();
    let gaining = served.iter().filter(|ingress| published(ingress) != ours).map(|ingress| (*ingress, true));
    let losing = holders.iter().filter(|ingress| !uids.contains(&ingress.metadata.uid));

    let ours = &ours;
    let patches: Vec<_> = (gaining.chain(losing.map(|ingress| (&**ingress, false))))
        .map(|(ingress, is_served)| {
            cx.patch_status(ingress, move |ingress| {
                let balancer = ingress.status.get_or_insert_default().load_balancer.get_or_insert_default();
                let addresses = balancer.ingress.get_or_insert_default();
                // The controller of its new class may have been here already.
                if is_served { addresses.clone_from(ours) } else { addresses.retain(|address| !ours.contains(address)) }
            })
        })
        .collect();
    // Every one is tried before a failure ends the pass.
    let outcomes: Vec<_> = stream::iter(patches).buffer_unordered(16).collect().await;
    Ok(outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?)
}
