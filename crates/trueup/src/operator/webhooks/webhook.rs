//! How an admission webhook is declared.

use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::{Admission, admission::Call, decode};
use crate::{
    Error, Object, Result, Watch,
    context::Declared,
    key::KindId,
    owned::graft::graft,
    selector::{Selector, is_dns_label},
};

/// Takes the object as it was sent, and returns it as it should be stored if that differs.
pub(super) type Logic = Arc<dyn Fn(&Value, &Arc<Call>) -> Result<Option<Value>> + Send + Sync>;

/// A function that the API server calls before it stores or deletes an object, with its wiring.
///
/// It covers the operator's scope. For a kind that is not the operator's own, it leaves out the operator's namespace,
/// `kube-system` and `kube-node-lease`, so that it can never keep the operator from starting.
#[must_use]
pub struct Webhook {
    pub(super) name: String,
    pub(super) kind: KindId,
    pub(super) mutates: bool,
    pub(super) operations: Vec<&'static str>,
    pub(super) labels: Vec<Value>,
    pub(super) fails_open: bool,
    pub(super) reads: Vec<Declared>,
    pub(super) logic: Logic,
    mistake: Option<Error>,
}

impl Webhook {
    /// Checks each creation and update. The name, which a denial shows, is lower-case letters, digits and dashes.
    pub fn validating<K: Object<DynamicType = ()>>(
        name: &str,
        check: impl Fn(&K, &Admission<K>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let logic = move |sent: &Value, call: &Arc<Call>| -> Result<_> {
            check(&decode("the object", sent)?, &Admission::new(call)).map(|()| None)
        };
        Self::new(name, KindId::of::<K>(), Arc::new(logic))
    }

    /// Edits the object of each creation and update. Only what the function changes is changed, so fields that `K`
    /// does not know are kept.
    pub fn mutating<K: Object<DynamicType = ()> + Serialize>(
        name: &str,
        edit: impl Fn(&mut K, &Admission<K>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let logic = move |sent: &Value, call: &Arc<Call>| -> Result<_> {
            let mut object = decode("the object", sent)?;
            let before = serde_json::to_value(&object)?;
            edit(&mut object, &Admission::new(call))?;
            let mut edited = sent.clone();
            graft(&mut edited, &before, &serde_json::to_value(&object)?);
            Ok(Some(edited).filter(|edited| edited != sent))
        };
        Self { mutates: true, ..Self::new(name, KindId::of::<K>(), Arc::new(logic)) }
    }

    /// Checks each deletion, given the stored object.
    pub fn deleting<K: Object<DynamicType = ()>>(
        name: &str,
        check: impl Fn(&K, &Admission<K>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { operations: vec!["DELETE"], ..Self::validating(name, check) }
    }

    fn new(name: &str, kind: KindId, logic: Logic) -> Self {
        let (labels, reads, mistake) = Default::default();
        let operations = vec!["CREATE", "UPDATE"];
        Self { name: name.into(), kind, mutates: false, operations, labels, fails_open: false, reads, logic, mistake }
    }

    /// Lets the function read a kind through its [`Admission`]. The watch is shared with the controllers.
    pub fn reads<K: Object<DynamicType = ()>>(self) -> Self {
        self.reads_with(Watch::<K>::new())
    }

    /// As [`reads`](Self::reads), for a [`Kind`](crate::Kind) or a [`Watch`] with options.
    pub fn reads_with<K: Object>(mut self, watch: impl Into<Watch<K>>) -> Self {
        watch.into().declared.add_to(&mut self.reads);
        self
    }

    /// Only the objects that match a label selector in kubectl's syntax, before or after the change. Default: all.
    pub fn labels(mut self, selector: &str) -> Self {
        let numeric = || Error::config(format_args!("a webhook's label selector cannot use < or >: {selector:?}"));
        match selector.parse().and_then(|parsed: Selector| parsed.expressions().ok_or_else(numeric)) {
            Ok(labels) => self.labels = labels,
            Err(error) => self.mistake = Some(error),
        }
        self
    }

    /// Leaves updates alone, as an edit to a Pod's containers must. Default: the function is called for them too.
    pub fn skip_updates(mut self) -> Self {
        self.operations.retain(|operation| *operation != "UPDATE");
        self
    }

    /// Lets requests pass unseen while no replica answers. Default: they are refused.
    pub fn fail_open(mut self) -> Self {
        self.fails_open = true;
        self
    }

    pub(super) fn validate(&self, is_own_kind: bool) -> Result<(), Error> {
        let Self { name, kind, .. } = self;
        if !is_dns_label(name) {
            return Err(Error::config(format_args!(
                "the webhook's name {name:?} must be up to 63 lower-case letters, digits and dashes"
            )));
        }
        // No namespace selector can spare the Nodes or the ClusterRoles that the operator needs.
        if !(kind.namespaced || kind.is("", "Namespace") || is_own_kind || self.fails_open) {
            return Err(Error::config(format_args!(
                "the webhook {name:?} on {kind} could keep the operator from starting: add `.fail_open()`"
            )));
        }
        self.reads.iter().try_for_each(Declared::validate)?;
        self.mistake.clone().map_or(Ok(()), Err)
    }
}
