//! The least rights that an operator needs, worked out from its declarations and scopes alone.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::rbac::v1::PolicyRule;

use super::Operator;
use crate::{
    Scope,
    cache::Rule,
    context::{Declared, Role},
    controller::Settings,
    key::KindId,
};

/// The namespace that stands for the whole cluster.
pub(super) const EVERYWHERE: &str = "";

type Places = BTreeSet<String>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    group: String,
    resource: String,
    /// `None` for every object.
    name: Option<String>,
}

struct Rights<'a> {
    operator: &'a Operator,
    home: &'a str,
    verbs: BTreeMap<(String, Target), BTreeSet<&'static str>>,
    extra: BTreeMap<String, Vec<PolicyRule>>,
}

/// The rules for each namespace, and under [`EVERYWHERE`] those for the cluster. `home` is the operator's namespace.
pub(super) fn rules(operator: &Operator, home: &str) -> BTreeMap<String, Vec<PolicyRule>> {
    let mut rights = Rights { operator, home, verbs: BTreeMap::new(), extra: BTreeMap::new() };
    let (own, name) = (Places::from([home.into()]), operator.installation(home).object_name);
    rights.places(&operator.scope);
    rights.allow(&own, "", "configmaps", None, &["list", "watch", "create"]);
    rights.allow(&own, "", "configmaps", Some(&name), &["get", "patch"]);
    if operator.leader_election {
        rights.allow(&own, "coordination.k8s.io", "leases", None, &["create"]);
        rights.allow(&own, "coordination.k8s.io", "leases", Some(&name), &["get", "list", "watch", "update"]);
    }
    if operator.shards > 1 {
        // Each replica has a Lease whose name is not known beforehand.
        rights.allow(&own, "coordination.k8s.io", "leases", None, &["get", "list", "watch", "update", "delete"]);
    }
    operator.controllers.iter().for_each(|blueprint| rights.controller(&blueprint.settings));
    #[cfg(feature = "webhooks")]
    rights.webhooks(&own);
    rights.into_rules()
}

/// Whether primaries in the operator's own namespace may get its finalizers.
pub(super) fn may_hold_own_namespace(operator: &Operator, home: &str) -> bool {
    let mut rights = Rights { operator, home, verbs: BTreeMap::new(), extra: BTreeMap::new() };
    operator.controllers.iter().map(|blueprint| &blueprint.settings).any(|settings| {
        let places = rights.places(&settings.scope);
        (settings.has_cleanup || settings.ordered_teardown || settings.keeps_records)
            && settings.primary.as_ref().is_some_and(|primary| primary.kind.namespaced)
            && (places.contains(home) || places.contains(EVERYWHERE))
    })
}

