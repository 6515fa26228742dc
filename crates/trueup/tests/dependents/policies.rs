//! The policies of a dependent: what is left alone, replaced, run once, taken over, or rolled.

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{ConfigMap, Pod, PodTemplateSpec, Secret},
};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use trueup::{Dependent, object};
use trueup_test::{Match, TestNamespace, eventually};

use crate::stage::*;

#[tokio::test]
async fn a_generated_password_is_made_when_it_is_missing_and_then_left_alone() {
    let (ns, operator) = ready(version(|c| c.dependent(password().create_only()))).await;
    assert_settled(&ns, &operator).await;

    let rotated = ns.patch::<Secret>("password", json!({"stringData": {"password": "rotated"}})).await;
    // Coming after another dependent changes its stamp, so this version does write to it.
    upgrade(&ns, &operator, version(|c| c.dependent(map("a")).dependent(password().create_only().after("a")))).await;
    assert_eq!(ns.get::<Secret>("password").await.data, rotated.data);

    ns.delete::<Secret>("password").await;
    assert_ne!(ns.wait_for::<Secret>("password").await.data, rotated.data);
}

#[tokio::test]
async fn one_key_of_a_secret_can_be_set_at_creation_alone() {
    let (ns, operator) = ready(version(|c| c.dependent(password().initial("/stringData/password")))).await;
    assert!(ns.get::<Secret>("password").await.data.unwrap().contains_key("password"));
    assert_settled(&ns, &operator).await;
}

fn scaled(replicas: Option<i32>) -> Dependent<Widget, Deployment> {
    Dependent::new("server", move |widget: &Widget, _| {
        let mut spec = workload("server", "main");
        spec["replicas"] = replicas.into();
        object!({"metadata": {"name": "server", "labels": {"text": widget.spec.text}}, "spec": spec})
    })
}

async fn replicas(ns: &TestNamespace) -> Option<i32> {
    ns.get::<Deployment>("server").await.spec?.replicas
}

#[tokio::test]
async fn replicas_are_set_at_creation_and_then_left_to_the_autoscaler() {
    let (ns, operator) = ready(version(|c| c.dependent(scaled(Some(2)).initial("/spec/replicas")))).await;
    assert_eq!(replicas(&ns).await, Some(2));

    let scale = Patch::Merge(json!({"spec": {"replicas": 3}}));
    ns.api::<Deployment>().patch_scale("server", &PatchParams::default(), &scale).await.unwrap();
    assert_settled(&ns, &operator).await;
    converge(&ns, json!({"text": "two"})).await;
    assert_eq!(replicas(&ns).await, Some(3));
}

#[tokio::test]
async fn a_field_that_an_upgrade_hands_over_keeps_its_live_value() {
    let (ns, operator) = ready(version(|c| c.dependent(scaled(Some(2))))).await;

    upgrade(&ns, &operator, version(|c| c.dependent(scaled(None).initial("/spec/replicas")))).await;
    converge(&ns, json!({"text": "two"})).await;
    assert_eq!(replicas(&ns).await, Some(2));
}

/// Its selector, which cannot change, follows the Widget's text. Its Pod matches both `one` and `two`.
fn database() -> Dependent<Widget, StatefulSet> {
    Dependent::new("database", |widget: &Widget, _| {
        let mut spec = workload("database", "main");
        spec["template"]["metadata"]["labels"] = json!({"one": "yes", "two": "yes"});
        spec["selector"] = json!({"matchLabels": {&widget.spec.text: "yes"}});
        object!({"metadata": {"name": "database"}, "spec": spec})
    })
}

#[tokio::test]
async fn an_immutable_field_stalls_the_primary_until_recreation_is_opted_into() {
    let (ns, operator) = ready(version(|c| c.dependent(database()))).await;
    let (set, pod) = (uid::<StatefulSet>(&ns, "database").await, uid::<Pod>(&ns, "database-0").await);

    edit(&ns, json!({"text": "two"})).await;
    unready(&ns, "Immutable", "database").await;
    operator.proxy().quiet().await;
    assert_eq!(uid::<StatefulSet>(&ns, "database").await, set);

    upgrade(&ns, &operator, version(|c| c.dependent(database().recreate_orphaning()))).await;
    assert_ne!(uid::<StatefulSet>(&ns, "database").await, set);
    assert_eq!(uid::<Pod>(&ns, "database-0").await, pod);

    upgrade(&ns, &operator, version(|c| c.dependent(database().recreate()))).await;
    edit(&ns, json!({"text": "one"})).await;
    ns.wait_until("database-0", |new: &Pod| new.uid().unwrap() != pod).await;
}

