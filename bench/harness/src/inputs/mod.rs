//! The objects that the scenarios work on. They are drawn from fixed seeds, so every machine gets the same ones.

pub(crate) mod cached;
pub(crate) mod pages;
mod pod;

use fastrand::Rng;

fn hex(rng: &mut Rng, digits: usize) -> String {
    (0..digits).map(|_| rng.digit(16)).collect()
}

/// Lines of `key = value`, as in a configuration file, to about `bytes` in all.
fn settings(rng: &mut Rng, bytes: usize) -> String {
    const WORDS: [&str; 16] = [
        "server", "pool", "cache", "retry", "limit", "queue", "shard", "index", "timeout", "buffer", "region",
        "tenant", "audit", "export", "window", "batch",
    ];
    let mut file = String::new();
    while file.len() < bytes {
        let key = [(); 3].map(|()| WORDS[rng.usize(..WORDS.len())]).join(".");
        file += &format!("{key} = {}\n", rng.u32(..100_000));
    }
    file
}
