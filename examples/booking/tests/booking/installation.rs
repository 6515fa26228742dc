//! An installation from `manifests`, with their rights, three replicas, and a certificate of its own making.

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::join_all;
use k8s_openapi::{
    api::{
        admissionregistration::v1::ValidatingWebhookConfiguration,
        core::v1::{ConfigMap, Secret, Service},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    jiff::Timestamp,
};
use kube::{Config, ResourceExt, api::PostParams};
use serde_json::{Value, json};
use trueup::{Context, Controller, Failure, Operator, Reconciler, Scope, Webhook};
use trueup_test::{Fault, Match, TestNamespace, TestOperator, eventually, eventually_some, free_port};

use crate::{PLANE, as_in_a_pod, assert_refused, create, decoded, find, send, serves};

macro_rules! versions {
    ($($module:ident $version:literal $field:ident,)*) => {$(
        pub(crate) mod $module {
            #[derive(kube::CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
            #[kube(group = "example.com", version = $version, kind = "Dial", namespaced)]
            pub(crate) struct DialSpec {
                pub(crate) $field: i32,
            }
        }
    )*};
}
versions! {
    v1 "v1" ones,
    v2 "v2" tenths,
    v3 "v3" hundredths,
}

/// Its functions make their metadata afresh.
pub(crate) fn two_of_three_dials() -> Operator {
    Operator::new("dials").crd::<v1::Dial>().crd::<v2::Dial>().crd::<v3::Dial>().conversion(
        |dial: v1::Dial| {
            assert!(dial.spec.ones != 13, "unlucky");
            Ok(v2::Dial::new("", v2::DialSpec { tenths: dial.spec.ones * 10 }))
        },
        |dial: v2::Dial| Ok(v1::Dial::new("", v1::DialSpec { ones: dial.spec.tenths / 10 })),
    )
}

pub(crate) fn dials() -> Operator {
    two_of_three_dials().conversion(
        |dial: v2::Dial| Ok(v3::Dial::new("", v3::DialSpec { hundredths: dial.spec.tenths * 10 })),
        |dial: v3::Dial| Ok(v2::Dial::new("", v2::DialSpec { tenths: dial.spec.hundredths / 10 })),
    )
}

/// Its primaries are stored in another version, so its cache needs the conversion.
struct Reader;

impl Reconciler for Reader {
    type Primary = v3::Dial;

    async fn reconcile(&self, dial: &v3::Dial, cx: &Context<v3::Dial>) -> trueup::Result<()> {
        cx.event("Read", format_args!("{} hundredths", dial.spec.hundredths));
        Ok(())
    }
}

fn operator(home: &str, tenant: &str) -> Operator {
    let deny = Webhook::validating("deny", |_: &ConfigMap, _| Err(Failure::terminal("no ConfigMaps")));
    let scope = Scope::namespaces([home, tenant]);
    dials().namespace(home).scope(scope).webhook(deny.reads::<v2::Dial>()).controller(Controller::new("reader", Reader))
}

struct Installed {
    home: TestNamespace,
    tenant: TestNamespace,
    name: String,
    ports: [u16; 3],
}

impl Installed {
    /// No Pod runs here, so the Service is checked by a dry run, and one that leads to the first port takes its place.
    async fn new() -> (Self, Vec<Value>) {
        let (home, ports) = (PLANE.namespace().await, [(); 3].map(|()| free_port().unwrap()));
        let tenant = home.sibling(&[]).await;
        let operator = operator(home.name(), tenant.name()).webhook_bind_address(&format!(":{}", ports[0]));
        let manifests = operator.manifests("example.com/dials:1").unwrap();
        for mut object in manifests.clone() {
            if object["kind"] == "Service" {
                let dry_run = PostParams { dry_run: true, ..PostParams::default() };
                home.api::<Service>().create(&dry_run, &serde_json::from_value(object.clone()).unwrap()).await.unwrap();
                object["spec"] = json!({"type": "ExternalName", "externalName": "127.0.0.1"});
            }
            if object["kind"] == "CustomResourceDefinition" {
                home.control_plane().install_crd(serde_json::from_value(object).unwrap()).await.unwrap();
            } else {
                home.apply_json(object).await;
            }
        }
        let name = find(&manifests, "ValidatingWebhookConfiguration")["metadata"]["name"].as_str().unwrap().into();
        (Self { home, tenant, name, ports }, manifests)
    }

    fn secret(&self) -> String {
        format!("{}-webhooks", self.name)
    }

    async fn certificates(&self) -> Value {
        let secret = json!(self.home.wait_for::<Secret>(&self.secret()).await);
        serde_json::from_str(&decoded(&secret["data"]["certificates.json"])).unwrap()
    }

    /// Edits the dates that are noted beside the certificates.
    async fn age(&self, edit: impl FnOnce(&mut Value)) -> Value {
        let mut aged = self.certificates().await;
        edit(&mut aged);
        let data = json!({"certificates.json": BASE64_STANDARD.encode(aged.to_string())});
        self.home.patch::<Secret>(&self.secret(), json!({"data": data})).await;
        aged
    }

    async fn wait_renewed(&self, aged: &Value) -> Value {
        let is_renewed = |now: &Value| now != aged && now["current"]["expires"] != 0;
        eventually_some("a renewal", async || Some(self.certificates().await).filter(is_renewed)).await
    }

    async fn bundles(&self) -> [String; 2] {
        let configuration = json!(self.home.get::<ValidatingWebhookConfiguration>(&self.name).await);
        let crd = json!(self.home.get::<CustomResourceDefinition>("dials.example.com").await);
        [&configuration["webhooks"][0], &crd["spec"]["conversion"]["webhook"]]
            .map(|webhook| decoded(&webhook["clientConfig"]["caBundle"]))
    }

    async fn wait_served(&self, certificates: &Value) {
        for port in self.ports {
            eventually("each replica serves the certificate", async || {
                serves(port, pem(certificates, "current")).await
            })
            .await;
        }
    }

    async fn wait_published(&self, certificates: &Value) {
        let trusts = |bundle: &String| ["current", "next"].iter().all(|key| bundle.contains(pem(certificates, key)));
        eventually("the bundles are published", async || self.bundles().await.iter().all(trusts)).await;
    }

    async fn wait_called(&self, cause: &str) {
        eventually(cause, async || create(&self.tenant, "map").await.is_err_and(|why| why.contains(cause))).await;
    }
}

fn pem<'a>(certificates: &'a Value, which: &str) -> &'a str {
    certificates[which]["certificate"].as_str().unwrap()
}

