//! The command line that every operator gets.

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use clap::{ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use futures::future::LocalBoxFuture;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tracing_subscriber::filter::Targets;

use super::{Operator, carried, crds::yaml, endpoints::Address, handle::bad_kubeconfig, logs};
use crate::{Error, Scope, controller::Tuning};

#[derive(Parser)]
#[command(about = "A Kubernetes operator", long_about = None)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: StandardFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Run until SIGTERM or SIGINT (the default)
    Run,
    /// Print the CRDs as YAML; needs no cluster
    Crds,
    /// Print everything that installs the operator in --namespace, with the flags given here; needs no cluster
    Manifests {
        /// The image to run
        #[arg(long, env = "TRUEUP_IMAGE")]
        image: String,
    },
    /// Show what would be created, changed and deleted, and write nothing; exits 1 for changes, 2 on error
    Plan,
    /// Take this installation's finalizers off every primary, for an uninstall; runs no cleanup
    Release,
}

#[derive(Args)]
struct StandardFlags {
    /// The kubeconfig file [default: KUBECONFIG, ~/.kube/config, or the Pod's account]
    #[arg(long, env = "TRUEUP_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, env = "TRUEUP_CONTEXT")]
    context: Option<String>,
    /// Where the ledger and the Lease live [default: the Pod's namespace, or the context's]
    #[arg(long, short, env = "TRUEUP_NAMESPACE")]
    namespace: Option<String>,
    /// With the operator's name, identifies the installation [default: the namespace]
    #[arg(long, env = "TRUEUP_INSTANCE")]
    instance: Option<String>,
    /// Watch only these namespaces [default: the whole cluster]
    #[arg(long, env = "TRUEUP_WATCH_NAMESPACES", value_delimiter = ',', value_name = "A,B")]
    watch_namespaces: Option<Vec<String>>,
    /// Watch only the namespaces whose labels match
    #[arg(long, env = "TRUEUP_WATCH_NAMESPACE_SELECTOR", conflicts_with = "watch_namespaces", value_name = "SELECTOR")]
    watch_namespace_selector: Option<String>,
    /// Run passes only while holding the Lease [default: true]
    #[arg(long, env = "TRUEUP_LEADER_ELECT", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    leader_elect: Option<bool>,
    /// How long a standby waits for a silent leader [default: 15s]
    #[arg(long, env = "TRUEUP_LEASE_DURATION", value_parser = duration, value_name = "DURATION")]
    lease_duration: Option<Duration>,
    /// Let every replica work, each on its part of this many shards [default: 1]
    #[arg(long, env = "TRUEUP_SHARDS", value_name = "N")]
    shards: Option<usize>,
    /// Passes at a time, for each controller [default: 16]
    #[arg(long, env = "TRUEUP_CONCURRENCY", value_parser = clap::value_parser!(u16).range(1..=4096))]
    concurrency: Option<u16>,
    /// The delay before a first retry [default: 200ms]
    #[arg(long, env = "TRUEUP_RETRY_FIRST", value_parser = duration, value_name = "DURATION")]
    retry_first: Option<Duration>,
    /// The longest delay between retries [default: 5m]
    #[arg(long, env = "TRUEUP_RETRY_LONGEST", value_parser = duration, value_name = "DURATION")]
    retry_longest: Option<Duration>,
    /// Run each primary that has been idle for this long [default: never]
    #[arg(long, env = "TRUEUP_RESYNC", value_parser = duration, value_name = "DURATION")]
    resync: Option<Duration>,
    /// Serve /healthz and /readyz here, such as :8081 [default: nowhere]
    #[arg(long, env = "TRUEUP_HEALTH_PROBE_BIND_ADDRESS", value_name = "ADDRESS")]
    health_probe_bind_address: Option<Address>,
    /// Serve /metrics here, such as :8080 [default: nowhere]
    #[arg(long, env = "TRUEUP_METRICS_BIND_ADDRESS", value_name = "ADDRESS")]
    metrics_bind_address: Option<Address>,
    /// Serve the inspection page here, such as 127.0.0.1:8082 [default: nowhere]
    #[arg(long, env = "TRUEUP_INSPECT_BIND_ADDRESS", value_name = "ADDRESS")]
    inspect_bind_address: Option<Address>,
    #[cfg(feature = "webhooks")]
    #[command(flatten)]
    webhooks: super::webhooks::Flags,
    /// How logs are written to standard error
    #[arg(long, env = "TRUEUP_LOG_FORMAT", default_value = "text")]
    log_format: logs::Format,
    /// What is logged, such as `debug` or `info,trueup=debug`
    #[arg(long, env = "RUST_LOG", default_value = "info", value_name = "FILTER")]
    log_level: Targets,
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() { Err("it must be longer than zero".into()) } else { Ok(duration) }
}

#[derive(Args)]
struct NoFlags {}

impl Operator {
    /// Runs the operator as a program, with the standard commands and flags.
    pub async fn main(self) -> ExitCode {
        self.main_with(|operator, NoFlags {}| operator).await
    }

