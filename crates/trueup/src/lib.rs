//! A Kubernetes operator SDK.
