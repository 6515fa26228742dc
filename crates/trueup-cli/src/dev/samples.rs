//! Reads sample YAML, applies it, and reports each change in the samples' readiness.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client, ResourceExt, api::DynamicObject};
use serde_json::json;
use trueup_test::{Manifest, condition};

const READY: &str = "Ready";

/// Reads the given files and folders, or else the package's `samples` folder if it has one.
pub(super) fn read(paths: &[PathBuf], package: &Path) -> Result<Vec<Manifest>> {
    let default = Some(package.join("samples")).filter(|folder| paths.is_empty() && folder.exists());
    let mut samples = Vec::new();
    for path in paths.iter().chain(&default) {
        for file in yaml_files(path).with_context(|| format!("could not read {}", path.display()))? {
            let parse = || Manifest::from_yaml(&fs::read_to_string(&file)?);
            samples.extend(parse().with_context(|| format!("could not read {}", file.display()))?);
        }
    }
    // Other samples may live in these.
    samples.sort_by_key(|sample| sample.object().types.as_ref().is_none_or(|types| types.kind != "Namespace"));
    Ok(samples)
}

fn yaml_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "yaml" || extension == "yml"));
    files.sort();
    Ok(files)
}

/// The samples that can become Ready: those of the operator's own kinds, if these have conditions.
pub(super) struct Progress {
    followed: Vec<Followed>,
}

struct Followed {
    sample: Manifest,
    api: Api<DynamicObject>,
    shown: String,
}

impl Progress {
    pub(super) async fn apply(
        client: Client,
        samples: Vec<Manifest>,
        crds: &[CustomResourceDefinition],
    ) -> Result<Self> {
        let mut followed = Vec::new();
        for sample in samples {
            sample.apply(&client).await?;
            println!("{sample}: applied");
            if crds.iter().any(|crd| gives_conditions(crd, sample.object())) {
                followed.push(Followed { api: sample.api(&client).await?, sample, shown: String::new() });
            }
        }
        Ok(Self { followed })
    }

    /// Prints what has changed, and returns a line for each sample that is not Ready.
    pub(super) async fn report(&mut self) -> Result<Vec<String>> {
        let mut waiting = Vec::new();
        for Followed { sample, api, shown } in &mut self.followed {
            let object = api.get_opt(&sample.object().name_any()).await;
            let state = describe(object.with_context(|| format!("could not read {sample}"))?.as_ref());
            if state != *shown {
                println!("{sample}: {state}");
                *shown = state;
            }
            if shown != READY {
                waiting.push(format!("{sample}: {shown}"));
            }
        }
        Ok(waiting)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.followed.is_empty()
    }
}

fn gives_conditions(crd: &CustomResourceDefinition, object: &DynamicObject) -> bool {
    let Some(types) = object.types.as_ref().filter(|types| types.kind == crd.spec.names.kind) else { return false };
    crd.spec.versions.iter().any(|version| {
        types.api_version == format!("{}/{}", crd.spec.group, version.name)
            && json!(version.schema).pointer("/openAPIV3Schema/properties/status/properties/conditions").is_some()
    })
}

fn describe(object: Option<&DynamicObject>) -> String {
    let Some(object) = object else { return "deleted".into() };
    match condition(object, READY) {
        None => "waiting for the operator".into(),
        Some(ready) if ready["status"] == "True" => READY.into(),
        Some(ready) => {
            let mut why = [&ready["message"], &ready["reason"]].into_iter().filter_map(|text| text.as_str());
            format!("not ready: {}", why.find(|text| !text.is_empty()).unwrap_or("no reason given"))
        }
    }
}
