//! Asks Cargo for the operator's package and binary, builds it, and asks the binary for its CRDs.

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Deserialize;
use trueup_test::Manifest;

#[derive(Deserialize)]
struct Workspace {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    id: String,
    name: String,
    manifest_path: PathBuf,
    default_run: Option<String>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Deserialize)]
struct Artifact {
    package_id: String,
    executable: PathBuf,
}

pub(super) struct Project {
    pub(super) folder: PathBuf,
    package_id: String,
    binary: String,
}

pub(super) struct Binary {
    pub(super) name: String,
    pub(super) path: PathBuf,
}

impl Project {
    pub(super) fn find(package: Option<&str>, binary: Option<&str>) -> Result<Self> {
        let metadata = stdout(cargo().args(["metadata", "--no-deps", "--format-version=1"]))
            .context("could not read the project (run this in an operator's folder; `trueup new NAME` makes one)")?;
        let Workspace { packages } = serde_json::from_str(&metadata)?;
        let here = env::current_dir()?;
        let chosen = match package {
            Some(name) => packages.iter().find(|package| package.name == name),
            None => here.ancestors().find_map(|dir| packages.iter().find(|p| p.manifest_path.parent() == Some(dir))),
        };
        let Some(package) = chosen else {
            let names: Vec<_> = packages.iter().map(|package| &*package.name).collect();
            let problem =
                package.map_or("this folder is in no package".into(), |name| format!("no package is {name:?}"));
            bail!("{problem}: give --package one of {}", names.join(", "));
        };

        let targets = package.targets.iter().filter(|target| target.kind == ["bin"]);
        let binaries: Vec<_> = targets.map(|target| &*target.name).collect();
        let binary = match (binary.or(package.default_run.as_deref()), &binaries[..]) {
            (_, []) => bail!("the package {} has no binary to run", package.name),
            (None, &[only]) => only,
            (Some(name), _) if binaries.contains(&name) => name,
            _ => bail!("give --bin one of the binaries of {}: {}", package.name, binaries.join(", ")),
        };
        Ok(Self {
            folder: package.manifest_path.with_file_name(""),
            package_id: package.id.clone(),
            binary: binary.into(),
        })
    }

    pub(super) fn build(&self) -> Result<Binary> {
        // Selecting from the whole workspace unifies features, so dependencies are shared with other such builds.
        let build = ["build", "--workspace", "--message-format=json-render-diagnostics", "--bin", &self.binary];
        let messages = stdout(cargo().args(build)).with_context(|| format!("could not build {}", self.binary))?;
        let artifact = (messages.lines().filter_map(|line| serde_json::from_str::<Artifact>(line).ok()))
            .find(|artifact| artifact.package_id == self.package_id)
            .with_context(|| format!("Cargo built no program for {}", self.binary))?;
        Ok(Binary { name: self.binary.clone(), path: artifact.executable })
    }
}

impl Binary {
    pub(super) fn crds(&self) -> Result<Vec<CustomResourceDefinition>> {
        let read = || -> Result<_> {
            let manifests = Manifest::from_yaml(&stdout(Command::new(&self.path).arg("crds"))?)?;
            Ok(manifests.iter().map(|crd| crd.object().clone().try_parse()).collect::<Result<_, _>>()?)
        };
        read().with_context(|| format!("could not get CRDs from `{} crds` (does it call `Operator::main`?)", self.name))
    }
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` sets these for us. Build scripts such as ring's watch them, and would have everything built again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Runs a command to its end, leaving its diagnostics on the terminal.
fn stdout(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("could not run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
