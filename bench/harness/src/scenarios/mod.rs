//! The scenarios: their sizes, who runs them, and in what order.

mod aggregate;
mod cache;
mod create;
mod namespaces;
mod settled;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::{
    contender::{Contender, Job},
    inputs::cached::Cached,
    report::Report,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scenario {
    /// Sync 10,000 Pods
    Cache,
    /// Serve 1,000 new WebPages
    Create,
    /// Start on 10,000 settled WebPages
    Restart,
    /// Edit the themes of 10,000 WebPages, one at a time
    References,
    /// Update watched objects 20,000 times, 1% of them relevant
    Churn,
    /// Render a configuration from 10,000 Ingresses, edited one at a time
    Aggregate,
    /// Watch 500 selected namespaces, and select more
    Namespaces,
    /// Sync 1,000 ConfigMaps of 100 kB
    CacheConfigmaps,
    /// Sync 10,000 Secrets of random bytes
    CacheSecrets,
    /// Sync 2,000 deeply nested custom resources
    CacheDeep,
    /// Start with no Pods, then see 2,000 created
    CacheEmpty,
    /// Sync 10,000 Pods, then list them again while they change
    CacheRelist,
}

impl Scenario {
    pub(crate) const USUAL: &[Self] =
        &[Self::Cache, Self::Create, Self::Restart, Self::References, Self::Churn, Self::Aggregate, Self::Namespaces];

    pub(crate) fn default_size(self) -> u32 {
        match self {
            Self::Namespaces => 500,
            Self::Create | Self::CacheConfigmaps => 1000,
            Self::CacheDeep | Self::CacheEmpty => 2000,
            _ => 10_000,
        }
    }

    pub(crate) fn contenders(self) -> &'static [Contender] {
        use Contender::{ControllerRuntime, Josdk, KubeRuntime, Trueup, TrueupGlue};
        match self {
            Self::Create => Contender::ALL,
            Self::Restart => &[Trueup, TrueupGlue, KubeRuntime, ControllerRuntime, Josdk],
            Self::Cache | Self::References | Self::Churn | Self::Aggregate => {
                &[Trueup, KubeRuntime, ControllerRuntime, Josdk]
            }
            Self::Namespaces => &[Trueup],
            _ => &[Trueup, KubeRuntime],
        }
    }

    pub(crate) fn starts_settled(self) -> bool {
        matches!(self, Self::Restart | Self::References | Self::Churn)
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// One scenario, or several that start on settled pages and so can share each contender's process.
pub(crate) struct Plan {
    pub(crate) scenarios: Vec<Scenario>,
    pub(crate) size: usize,
    pub(crate) runs: usize,
    pub(crate) contenders: Vec<Contender>,
}

impl Plan {
    pub(crate) async fn run(&self, report: &mut Report) -> Result<()> {
        match self.scenarios[0] {
            Scenario::Cache => cache::sync(self, Cached::Pods, report).await,
            Scenario::CacheConfigmaps => cache::sync(self, Cached::ConfigMaps, report).await,
            Scenario::CacheSecrets => cache::sync(self, Cached::Secrets, report).await,
            Scenario::CacheDeep => cache::sync(self, Cached::Trees, report).await,
            Scenario::CacheEmpty => cache::from_empty(self, report).await,
            Scenario::CacheRelist => cache::relist(self, report).await,
            Scenario::Create => create::run(self, report).await,
            Scenario::Restart | Scenario::References | Scenario::Churn => settled::run(self, report).await,
            Scenario::Aggregate => aggregate::run(self, report).await,
            Scenario::Namespaces => namespaces::run(self, report).await,
        }
    }

    /// Which program it needs built.
    pub(crate) fn job(&self) -> Job<'static> {
        match self.scenarios[0] {
            Scenario::Aggregate => Job::Aggregate,
            Scenario::Create | Scenario::Restart | Scenario::References | Scenario::Churn | Scenario::Namespaces => {
                Job::WebPage(&[])
            }
            _ => Job::Cache(""),
        }
    }

    /// Each contender once a round. The order rotates, so that none always goes first.
    fn turns(&self) -> impl Iterator<Item = Contender> {
        let count = self.contenders.len();
        (0..self.runs).flat_map(move |round| self.contenders.iter().copied().cycle().skip(round).take(count))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.scenarios.iter().map(Scenario::to_string).collect::<Vec<_>>().join(" + "))
    }
}

const CPU: &str = "CPU (s)";
const MEMORY: &str = "peak memory (MiB)";
const CPU_PER_EDIT: &str = "CPU per edit (ms)";
