//! The standard conditions, as a pure edit of a status.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use crate::{Error, Failure, error::Severity};

const LONGEST_MESSAGE: usize = 2048;

/// Which of the standard fields a status has room for, besides `conditions`.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    observed_generation: bool,
}

impl Shape {
    pub(super) fn of<S: JsonSchema>() -> Result<Self, Error> {
        let schema = SchemaSettings::openapi3()
            .with(|settings| settings.inline_subschemas = true)
            .into_generator()
            .into_root_schema_for::<S>();
        // A schema with no properties takes any.
        let has = |field| schema.get("properties").is_none_or(|properties| properties.get(field).is_some());
        if !has("conditions") {
            let remedy = "add `#[serde(default)] conditions: Vec<Condition>` to it";
            return Err(Error::config(format_args!(
                "`.conditions()` has no place for them in {}: {remedy}",
                S::schema_name()
            )));
        }
        Ok(Self { observed_generation: has("observedGeneration") })
    }

    /// Returns whether anything changed. A condition's transition time moves only when its status does.
    pub(super) fn write(self, status: &mut Value, generation: i64, failure: Option<&Failure>) -> bool {
        let Some(status) = status.as_object_mut() else { return false };
        let mut changed = self.observed_generation
            && status.insert("observedGeneration".into(), generation.into()).is_none_or(|was| was != generation);
        let (reason, message) = failure.map_or(("Ready", ""), |failure| (&failure.0.reason, &failure.0.message));
        let message = &message[..message.floor_char_boundary(LONGEST_MESSAGE)];
        let stalled = failure.is_some_and(|failure| failure.severity() == Severity::Terminal);
        let mut conditions =
            if let Some(Value::Array(conditions)) = status.remove("conditions") { conditions } else { Vec::new() };
        for (name, holds) in
            [("Ready", failure.is_none()), ("Reconciling", failure.is_some() && !stalled), ("Stalled", stalled)]
        {
            let state = if holds { "True" } else { "False" };
            let message = if holds || name == "Ready" { message } else { "" };
            let at = conditions.iter().position(|condition| condition["type"] == name);
            let before = at.map(|at| &conditions[at]).filter(|before| before["status"] == state);
            let since = before.and_then(|before| before.get("lastTransitionTime"));
            let says_so = |before: &Value| {
                before["observedGeneration"] == generation && before["reason"] == reason && before["message"] == message
            };
            if since.is_some() && before.is_some_and(says_so) {
                continue;
            }
            let condition = json!({
                "type": name, "status": state, "observedGeneration": generation, "reason": reason, "message": message,
                "lastTransitionTime": since.cloned().unwrap_or_else(|| json!(Time(Timestamp::now()))),
            });
            match at {
                Some(at) => conditions[at] = condition,
                None => conditions.push(condition),
            }
            changed = true;
        }
        status.insert("conditions".into(), conditions.into());
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_transition_moves_the_time_and_others_conditions_stay() {
        let (shape, then) = (Shape { observed_generation: true }, "2020-01-01T00:00:00Z");
        let mut status = json!({"conditions": [{"type": "Theirs"}, {"type": "Ready", "status": "False", "lastTransitionTime": then}]});
        shape.write(&mut status, 3, Some(&"another message".into()));
        assert_eq!(
            (&status["conditions"][0]["type"], &status["conditions"][1]["lastTransitionTime"]),
            (&json!("Theirs"), &json!(then))
        );
        assert!(shape.write(&mut status, 3, None) && !shape.write(&mut status, 3, None));
        assert_eq!(status["conditions"][1]["status"], "True");
        assert_ne!(status["conditions"][1]["lastTransitionTime"], then);
    }
}
