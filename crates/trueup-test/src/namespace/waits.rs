//! Waits on one object. They outlast an API server that is briefly away, and a timeout prints the object as it was last
//! seen, with its Events.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use kube::api::DynamicObject;

use super::{Object, TestNamespace, convert};
use crate::{
    manifest::{condition, explain},
    wait::Pace,
};

/// # Waits
/// Each panics after 60 seconds (or `TRUEUP_TEST_TIMEOUT` seconds), printing the object and its Events.
impl TestNamespace {
    /// The same namespace, with another time limit for these waits.
    #[must_use]
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// Waits until an object exists.
    pub async fn wait_for<K: Object>(&self, name: &str) -> K {
        self.poll::<K, _>(name, "to exist", |object| object.map(convert)).await
    }

    /// Waits until an object exists and passes `check`.
    pub async fn wait_until<K: Object>(&self, name: &str, mut check: impl FnMut(&K) -> bool) -> K {
        self.poll::<K, _>(name, "to pass the test's check", |object| object.map(convert).filter(&mut check)).await
    }

    /// Waits until an object has `Ready=True` for its current generation.
    pub async fn wait_ready<K: Object>(&self, name: &str) -> K {
        let ready = |object: &&DynamicObject| condition(object, "Ready").is_some_and(|ready| ready["status"] == "True");
        self.poll::<K, _>(name, "to be Ready", |object| object.filter(ready).map(convert)).await
    }

    /// Waits until an object has a condition, such as `"Ready", "False"`, for its current generation. Returns the
    /// condition's message.
    pub async fn wait_condition<K: Object>(&self, name: &str, kind: &str, status: &str) -> String {
        self.poll::<K, _>(name, &format!("to have {kind}={status}"), |object| {
            let found = condition(object?, kind).filter(|found| found["status"] == status)?;
            Some(found["message"].as_str().unwrap_or_default().to_owned())
        })
        .await
    }

    /// Waits until an object does not exist.
    pub async fn wait_gone<K: Object>(&self, name: &str) {
        self.poll::<K, _>(name, "to be gone", |object| object.is_none().then_some(())).await;
    }

    /// Waits for an Event about an object whose reason or message contains `text`.
    pub async fn wait_event<K: Object>(&self, name: &str, text: &str) -> Event {
        let mentions = |event: &Event| event.reason.iter().chain(&event.message).any(|said| said.contains(text));
        let mut pace = Pace::lasting(self.patience);
        loop {
            if let Some(event) = self.try_events::<K>(name).await.into_iter().flatten().find(mentions) {
                return event;
            }
            if !pace.again().await {
                let seen = self.collection::<K>().get_opt(name).await;
                self.time_out::<K>(name, &format!("to get an Event that says {text:?}"), seen).await;
            }
        }
    }

    async fn poll<K: Object, T>(
        &self,
        name: &str,
        goal: &str,
        mut look: impl FnMut(Option<&DynamicObject>) -> Option<T>,
    ) -> T {
        let (collection, mut pace) = (self.collection::<K>(), Pace::lasting(self.patience));
        loop {
            let seen = collection.get_opt(name).await;
            if let Some(found) = seen.as_ref().ok().and_then(|object| look(object.as_ref())) {
                return found;
            }
            if !pace.again().await {
                self.time_out::<K>(name, goal, seen).await;
            }
        }
    }

    async fn time_out<K: Object>(&self, name: &str, goal: &str, seen: kube::Result<Option<DynamicObject>>) -> ! {
        let state = match seen {
            Ok(Some(mut object)) => {
                object.metadata.managed_fields = None;
                serde_saphyr::to_string(&object).unwrap_or_else(|_| format!("{object:#?}"))
            }
            Ok(None) => "It does not exist.\n".into(),
            Err(error) => format!("It could not be read: {}\n", explain(&error)),
        };
        let events: String = (self.try_events::<K>(name).await.into_iter().flatten())
            .map(|event| [event.type_, event.reason, event.message].map(Option::unwrap_or_default))
            .map(|[kind, reason, message]| format!("\n  {kind} {reason}: {message}"))
            .collect();
        let events = if events.is_empty() { " none" } else { &events };
        let (kind, namespace) = (K::kind(&()), self.name());
        panic!(
            "timed out after {:?} waiting for {kind} {namespace}/{name} {goal}\n\n{state}\nEvents:{events}",
            self.patience
        )
    }
}
