//! Whose an object is, and whether it may be deleted. Pure.

use std::sync::Arc;

use foldhash::HashMap;

use super::stamp::{CLEANUP, Marking, Removal, Stamp, Title};

/// The primary that asks. A global reconciler has no kind, name or UID.
pub(super) struct Claimant<'a> {
    pub(super) installation: &'a str,
    /// `controller/namespace/name`, under each name that the controller has had.
    pub(super) owners: Vec<String>,
    /// `group/kind`.
    pub(super) kind: String,
    pub(super) name: &'a str,
    pub(super) uid: &'a str,
}

#[derive(Debug, PartialEq)]
pub(super) enum Claim {
    Ours,
    /// Nobody's, as far as it says: it may be adopted.
    Stranger,
    Theirs(String),
}

impl Claimant<'_> {
    fn is_named_by(&self, title: &Title, stamp: &Stamp) -> bool {
        stamp.installation == self.installation && stamp.primary == self.kind && self.owners.contains(&title.owner)
    }

    pub(super) fn claim(&self, title: &Title) -> Claim {
        let stamped = match &title.marking {
            Marking::Unstamped => false,
            Marking::Unreadable => {
                return Claim::Theirs("its stamp is damaged, or from a later release of trueup".into());
            }
            Marking::Stamped(stamp) if self.is_named_by(title, stamp) => true,
            // Somebody took the annotation that names the primary off an object that is still this one's.
            Marking::Stamped(stamp) if title.owner.is_empty() => {
                stamp.installation == self.installation && stamp.uid == self.uid
            }
            Marking::Stamped(stamp) => {
                return Claim::Theirs(format!(
                    "it belongs to {} of the installation {}",
                    title.owner, stamp.installation
                ));
            }
        };
        let Some(owner) = &title.controller else { return if stamped { Claim::Ours } else { Claim::Stranger } };
        let group = owner.api_version.rsplit_once('/').map_or("", |(group, _)| group);
        // An owner with our kind and name but another UID is dead, since we are alive.
        let predecessor = stamped && owner.name == self.name && format!("{group}/{}", owner.kind) == self.kind;
        if owner.uid == self.uid || predecessor {
            Claim::Ours
        } else {
            Claim::Theirs(format!("it is controlled by {} {}", owner.kind, owner.name))
        }
    }

    /// The stamp of an object that this very primary made and nothing protects.
    pub(super) fn deletable<'t>(&self, found: &'t Found) -> Option<&'t Stamp> {
        let stamp =
            found.title.stamp().filter(|stamp| self.is_named_by(&found.title, stamp) && stamp.uid == self.uid)?;
        let controller = found.title.controller.as_ref().map(|owner| owner.uid.as_str());
        let linked = match stamp.removal {
            // Without its reference, it has been orphaned on purpose.
            Removal::Reference => controller == Some(self.uid),
            Removal::Teardown => controller.is_none_or(|uid| uid == self.uid),
            Removal::Never => false,
        };
        (linked && found.has_our_manager && !found.exempt).then_some(stamp)
    }
}

/// An object that names the primary, and that this pass has not yielded.
#[derive(Clone, Debug)]
pub(super) struct Found {
    pub(super) title: Title,
    pub(super) has_our_manager: bool,
    pub(super) exempt: bool,
}

/// What a pass knows for certain of what should exist.
#[derive(Clone, Debug, Default)]
pub(crate) struct Knowledge {
    /// For each declared dependent: whether it is off, or yielded all that it has.
    pub(crate) complete: HashMap<Arc<str>, bool>,
    /// The pass reached `cx.prune()`.
    pub(crate) by_hand: bool,
}

