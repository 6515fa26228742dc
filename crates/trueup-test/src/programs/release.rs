//! Downloads the official releases of Kubernetes and etcd, for machines without conda. No file is kept unless it
//! matches the SHA-256 sum published beside it.

use std::{env::consts, fs, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::{Uri, header::LOCATION};
use http_body_util::BodyExt;
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use crate::access::{hex, http_client};

/// The longest silence that a download survives.
const STALL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub(super) struct Release {
    pub(super) base_url: String,
    layout: Layout,
}

#[derive(Clone, Debug)]
enum Layout {
    /// A bare file for each program, with a `.sha256` beside it.
    Kubernetes(&'static [&'static str]),
    /// One archive, listed in `SHA256SUMS`.
    Etcd,
}

impl Release {
    pub(super) fn kubernetes(programs: &'static [&'static str]) -> Self {
        Self { base_url: "https://dl.k8s.io/release".into(), layout: Layout::Kubernetes(programs) }
    }

    pub(super) fn etcd() -> Self {
        Self { base_url: "https://github.com/etcd-io/etcd/releases/download".into(), layout: Layout::Etcd }
    }

    pub(super) async fn download(&self, version: &str, bin: &Path) -> Result<()> {
        ensure!(consts::OS == "linux", "the official releases are for Linux: put micromamba, mamba or conda on PATH");
        let (base, arch) = (format!("{}/v{version}", self.base_url), architecture());
        fs::create_dir_all(bin)?;
        match self.layout {
            Layout::Kubernetes(programs) => {
                for program in programs {
                    let url = format!("{base}/bin/linux/{arch}/{program}");
                    fs::write(bin.join(program), fetch_checked(&url, &format!("{url}.sha256")).await?)?;
                    fs::set_permissions(bin.join(program), fs::Permissions::from_mode(0o755))?;
                }
            }
            Layout::Etcd => {
                let folder = format!("etcd-v{version}-linux-{arch}");
                let bytes = fetch_checked(&format!("{base}/{folder}.tar.gz"), &format!("{base}/SHA256SUMS")).await?;
                let archive = tempfile::NamedTempFile::new_in(bin)?;
                fs::write(&archive, bytes)?;
                let mut tar = tokio::process::Command::new("tar");
                tar.arg("-xzf")
                    .arg(archive.path())
                    .arg("-C")
                    .arg(bin)
                    .args(["--strip-components=1", "--no-same-owner"]);
                super::run(tar.arg(format!("{folder}/etcd"))).await?;
            }
        }
        Ok(())
    }
}

pub(super) fn architecture() -> &'static str {
    match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

async fn fetch_checked(url: &str, sums_url: &str) -> Result<Vec<u8>> {
    let download = async |url| fetch(url).await.with_context(|| format!("could not download {url}"));
    let file = url.rsplit('/').next().unwrap_or(url);
    let sums = String::from_utf8(download(sums_url).await?)?;
    let published = sums
        .lines()
        .find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sum] => Some(sum),
            [sum, name] if name == file => Some(sum),
            _ => None,
        })
        .with_context(|| format!("{sums_url} has no checksum for {file}"))?;
    let bytes = download(url).await?;
    let actual = hex(&Sha256::digest(&bytes));
    ensure!(actual == published, "{url} has the checksum {actual}, not the published {published}: try again");
    Ok(bytes)
}

async fn fetch(url: &str) -> Result<Vec<u8>> {
    let mut url: Uri = url.parse()?;
    let client = http_client(&kube::Config::new(url.clone()))?;
    for _ in 0..10 {
        let response = timeout(STALL, client.get(url.clone())).await??;
        if let Some(location) = response.headers().get(LOCATION).filter(|_| response.status().is_redirection()) {
            let next: Uri = location.to_str()?.parse()?;
            ensure!(next.scheme() == url.scheme(), "it redirects to {next}, by another protocol");
            url = next;
            continue;
        }
        ensure!(response.status().is_success(), "the server answered {}", response.status());
        let (mut body, mut bytes) = (response.into_body(), Vec::new());
        while let Some(frame) = timeout(STALL, body.frame()).await? {
            bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        return Ok(bytes);
    }
    bail!("it redirects more than 10 times")
}
