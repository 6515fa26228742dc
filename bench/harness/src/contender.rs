//! Who is measured: how each is built, and the command line that makes it do a job.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::repository;

/// Runs this short do not repay the optimising compiler. The heap starts small, and grows only as live data needs.
const JVM_FLAGS: [&str; 5] = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:+UseCompactObjectHeaders",
    "-Xms64m",
    "-XX:MaxRAMPercentage=50",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    Trueup,
    /// trueup-glue, running the WebPage operator as a GlueOperator.
    TrueupGlue,
    KubeRuntime,
    ControllerRuntime,
    Josdk,
    /// The harness itself, sending the writes that the operators send.
    BareClient,
}

#[derive(Clone, Copy)]
pub(crate) enum Job<'a> {
    /// Hold every object of a kind, and print the version of the one named `marker`.
    Cache(&'a str),
    /// Be the WebPage operator, with these flags too if it is ours.
    WebPage(&'a [&'a str]),
    Aggregate,
}

impl Job<'_> {
    /// The package and the binary that do this job on trueup.
    fn our_program(self) -> (&'static str, &'static str) {
        match self {
            Self::Cache(_) => ("trueup-bench", "trueup-cache"),
            Self::WebPage(_) => ("webpage-operator", "webpage-operator"),
            Self::Aggregate => ("gateway-operator", "gateway-operator"),
        }
    }
}

impl Contender {
    pub(crate) const ALL: &[Self] =
        &[Self::Trueup, Self::TrueupGlue, Self::KubeRuntime, Self::ControllerRuntime, Self::Josdk, Self::BareClient];

    pub(crate) fn is_peer(self) -> bool {
        !self.is_ours() && self != Self::BareClient
    }

    fn is_ours(self) -> bool {
        matches!(self, Self::Trueup | Self::TrueupGlue)
    }

    pub(crate) fn build(self, jobs: &[Job]) -> Result<()> {
        // With the harness's package selected, the dependencies have the features that they were just built with.
        let mut ours = String::from("cargo build --release -p trueup-bench");
        ours.extend(
            jobs.iter().map(|job| job.our_program()).map(|(package, bin)| format!(" -p {package} --bin {bin}")),
        );
        let (dir, line) = match self {
            Self::Trueup => (".", ours.as_str()),
            Self::TrueupGlue => (".", "cargo build --release -p trueup-bench -p trueup-glue --bin trueup-glue"),
            Self::KubeRuntime => ("bench/peers/kube-runtime", "cargo build --release --target-dir ../../../target"),
            Self::ControllerRuntime => {
                ("bench/peers/controller-runtime", "go build -o ../../../target/bench/controller-runtime")
            }
            Self::Josdk => ("bench/peers/josdk", "mvn --quiet --batch-mode package"),
            Self::BareClient => return Ok(()),
        };
        let mut words = line.split(' ');
        let program = words.next().unwrap_or_default();
        let mut command = Command::new(program);
        // Build scripts that watch the variables which `cargo run` sets would otherwise run again, and all after them.
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
                command.env_remove(name);
            }
        }
        let status = (command.args(words).current_dir(repository().join(dir)).stdout(std::io::stderr()).status())
            .with_context(|| format!("{self} needs `{program}`: install it, or leave {self} out with --contenders"))?;
        ensure!(status.success(), "could not build {self}: `{line}` in {dir} ended with {status}");
        Ok(())
    }

    pub(crate) fn command(self, job: Job, kubeconfig: &Path) -> Command {
        let mut command = match (self, job) {
            (Self::Trueup | Self::BareClient, _) => Command::new(built("release").join(job.our_program().1)),
            (Self::TrueupGlue, _) => Command::new(built("release/trueup-glue")),
            (Self::KubeRuntime, _) => Command::new(built("release/kube-runtime-peer")),
            (Self::ControllerRuntime, _) => Command::new(built("bench/controller-runtime")),
            (Self::Josdk, _) => {
                let mut java = Command::new("java");
                java.args(JVM_FLAGS).arg("-jar").arg(repository().join("bench/peers/josdk/target/josdk-peer.jar"));
                java
            }
        };
        // Proxy, in-cluster and logging variables would redirect or slow a contender.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("KUBECONFIG", kubeconfig);
        match job {
            Job::Cache(kind) => command.env("CACHE_KIND", kind),
            Job::WebPage(flags) if self == Self::Trueup => command.args(flags),
            Job::WebPage(_) | Job::Aggregate => &mut command,
        };
        match job {
            _ if self.is_ours() => command.args(["--namespace", "default", "--leader-elect=false"]),
            Job::Cache(_) => command.arg("cache"),
            Job::WebPage(_) => command.arg("webpage"),
            Job::Aggregate => command.arg("aggregate"),
        };
        command
    }
}

fn built(program: &str) -> PathBuf {
    repository().join("target").join(program)
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Trueup => "trueup",
            Self::TrueupGlue => "trueup-glue",
            Self::KubeRuntime => "kube-runtime",
            Self::ControllerRuntime => "controller-runtime",
            Self::Josdk => "JOSDK",
            Self::BareClient => "bare client",
        })
    }
}
