//! What a thousand Glues cost the API server.

use futures::{StreamExt, stream};
use serde_json::json;
use trueup_glue::Glue;
use trueup_test::{eventually, rule};

use crate::{PLANE, WRITE, apply_glue, glue, run};

const GLUES: usize = 1000;
/// With their plurals. Each is valid with a name alone, and ready at once.
const KINDS: [(&str, &str, &str); 5] = [
    ("v1", "ConfigMap", "configmaps"),
    ("v1", "Secret", "secrets"),
    ("v1", "ServiceAccount", "serviceaccounts"),
    ("v1", "LimitRange", "limitranges"),
    ("rbac.authorization.k8s.io/v1", "Role", "roles"),
];

#[tokio::test]
async fn a_thousand_glues_over_five_kinds_share_five_watches_and_a_restart_writes_nothing() {
    let ns = PLANE.namespace().await;
    ns.identity("glue").await.grant([rule("*", &KINDS.map(|(.., plural)| plural), &WRITE)]).await;
    let (glues, operator) = (ns.api::<Glue>(), run(&ns).await);
    let proxy = operator.proxy();
    // The ledger's own watch is the only one that is confined to a namespace.
    let watches = || {
        let open = proxy.open_watches();
        KINDS.map(|(.., plural)| {
            open.iter().filter(|watch| watch.resource == plural && watch.namespace.is_none()).count()
        })
    };
    let spec = |n: usize, (version, kind, _): (&str, &str, &str)| {
        let resource = json!({"apiVersion": version, "kind": kind, "metadata": {"name": format!("child-{n}")}});
        json!({"children": [{"name": "only", "resource": resource}]})
    };
    // One Glue alone has the last kind.
    let create = async |n: usize| {
        let kind = KINDS[if n == 0 { 4 } else { n % 4 }];
        let glue = serde_json::from_value(glue(&ns, &format!("glue-{n}"), spec(n, kind))).unwrap();
        glues.create(&Default::default(), &glue).await.unwrap();
    };
    stream::iter(0..GLUES).for_each_concurrent(16, create).await;
    // In stages, so that no one wait is long.
    for n in (0..GLUES).rev().step_by(100).rev() {
        ns.wait_ready::<Glue>(&format!("glue-{n}")).await;
    }
    let is_ready = |glue: &Glue| json!(glue.status)["conditions"][0]["status"] == "True";
    let ready = async || glues.list(&Default::default()).await.unwrap().iter().filter(|glue| is_ready(glue)).count();
    eventually("every Glue is ready", async || ready().await == GLUES).await;
    proxy.take_writes().await;
    assert_eq!(watches(), [1; 5]);

    operator.restart().await;
    eventually("each kind is watched again", async || watches() == [1; 5]).await;
    proxy.assert_no_writes().await;

    apply_glue(&ns, "glue-0", json!({"children": []})).await;
    eventually("the last kind's watch has stopped", async || watches() == [1, 1, 1, 1, 0]).await;
}
