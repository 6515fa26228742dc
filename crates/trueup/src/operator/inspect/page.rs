//! The two pages: the operator as a whole, and one primary.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    Overview, graph,
    history::{MOST_PRIMARIES, Pass, Primary},
    html::{Markup, html},
};

pub(super) fn overview(Overview { health, primaries }: &Overview) -> Markup {
    let controllers = health.controllers.iter().map(|it| {
        let state = badge(if it.started { "started" } else { "starting" });
        [html!("{}", it.name), state, html!("{}", it.queued), html!("{}", it.running), html!("{}", it.scheduled)]
    });
    let rows = primaries.iter().map(|it| {
        let link = html!(r#"<a href="primary?{}">{}</a>"#, query(&it.controller, &it.name), label(&it.name));
        [link, html!("{}", it.controller), badge(it.last_pass.state), why(&it.last_pass), causes(&it.last_pass)]
    });
    let watches = health.watches.iter().map(|it| {
        [
            html!("{} <small>{}</small>", it.kind, it.selector),
            html!("{}", if it.namespace.is_empty() { "all" } else { &it.namespace }),
            html!("{} {}", badge(it.state), it.error.as_deref().unwrap_or_default()),
            html!("{}", it.objects),
            html!("{} s ago", it.silent_seconds),
        ]
    });
    let sources = health.controllers.iter().flat_map(|controller| {
        controller.sources.iter().map(|it| {
            let state = badge(if it.failing > 0 { "failing" } else { "ready" });
            let state = html!("{} {}", state, it.error.as_deref().unwrap_or_default());
            [html!("{}", it.name), html!("{}", controller.name), state, html!("{} of {}", it.failing, it.polls)]
        })
    });
    let tally = ["ready", "waiting", "failing", "stalled"].map(|state| {
        let count = primaries.iter().filter(|it| it.last_pass.state == state).count();
        html!(r#"<span class="{}"><b>{}</b> {}</span>"#, if count > 0 { state } else { "none" }, count, state)
    });
    let note = match primaries.len() {
        0 if !health.leader => html!("<p>This replica stands by, and runs no passes.</p>"),
        0 => html!("<p>No primary has had a pass yet.</p>"),
        MOST_PRIMARIES.. => {
            html!("<p>Only the latest {} primaries are kept, those not ready first.</p>", MOST_PRIMARIES)
        }
        _ => Markup::default(),
    };
    let body = [
        html!("<h1>{} {}</h1>", health.installation, badge(if health.leader { "leading" } else { "standby" })),
        html!(r#"<p class="tally">{}</p>"#, tally.into_iter().collect::<Markup>()),
        table("Controllers", ["Name", "State", "Queued", "Running", "On a timer"], controllers),
        table("Primaries", ["Name", "Controller", "State", "Why", "Last woken by"], rows),
        note,
        table("Watches", ["Kind", "Namespace", "State", "Objects", "Last heard"], watches),
        table("Sources", ["Name", "Controller", "State", "Polls failing"], sources),
    ];
    frame(&health.installation, "index.json", &body.into_iter().collect())
}

pub(super) fn primary(primary: &Primary) -> Markup {
    let passes = primary.passes.iter().map(|pass| {
        let time = html!(r#"<time datetime="{}">{}</time>"#, pass.ended_at, pass.ended_at.replace('T', " "));
        let took = html!("<span>{} ms</span>", format!("{:.1}", pass.seconds * 1000.0));
        [time, causes(pass), html!("{}", pass.attempt), took, badge(pass.state), why(pass)]
    });
    let troubled = primary.dependents.iter().filter(|dependent| !dependent.message.is_empty());
    let mut troubled: Markup = troubled.map(|it| html!("<li><b>{}</b>: {}</li>", it.name, it.message)).collect();
    if primary.dependents_left_out > 0 {
        troubled = html!("{}<li>{} more are not shown.</li>", troubled, primary.dependents_left_out);
    }
    let reads: Markup = primary.reads.iter().map(|read| html!("<li>{}</li>", read)).collect();
    let heading = primary.passes.front().map(|latest| {
        let controller = html!("<small>controller {}</small>", primary.controller);
        html!("<h1>{} {} {}</h1><p>{}</p>", label(&primary.name), badge(latest.state), controller, why(latest))
    });
    let body = [
        heading,
        (!primary.dependents.is_empty())
            .then(|| html!("<h2>Dependents</h2><div>{}<ul>{}</ul></div>", graph::draw(&primary.dependents), troubled)),
        Some(table("Passes", ["Ended", "Woken by", "Attempt", "Took", "State", "Why"], passes)),
        (!primary.reads.is_empty()).then(|| html!(r#"<h2>Reads</h2><ul class="reads">{}</ul>"#, reads)),
    ];
    let json = format!("primary.json?{}", query(&primary.controller, &primary.name));
    frame(label(&primary.name), &json, &body.into_iter().flatten().collect())
}

fn frame(title: &str, json: &str, body: &Markup) -> Markup {
    html!(
        r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><link rel="icon" href="data:,"><title>{} · trueup</title><style>{}</style><nav><b>trueup</b> <a href="./">Overview</a> <a href="{}">JSON</a></nav><main>{}</main></html>"#,
        title,
        Markup(include_str!("style.css").into()),
        json,
        *body
    )
}

/// Nothing, if there are no rows.
fn table<const N: usize>(title: &str, headings: [&str; N], rows: impl Iterator<Item = [Markup; N]>) -> Markup {
    let row = |cells: [Markup; N]| {
        html!("<tr>{}</tr>", cells.map(|cell| html!("<td>{}</td>", cell)).into_iter().collect::<Markup>())
    };
    let (headings, rows): (Markup, Markup) =
        (headings.into_iter().map(|heading| html!("<th>{}</th>", heading)).collect(), rows.map(row).collect());
    if rows.0.is_empty() {
        rows
    } else {
        html!("<h2>{}</h2><div><table><tr>{}</tr>{}</table></div>", title, headings, rows)
    }
}

fn badge(state: &str) -> Markup {
    html!(r#"<span class="badge {}">{}</span>"#, state, state)
}

fn why(pass: &Pass) -> Markup {
    html!("<b>{}</b> {}", pass.reason, pass.message)
}

fn causes(pass: &Pass) -> Markup {
    pass.woken_by.iter().map(|cause| html!("<div>{}</div>", cause)).collect()
}

fn label(name: &str) -> &str {
    if name.is_empty() { "(global)" } else { name }
}

fn query(controller: &str, name: &str) -> String {
    let [controller, name] = [controller, name].map(|part| utf8_percent_encode(part, NON_ALPHANUMERIC));
    format!("controller={controller}&name={name}")
}
