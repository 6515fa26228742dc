//! What expressions give, what they may cost, and what they never do.

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use trueup_glue::Glue;

use crate::{PLANE, account, apply_glue, assert_says, child, config_map, data, run, with};

fn reading(kind: &str, child: Value) -> Value {
    let input = json!({"name": "input", "apiVersion": "v1", "kind": kind, "resourceName": "input"});
    json!({"related": [input], "children": [child]})
}

#[tokio::test]
async fn a_value_stays_a_value_whatever_it_holds() {
    let ns = PLANE.namespace().await;
    let (_account, _operator) = (account(&ns, &["configmaps"]).await, run(&ns).await);
    let hostile = "\"}\nimmutable: true\n---\nkind: Secret\n${glue.metadata.uid} $${ {{.}}";
    ns.apply_json(config_map("input", json!({"text": hostile, "b": "", "a": "", "d": "", "c": ""}))).await;
    let deepest = format!("${{{}'deep'{}}}", "string(".repeat(31), ")".repeat(31));
    let deepest_loops = format!("${{string({}true{})}}", "[1].all(x, ".repeat(15), ")".repeat(15));
    let deepest_methods = format!("${{'a'{}}}", ".replace('a', 'a')".repeat(31));
    let cases = [
        ("${input.data.text}", hostile),
        ("<${input.data.text}>", &format!("<{hostile}>")),
        ("$${HOME} $HOME ${'$'}${1 + 1} ${true} ${1.5}", "${HOME} $HOME $2 true 1.5"),
        ("${{'k': '}'}.k}${\"'}\"}${r'\\'}${'''}'a'''}", "}'}\\}'a"),
        ("${'a' // it's a comment }\r\n + 'b'}", "ab"),
        ("${input.data.map(key, key).join('')}", "abcdtext"),
        ("${string(base64.decode(base64.encode(bytes('é'))))}", "é"),
        ("${string('web-1'.matches('^[a-z0-9-]{1,63}$') && !matches('Web', '^[a-z]+$'))}", "true"),
        ("${lists.range(4).filter(n, n % 2 == 1).map(n, 'n%d'.format([n])).join('+')}", "n1+n3"),
        ("${input.metadata.namespace}", ns.name()),
        (&deepest, "deep"),
        (&deepest_loops, "true"),
        (&deepest_methods, "a"),
    ];
    let (mut templates, mut expected) = (json!({"absent": "${input.data.?nothing}"}), json!({}));
    for (at, (template, value)) in cases.into_iter().enumerate() {
        (templates[at.to_string()], expected[at.to_string()]) = (template.into(), value.into());
    }
    let output = with(child("output", templates), "/resource/metadata/labels", "${{'from': input.metadata.name}}");
    apply_glue(&ns, "app", reading("ConfigMap", output)).await;
    ns.wait_ready::<Glue>("app").await;
    assert_eq!(data(&ns, "output").await, expected);
    let output = json!(ns.get::<ConfigMap>("output").await);
    assert_eq!((&output["metadata"]["labels"]["from"], &output["immutable"]), (&json!("input"), &Value::Null));
}

#[tokio::test]
async fn work_beyond_the_limits_is_refused() {
    let ns = PLANE.namespace().await;
    let (_account, _operator) = (account(&ns, &["configmaps"]).await, run(&ns).await);
    ns.apply_json(config_map("input", json!({"big": "a".repeat(300_000)}))).await;
    let over = "over its cost limit";
    let doubling = format!("[input.data.big]{}[0]", ".map(x, x + x)".repeat(25));
    let refused = [
        // Left to run, each of these takes hours or gigabytes.
        ("lists.range(9999).all(a, lists.range(9999).all(b, lists.range(9999).all(c, a + b + c >= 0)))", over),
        ("lists.range(9999).all(a, lists.range(9999).all(b, input.nothing || input.nothing)) || true", over),
        ("lists.range(9999).map(n, input.data.big)", over),
        ("lists.range(9999).map(n, input.?data.hasValue())", over),
        (&doubling, over),
        ("input.data.big.replace('a', input.data.big)", over),
        ("lists.range(9999).map(n, '').join(input.data.big)", over),
        ("input.data.big.indexOf(input.data.big.substring(150000) + 'b')", over),
        ("lists.range(9999).distinct()", over),
        ("input.data.big.matches('(a?){200}b')", over),
        ("'a'.matches('((a{1000}){1000}){1000}')", "regular expression is refused"),
        ("'a'.matches(input.data.big)", "longer than 512 bytes"),
        ("lists.range(1000000000)", "`lists.range` cannot take"),
        ("[1][0.5]", "an index cannot be a double"),
    ];
    for (expression, why) in refused {
        apply_glue(&ns, "app", reading("ConfigMap", child("output", json!({"v": format!("${{{expression}}}")})))).await;
        assert_says(&ns.wait_condition::<Glue>("app", "Stalled", "True").await, &["resource.data.v: ", why]);
    }
    let repeated = [
        ("${lists.range(1001)}", json!({}), "1001 items, and the most is 1000"),
        ("${lists.range(1000)}", json!({"v": "a".repeat(100_000)}), over),
        ("${'text'}", json!({}), "must give a list"),
    ];
    for (list, data, why) in repeated {
        let output = with(child("output", data), "/resource/metadata/name", "output-${item}");
        apply_glue(&ns, "app", reading("ConfigMap", with(output, "/forEach", list))).await;
        assert_says(&ns.wait_condition::<Glue>("app", "Stalled", "True").await, &["spec.children[0].", why]);
    }
    assert!(!ns.names::<ConfigMap>().await.iter().any(|name| name.starts_with("output")));

    let modest = "${string(size(input.data.big) + size(lists.range(1000).map(n, input.metadata.name + string(n))))}";
    apply_glue(&ns, "app", reading("ConfigMap", child("output", json!({"v": modest})))).await;
    ns.wait_ready::<Glue>("app").await;
    assert_eq!(data(&ns, "output").await, json!({"v": "301000"}));
}

#[tokio::test]
async fn an_error_names_its_cause_and_quotes_no_value() {
    let ns = PLANE.namespace().await;
    let (_account, _operator) = (account(&ns, &["configmaps", "secrets"]).await, run(&ns).await);
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "input"}, "data": {"key": "HUSH"}});
    ns.apply_json(secret).await;
    let errors = [
        ("${input.data.key + 1}", "cannot add string and int"),
        ("${int(input.data.key)}", "`int` cannot take"),
        ("${input.data[input.data.key]}", "lacks the key"),
        ("${input.data.kye}", "no field \"kye\""),
        ("${'a'.matches(input.data.key + '(')}", "regular expression is refused"),
        ("${base64.decode(input.data.key)}", "type bytes"),
        ("all of ${input.data}", "can be part of a text"),
    ];
    for (template, why) in errors {
        apply_glue(&ns, "app", reading("Secret", child("output", json!({"v": template})))).await;
        let message = ns.wait_condition::<Glue>("app", "Ready", "False").await;
        assert_says(&message, &["resource.data.v: ", why]);
        assert!(!message.contains("HUSH"), "{message}");
    }
    let loose = json!({"name": "input", "apiVersion": "v1", "kind": "Secret", "selector": {"app": "shop"}});
    let children = [child("output", json!({"v": "${string(size(input))}"}))];
    apply_glue(&ns, "app", json!({"related": [loose], "children": children})).await;
    assert_says(&ns.wait_condition::<Glue>("app", "Stalled", "True").await, &["related[0].selector", "matchLabels"]);
}