impl Rights<'_> {
    fn allow(&mut self, places: &Places, group: &str, resource: &str, name: Option<&str>, verbs: &[&'static str]) {
        let target = Target { group: group.into(), resource: resource.into(), name: name.map(Into::into) };
        for place in places {
            self.verbs.entry((place.clone(), target.clone())).or_default().extend(verbs);
        }
    }

    /// Where a scope can reach. It also allows what following the scope needs; the ledger's rights cover a ConfigMap.
    fn places(&mut self, scope: &Scope) -> Places {
        let everywhere = Places::from([EVERYWHERE.into()]);
        let rule = if let Rule::Operator = scope.0 { &self.operator.scope.0 } else { &scope.0 };
        match rule {
            Rule::Cluster | Rule::Operator | Rule::ConfigMap { .. } => everywhere,
            Rule::OwnNamespace => [self.home.into()].into(),
            Rule::Namespaces(names) => names.iter().cloned().collect(),
            Rule::Selected(..) => {
                self.allow(&everywhere, "", "namespaces", None, &["list", "watch"]);
                everywhere
            }
        }
    }

    /// Fills in what discovery would, from the operator's own CRDs.
    fn resolve(&self, kind: &KindId) -> KindId {
        let mut crds = self.operator.crds.iter().map(|crd| &crd.spec);
        crds.find(|crd| kind.is(&crd.group, &crd.names.kind)).map_or_else(
            || kind.clone(),
            |crd| KindId {
                plural: crd.names.plural.clone().into(),
                namespaced: crd.scope != "Cluster",
                ..kind.clone()
            },
        )
    }

    fn allow_kind(&mut self, places: &Places, kind: &KindId, subresource: &str, verbs: &[&'static str]) {
        let kind = self.resolve(kind);
        if kind.cluster.is_empty() {
            let places = if kind.namespaced { places } else { &[EVERYWHERE.into()].into() };
            self.allow(places, &kind.group, &(kind.likely_plural() + subresource), None, verbs);
        }
    }

    fn allow_events(&mut self, places: &Places) {
        self.allow(places, "", "events", None, &["get", "create", "patch"]);
    }

    fn allow_events_about(&mut self, places: &Places, kind: &KindId) {
        let kind = self.resolve(kind);
        if kind.cluster.is_empty() {
            let default = Places::from(["default".into()]);
            self.allow_events(if kind.namespaced { places } else { &default });
        }
    }

    fn controller(&mut self, settings: &Settings) {
        let (scope, own) = (self.places(&settings.scope), Places::from([self.home.into()]));
        // Where the SDK cannot tell that a primary has a namespace, it also looks for its objects at home.
        let has_namespace =
            settings.primary.as_ref().is_some_and(|primary| primary.kind.namespaced && !primary.kind.plural.is_empty());
        let owned_scope = if has_namespace { scope.clone() } else { &scope | &own };
        if let Some(Declared { kind, .. }) = &settings.primary {
            self.allow_kind(&scope, kind, "", &["get", "list", "watch", "patch"]);
            self.allow_kind(&scope, kind, "/status", &["patch"]);
            self.allow_events_about(&scope, kind);
            if settings.keeps_records || settings.declared.iter().any(|declared| declared.role == Role::Owned) {
                // Some clusters ask for this of whoever sets `blockOwnerDeletion`.
                self.allow_kind(&scope, kind, "/finalizers", &["update"]);
            }
        } else {
            self.allow_events(&own);
        }
        for declared in &settings.declared {
            self.declared(declared, if declared.role == Role::Owned { &owned_scope } else { &scope });
        }
        for kind in &settings.formerly_owned {
            self.allow_kind(&owned_scope, kind, "", &["get", "list", "watch", "delete"]);
        }
        if settings.keeps_records {
            self.allow(&own, "", "configmaps", None, &["get", "patch", "delete"]);
        }
        for rule in &settings.rules {
            let places = if rule.non_resource_urls.is_some() { &[EVERYWHERE.into()].into() } else { &scope };
            for rules in places.iter().cloned() {
                let rules = self.extra.entry(rules).or_default();
                rules.extend((!rules.contains(rule)).then(|| rule.clone()));
            }
        }
    }

    #[cfg(feature = "webhooks")]
    fn webhooks(&mut self, own: &Places) {
        let (operator, everywhere) = (self.operator, Places::from([EVERYWHERE.into()]));
        let scope = self.places(&operator.scope);
        operator.webhook_reads().for_each(|declared| self.declared(declared, &scope));
        for (kind, name, verbs) in operator.webhook_rights(self.home) {
            self.allow(
                if kind.namespaced { own } else { &everywhere },
                &kind.group,
                &kind.plural,
                name.as_deref(),
                verbs,
            );
        }
    }

    fn declared(&mut self, declared: &Declared, default: &Places) {
        let kind = &declared.kind;
        let places: Places = declared
            .scopes
            .iter()
            .flat_map(|scope| scope.as_ref().map_or_else(|| default.clone(), |scope| self.places(scope)))
            .collect();
        if declared.role == Role::Owned {
            return self.allow_kind(&places, kind, "", &["get", "list", "watch", "create", "patch", "delete"]);
        }
        self.allow_kind(&places, kind, "", &["list", "watch"]);
        self.allow_events_about(&places, kind);
        if declared.filter.on_demand {
            self.allow_kind(&places, kind, "", &["get"]);
        }
        if declared.may_patch {
            self.allow_kind(&places, kind, "", &["get", "patch"]);
            self.allow_kind(&places, kind, "/status", &["patch"]);
        }
        if declared.may_delete {
            self.allow_kind(&places, kind, "", &["get", "delete"]);
        }
    }

    /// Leaves out what a wider rule grants already, and joins the resources of a group that need the same verbs.
    fn into_rules(self) -> BTreeMap<String, Vec<PolicyRule>> {
        let mut joined = BTreeMap::<_, Vec<String>>::new();
        for (key @ (place, target), verbs) in &self.verbs {
            let any = Target { name: None, ..target.clone() };
            let wider = [(place.clone(), any.clone()), (EVERYWHERE.into(), any)];
            let granted: BTreeSet<_> = wider
                .iter()
                .filter(|wider| *wider != key)
                .filter_map(|wider| self.verbs.get(wider))
                .flatten()
                .collect();
            let verbs: Vec<_> = verbs.iter().filter(|verb| !granted.contains(verb)).map(ToString::to_string).collect();
            if !verbs.is_empty() {
                joined.entry((place, &target.group, &target.name, verbs)).or_default().push(target.resource.clone());
            }
        }
        let mut all = BTreeMap::<String, Vec<_>>::new();
        for ((place, group, name, verbs), resources) in joined {
            all.entry(place.clone()).or_default().push(PolicyRule {
                api_groups: Some(vec![group.clone()]),
                resources: Some(resources),
                resource_names: name.clone().map(|name| vec![name]),
                verbs,
                non_resource_urls: None,
            });
        }
        for (place, rules) in self.extra {
            all.entry(place).or_default().extend(rules);
        }
        all
    }
}
