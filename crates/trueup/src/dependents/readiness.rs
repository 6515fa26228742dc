//! When an object is ready for those that come after it. Pure. A message stays the same while a rollout starts up, so
//! that it costs no write of the primary's status.

use serde_json::Value;

use crate::{
    cache::{Entry, json},
    key::KindId,
};

#[derive(Debug, PartialEq)]
pub(super) enum Readiness {
    Ready,
    Not(String),
    /// It will not get ready without a change.
    Failed(String),
}

type Rule = fn(&Object<'_>) -> Readiness;

/// `None` for a custom resource with no status, which is ready only if its kind never has one.
pub(super) fn of(kind: &KindId, entry: &Entry) -> Option<Readiness> {
    let Some(rule) = rule(kind) else { return Some(Readiness::Ready) };
    let text = entry.text();
    let object = Object::new(text.object(), entry.generation);
    (is_built_in(&kind.group) || !object.status.is_null()).then(|| rule(&object))
}

fn is_built_in(group: &str) -> bool {
    const GROUPS: &str = "admissionregistration apiextensions apiregistration certificates coordination discovery events \
        flowcontrol.apiserver networking node rbac.authorization resource scheduling storage";
    !group.contains('.')
        || group.strip_suffix(".k8s.io").is_some_and(|name| GROUPS.split(' ').any(|known| known == name))
}

fn rule(kind: &KindId) -> Option<Rule> {
    Some(match (&*kind.group, &*kind.kind) {
        ("apps", "Deployment") => deployment,
        ("apps", "StatefulSet") => stateful_set,
        ("apps", "ReplicaSet") | ("", "ReplicationController") => {
            |object| object.rollout(object.replicas(), "readyReplicas", None)
        }
        ("apps", "DaemonSet") => |object| {
            object.rollout(object.count("desiredNumberScheduled"), "numberAvailable", Some("updatedNumberScheduled"))
        },
        ("batch", "Job") => job,
        ("", "Pod") => pod,
        ("", "PersistentVolumeClaim") => |claim| wait_unless(claim.status["phase"] == "Bound", "it is not bound"),
        ("", "Service") => service,
        ("apiextensions.k8s.io", "CustomResourceDefinition") => {
            |crd| wait_unless(crd.is("Established"), "it is not established")
        }
        (group, _) if is_built_in(group) => return None,
        _ => custom,
    })
}

struct Object<'a> {
    json: &'a [u8],
    generation: i64,
    status: Value,
}

impl<'a> Object<'a> {
    fn new(json: &'a [u8], generation: i64) -> Self {
        Self { json, generation, status: json::decode(json, &["status"]).unwrap_or_default() }
    }

    fn spec(&self, key: &str) -> Value {
        json::decode(self.json, &["spec", key]).unwrap_or_default()
    }

    fn replicas(&self) -> i64 {
        self.spec("replicas").as_i64().unwrap_or(1)
    }

    fn count(&self, key: &str) -> i64 {
        self.status[key].as_i64().unwrap_or(0)
    }

    fn condition(&self, name: &str) -> Option<&Value> {
        self.status["conditions"].as_array()?.iter().find(|condition| condition["type"] == name)
    }

    fn is(&self, name: &str) -> bool {
        self.condition(name).is_some_and(|condition| condition["status"] == "True")
    }

    fn is_observed(&self) -> bool {
        self.count("observedGeneration") >= self.generation
    }

    fn rollout(&self, wanted: i64, ready: &str, updated: Option<&str>) -> Readiness {
        if self.count(ready) < wanted {
            return Readiness::Not(format!("{} of {wanted} replicas are ready", self.count(ready)));
        }
        let only_new = updated.is_none_or(|updated| self.count(updated) >= wanted) && self.count("replicas") <= wanted;
        wait_unless(self.is_observed() && only_new, "it is rolling out")
    }
}

fn wait_unless(ready: bool, why: &str) -> Readiness {
    if ready { Readiness::Ready } else { Readiness::Not(why.into()) }
}

/// A condition's reason. Its message is somebody else's free text, and could hold a value.
fn reason(condition: Option<&Value>) -> &str {
    condition.and_then(|condition| condition["reason"].as_str()).unwrap_or("no reason given")
}

fn deployment(deployment: &Object<'_>) -> Readiness {
    if deployment.is_observed() && reason(deployment.condition("Progressing")) == "ProgressDeadlineExceeded" {
        return Readiness::Failed("its rollout passed its progress deadline".into());
    }
    deployment.rollout(deployment.replicas(), "availableReplicas", Some("updatedReplicas"))
}

fn stateful_set(set: &Object<'_>) -> Readiness {
    let (strategy, wanted) = (set.spec("updateStrategy"), set.replicas());
    let to_update = if strategy["type"] == "OnDelete" {
        0
    } else {
        wanted - strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0)
    };
    match set.rollout(wanted, "readyReplicas", None) {
        Readiness::Ready => wait_unless(set.count("updatedReplicas") >= to_update, "it is rolling out"),
        other => other,
    }
}

fn job(job: &Object<'_>) -> Readiness {
    if job.is("Failed") {
        return Readiness::Failed(format!("it failed: {}", reason(job.condition("Failed"))));
    }
    wait_unless(job.is("Complete"), "it has not completed")
}

