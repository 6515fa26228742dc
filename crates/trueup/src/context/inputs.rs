//! All the kinds that one controller watches besides its primary: those declared, and those opened at run time, which
//! last for as long as somebody holds them.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Declared, Role,
    input::{Input, Router, Topics},
};
use crate::{
    Error,
    cache::{Cache, LiveScope, Notice, ShardKey, ViewSpec},
    key::token,
    owned::{Identity, Installation},
    schedule::Schedule,
    selector::Selector,
};

pub(crate) struct Inputs {
    pub(crate) cache: Arc<Cache>,
    pub(crate) schedule: Arc<Schedule>,
    pub(crate) identity: Arc<Identity>,
    pub(crate) operator_scope: Arc<LiveScope>,
    /// The controller's scope, and the namespaces outside it where a primary is being cleaned up.
    pub(crate) scopes: [Arc<LiveScope>; 2],
    /// For a primary with no namespace, the operator's: that is where its objects go by default.
    pub(crate) home: Option<Arc<LiveScope>>,
    pub(crate) declared: Vec<Arc<Input>>,
    pub(crate) opened: Mutex<Vec<(u64, Weak<Input>)>>,
    /// Told when an input's state changes, and when a kind that was opened at run time loses an object.
    pub(crate) changed: Arc<Notify>,
}

impl Inputs {
    pub(crate) fn declare(&mut self, declared: Declared) -> Result<(), Error> {
        let input = self.open(declared, false)?;
        self.declared.push(input);
        Ok(())
    }

    /// The input for a declaration made at run time, shared with all who made the same.
    pub(crate) fn at_run_time(&self, declared: &Declared) -> Result<Arc<Input>, Error> {
        let Declared { kind, role, filter, scopes, optional, indexes, .. } = declared;
        let (scopes, indexes): (Vec<_>, Vec<_>) = (
            scopes.iter().map(|scope| scope.as_ref().map(|scope| scope.0.describe())).collect(),
            indexes.iter().map(|(name, _)| name).collect(),
        );
        let key = token((kind, role, filter, scopes, optional, indexes));
        let mut opened = self.opened.lock();
        opened.retain(|(_, input)| input.strong_count() > 0);
        if let Some(input) = opened.iter().filter(|(known, _)| *known == key).find_map(|(_, input)| input.upgrade()) {
            return Ok(input);
        }
        let input = self.open(declared.clone(), true)?;
        opened.push((key, Arc::downgrade(&input)));
        Ok(input)
    }

    /// Whether the controller declares this kind in this role, so that no pass needs to.
    pub(crate) fn declares(&self, declared: &Declared) -> bool {
        self.declared.iter().any(|input| input.declared.role == declared.role && input.declared.kind == declared.kind)
    }

    /// Whether this very input is one of the controller's, and not one that was opened at run time.
    pub(crate) fn is_declared(&self, input: &Arc<Input>) -> bool {
        self.declared.iter().any(|known| Arc::ptr_eq(known, input))
    }

    /// Every watch of owned objects, whoever holds it.
    pub(crate) fn owned(&self) -> Vec<Arc<Input>> {
        let opened: Vec<_> = self.opened.lock().iter().filter_map(|(_, input)| input.upgrade()).collect();
        self.declared.iter().cloned().chain(opened).filter(|input| input.declared.role == Role::Owned).collect()
    }

    fn open(&self, declared: Declared, at_run_time: bool) -> Result<Arc<Input>, Error> {
        declared.validate()?;
        let (mut filter, mut scopes) = (declared.filter.clone(), Vec::new());
        for scope in &declared.scopes {
            match scope {
                Some(scope) => scopes.push(LiveScope::of(&self.cache, scope, Some(&self.operator_scope))?),
                None => scopes.extend(
                    self.scopes.iter().chain(self.home.iter().filter(|_| declared.role == Role::Owned)).cloned(),
                ),
            }
        }
        if declared.role == Role::Owned {
            filter.labels = Selector::equal(Installation::LABEL, &self.identity.installation.id);
            // A kind opened at run time is struck from the ledger once it is empty, which takes seeing all of it.
            filter.shard = self.cache.shards.by(ShardKey::Owner).filter(|_| !at_run_time);
        }
        let (topics, changed) = (Topics(fastrand::u64(..)), self.changed.clone());
        let router = Router {
            topics,
            kind: declared.kind.clone(),
            label: declared.kind.to_string().into(),
            role: declared.role,
            wake_when: declared.wake_when.clone(),
            schedule: self.schedule.clone(),
            identity: self.identity.clone(),
        };
        let spec = ViewSpec { kind: declared.kind.clone(), filter, scopes, optional: declared.optional };
        let view = self.cache.open(spec, move |notice| {
            if matches!(notice, Notice::State) || (at_run_time && matches!(notice, Notice::Changed { new: None, .. })) {
                changed.notify_one();
            }
            router.notice(notice);
        })?;
        Ok(Arc::new(Input { topics, declared, view, recent: Mutex::default() }))
    }
}
