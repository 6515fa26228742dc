//! The controller of GlueOperators. It starts, replaces and stops a controller for each, and takes that controller's
//! finalizers off the parents before the GlueOperator goes.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::Mutex;
use trueup::{Context, Controller, ErrorKind, Failure, Handle, Query, Reconciler, Result, Watch};

use crate::{
    definition::{Definition, invalid},
    kinds::GlueOperator,
    parents::{Parents, Wiring},
};

/// A label that no object has.
const NOBODY: &str = "glue.trueup.dev/nobody";

#[derive(Clone)]
pub(crate) struct Operators {
    selector: Arc<str>,
    /// By name. The lock is held while a controller starts or stops.
    running: Arc<Mutex<HashMap<String, Wiring>>>,
}

pub(crate) fn controller(selector: &str) -> Controller<Operators> {
    let operators = Operators { selector: selector.into(), running: Arc::default() };
    Controller::of("glue-operators", Watch::<GlueOperator>::new().labels(selector), operators)
        .cleanup(Operators::cleanup)
        .conditions()
}

impl Reconciler for Operators {
    type Primary = GlueOperator;

    async fn reconcile(&self, operator: &GlueOperator, cx: &Context<GlueOperator>) -> Result<()> {
        let wiring = Wiring::of(operator).map_err(invalid)?;
        let handle = cx.shared::<Handle>()?;
        if handle.is_sharded() {
            let why = "with `--shards`, only one replica's parents would be served: divide the work with `--selector`";
            return Err(Failure::terminal(why).reason("Sharded"));
        }
        // Also for a definition with a mistake: its parents must stay deletable.
        self.start(operator, &wiring, &handle).await?;
        Definition::of_operator(&operator.spec).map_err(invalid)?;
        // This shares the controller's watch, and fails while the kind is not served or may not be listed.
        cx.reads(Watch::from(wiring.kind().clone()).labels(&wiring.parent.label_selector))?;
        cx.list(Query::of(wiring.kind()).label(NOBODY, ""))?;
        Ok(())
    }
}

impl Operators {
    async fn start(&self, operator: &GlueOperator, wiring: &Wiring, handle: &Handle) -> Result<()> {
        let mut running = self.running.lock().await;
        let before = running.get(&wiring.name).cloned();
        if before.as_ref().is_some_and(|before| before.uid == wiring.uid && before.parent == wiring.parent) {
            return Ok(());
        }
        running.remove(&wiring.name);
        handle.remove_controller(&wiring.controller_name()).await;
        if let Some(predecessor) = before.filter(|before| before.uid != wiring.uid) {
            predecessor.release(handle).await?;
        }
        let orphaned = {
            let (this, wiring, handle) = (self.clone(), wiring.clone(), handle.clone());
            // In a task of its own, since stopping waits for the pass that calls this.
            move || _ = tokio::spawn(this.clone().stop_orphan(wiring.clone(), handle.clone()))
        };
        let parents = Parents::new(operator, wiring.clone(), Box::new(orphaned));
        match handle.add_controller(parents.controller(&wiring.parent.label_selector, &self.selector)) {
            Err(error) if error.kind() == ErrorKind::Config => {
                // With no parent selected, it changes no child, and still lets those with its finalizer go.
                handle.add_controller(parents.controller(&format!("{NOBODY},!{NOBODY}"), &self.selector))?;
                return Err(invalid(format_args!("spec.parent.labelSelector: {error}")));
            }
            added => added?,
        }
        running.insert(wiring.name.clone(), wiring.clone());
        Ok(())
    }

    async fn cleanup(&self, operator: &GlueOperator, cx: &Context<GlueOperator>) -> Result<()> {
        // One that cannot be wired never had a controller.
        let Ok(wiring) = Wiring::of(operator) else { return Ok(()) };
        stop(&mut *self.running.lock().await, &wiring, &*cx.shared::<Handle>()?).await
    }

    async fn stop_orphan(self, wiring: Wiring, handle: Handle) {
        let mut running = self.running.lock().await;
        if running.get(&wiring.name).is_some_and(|known| known.uid == wiring.uid)
            && let Err(why) = stop(&mut running, &wiring, &handle).await
        {
            tracing::warn!("GlueOperator {} is gone, and its parents may keep finalizers: {why}", wiring.name);
        }
    }
}

async fn stop(running: &mut HashMap<String, Wiring>, wiring: &Wiring, handle: &Handle) -> Result<()> {
    running.remove(&wiring.name);
    handle.remove_controller(&wiring.controller_name()).await;
    wiring.release(handle).await
}
