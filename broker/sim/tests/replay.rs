//! A seed replays exactly.

#![allow(clippy::unwrap_used)]

use std::process::Command;

/// Its whole log, which ends in a digest of every byte that was sent, and of when.
fn replay(seed: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_evenkeel-sim"))
        .args(["replay", seed])
        .env("RUST_LOG", "debug")
        .output()
        .unwrap();
    let log = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && log.lines().last().unwrap().starts_with("digest "), "{log}");
    log
}

#[test]
fn a_seed_plays_the_same_run_again_and_another_seed_does_not() {
    let [first, again, other] = std::thread::scope(|scope| {
        ["7", "7", "8"].map(|seed| scope.spawn(|| replay(seed))).map(|it| it.join().unwrap())
    });
    assert!(
        first == again,
        "they part at {:?}",
        first.lines().zip(again.lines()).find(|(a, b)| a != b)
    );
    assert_ne!(first.lines().last(), other.lines().last());
}
