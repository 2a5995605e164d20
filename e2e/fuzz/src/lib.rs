//! One module for each fuzz target. Its `check` panics if a parser breaks a promise, and says whether
//! the input was accepted; its `seeds` are valid inputs. `e2e/tests/fuzzed.rs` runs them too.

pub mod batches;
pub mod frames;
pub mod logins;
pub mod pasted;
pub mod recovery;

/// Writes the seeds into the directory that `EVENKEEL_CORPUS` names, before libFuzzer reads it.
pub fn sow(seeds: fn() -> Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("EVENKEEL_CORPUS") else { return };
    for (number, seed) in seeds().iter().enumerate() {
        let path = std::path::Path::new(&corpus).join(format!("seed-{number}"));
        std::fs::write(path, seed).expect("the corpus can be written");
    }
}