impl Knowledge {
    /// Whether something that a dependent once yielded, and nothing yielded in this pass, is no longer wanted.
    pub(crate) fn rules_out(&self, dependent: &str) -> bool {
        match self.complete.get(dependent) {
            Some(complete) => *complete,
            None if dependent == CLEANUP => false,
            // It may have moved to a dependent that has not yielded yet.
            None => self.complete.values().all(|complete| *complete) && (self.by_hand || !dependent.is_empty()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::stamp::Reference, *};

    fn us() -> Claimant<'static> {
        Claimant {
            installation: "op/a",
            owners: vec!["pages/shop/home".into()],
            kind: "example.com/WebPage".into(),
            name: "home",
            uid: "u1",
        }
    }

    fn page(uid: &str) -> Option<Reference> {
        Some(Reference {
            api_version: "example.com/v2".into(),
            kind: "WebPage".into(),
            name: "home".into(),
            uid: uid.into(),
            controller: true,
        })
    }

    fn ours(edit: impl FnOnce(&mut Stamp)) -> Found {
        let (installation, primary, uid) = ("op/a".into(), "example.com/WebPage".into(), "u1".into());
        let mut stamp = Stamp { v: 1, installation, primary, uid, removal: Removal::Reference, ..Stamp::default() };
        edit(&mut stamp);
        let title = Title { marking: Marking::Stamped(stamp), owner: "pages/shop/home".into(), controller: page("u1") };
        Found { title, has_our_manager: true, exempt: false }
    }

    #[test]
    fn a_restored_object_is_ours_again_but_another_owners_is_not() {
        let mut title = ours(|stamp| stamp.uid = "old".into()).title;
        for controller in [None, page("old")] {
            title.controller = controller;
            assert_eq!(us().claim(&title), Claim::Ours);
        }
        title.controller = page("other").map(|owner| Reference { kind: "Blog".into(), ..owner });
        assert!(matches!(us().claim(&title), Claim::Theirs(_)));
        assert!(matches!(us().claim(&ours(|stamp| stamp.installation = "op/b".into()).title), Claim::Theirs(_)));
        assert_eq!(us().claim(&Title { marking: Marking::Unstamped, controller: None, ..title }), Claim::Stranger);
    }

    #[test]
    fn any_one_doubt_saves_an_object() {
        let doubts: [fn(&mut Found); 11] = [
            |found| found.has_our_manager = false,
            |found| found.exempt = true,
            |found| found.title.marking = Marking::Unstamped,
            |found| found.title.marking = Marking::Unreadable,
            |found| found.title.owner = "blogs/shop/home".into(),
            |found| found.title.controller = None,
            |found| found.title.controller = page("u2"),
            |found| found.title.marking = ours(|stamp| stamp.installation = "op/b".into()).title.marking,
            |found| found.title.marking = ours(|stamp| stamp.uid = "u2".into()).title.marking,
            |found| found.title.marking = ours(|stamp| stamp.primary = "example.com/Blog".into()).title.marking,
            |found| found.title.marking = ours(|stamp| stamp.removal = Removal::Never).title.marking,
        ];
        for chosen in 0..1_u32 << doubts.len() {
            let mut found = ours(|_| {});
            doubts.iter().enumerate().filter(|(at, _)| chosen >> at & 1 == 1).for_each(|(_, doubt)| doubt(&mut found));
            assert_eq!(us().deletable(&found).is_some(), chosen == 0, "{found:?}");
        }
    }

    #[test]
    fn knowing_less_never_prunes_more() {
        let mut random = fastrand::Rng::with_seed(1);
        let names = ["", CLEANUP, "a", "b", "c", "d"];
        for _ in 0..2000 {
            let declared =
                names[2..].iter().filter_map(|name| random.bool().then_some(((*name).into(), random.u8(..4) > 0)));
            let more = Knowledge { complete: declared.collect(), by_hand: random.bool() };
            let mut less = more.clone();
            less.by_hand &= random.bool();
            less.complete.values_mut().for_each(|complete| *complete &= random.bool());
            for name in names {
                assert!(more.rules_out(name) || !less.rules_out(name), "{name} {more:?} {less:?}");
                let unsure = less
                    .complete
                    .get(name)
                    .map_or(less.complete.values().any(|complete| !complete), |complete| !complete);
                assert!(!(unsure && less.rules_out(name)), "{name} {less:?}");
            }
            assert!(more.by_hand || !more.rules_out(""));
        }
    }
}
