//! The `trueup` command: `new` creates an operator, and `dev` runs one on a local control plane.

mod dev;
mod new;

use std::process::ExitCode;

use clap::Parser;

/// Create a Kubernetes operator, and run it on a local control plane.
#[derive(Parser)]
#[command(name = "trueup", version)]
enum Command {
    New(new::Options),
    Dev(dev::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::New(options) => new::run(&options),
        Command::Dev(options) => dev::run(&options).await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
