//! `trueup dev`: builds an operator and runs it, with its samples, on a control plane that lasts as long as the command.
//! The user's own kubeconfig is never read.

mod project;
mod samples;

use std::{net::Ipv4Addr, path::PathBuf, process::Command, time::Duration};

use anyhow::{Result, bail, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout},
};
use trueup_test::{ControlPlane, Manifest, Package, Process, free_port};

use self::{
    project::{Binary, Project},
    samples::Progress,
};

/// How long an operator must live before `--once` believes in it, when no sample can prove that it works.
const PROBATION: Duration = Duration::from_secs(3);
const START: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(200);

/// Build an operator, and run it with its samples on a local control plane.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// The operator's package [default: the one in the current folder]
    #[arg(short, long)]
    package: Option<String>,
    /// The operator's binary, if the package has several
    #[arg(long)]
    bin: Option<String>,
    /// A YAML file, or a folder of them, to apply; may be repeated [default: the package's `samples` folder]
    #[arg(long, value_name = "PATH")]
    samples: Vec<PathBuf>,
    /// Exit once the samples are Ready: with 0 only if all are
    #[arg(long)]
    once: bool,
    /// How long --once waits for the samples
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration, requires = "once")]
    timeout: Duration,
    /// The Kubernetes version to run, such as 1.33.4
    #[arg(long, env = "TRUEUP_KUBERNETES_VERSION", value_name = "VERSION")]
    kubernetes_version: Option<String>,
    /// Flags for the operator
    #[arg(last = true, value_name = "OPERATOR FLAGS")]
    operator_flags: Vec<String>,
}

pub(crate) async fn run(options: &Options) -> Result<()> {
    let project = Project::find(options.package.as_deref(), options.bin.as_deref())?;
    let samples = samples::read(&options.samples, &project.folder)?;
    let binary = project.build()?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Outside the future that a signal drops, so that the operator stops first, and gracefully.
    let (mut plane, mut operator) = (None, None);
    let outcome = tokio::select! {
        outcome = session(options, &binary, samples, &mut plane, &mut operator) => Some(outcome),
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
    };
    if let Some(operator) = &mut operator {
        tokio::select! {
            stopped = operator.terminate() => { stopped?; }
            _ = interrupt.recv() => {}
        }
    }
    ensure!(outcome.is_some() || !options.once, "interrupted before the samples were Ready");
    outcome.unwrap_or(Ok(()))
}

async fn session(
    options: &Options,
    binary: &Binary,
    samples: Vec<Manifest>,
    plane: &mut Option<ControlPlane>,
    operator: &mut Option<Process>,
) -> Result<()> {
    let crds = binary.crds()?;
    println!("Starting a control plane");
    let mut builder = ControlPlane::builder().crds(crds.clone());
    if let Some(version) = &options.kubernetes_version {
        builder = builder.kubernetes_version(version);
    }
    let plane = plane.insert(builder.start().await?);

    println!("Starting {}", binary.name);
    let inspection_port = free_port()?;
    let operator = operator.insert(start_operator(binary, plane, inspection_port, &options.operator_flags)?);
    wait_until_started(operator, inspection_port, &options.operator_flags).await;

    let mut progress = Progress::apply(plane.client(), samples, &crds).await?;
    if !options.once {
        let kubectl = Package::kubectl().program("kubectl").await?;
        println!("\nTo play with it from another terminal:\n\n    export KUBECONFIG={}", plane.kubeconfig().display());
        println!("    {} get {}\n", kubectl.display(), crds.first().map_or("all", |crd| &crd.spec.names.plural));
        println!("Ctrl-C stops everything, and discards the cluster.\n");
    }

    let (started, mut announced, mut linked) = (Instant::now(), false, options.once);
    loop {
        if !linked && TcpStream::connect((Ipv4Addr::LOCALHOST, inspection_port)).await.is_ok() {
            println!("Why did it run, and why is it not ready? See http://127.0.0.1:{inspection_port}/");
            linked = true;
        }
        let waiting = progress.report().await?;
        if let Some(status) = operator.exit_status() {
            bail!("{} ended ({status})", binary.name);
        }
        if waiting.is_empty() && !announced {
            let idle = "No sample has a Ready condition to wait for.";
            println!("{}", if progress.is_empty() { idle } else { "All samples are Ready." });
            announced = true;
        }
        if options.once && waiting.is_empty() && (!progress.is_empty() || started.elapsed() >= PROBATION) {
            return Ok(());
        }
        if options.once && !waiting.is_empty() && started.elapsed() >= options.timeout {
            bail!("not Ready after {}:\n  {}", humantime::format_duration(options.timeout), waiting.join("\n  "));
        }
        sleep(TICK).await;
    }
}

/// Samples must meet the operator's webhooks, which are in force by the time that its inspection page answers.
async fn wait_until_started(operator: &mut Process, inspection_port: u16, flags: &[String]) {
    let answers = async || {
        let Ok(mut page) = TcpStream::connect((Ipv4Addr::LOCALHOST, inspection_port)).await else { return false };
        _ = page.write_all(b"HEAD / HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n").await;
        _ = page.read_u8().await;
        true
    };
    if flags.iter().any(|flag| flag.starts_with("--inspect-bind-address")) {
        return sleep(PROBATION).await;
    }
    // An operator that has ended, or is stuck, is reported with the samples.
    _ = timeout(START, operator.wait_until(answers)).await;
}

fn start_operator(binary: &Binary, plane: &ControlPlane, inspection_port: u16, flags: &[String]) -> Result<Process> {
    let kubeconfig = plane.kubeconfig();
    let mut command = Command::new(&binary.path);
    // KUBECONFIG is for any client that the operator builds by itself.
    command.arg("--kubeconfig").arg(&kubeconfig).env("KUBECONFIG", &kubeconfig).env_remove("TRUEUP_CONTEXT");
    // A variable, so that the user's own --inspect-bind-address wins.
    command.env("TRUEUP_INSPECT_BIND_ADDRESS", format!("127.0.0.1:{inspection_port}"));
    // A variable, which an operator built without webhooks ignores.
    command.env("TRUEUP_WEBHOOKS_ON_LOOPBACK", "true");
    Process::spawn(command.args(flags))
}
