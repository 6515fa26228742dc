//! `trueup dev`. The ways to fail use an operator that does nothing, since that builds in a moment.

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;
use trueup_test::{Process, Signal, eventually};

use crate::{assert_refused, run, trueup};

const SAMPLE: &str = "apiVersion: example.com/v1\nkind: Chore\nmetadata: {name: dishes}\n";

fn idle_operator(sample: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (path, text) in [
        ("Cargo.toml", "[package]\nname = 'idle'\nedition = '2024'\n[workspace]\n"),
        ("src/main.rs", include_str!("idle_operator.rs")),
        ("samples/chore.yaml", sample),
    ] {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    dir
}

/// The running processes whose command lines mention `path`.
fn processes_in(path: &Path) -> Vec<String> {
    let all = run(Command::new("ps").args(["-A", "-ww", "-o", "args="]), true);
    all.lines().filter(|line| line.contains(path.to_str().unwrap())).map(Into::into).collect()
}

#[test]
fn once_fails_and_names_a_sample_that_never_becomes_ready() {
    let project = idle_operator(SAMPLE);
    let cause = "not Ready after 1s:\n  Chore dishes: waiting for the operator";
    assert_refused(&mut trueup(project.path(), &["dev", "--once", "--timeout=1s"]), cause);
}

#[test]
fn flags_reach_the_operator_and_its_death_is_reported() {
    let project = idle_operator(SAMPLE);
    assert_refused(&mut trueup(project.path(), &["dev", "--", "--fail"]), "idle ended (exit status: 7)");
}

#[test]
fn bad_input_is_refused_before_anything_starts() {
    let project = idle_operator("kind: Chore\nmetadata: {name: dishes}\n");
    for (arguments, cause) in [
        (&["dev"][..], "chore.yaml: object 1: it needs both `apiVersion` and `kind`"),
        (&["dev", "--samples", "missing.yaml"], "could not read missing.yaml"),
        (&["dev", "--package", "busy"], "give --package one of idle"),
        (&["dev", "--bin", "busy"], "give --bin one of the binaries of idle"),
    ] {
        assert_refused(&mut trueup(project.path(), arguments), cause);
    }
    assert_refused(&mut trueup(TempDir::new().unwrap().path(), &["dev"]), "`trueup new NAME` makes one");
}

#[tokio::test]
async fn nothing_is_left_after_ctrl_c_or_a_kill() {
    let project = idle_operator(SAMPLE);
    for signal in [Signal::INT, Signal::KILL] {
        let log = project.path().join(format!("{signal:?}.log"));
        let mut dev = Process::spawn_logged(&mut trueup(project.path(), &["dev"]), &log).unwrap();
        dev.wait_until(async || fs::read_to_string(&log).unwrap().contains("See http://127.0.0.1:")).await.unwrap();
        let output = dev.output();
        let kubeconfig = output.lines().find_map(|line| line.trim().strip_prefix("export KUBECONFIG=")).unwrap();
        let folder = Path::new(kubeconfig).parent().unwrap();
        let running = processes_in(folder).join("\n");
        for program in ["etcd --data-dir", "kube-controller-manager", "idle --kubeconfig"] {
            assert!(running.contains(program), "{running}");
        }

        dev.signal(signal);
        assert_eq!(dev.wait().await.unwrap().success(), signal == Signal::INT);
        eventually("everything is gone", async || processes_in(folder).is_empty() && !folder.exists()).await;
    }
}

#[test]
fn the_demo_brings_its_samples_to_ready() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/webpage");
    let printed = run(&mut trueup(&example, &["dev", "--once"]), true);
    assert!(printed.lines().any(|line| line.starts_with("WebPage ") && line.ends_with(": Ready")), "{printed}");
    assert!(printed.contains("All samples are Ready."), "{printed}");
}

#[test]
fn samples_meet_the_operators_webhooks() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/booking");
    let (folder, bookings) = (TempDir::new().unwrap(), include_str!("../../../../examples/booking/samples/day.yaml"));
    let backwards = folder.path().join("backwards.yaml");
    fs::write(&backwards, bookings.replace("until: 12", "until: 1")).unwrap();
    let printed = run(trueup(&example, &["dev", "--once", "--samples"]).arg(backwards), false);
    assert!(printed.contains("Booking standup: applied"), "an old version was not converted: {printed}");
    assert!(printed.contains("spec.until: must be later than 10"), "{printed}");
}
