//! The stored formats. Each file in `formats/` is what one release left in a cluster. Such a file is never edited: a
//! change to what is written needs a new one, and the old ones must still be read.

use futures::FutureExt;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{ConfigMap, ServiceAccount},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use trueup::{Context, Result};
use trueup_test::{Launcher, Match, Object, TestNamespace};

use crate::{
    dns::{Provider, Record, hosts},
    fixture::{operator, widgets},
    policies::migration,
    stage::*,
};

/// Oldest first.
const FIXTURES: [&str; 1] = [include_str!("formats/v1.yaml")];
const KEY: &str = "0123456789abcdef0123456789abcdef";
const ID: &str = "the-providers-id";

/// As the manual defines it.
pub(crate) fn digest(parts: &[&str]) -> String {
    let sum = Sha256::digest(parts.iter().flat_map(|part| [*part, "\0"]).collect::<String>());
    sum[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

struct Site {
    ns: TestNamespace,
    far: TestNamespace,
    provider: Provider,
}

impl Site {
    async fn new() -> Self {
        let site =
            Self { ns: PLANE.namespace().await, far: PLANE.namespace().await, provider: Provider::start().await };
        site.ns.create(&widget("w", "one")).await;
        site
    }

    /// The operator that wrote the fixtures, or without `objects` a later one that declares none.
    fn operator(&self, objects: bool) -> Launcher {
        async fn cleanup(_: &Script, _: &Widget, _: &Context<Widget>) -> Result<()> {
            Ok(())
        }
        let (far, provider) = (self.far.name().to_owned(), self.provider.clone());
        Launcher::from(move || {
            let by_hand = Script::new(move |_: &Widget, cx| {
                async move {
                    if objects {
                        cx.apply(config_map("by-hand", "one")).await?;
                    }
                    cx.prune();
                    Ok(())
                }
                .boxed()
            });
            let mut controller = widgets(by_hand).cleanup(cleanup).dependent(hosts("dns", provider.client::<0>()));
            if objects {
                let rules = json!([{"ports": [{"port": 80}, {"port": "web"}]}]);
                let policy = raw(
                    "policy",
                    "networking.k8s.io/v1",
                    "NetworkPolicy",
                    move |_| json!({"spec": {"podSelector": {}, "ingress": rules}}),
                );
                let account =
                    raw("account", "v1", "ServiceAccount", |_| json!({"automountServiceAccountToken": false}));
                controller = controller
                    .dependent(map("referenced"))
                    .dependent(map("retained").after("referenced").create_only().retain(true))
                    .dependent(map_in(&far, "far"))
                    .dependent(policy)
                    .dependent(account)
                    .dependent(migration());
            }
            operator(controller).instance("pinned")
        })
    }

    /// What stands in a fixture for each value that differs from run to run.
    async fn placeholders(&self) -> [(&'static str, String); 5] {
        let (ns, uid) = (self.ns.name(), uid::<Widget>(&self.ns, "w").await);
        let run = digest(&[&uid, &format!("{ns}/migrate-{}", &digest(&["one"])[..8]), "one"]);
        let record = digest(&[&format!("widgets/{ns}/w")]);
        [("$NAMESPACE", ns.into()), ("$FAR", self.far.name().into()), ("$UID", uid), ("$RUN", run), ("$RECORD", record)]
    }

    /// All that the operator has stored, as a fixture.
    async fn snapshot(&self) -> Value {
        let mut objects = stored::<ConfigMap>(&self.ns).await;
        objects.extend(stored::<ConfigMap>(&self.far).await);
        objects.extend(stored::<NetworkPolicy>(&self.ns).await);
        objects.extend(stored::<ServiceAccount>(&self.ns).await);
        let finalizers = self.ns.get::<Widget>("w").await.metadata.finalizers;
        let mut text =
            json!({"finalizers": finalizers, "jobs": self.ns.names::<Job>().await, "objects": objects}).to_string();

        let since = text.split_once(r#"\"since\":"#).unwrap().1[..10].to_owned();
        let (id, (_, key)) = self.provider.zone().records.clone().pop_first().unwrap();
        let outside = [(KEY, key), (ID, id), ("1700000000", since)];
        for (placeholder, value) in self.placeholders().await.into_iter().chain(outside) {
            text = text.replace(&value, placeholder);
        }
        serde_json::from_str(&text).unwrap()
    }

    /// Puts a fixture into the cluster, less its Jobs, which have run and been removed.
    async fn restore(&self, fixture: &str) {
        let placeholders = self.placeholders().await;
        let text = placeholders.iter().fold(fixture.to_owned(), |text, (from, to)| text.replace(from, to));
        let fixture: Value = serde_saphyr::from_str(&text).unwrap();
        self.ns.patch::<Widget>("w", json!({"metadata": {"finalizers": fixture["finalizers"]}})).await;
        for stored in fixture["objects"].as_array().unwrap() {
            let object: DynamicObject = serde_json::from_value(stored["object"].clone()).unwrap();
            let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(object.types.as_ref().unwrap()).unwrap());
            let api = Api::<DynamicObject>::namespaced_with(self.ns.client(), &object.namespace().unwrap(), &kind);
            let manager = PatchParams::apply(stored["appliedBy"].as_str().unwrap_or("trueup"));
            api.patch(&object.name_any(), &manager, &Patch::Apply(&object)).await.unwrap();
        }
        let record = Record { host: "one".into(), address: "0".into() };
        self.provider.zone().records.insert(ID.into(), (record, KEY.into()));
    }
}

/// The operator's objects of a kind, without the metadata that the server sets.
async fn stored<K: Object>(ns: &TestNamespace) -> Vec<Value> {
    let describe = |object: &K| {
        let applied = object.managed_fields().iter().find(|entry| entry.operation.as_deref() == Some("Apply"));
        let (applied_by, mut object) = (applied.and_then(|entry| entry.manager.clone()), json!(object));
        let kept = ["name", "namespace", "labels", "annotations", "ownerReferences"];
        object["metadata"].as_object_mut().unwrap().retain(|key, _| kept.contains(&key.as_str()));
        json!({"appliedBy": applied_by, "object": object})
    };
    ns.list::<K>().await.iter().filter(|object| !object.labels().is_empty()).map(describe).collect()
}

#[tokio::test]
async fn what_this_release_writes_is_the_latest_fixture() {
    let site = Site::new().await;
    let _operator = site.ns.run(site.operator(true)).await;
    site.ns.wait_ready::<Widget>("w").await;

    let written = site.snapshot().await;
    let latest: Value = serde_saphyr::from_str(FIXTURES[FIXTURES.len() - 1]).unwrap();
    assert!(written == latest, "a stored format has changed, to:\n{}", serde_saphyr::to_string(&written).unwrap());
}

#[tokio::test]
async fn what_any_release_wrote_is_kept_without_a_write_and_pruned_when_its_time_comes() {
    for fixture in FIXTURES {
        let site = Site::new().await;
        site.restore(fixture).await;
        let Site { ns, far, provider } = &site;

        let operator = ns.run(site.operator(true)).await;
        ns.wait_ready::<Widget>("w").await;
        assert_eq!(writes(&operator), [""; 0]);

        upgrade(ns, &operator, site.operator(false)).await;
        assert_eq!((maps(ns).await, maps(far).await), (vec!["retained".into()], vec![]));
        assert!(!ns.exists::<NetworkPolicy>("policy").await && !ns.exists::<ServiceAccount>("account").await);
        delete_and_wait(ns).await;
        assert_eq!((provider.records().len(), provider.zone().created.len()), (0, 0));
    }
}

#[tokio::test]
async fn what_a_later_release_wrote_is_neither_changed_nor_deleted() {
    let site = Site::new().await;
    site.restore(&FIXTURES[0].replace(r#"{"v":1,"installation""#, r#"{"v":99,"installation""#)).await;
    let ns = &site.ns;
    let names = ns.names::<ConfigMap>().await;
    let [.., ledger, record] = &names[..] else { panic!("{names:?}") };
    ns.patch::<ConfigMap>(ledger, json!({"data": {"of-the-future": "kept", "kind_widgets__batch_Job": null}})).await;

    let operator = ns.run(site.operator(true)).await;
    unready(ns, "NotOurs", "from a later release of trueup").await;
    assert_eq!(ns.get::<ConfigMap>(ledger).await.data.unwrap()["of-the-future"], "kept");
    upgrade(ns, &operator, site.operator(false)).await;
    assert_eq!(ns.names::<ConfigMap>().await, names);
    assert_eq!(operator.proxy().requests(Match::writes().when(|write| write.is_apply() && !write.is_event())).len(), 0);

    ns.patch::<ConfigMap>(record, json!({"data": {"record": r#"{"v":99}"#}})).await;
    operator.restart().await;
    unready(ns, "Misconfigured", "from a later release of trueup").await;
    assert_eq!((site.provider.records().len(), site.provider.zone().created.len()), (1, 0));
}
