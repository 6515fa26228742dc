//! Supervised processes end with their owner, and take their children along.

use std::{fs, process::Command};

use trueup_test::{Process, ScratchDir, eventually, eventually_some};

/// A process that nobody has reaped yet does not count.
fn is_running(pid: &str) -> bool {
    let ps = Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap();
    ps.status.success() && !ps.stdout.trim_ascii().starts_with(b"Z")
}

#[tokio::test]
async fn dropping_a_process_ends_its_children() {
    let dir = ScratchDir::new().unwrap();
    let mut shell = Command::new("sh");
    let parent =
        Process::spawn_logged(shell.args(["-c", "sleep 600 & echo $!; wait"]), dir.path().join("log")).unwrap();
    let child = eventually_some("the child starts", async || Some(parent.output()).filter(|pid| !pid.is_empty())).await;
    assert!(is_running(&child));

    drop(parent);
    eventually("the child is gone", async || !is_running(&child)).await;
    let path = dir.path().to_owned();
    drop(dir);
    assert!(!fs::exists(path).unwrap());
}
