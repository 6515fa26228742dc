//! Kubernetes operators written in YAML, with CEL expressions, on trueup's public API. `docs/glue.md` is the reference.

mod definition;
mod evaluation;
mod expression;
mod glues;
mod kinds;
mod operators;
mod parents;
mod template;
mod untyped;

use k8s_openapi::api::rbac::v1::PolicyRule;
use trueup::Operator;

pub use self::kinds::{Child, Glue, GlueOperator, GlueOperatorSpec, GlueSpec, Parent, Related, Status};

/// Serves the Glues and GlueOperators that match a label selector in kubectl's syntax. The empty one matches all.
pub fn operator(selector: &str) -> Operator {
    // Definitions may name any kind, and a GlueOperator's children are written with the operator's own rights.
    let any_kind = PolicyRule {
        api_groups: Some(vec!["*".into()]),
        resources: Some(vec!["*".into()]),
        verbs: ["get", "list", "watch", "create", "update", "patch", "delete"].map(Into::into).into(),
        ..PolicyRule::default()
    };
    Operator::new("trueup-glue")
        .crd::<Glue>()
        .crd::<GlueOperator>()
        .controller(glues::controller(selector))
        .controller(operators::controller(selector).rule(any_kind))
}