#[tokio::test]
async fn nothing_is_recreated_for_another_error_or_if_the_replacement_would_be_refused() {
    let (ns, operator) = ready(version(|c| {
        c.dependent(
            raw("frozen", "v1", "ConfigMap", |widget| {
                let metadata = json!({"annotations": {if widget.spec.on { "not a key" } else { "a-key" }: ""}});
                json!({"metadata": metadata, "immutable": true, "data": {"text": widget.spec.text}})
            })
            .recreate(),
        )
    }))
    .await;
    let first = uid::<ConfigMap>(&ns, "frozen").await;

    edit(&ns, json!({"on": true, "text": "two"})).await;
    unready(&ns, "Rejected", "metadata.annotations").await;
    let trial = Match::create("configmaps").when(|request| request.dry_run);
    let refusal = operator.proxy().always(trial, trueup_test::Fault::Status(403));
    edit(&ns, json!({"on": false})).await;
    unready(&ns, "Forbidden", "").await;
    assert_eq!(uid::<ConfigMap>(&ns, "frozen").await, first);

    refusal.lift();
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(text_of(&ns.get("frozen").await), "two");
}

/// The Job `migrate`, once for each text. The kit runs no controller that would act on its time to live.
pub(crate) fn migration() -> Dependent<Widget, Job> {
    let job = Dependent::new("migrate", |_, _| {
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "main"}]});
        object!({"metadata": {"name": "migrate"}, "spec": {"ttlSecondsAfterFinished": 60, "template": {"spec": pod}}})
    });
    job.once(|widget: &Widget, _| Ok(widget.spec.text.clone()))
}

#[tokio::test]
async fn a_job_runs_once_for_each_key_even_if_it_is_removed() {
    let ns = PLANE.namespace().await;
    ns.hold_pods();
    let operator = start_in(&ns, version(|c| c.dependent(migration()))).await;
    let only_job = async || <[Job; 1]>::try_from(ns.list().await).map(|[job]| job).unwrap();
    unready(&ns, "NotReady", "it has not completed").await;
    assert_eq!(only_job().await.spec.unwrap().ttl_seconds_after_finished, None);
    ns.release_pods();
    ns.wait_ready::<Widget>("w").await;
    let first = only_job().await;
    assert_eq!(first.spec.as_ref().unwrap().ttl_seconds_after_finished, Some(60));

    ns.delete::<Job>(&first.name_any()).await;
    assert_settled(&ns, &operator).await;
    converge(&ns, json!({"text": "two"})).await;
    assert_ne!(only_job().await.name_any(), first.name_any());
    converge(&ns, json!({"text": "one"})).await;
    assert_eq!(ns.names::<Job>().await, [""; 0]);

    delete_and_wait(&ns).await;
    eventually("only the ledger is left", async || ns.names::<ConfigMap>().await.len() == 1).await;
}

#[tokio::test]
async fn a_job_that_has_run_and_has_no_owner_reference_still_goes_with_its_primary() {
    let (ns, _operator) = ready(version(|c| c.dependent(migration().retain_when(|_, _| Ok(false))))).await;
    converge(&ns, nudge()).await;

    delete_and_wait(&ns).await;
    assert_eq!(ns.names::<Job>().await, [""; 0]);
}

#[tokio::test]
async fn adoption_takes_over_an_object_with_the_fields_that_were_written_without_apply() {
    let ns = PLANE.namespace().await;
    let old = json!({"metadata": {"name": "a"}, "data": {"text": "old", "obsolete": "old"}});
    let old: ConfigMap = ns.create(&serde_json::from_value(old).unwrap()).await;
    let operator = start_in(&ns, version(|c| c.dependent(map("a").adopt()))).await;

    ns.wait_ready::<Widget>("w").await;
    let adopted = ns.get::<ConfigMap>("a").await;
    assert_eq!((adopted.uid(), json!(adopted.data)), (old.uid(), json!({"text": "one"})));
    assert_settled(&ns, &operator).await;
    upgrade(&ns, &operator, version(|c| c)).await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

#[tokio::test]
async fn a_workload_rolls_when_the_data_of_its_secret_changes_and_only_then() {
    let (ns, operator) = start(version(|c| {
        c.reads::<Secret>().dependent(Dependent::<Widget, Deployment>::new("server", |_, cx| {
            let mut spec = workload("server", "main");
            let mut template: PodTemplateSpec = serde_json::from_value(spec["template"].take())?;
            cx.restart_on(&mut template, &cx.require::<Secret>("tls")?)?;
            object!({"metadata": {"name": "server"}, "spec": {"selector": spec["selector"], "template": template}})
        }))
    }))
    .await;
    unready(&ns, "Missing", "tls does not exist").await;
    let tls = ns.apply_yaml("{apiVersion: v1, kind: Secret, metadata: {name: tls}, data: {key: YQ==}}").await;
    ns.wait_ready::<Widget>("w").await;
    let marks = |server: &Deployment| json!(server)["spec"]["template"]["metadata"]["annotations"].take();

    // A stored format: were it to change, an upgrade of the SDK would roll every workload.
    let digest = crate::formats::digest(&[&tls[0].uid().unwrap(), r#"[{"key":"YQ=="},{}]"#]);
    let before = json!({"trueup.dev/data-7e56bae41676": digest});
    assert_eq!(marks(&ns.get("server").await), before);

    ns.patch::<Secret>("tls", json!({"metadata": {"labels": {"seen": "yes"}}})).await;
    assert_settled(&ns, &operator).await;
    ns.patch::<Secret>("tls", json!({"stringData": {"key": "b"}})).await;
    ns.wait_until("server", |server| marks(server) != before).await;
}