    /// As [`main`](Self::main), with flags of the operator's own, from which `wire` finishes it. Every command parses
    /// them, so none should be required: make it an `Option`, and refuse its absence in [`setup`](Self::setup).
    pub async fn main_with<F: Args>(self, wire: impl FnOnce(Self, F) -> Self) -> ExitCode {
        let mut command = F::augment_args(Cli::command().name(self.name.clone())).mut_args(|arg| {
            let required = arg.is_required_set();
            arg.global(!required)
        });
        let matches = command.get_matches_mut();
        let (cli, own) = Cli::from_arg_matches(&matches)
            .and_then(|cli| Ok((cli, F::from_arg_matches(&matches)?)))
            .unwrap_or_else(|error| error.exit());
        logs::init(cli.flags.log_format, cli.flags.log_level.clone());
        wire(self, own).with_flags(&cli.flags).run(cli, command, matches).await
    }

    /// Boxed, so that all below it is compiled once here, and not with each build of an operator.
    #[inline(never)]
    fn run(self, cli: Cli, command: clap::Command, matches: clap::ArgMatches) -> LocalBoxFuture<'static, ExitCode> {
        Box::pin(async move {
            self.execute(cli, || carried::flags(&command, &matches)).await.unwrap_or_else(|error| {
                _ = writeln!(std::io::stderr(), "error: {error}");
                ExitCode::from(2)
            })
        })
    }

    fn with_flags(mut self, flags: &StandardFlags) -> Self {
        self.namespace = flags.namespace.clone().or(self.namespace);
        self.instance = flags.instance.clone().or(self.instance);
        if let Some(names) = &flags.watch_namespaces {
            self.scope = Scope::namespaces(names.iter().map(|name| name.trim()));
        }
        if let Some(selector) = &flags.watch_namespace_selector {
            self.scope = Scope::labelled(selector);
        }
        self.leader_election = flags.leader_elect.unwrap_or(self.leader_election);
        self.shards = flags.shards.unwrap_or(self.shards);
        self.addresses.health = flags.health_probe_bind_address.clone().unwrap_or(self.addresses.health);
        self.addresses.metrics = flags.metrics_bind_address.clone().unwrap_or(self.addresses.metrics);
        self.addresses.inspect = flags.inspect_bind_address.clone().unwrap_or(self.addresses.inspect);
        #[cfg(feature = "webhooks")]
        self.webhooks.take_flags(&flags.webhooks);
        let (concurrency, resync) = (flags.concurrency.map(usize::from), flags.resync);
        self.tuning =
            Tuning { concurrency, first_retry: flags.retry_first, longest_retry: flags.retry_longest, resync };
        let lease_duration = flags.lease_duration.unwrap_or(self.lease_duration);
        self.lease_duration(lease_duration)
    }

    async fn execute(
        self,
        Cli { command, flags }: Cli,
        carried: impl FnOnce() -> Vec<String>,
    ) -> Result<ExitCode, Error> {
        self.validate()?;
        match command.unwrap_or(Command::Run) {
            Command::Crds => print(&yaml(&self.crds)?),
            Command::Manifests { image } => print(&yaml(&self.manifests_with(&image, carried())?)?),
            Command::Plan => {
                let plan = self.with_kubeconfig(&flags).await?.plan().await?;
                print(&plan.to_string());
                return Ok(if plan.failures().is_empty() { u8::from(!plan.changes().is_empty()) } else { 2 }.into());
            }
            Command::Release => {
                let released = self.with_kubeconfig(&flags).await?.release().await?;
                released.iter().for_each(|primary| print(&format!("released {primary}\n")));
                print("no finalizer of this installation is left\n");
            }
            Command::Run => {
                let mut signal = std::pin::pin!(stop_signal()?);
                let handle = tokio::select! {
                    handle = async { self.with_kubeconfig(&flags).await?.start().await } => handle?,
                    () = &mut signal => return Ok(ExitCode::SUCCESS),
                };
                signal.await;
                tracing::info!("stopping");
                handle.stop().await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn with_kubeconfig(self, flags: &StandardFlags) -> Result<Self, Error> {
        let options = KubeConfigOptions { context: flags.context.clone(), ..KubeConfigOptions::default() };
        let config = match &flags.kubeconfig {
            Some(path) => {
                async { kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await }.await
            }
            // A kubeconfig that was asked for and is bad must not be passed over for the Pod's account.
            None if flags.context.is_some()
                || (self.config.is_none() && std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty())) =>
            {
                kube::Config::from_kubeconfig(&options).await
            }
            None => return Ok(self),
        };
        Ok(self.config(config.map_err(|error| bad_kubeconfig(&error))?))
    }
}

/// A reader that has gone away, such as `head`, is no error.
fn print(text: &str) {
    _ = std::io::stdout().write_all(text.as_bytes());
}

#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>, Error> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| signal(kind).map_err(|error| Error::config(format_args!("cannot listen for signals: {error}")));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>, Error> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
