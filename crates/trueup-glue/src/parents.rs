//! The controller of one GlueOperator's parents. Each pass reads the GlueOperator from the cache, so an edit reaches
//! every parent with no restart, and a replica that leads again never works from an old definition.

use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::Map;
use trueup::{Context, Controller, Failure, Handle, Kind, Reconciler, Result, Watch};

use crate::{
    definition::{self, Definition, invalid},
    evaluation::Evaluation,
    kinds::{GlueOperator, Parent},
    untyped::Untyped,
};

const LONGEST_NAME: usize = 36;

/// What of a GlueOperator cannot change while its controller runs.
#[derive(Clone)]
pub(crate) struct Wiring {
    pub(crate) name: String,
    pub(crate) uid: Option<String>,
    pub(crate) parent: Parent,
    kind: Kind<Untyped>,
}

impl Wiring {
    pub(crate) fn of(operator: &GlueOperator) -> Result<Self, String> {
        let (name, parent) = (operator.name_any(), operator.spec.parent.clone());
        if name.len() > LONGEST_NAME || name.contains('.') {
            return Err(format!(
                "metadata.name: a GlueOperator's name has up to {LONGEST_NAME} characters, and no dot"
            ));
        }
        let kind = definition::kind("spec.parent", &parent.api_version, &parent.kind)?;
        Ok(Self { name, uid: operator.uid(), parent, kind })
    }

    /// Stored in the stamps of children and the finalizers of parents.
    pub(crate) fn controller_name(&self) -> String {
        format!("op-{}", self.name)
    }

    pub(crate) fn kind(&self) -> &Kind<Untyped> {
        &self.kind
    }

    /// Takes the controller's finalizers off all parents. It must not be running.
    pub(crate) async fn release(&self, handle: &Handle) -> Result<()> {
        struct Nothing;
        impl Reconciler for Nothing {
            type Primary = Untyped;
        }
        handle.release(Controller::of(&self.controller_name(), self.kind.clone(), Nothing)).await?;
        Ok(())
    }
}

type Compiled = Result<Arc<Definition>, String>;
/// Called when the GlueOperator turns out to have gone without its cleanup.
pub(crate) type Orphaned = Box<dyn Fn() + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Parents(Arc<Shared>);

struct Shared {
    wiring: Wiring,
    /// With the generation that it was made from.
    compiled: Mutex<(Option<i64>, Compiled)>,
    orphaned: Orphaned,
}

fn compile(operator: &GlueOperator) -> (Option<i64>, Compiled) {
    (operator.metadata.generation, Definition::of_operator(&operator.spec).map(Arc::new))
}

impl Parents {
    pub(crate) fn new(operator: &GlueOperator, wiring: Wiring, orphaned: Orphaned) -> Self {
        Self(Arc::new(Shared { wiring, compiled: Mutex::new(compile(operator)), orphaned }))
    }

    pub(crate) fn controller(&self, parents: &str, operators: &str) -> Controller<Self> {
        let (this, wiring) = (self.clone(), &self.0.wiring);
        // An expression may read any part of the parent, its status included.
        let parents = Watch::from(wiring.kind.clone()).labels(parents).wake_when(|_, _| true);
        let operators = Watch::<GlueOperator>::new().labels(operators);
        let controller = Controller::of(&wiring.controller_name(), parents, self.clone())
            .reads_with(operators.wake_when(|old, new| old.metadata.generation != new.metadata.generation))
            .dependents_from(move |parent: &Untyped, cx: &Context<Untyped>| {
                Ok(Evaluation::new(this.definition(cx)?, &parent.json)?.into_dependents())
            });
        if wiring.parent.conditions { controller.conditions() } else { controller }
    }

    fn definition(&self, cx: &Context<Untyped>) -> Result<Arc<Definition>> {
        let Shared { wiring, compiled, orphaned } = &*self.0;
        let Some(operator) = cx.get::<GlueOperator>(&wiring.name)?.filter(|found| found.metadata.uid == wiring.uid)
        else {
            orphaned();
            return Err(Failure::waiting(format_args!("GlueOperator {} is gone", wiring.name)));
        };
        let mut compiled = compiled.lock();
        // An edit that also selects other parents is for this controller's successor.
        if operator.metadata.generation > compiled.0 && operator.spec.parent == wiring.parent {
            *compiled = compile(&operator);
        }
        compiled.1.clone().map_err(|mistake| invalid(format_args!("GlueOperator {}: {mistake}", wiring.name)))
    }
}

impl Reconciler for Parents {
    type Primary = Untyped;

    async fn reconcile(&self, parent: &Untyped, cx: &Context<Untyped>) -> Result<()> {
        let definition = self.definition(cx)?;
        if definition.status.is_empty() {
            return Ok(());
        }
        let evaluation = Evaluation::new(definition, &parent.json)?;
        let fields = evaluation.status(cx)?;
        cx.update_status(|status| {
            let mut all = status.as_object_mut().map_or_else(Map::new, std::mem::take);
            all.extend(fields.into_iter().map(|(field, value)| (field.to_owned(), value.unwrap_or_default())));
            *status = all.into();
        });
        Ok(())
    }
}
