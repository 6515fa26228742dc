//! The installer, against a loopback server laid out like the official download sites.

use std::{
    collections::HashMap,
    convert::Infallible,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{release::architecture, *};
use crate::access::hex;

const PROGRAM: &[u8] = b"#!/bin/sh\necho it runs\n";

/// Serves `files` behind a redirect, as the real sites do, and counts the requests.
async fn hosted(mut package: Package, files: HashMap<String, Vec<u8>>) -> (Package, Arc<AtomicUsize>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    package.release.as_mut().unwrap().base_url.clone_from(&base);
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        counter.fetch_add(1, Ordering::SeqCst);
        let path = request.uri().path();
        let response = match path.strip_prefix("/mirror").map(|path| files.get(path)) {
            None => Response::builder().status(302).header("location", format!("{base}/mirror{path}")).body(vec![]),
            Some(None) => Response::builder().status(404).body(vec![]),
            Some(Some(file)) => Response::builder().body(file.clone()),
        };
        std::future::ready(Ok::<_, Infallible>(response.unwrap().map(Full::<Bytes>::from)))
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let stream = hyper_util::rt::TokioIo::new(stream);
            tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(stream, service.clone()));
        }
    });
    (package, requests)
}

async fn hosted_kubectl(served: &[u8]) -> (Package, Arc<AtomicUsize>) {
    let path = format!("/v1.2.3/bin/linux/{}/kubectl", architecture());
    let files = [(format!("{path}.sha256"), hex(&Sha256::digest(PROGRAM)).into_bytes()), (path, served.to_vec())];
    hosted(Package::kubernetes("kubernetes-client", "v1.2.3", &["kubectl"]), files.into()).await
}

fn without_conda(cache: &TempDir) -> Installer {
    Installer { assets: None, cache: cache.path().into(), conda: None }
}

fn assert_installed(program: &Path) {
    assert_eq!(fs::read(program).unwrap(), PROGRAM);
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&program.metadata().unwrap()) & 0o100, 0o100);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_release_is_downloaded_once_however_many_ask_for_it() {
    let cache = TempDir::new().unwrap();
    let (installer, (package, requests)) = (without_conda(&cache), hosted_kubectl(PROGRAM).await);
    let found = futures::future::try_join_all((0..4).map(|_| installer.program(&package, "kubectl"))).await.unwrap();
    found.iter().for_each(|program| assert_installed(program));
    assert_eq!(requests.load(Ordering::SeqCst), 4, "a checksum and a program, each redirected once");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_damaged_download_is_refused_and_the_next_attempt_starts_afresh() {
    let cache = TempDir::new().unwrap();
    let installer = without_conda(&cache);
    let error = installer.program(&hosted_kubectl(b"damaged").await.0, "kubectl").await.unwrap_err();
    assert!(format!("{error:#}").contains("not the published"), "{error:#}");
    assert!(!cache.path().join("kubernetes-client-1.2.3/bin/kubectl").exists());

    assert_installed(&installer.program(&hosted_kubectl(PROGRAM).await.0, "kubectl").await.unwrap());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn etcd_is_unpacked_from_its_archive() {
    let (cache, stage) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let folder = format!("etcd-v{ETCD_VERSION}-linux-{}", architecture());
    fs::create_dir(stage.path().join(&folder)).unwrap();
    fs::write(stage.path().join(&folder).join("etcd"), PROGRAM).unwrap();
    let tar = Command::new("tar").current_dir(&stage).args(["--mode=755", "-czf", "-", &folder]).output().unwrap();
    let sums = format!("00  etcd-windows.zip\n{}  {folder}.tar.gz\n", hex(&Sha256::digest(&tar.stdout)));
    let files = [
        (format!("/v{ETCD_VERSION}/SHA256SUMS"), sums.into_bytes()),
        (format!("/v{ETCD_VERSION}/{folder}.tar.gz"), tar.stdout),
    ];
    let (package, _) = hosted(Package::etcd(), files.into()).await;

    let etcd = without_conda(&cache).program(&package, "etcd").await.unwrap();
    assert_installed(&etcd);
    assert!(is_pinned_etcd(&etcd));
}

#[tokio::test]
async fn a_program_among_the_assets_needs_no_installation() {
    let (cache, assets) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    fs::write(assets.path().join("nginx"), PROGRAM).unwrap();
    let installer = Installer { assets: Some(assets.path().into()), ..without_conda(&cache) };
    assert_eq!(installer.program(&Package::new("nginx", "1"), "nginx").await.unwrap(), assets.path().join("nginx"));
}

#[tokio::test]
async fn a_package_that_cannot_be_installed_says_why() {
    let cache = TempDir::new().unwrap();
    let unpublished = hosted(Package::kubernetes_server("9.9.9"), HashMap::new()).await.0;
    for (package, cause) in [
        (Package::new("nginx", "1"), "micromamba"),
        (Package::new("nginx", "1/../.."), "not a package and a version"),
        (unpublished, if cfg!(target_os = "linux") { "404" } else { "Linux" }),
    ] {
        let error = without_conda(&cache).program(&package, "program").await.unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
}
