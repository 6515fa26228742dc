//! A context for unit tests, filled with given objects.

use std::{
    any::{Any, TypeId},
    ops::Deref,
    sync::Arc,
};

use futures::FutureExt;
use kube::core::object::HasStatus;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{Context, Inputs, Notes, Pass, Role, Watch, name_of, to_json};
use crate::{
    Error, Object,
    cache::{Cache, Entry, LiveScope},
    cluster::Permit,
    key::{KindId, Name},
    owned::{Identity, Installation, Ledger, Primary, Writer},
    schedule::{Reads, Schedule},
};

/// A [`Context`] with no cluster behind it, for unit tests of desired functions and reconcilers.
///
/// Reads see the given objects, and every other object is absent. Writes succeed, with no defaulting or validation,
/// and later reads see them. An object with no namespace is put in the primary's, and a primary with none in `default`.
///
/// ```
/// # use trueup::{Context, Given, Result, k8s_openapi::api::core::v1::{ConfigMap, Service}, object};
/// fn port(service: &Service, cx: &Context<Service>) -> Result<String> {
///     let settings = cx.require::<ConfigMap>("settings")?;
///     Ok(settings.data.as_ref().and_then(|data| data.get("port")).ok_or("no port")?.clone())
/// }
///
/// # fn main() -> Result<()> {
/// let service: Service = object!({"metadata": {"name": "shop"}})?;
/// assert!(port(&service, &Given::new(&service)).unwrap_err().is_waiting());
///
/// let settings: ConfigMap = object!({"metadata": {"name": "settings"}, "data": {"port": "80"}})?;
/// assert_eq!(port(&service, &Given::new(&service).with(&settings))?, "80");
/// # Ok(())
/// # }
/// ```
///
/// # Panics
/// Its methods panic on an object that cannot be stored, as a test should.
#[must_use]
pub struct Given<P>(Context<P>);

impl<P> Deref for Given<P> {
    type Target = Context<P>;

    fn deref(&self) -> &Context<P> {
        &self.0
    }
}

#[track_caller]
fn or_panic<T>(result: Result<T, Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("cannot set up the context: {error}"),
    }
}

impl Given<()> {
    /// The context of a global reconciler, whose operator is in the namespace `default`.
    #[track_caller]
    pub fn singleton() -> Self {
        Self(Context::new(Arc::new(or_panic(Stage::new()).pass(Name::singleton(), Reads::default())), Arc::new(())))
    }
}

impl<P: Object + Serialize> Given<P> {
    /// The context of a pass for `primary`.
    #[track_caller]
    pub fn new(primary: &P) -> Self {
        let given = || {
            let mut pass = Stage::new()?.pass(Name::singleton(), Reads::default());
            let primary = give(&pass, primary, |_| {})?;
            let typed = primary.shelf.decode(&primary.entry)?.0;
            (pass.writer.name, pass.writer.primary) = (primary.entry.name.clone(), Some(primary));
            Ok(Self(Context::new(Arc::new(pass), typed)))
        };
        or_panic(given())
    }

    /// The primary as a read would give it, with a namespace and a UID.
    pub fn primary(&self) -> &P {
        &self.0.primary
    }

    /// The status as [`update_status`](Context::update_status) has left it.
    pub fn status(&self) -> Option<P::Status>
    where
        P: HasStatus<Status: Clone + DeserializeOwned>,
    {
        let edited = self.0.pass.notes.lock().status.clone().and_then(|(_, after)| serde_json::from_value(after).ok());
        edited.or_else(|| self.0.primary.status().cloned())
    }
}

impl<P> Given<P> {
    /// Adds an object for [`get`](Context::get), [`require`](Context::require) and [`list`](Context::list).
    #[track_caller]
    pub fn with<K: Object + Serialize>(self, object: &K) -> Self {
        or_panic(give(&self.0.pass, object, |_| {}));
        self
    }

    /// Adds an object that the primary owns, with its status, for [`owned`](Context::owned).
    #[track_caller]
    pub fn with_owned<K: Object + Serialize>(self, object: &K) -> Self {
        let given = || {
            let body = to_json(object)?;
            let copy = serde_json::from_value::<K>(body.clone())
                .map_err(|error| Error::config(crate::redact::serde(&error)))?;
            let applied = self.0.apply(copy).now_or_never().ok_or_else(|| Error::config("the apply did not end"))??;
            give(&self.0.pass, &*applied, |applied| applied["status"] = body["status"].clone())
        };
        or_panic(given());
        self
    }

    /// Declares a kind with options, such as an index. Other kinds need no declaration here.
    #[track_caller]
    pub fn reads_with<K: Object>(self, watch: impl Into<Watch<K>>) -> Self {
        let input = or_panic(self.0.pass.watch(&watch.into().declared));
        self.0.pass.notes.lock().watching.insert(0, input);
        self
    }

    /// Adds a value for [`shared`](Context::shared).
    pub fn sharing<T: Any + Send + Sync>(self, value: T) -> Self {
        self.0.pass.shared.write().insert(TypeId::of::<T>(), Arc::new(value));
        self
    }

    /// The reason and message of each Event so far.
    pub fn events(&self) -> Vec<(String, String)> {
        self.0.pass.writer.state.lock().notes.iter().map(|note| (note.reason.clone(), note.message.clone())).collect()
    }
}

fn give<K: Object + Serialize>(
    pass: &Pass,
    object: &K,
    edit: impl FnOnce(&mut serde_json::Value),
) -> Result<Primary, Error> {
    let (mut body, name) = (to_json(object)?, name_of(object));
    edit(&mut body);
    let input = pass.input(&KindId::of_object::<K>(&body), Role::Read, &name)?;
    let name = pass.name(&input, Some(name.namespace()).filter(|namespace| !namespace.is_empty()), name.name())?;
    let entry: Arc<Entry> = input.view.shelf.give(&name, body)?;
    Ok(Primary { shelf: input.view.shelf.clone(), entry })
}

/// A controller's surroundings, with no cluster.
pub(super) struct Stage {
    pub(super) inputs: Arc<Inputs>,
    ledger: Arc<Ledger>,
}

impl Stage {
    pub(super) fn new() -> Result<Self, Error> {
        let (cache, installation) = (Cache::offline(), Installation::new("given", "default"));
        let (ledger, scope) = (Ledger::open(&cache, installation.clone())?, LiveScope::fixed(&cache, [""]));
        let inputs = Inputs {
            schedule: Schedule::new(None, cache.metrics.of_controller("given")),
            identity: Arc::new(Identity::new(installation, vec!["given".into()], &[])),
            operator_scope: scope.clone(),
            scopes: [scope.clone(), scope],
            home: None,
            declared: Vec::new(),
            opened: Mutex::default(),
            changed: Arc::default(),
            cache,
        };
        Ok(Self { inputs: Arc::new(inputs), ledger })
    }

    pub(super) fn pass(&self, name: Name, reads: Reads) -> Pass {
        let inputs = self.inputs.clone();
        let writer = Writer {
            identity: inputs.identity.clone(),
            ledger: self.ledger.clone(),
            schedule: inputs.schedule.clone(),
            scope: inputs.operator_scope.clone(),
            permit: Permit::default(),
            account: Default::default(),
            name,
            primary: None,
            causes: Vec::new(),
            first: true,
            state: Mutex::default(),
            editing: Default::default(),
        };
        Pass {
            writer,
            inputs,
            shared: Arc::default(),
            attempt: 1,
            adopt: false,
            notes: Mutex::new(Notes::new(reads, false)),
        }
    }
}