fn fall_due(certificates: &mut Value, at: i64) {
    certificates["next"]["issued"] = (2 * at - certificates["current"]["expires"].as_i64().unwrap()).into();
}

#[tokio::test]
async fn replicas_start_past_their_own_webhooks_and_keep_one_certificate_without_a_gap() {
    let (installed, manifests) = Installed::new().await;
    let Installed { home, tenant, ports, .. } = &installed;
    let pod = &find(&manifests, "Deployment")["spec"]["template"];
    let service = &find(&manifests, "Service")["spec"];
    assert_eq!(service["selector"], pod["metadata"]["labels"]);
    let port = json!({"name": service["ports"][0]["targetPort"], "containerPort": ports[0]});
    assert!(pod["spec"]["containers"][0]["ports"].as_array().unwrap().contains(&port));

    tenant.create(&v1::Dial::new("volume", v1::DialSpec { ones: 7 })).await;
    installed.wait_called("failed calling webhook").await;
    create(home, "spared").await.unwrap();

    // All three find no Secret, and none can fill its caches.
    let identity = home.identity(pod["spec"]["serviceAccountName"].as_str().unwrap()).await;
    // Rights come into force in the order of their writing.
    identity.grant([]).await;
    identity.grant_cluster_wide([]).await;
    let (mut replicas, mut creations, mut lists, mut probes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for port in *ports {
        let (proxy, probe) = (identity.proxy(), free_port().unwrap());
        creations.push(proxy.once(Match::create("secrets"), Fault::HoldRequest));
        lists.push(proxy.always(Match::list("dials"), Fault::HoldRequest));
        let (home, tenant) = (home.name().to_owned(), tenant.name().to_owned());
        let launcher = as_in_a_pod(move || {
            operator(&home, &tenant)
                .webhook_bind_address(&format!("127.0.0.1:{port}"))
                .health_probe_bind_address(&format!("127.0.0.1:{probe}"))
        });
        replicas.push(TestOperator::start(proxy, launcher));
        let mut config = Config::new(format!("http://127.0.0.1:{probe}").parse().unwrap());
        config.default_retry = false;
        probes.push(config.try_into().unwrap());
    }
    let readiness = async || send(&probes[0], http::Request::get("/readyz"), "").await;
    join_all(creations.iter().map(|creation| creation.hit())).await;
    assert_eq!(eventually_some("a probe is answered", async || readiness().await).await.0, 503);
    creations.iter().for_each(|creation| creation.lift());
    let first = installed.certificates().await;
    installed.wait_served(&first).await;
    installed.wait_published(&first).await;
    installed.wait_called("no ConfigMaps").await;

    // The Service would send conversions only to a replica that is ready.
    let (status, health) = readiness().await.unwrap();
    assert!(status == 200 && health.contains(r#""started":false"#), "{health}");
    lists.iter().for_each(|list| list.lift());
    tenant.wait_event::<v1::Dial>("volume", "700 hundredths").await;

    // A renewal falls due in a second. Whichever of the replicas and the bundles is behind, there is trust.
    let [old_bundle, _] = installed.bundles().await;
    let due = Timestamp::now().as_second() + 1;
    let aged = installed.age(|aged| fall_due(aged, due)).await;
    let second = installed.wait_renewed(&aged).await;
    installed.wait_served(&second).await;
    installed.wait_published(&second).await;
    assert_ne!(pem(&second, "current"), pem(&first, "current"));
    assert!(serves(ports[0], &old_bundle).await);
    assert!(installed.bundles().await.iter().all(|bundle| bundle.contains(pem(&first, "current"))));
    assert_refused(create(tenant, "renewed").await, "no ConfigMaps");
    assert_eq!(tenant.get::<v2::Dial>("volume").await.spec.tenths, 70);

    // What is deleted or wiped comes back as it was, and no renewal goes ahead while a bundle is not published.
    home.delete::<Secret>(&installed.secret()).await;
    assert_eq!(installed.certificates().await, second);
    let wipe = json!({"spec": {"conversion": {"strategy": "None", "webhook": null}}});
    home.patch::<CustomResourceDefinition>("dials.example.com", wipe).await;
    let publishing = || Match::patch("validatingwebhookconfigurations");
    let faults: Vec<_> =
        replicas.iter().map(|replica| replica.proxy().always(publishing(), Fault::Status(500))).collect();
    let mut configuration = home.get::<ValidatingWebhookConfiguration>(&installed.name).await;
    configuration.webhooks.iter_mut().flatten().for_each(|webhook| webhook.client_config.ca_bundle = None);
    let wipe = json!({"webhooks": configuration.webhooks});
    home.patch::<ValidatingWebhookConfiguration>(&configuration.name_any(), wipe).await;
    for fault in &faults {
        fault.hit().await;
    }
    let aged = installed.age(|aged| fall_due(aged, due)).await;
    let rounds = faults[0].hits() + 2;
    eventually("a replica has seen that a renewal is due", async || faults[0].hits() > rounds).await;
    assert_eq!(installed.certificates().await, aged);
    faults.iter().for_each(|fault| fault.lift());
    let second = installed.wait_renewed(&aged).await;
    installed.wait_published(&second).await;

    // After years of rest, nothing in the Secret is of use.
    let aged = installed.age(|aged| (aged["current"]["expires"], aged["next"]["expires"]) = (0.into(), 0.into())).await;
    let third = installed.wait_renewed(&aged).await;
    assert_ne!(pem(&third, "current"), pem(&second, "next"));
    installed.wait_served(&third).await;
    installed.wait_called("no ConfigMaps").await;
    for replica in &replicas {
        let forbidden = replica.proxy().requests(Match::all().when(|request| request.status == Some(403)));
        assert!(forbidden.is_empty(), "{}", forbidden[0]);
    }
}
