//! Finds the programs that tests run, and installs pinned versions of those that are missing into a cache that all of
//! a user's projects share. An installation is used only once it is complete.

mod release;
#[cfg(test)]
mod tests;

use std::{
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use self::release::Release;

const KUBERNETES_VERSION: &str = "1.34.3";
const ETCD_VERSION: &str = "3.4.16";

/// A pinned version of a conda-forge package, such as `Package::new("nginx", "1.29")`.
#[derive(Clone, Debug)]
pub struct Package {
    name: String,
    version: String,
    release: Option<Release>,
    cache: Option<PathBuf>,
}

impl Package {
    /// Any conda-forge package. Installing it needs micromamba, mamba or conda on `PATH`.
    pub fn new(name: &str, version: &str) -> Self {
        Self { name: name.into(), version: version.into(), release: None, cache: None }
    }

    /// The package that holds `kubectl`, in the control plane's default version.
    pub fn kubectl() -> Self {
        Self::kubernetes("kubernetes-client", &kubernetes_version(), &["kubectl"])
    }

    /// Keeps this package in another cache folder. A server that refuses to run as root, such as PostgreSQL, needs one
    /// that another user can read.
    #[must_use]
    pub fn cached_in(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    pub(crate) fn kubernetes_server(version: &str) -> Self {
        Self::kubernetes("kubernetes-server", version, &["kube-apiserver", "kube-controller-manager"])
    }

    pub(crate) fn etcd() -> Self {
        Self { release: Some(Release::etcd()), ..Self::new("etcd", ETCD_VERSION) }
    }

    fn kubernetes(name: &str, version: &str, programs: &'static [&'static str]) -> Self {
        Self { release: Some(Release::kubernetes(programs)), ..Self::new(name, version.trim_start_matches('v')) }
    }

    /// The path of one of the package's programs.
    ///
    /// Looks in the folder `KUBEBUILDER_ASSETS`, then in the cache: `TRUEUP_CACHE_DIR`, by default `trueup` in
    /// `XDG_CACHE_HOME` or `~/.cache`. If it is in neither, installs the package there.
    pub async fn program(&self, name: &str) -> Result<PathBuf> {
        Installer::from_env(self.cache.clone())?.program(self, name).await
    }
}

/// The Kubernetes version for a control plane that names none.
pub(crate) fn kubernetes_version() -> String {
    env::var("TRUEUP_KUBERNETES_VERSION")
        .ok()
        .filter(|version| !version.is_empty())
        .unwrap_or(KUBERNETES_VERSION.into())
}

/// Whether `program` is the etcd that the kit installs, and not one that the user supplied.
pub(crate) fn is_pinned_etcd(program: &Path) -> bool {
    program.ends_with(format!("etcd-{ETCD_VERSION}/bin/etcd"))
}

struct Installer {
    assets: Option<PathBuf>,
    cache: PathBuf,
    conda: Option<PathBuf>,
}

impl Installer {
    fn from_env(cache: Option<PathBuf>) -> Result<Self> {
        let folder = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = cache
            .or_else(|| folder("TRUEUP_CACHE_DIR"))
            .or_else(|| {
                Some(folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?.join("trueup"))
            })
            .context("there is no home folder to keep programs in: set TRUEUP_CACHE_DIR")?;
        let path = env::var_os("PATH").unwrap_or_default();
        let conda = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|name| env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file()));
        Ok(Self { assets: folder("KUBEBUILDER_ASSETS"), cache: std::path::absolute(cache)?, conda })
    }

    async fn program(&self, package: &Package, name: &str) -> Result<PathBuf> {
        if let Some(given) = self.assets.as_ref().map(|assets| assets.join(name)).filter(|file| file.is_file()) {
            return Ok(given);
        }
        let Package { name: package_name, version, .. } = package;
        // Both become part of a path that a failed installation removes.
        let plain = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        ensure!(
            plain(package_name) && plain(version),
            "{package_name:?} {version:?} is not a package and a version: write the version like 1.34.3"
        );
        let prefix = self.cache.join(format!("{package_name}-{version}"));
        self.install(package, &prefix).await.with_context(|| {
            format!("could not install {package_name} {version} (or put `{name}` in the folder KUBEBUILDER_ASSETS)")
        })?;
        ["bin", "sbin"]
            .into_iter()
            .map(|dir| prefix.join(dir).join(name))
            .find(|file| file.is_file())
            .with_context(|| format!("{package_name} {version}, in {}, has no program `{name}`", prefix.display()))
    }

    async fn install(&self, package: &Package, prefix: &Path) -> Result<()> {
        let complete = prefix.join(".complete");
        if complete.exists() {
            return Ok(());
        }
        let _lock = self.lock().await.with_context(|| format!("could not lock {}", self.cache.display()))?;
        if complete.exists() {
            return Ok(());
        }
        if prefix.exists() {
            fs::remove_dir_all(prefix)?;
        }
        // Not `eprintln!`, which the test harness would hold back during the wait that this explains.
        let _ = writeln!(std::io::stderr(), "Installing {} {} in {}", package.name, package.version, prefix.display());
        match (&self.conda, &package.release) {
            (Some(conda), _) => {
                let mut create = tokio::process::Command::new(conda);
                create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
                run(create.arg("--prefix").arg(prefix).arg(format!("{}={}", package.name, package.version))).await?;
            }
            (None, Some(release)) => release.download(&package.version, &prefix.join("bin")).await?,
            (None, None) => bail!("none of micromamba, mamba and conda is on PATH"),
        }
        Ok(fs::write(complete, "")?)
    }

    /// One lock for the whole cache, since conda's own package cache is not safe to share either.
    async fn lock(&self) -> Result<File> {
        fs::create_dir_all(&self.cache)?;
        let file = File::create(self.cache.join(".lock"))?;
        Ok(tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await??)
    }
}

/// Runs a command to its end, and quotes its output if it fails.
pub(crate) async fn run(command: &mut tokio::process::Command) -> Result<()> {
    let program = command.as_std().get_program().display().to_string();
    let output = command.kill_on_drop(true).output().await.with_context(|| format!("could not run {program}"))?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(
        output.status.success(),
        "{program} failed ({}):\n{}",
        output.status,
        String::from_utf8_lossy(&said).trim()
    );
    Ok(())
}