fn pod(pod: &Object<'_>) -> Readiness {
    if pod.status["phase"] == "Failed" {
        return Readiness::Failed("it failed".into());
    }
    wait_unless(pod.status["phase"] == "Succeeded" || pod.is("Ready"), "it is not ready")
}

fn service(service: &Object<'_>) -> Readiness {
    wait_unless(
        service.spec("type") != "LoadBalancer" || !service.status["loadBalancer"]["ingress"][0].is_null(),
        "it has no address",
    )
}

fn custom(object: &Object<'_>) -> Readiness {
    let verdict = ["Ready", "Available"].into_iter().find_map(|name| Some((name, object.condition(name)?)));
    let observed = verdict
        .and_then(|(_, condition)| condition["observedGeneration"].as_i64())
        .or(object.status["observedGeneration"].as_i64());
    match verdict {
        _ if observed.is_some_and(|observed| observed < object.generation) => {
            Readiness::Not("its status is of an earlier generation".into())
        }
        _ if object.is("Stalled") => {
            Readiness::Failed(format!("it is stalled: {}", reason(object.condition("Stalled"))))
        }
        Some((name, condition)) => {
            wait_unless(object.is(name), &format!("it is not {name}: {}", reason(Some(condition))))
        }
        None => wait_unless(
            !object.is("Reconciling") && object.status.as_object().is_some_and(|status| !status.is_empty()),
            "it is being reconciled",
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_ready(api_version: &str, kind: &str, spec: Value, status: Value) -> bool {
        let json = json!({"spec": spec, "status": status}).to_string();
        rule(&KindId::named(api_version, kind))
            .is_none_or(|rule| rule(&Object::new(json.as_bytes(), 2)) == Readiness::Ready)
    }

    #[test]
    fn a_workload_is_ready_when_only_new_replicas_are_and_all_are_ready() {
        let done = json!({"observedGeneration": 2, "replicas": 2, "updatedReplicas": 2, "availableReplicas": 2, "readyReplicas": 2});
        for kind in ["Deployment", "StatefulSet"] {
            assert!(is_ready("apps/v1", kind, json!({"replicas": 2}), done.clone()));
            for change in [
                json!({"observedGeneration": 1}),
                json!({"replicas": 3}),
                json!({"updatedReplicas": 1}),
                json!({"availableReplicas": 1, "readyReplicas": 1}),
            ] {
                let mut status = done.clone();
                json_patch::merge(&mut status, &change);
                assert!(!is_ready("apps/v1", kind, json!({"replicas": 2}), status), "{kind} {change}");
            }
        }
        assert!(!is_ready("apps/v1", "DaemonSet", json!({}), json!({"desiredNumberScheduled": 0})));
    }

    #[test]
    fn daemon_sets_and_replica_sets_have_counts_of_their_own() {
        let daemons = |available, updated| json!({"observedGeneration": 2, "desiredNumberScheduled": 2, "numberAvailable": available, "updatedNumberScheduled": updated});
        let counts = [daemons(2, 2), daemons(1, 2), daemons(2, 1)];
        assert_eq!(counts.map(|status| is_ready("apps/v1", "DaemonSet", json!({}), status)), [true, false, false]);
        let replicas = |ready| json!({"observedGeneration": 2, "replicas": 2, "readyReplicas": ready});
        let is_ready = |ready| is_ready("apps/v1", "ReplicaSet", json!({"replicas": 2}), replicas(ready));
        assert_eq!([2, 1].map(is_ready), [true, false]);
    }

    #[test]
    fn a_failed_job_gives_its_reason() {
        let json = br#"{"status":{"conditions":[{"type":"Failed","status":"True","reason":"DeadlineExceeded"}]}}"#;
        assert_eq!(job(&Object::new(json, 1)), Readiness::Failed("it failed: DeadlineExceeded".into()));
    }

    #[test]
    fn started_is_not_ready() {
        let condition = |name: &str| json!({"conditions": [{"type": name, "status": "True"}]});
        assert!(
            !is_ready("batch/v1", "Job", json!({}), json!({"active": 1}))
                && is_ready("batch/v1", "Job", json!({}), condition("Complete"))
        );
        assert!(
            !is_ready("v1", "Pod", json!({}), json!({"phase": "Failed"}))
                && is_ready("v1", "Pod", json!({}), condition("Ready"))
        );
        assert!(
            !is_ready("v1", "Service", json!({"type": "LoadBalancer"}), json!({}))
                && is_ready("v1", "Service", json!({}), json!({}))
        );
        assert!(!is_ready("v1", "PersistentVolumeClaim", json!({}), json!({"phase": "Pending"})));
        assert!(is_ready("apiextensions.k8s.io/v1", "CustomResourceDefinition", json!({}), condition("Established")));
        assert!(is_ready("networking.k8s.io/v1", "Ingress", json!({}), json!({})));
    }

    #[test]
    fn ready_left_over_from_an_older_generation_does_not_count() {
        let status =
            |generation| json!({"conditions": [{"type": "Ready", "status": "True", "observedGeneration": generation}]});
        assert!(!is_ready("example.com/v1", "Widget", json!({}), status(1)));
        assert!(is_ready("example.com/v1", "Widget", json!({}), status(2)));
    }
}
