//! The inspection page, in a browser and as JSON.

use std::net::SocketAddr;

use http::Request;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use serde_json::{Value, json};
use trueup::Failure;
use trueup_test::{TestNamespace, eventually, eventually_some};
use webpage_operator::WebPage;

use crate::{
    assert_contains,
    browser::Browser,
    fixture::{PLANE, Script, Widget, config_map, operator, widget, widgets},
    web,
};

const MARKUP: &str = r#"<img src="x"><script>document.title = 'run'</script> & 'more'"#;

fn path(controller: &str, ns: &TestNamespace, name: &str) -> String {
    format!("/primary.json?controller={controller}&name={}%2F{name}", ns.name())
}

/// Waits until a primary's latest pass has said something, and returns all that is kept of the primary.
async fn wait_pass(page: SocketAddr, path: &str, said: &str) -> Value {
    eventually_some(&format!("the latest pass at {path} says {said:?}"), async || {
        Some(web::json(page, path).await).filter(|primary| primary["passes"][0].to_string().contains(said))
    })
    .await
}

#[tokio::test]
async fn a_browser_shows_why_a_primary_ran_and_why_it_is_not_ready() {
    let (ns, browser) = (PLANE.namespace().await, Browser::start().await);
    ns.control_plane().install_crd(webpage_operator::operator().crds()[0].clone()).await.unwrap();
    let quoting = || widgets(Script::<Widget>::sync(|widget, _| Err(Failure::terminal(&widget.spec.text))));
    let operator = move || webpage_operator::operator().controller(quoting()).inspect_bind_address("127.0.0.1:0");
    let operator = ns.run(operator).await;
    let page = operator.handle().inspect_address().unwrap();
    let create = async |name: &str, spec: Value| {
        ns.apply_json(
            json!({"apiVersion": "example.com/v1", "kind": "WebPage", "metadata": {"name": name}, "spec": spec}),
        )
        .await
    };
    create("blog", json!({"html": "private words"})).await;
    wait_pass(page, &path("pages", &ns, "blog"), r#""state":"ready""#).await;
    ns.hold_pods();
    create("shop", json!({"html": "private words", "theme": "sunny", "exposed": true})).await;
    ns.wait_condition::<WebPage>("shop", "Ready", "False").await;
    ns.create(&config_map("sunny", "private words")).await;
    ns.create(&widget("quoted", MARKUP)).await;
    ns.wait_until::<Deployment>("shop", |server| json!(server)["status"]["replicas"] == 1).await;
    operator.proxy().quiet().await;
    ns.patch::<ConfigMap>("sunny", json!({"data": {"style.css": "private colours"}})).await;
    ns.wait_until::<ConfigMap>("shop-html", |html| json!(html)["data"]["style.css"] != "").await;
    let shop = path("pages", &ns, "shop");
    eventually("the theme has woken it", async || web::get(page, &shop).await.1.contains("read ConfigMap")).await;
    wait_pass(page, &shop, "0 of 1 replicas").await;
    wait_pass(page, &path("widgets", &ns, "quoted"), "stalled").await;

    browser.open(&format!("http://{page}/")).await;
    browser.screenshot("inspection-overview.png").await;
    let overview = browser.text().await;
    assert_contains(&overview, &["webpage-operator/", "leading", "Queued", "0 of 1 replicas", "Deployment", MARKUP]);
    assert_eq!(browser.each(".tally span", "it.textContent").await, ["1 ready", "1 waiting", "0 failing", "1 stalled"]);
    let names = ["shop", "quoted", "blog"].map(|name| format!("{}/{name}", ns.name()));
    assert_eq!(browser.each("td a", "it.textContent").await, names);
    assert!(browser.each("img, script, link:not([href^='data:']), [src]", "it.outerHTML").await.is_empty());

    browser.follow(&names[0]).await;
    browser.screenshot("inspection.png").await;
    let (shop, theme) = (browser.text().await, format!("ConfigMap {}/sunny", ns.name()));
    assert_contains(&shop, &[&format!("read {theme}"), "0 of 1 replicas"]);
    assert!(browser.each(".reads li", "it.textContent").await.contains(&json!(theme)));
    assert!(!overview.contains("private") && !shop.contains("private"));

    let described = "({...it.getBoundingClientRect().toJSON(), text: [...it.querySelectorAll('text')].map(text => \
        text.textContent).join(' '), fill: getComputedStyle(it.querySelector('rect')).fill})";
    let boxes = browser.each("svg g", described).await;
    let [html, service, server, ingress] = ["html ready", "service ready", "server waiting", "ingress blocked"]
        .map(|text| boxes.iter().find(|it| it["text"] == text).unwrap_or_else(|| panic!("no {text} in {boxes:?}")));
    let ends_before = |one: &Value, end: &str, other: &Value, start: &str| one[end].as_f64() < other[start].as_f64();
    assert!(ends_before(html, "right", server, "left") && ends_before(server, "right", ingress, "left"), "{boxes:?}");
    assert!(ends_before(html, "bottom", service, "top"), "{boxes:?}");
    assert_eq!(html["fill"], service["fill"]);
    assert!(html["fill"] != server["fill"] && server["fill"] != ingress["fill"] && ingress["fill"] != html["fill"]);
    assert_eq!(browser.each("svg .edge", "it.getTotalLength() > 0").await, [true, true]);
}

#[tokio::test]
async fn the_json_keeps_the_last_few_passes_of_living_primaries_and_is_read_only() {
    let ns = PLANE.namespace().await;
    let script = Script::<Widget>::sync(|_, cx| Ok(cx.require::<ConfigMap>("input").map(drop)?));
    let inspected = move || operator(widgets(script.clone()).reads::<ConfigMap>()).inspect_bind_address("127.0.0.1:0");
    let operator = ns.run(inspected).await;
    let (page, one) = (operator.handle().inspect_address().unwrap(), path("widgets", &ns, "one"));
    let input = format!("ConfigMap {}/input", ns.name());

    for count in 0..7 {
        ns.apply(&widget("one", &format!("private {count}"))).await;
        assert_contains(&ns.wait_condition::<Widget>("one", "Ready", "False").await, &[&input]);
    }
    let waiting = wait_pass(page, &one, r#""state":"waiting""#).await;
    assert_eq!((waiting["passes"].as_array().unwrap().len(), &waiting["reads"]), (5, &json!([input])));
    assert_eq!(
        (&waiting["passes"][0]["reason"], &waiting["passes"][0]["wokenBy"]),
        (&json!("Missing"), &json!(["primary changed"]))
    );

    ns.create(&config_map("input", "private")).await;
    let ready = wait_pass(page, &one, r#""state":"ready""#).await;
    assert_contains(&ready["passes"].to_string(), &[&format!("read {input}")]);
    let overview = web::json(page, "/index.json").await;
    assert_eq!(overview["primaries"][0]["lastPass"]["state"], "ready");
    assert_eq!(overview["controllers"][0]["name"], "widgets");
    assert!(!json!([overview, ready]).to_string().contains("private"));

    ns.patch::<Widget>("one", json!({"metadata": {"annotations": {"trueup.dev/paused": "true"}}})).await;
    wait_pass(page, &one, "Paused").await;
    ns.delete::<Widget>("one").await;
    eventually("the primary is forgotten", async || web::get(page, &one).await.0 == 404).await;

    let request = || Request::builder().uri(format!("http://{page}/index.json"));
    assert_eq!(web::send(request().method("POST").body(String::new()).unwrap()).await.0, 405);
    assert_eq!(web::send(request().header("host", "example.com").body(String::new()).unwrap()).await.0, 403);
    assert_eq!(web::get(page, "/primary").await.0, 400);
}
