//! Tests whose operator is a real process: this very program, started again with `ROLE` set.

#[path = "../fixture/mod.rs"]
mod fixture;
mod replica;
mod sharding;
mod soak;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

const ROLE: &str = "SCALE_TEST_ROLE";

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(work)
}

fn trial(name: &str, test: impl AsyncFnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        block_on(test());
        Ok(())
    })
}

fn main() -> ExitCode {
    match std::env::var(ROLE).as_deref() {
        Ok("sharding") => return block_on(sharding::operator().main()),
        Ok("soak") => return block_on(soak::operator().main()),
        _ => {}
    }
    let trials = vec![
        trial("replicas_that_come_and_go_never_share_a_primary_and_leave_none_unserved", sharding::run),
        // It takes ten minutes: `cargo test --workspace --test scale -- --ignored`.
        trial("a_soak_of_edits_faults_and_restarts_ends_converged", soak::run).with_ignored_flag(true),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
