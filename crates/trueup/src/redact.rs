//! Takes values out of other people's error messages. The API server and serde both echo what they were given, and
//! that may have come from a Secret.

use kube::core::Status;

const LONGEST: usize = 400;

/// The first line of `text`, without what stands in double quotes or braces.
pub(crate) fn values(text: &str) -> String {
    let mut kept = String::new();
    let (mut depth, mut quoted, mut escaped) = (0_usize, false, false);
    for c in text.chars().take_while(|c| *c != '\n') {
        let outside = depth == 0 && !quoted;
        match c {
            _ if escaped => escaped = false,
            '\\' if quoted => escaped = true,
            '"' => quoted = !quoted,
            '{' if !quoted => depth += 1,
            '}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        if outside {
            kept.push(if depth == 0 && !quoted { c } else { '…' });
        }
    }
    kept.truncate(kept.floor_char_boundary(LONGEST));
    kept
}

/// What a serde error expected, without what it found.
pub(crate) fn serde(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let text = text.rsplit_once(" at line ").map_or(text.as_str(), |(text, _)| text);
    if !error.is_data() || text.starts_with("missing field") {
        return text.to_owned();
    }
    text.rsplit_once(", expected ").map_or_else(|| "invalid value".into(), |(_, wanted)| format!("expected {wanted}"))
}

/// The server's reasons and field paths. Of a refusal of a Secret no free text is kept, since a webhook can echo a
/// value in any form.
pub(crate) fn status(status: &Status, secret: bool) -> String {
    let causes = status.details.iter().flat_map(|details| &details.causes).take(5);
    let causes: Vec<_> = causes
        .map(|cause| (&cause.field, if secret { cause.reason.clone() } else { values(&cause.message) }))
        // An admission policy's cause has a message alone.
        .map(|(field, why)| if field.is_empty() { why } else { format!("{field}: {why}") })
        .filter(|cause| !cause.is_empty())
        .collect();
    match (causes.is_empty(), secret) {
        (false, _) => causes.join("; "),
        (true, true) => {
            format!("{} {}; the server's message is withheld, as it may hold a value", status.code, status.reason)
        }
        (true, false) => values(&status.message),
    }
}

/// An error with its sources, on one line.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for error in std::iter::successors(Some(error), |error| error.source()) {
        let safe = match (error.downcast_ref::<kube::Error>(), error.downcast_ref::<serde_json::Error>()) {
            (Some(kube::Error::Api(refusal)), _) => Some(status(refusal, refusal.message.contains("Secret"))),
            (Some(kube::Error::SerdeError(error)), _) | (_, Some(error)) => Some(serde(error)),
            _ => None,
        };
        let text = error.to_string();
        if let Some(safe) = safe {
            // A wrapper often repeats its source's text.
            parts.iter_mut().for_each(|part| *part = part.replace(&text, &safe));
            parts.extend((!parts.iter().any(|part| part.contains(&safe))).then_some(safe));
            break;
        }
        parts.extend((!parts.iter().any(|part| part.contains(&text))).then_some(text));
    }
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_and_braced_values_are_dropped() {
        assert_eq!(values(r#"Invalid value: "a\"b{": too long"#), "Invalid value: …: too long");
        assert_eq!(
            values(r#"Invalid value: T{A:{"x}"}, B:1}: field is immutable"#),
            "Invalid value: T…: field is immutable"
        );
        assert_eq!(values("may not change\n- old\n+ new"), "may not change");
    }

    #[test]
    fn a_serde_error_keeps_only_what_it_expected() {
        let error = serde_json::from_str::<u8>(r#""canary""#).unwrap_err();
        assert_eq!(chain(&error), "expected u8");
        assert_eq!(chain(anyhow::Error::new(error).context("parsing").as_ref()), "parsing: expected u8");
    }
}
