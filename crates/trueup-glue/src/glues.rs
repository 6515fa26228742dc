//! The controller of Glues. Each pass acts as the Glue's ServiceAccount.

use serde_json::json;
use trueup::{Context, Controller, Key, Reconciler, Watch};

use crate::{
    definition::{Definition, invalid},
    evaluation::Evaluation,
    kinds::Glue,
};

pub(crate) struct Glues;

impl Reconciler for Glues {
    type Primary = Glue;
}

pub(crate) fn controller(selector: &str) -> Controller<Glues> {
    Controller::of("glues", Watch::<Glue>::new().labels(selector), Glues)
        .acts_as(|glue| Key::new(&glue.spec.service_account_name))
        .dependents_from(|glue: &Glue, _: &Context<Glue>| {
            let definition = Definition::of_glue(&glue.spec).map_err(invalid)?;
            let meta = &glue.metadata;
            // Without the version and the like, which writing the status would change.
            let metadata = json!({
                "name": meta.name, "namespace": meta.namespace, "uid": meta.uid,
                "labels": meta.labels.clone().unwrap_or_default(),
                "annotations": meta.annotations.clone().unwrap_or_default(),
            });
            Ok(Evaluation::new(definition.into(), &json!({"metadata": metadata}))?.into_dependents())
        })
        .conditions()
}
