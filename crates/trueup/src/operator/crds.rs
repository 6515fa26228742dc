//! The operator's CRDs, and YAML for whatever it prints.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Serialize;

use crate::Error;

/// Adds a CRD, or its versions to the CRD of the same name.
pub(super) fn add(all: &mut Vec<CustomResourceDefinition>, crd: CustomResourceDefinition) {
    let Some(known) = all.iter_mut().find(|known| known.metadata.name == crd.metadata.name) else {
        return all.push(crd);
    };
    for mut version in crd.spec.versions {
        if !known.spec.versions.iter().any(|known| known.name == version.name) {
            version.storage = false;
            known.spec.versions.push(version);
        }
    }
}

/// One YAML document for each object.
pub(super) fn yaml<T: Serialize>(objects: &[T]) -> Result<String, Error> {
    let document = |object| serde_saphyr::to_string(object).map(|text| format!("---\n{text}"));
    objects
        .iter()
        .map(document)
        .collect::<Result<_, _>>()
        .map_err(|error| Error::config(format_args!("cannot write YAML: {error}")))
}
