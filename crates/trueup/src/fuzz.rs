//! A seeded mutation fuzzer for the parsers. By default each gets a few thousand inputs; with `TRUEUP_FUZZ_SECONDS`
//! each runs for that long.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::{Duration, Instant},
};

const PIECES: [&str; 22] = [
    "\"",
    "\\",
    "\\\"",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "\n",
    " ",
    "null",
    "{}",
    "[]",
    "\"\"",
    "é",
    "\\u0000",
    "-1",
    "99999999999999999999",
    "/",
    "(",
    "=",
];

fn mutate(input: &mut Vec<u8>, other: &[u8], random: &mut fastrand::Rng) {
    let mut span = |length: usize| {
        let start = random.usize(..=length);
        start..length.min(start + (1 << random.u8(..7)) - 1)
    };
    let (here, there) = (span(input.len()), span(other.len()));
    let piece = match random.u8(..5) {
        0 => Vec::new(),
        1 => vec![random.u8(..)],
        2 => other[there].to_vec(),
        3 => PIECES[random.usize(..PIECES.len())].repeat(1 << (random.u8(..4) * random.u8(..4))).into(),
        _ => PIECES[random.usize(..PIECES.len())].into(),
    };
    input.splice(if random.bool() { here } else { here.start..here.start }, piece);
}

/// `check` says whether the input got far into the parser. Those that did are mutated further.
pub(crate) fn run(seeds: &[&str], check: impl Fn(&[u8], &mut fastrand::Rng) -> bool) {
    let limit = std::env::var("TRUEUP_FUZZ_SECONDS").map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let (started, random) = (Instant::now(), &mut fastrand::Rng::with_seed(7));
    let mut corpus: Vec<_> = seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect();
    assert!(corpus.iter().all(|seed| check(seed, random)), "a seed does not parse");
    let (mut tried, mut parsed) = (0_u64, 0_u64);
    while limit.as_ref().map_or(tried < 3000, |limit| started.elapsed() < *limit) {
        let mut input = corpus[random.usize(..corpus.len())].clone();
        for _ in 0..random.u8(1..4) {
            mutate(&mut input, &corpus[random.usize(..corpus.len())], random);
        }
        let got_far = catch_unwind(AssertUnwindSafe(|| check(&input, random))).unwrap_or_else(|panic| {
            println!("the input was {:?}", String::from_utf8_lossy(&input));
            resume_unwind(panic)
        });
        (tried, parsed) = (tried + 1, parsed + u64::from(got_far));
        if got_far && input.len() < 4096 {
            corpus.push(input);
            if corpus.len() > 200 {
                corpus.swap_remove(random.usize(seeds.len()..200));
            }
        }
    }
    println!("{tried} inputs, of which {parsed} parsed");
}

#[test]
fn a_selector_that_parses_prints_as_itself() {
    run(&["a=b,c!=d", "x.io/y in (a, b),!z", "n>1,m<2,k notin (v),e==f"], |input, _| {
        let Ok(selector) = String::from_utf8_lossy(input).parse::<crate::selector::Selector>() else { return false };
        assert_eq!(selector.to_string().parse(), Ok(selector.clone()));
        selector.matches(|key| (key.len() > 1).then_some("1"));
        true
    });
}
