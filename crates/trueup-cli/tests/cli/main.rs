//! The `trueup` command, run as a user runs it.

mod dev;
mod new;

use std::{path::Path, process::Command};

fn trueup(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_trueup"));
    command.current_dir(folder).args(arguments);
    command
}

/// Runs a command, checks whether it succeeds, and returns all that it printed.
#[track_caller]
fn run(command: &mut Command, succeeds: bool) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.success(), succeeds, "{printed}");
    printed
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let printed = run(command, false);
    assert!(printed.contains(cause), "{printed}");
}
