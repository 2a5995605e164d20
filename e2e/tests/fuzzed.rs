//! The fuzz targets' checks, on their seeds and on every input that once failed.

#[path = "../fuzz/src/batches.rs"]
mod batches;
#[path = "../fuzz/src/frames.rs"]
mod frames;
#[path = "../fuzz/src/logins.rs"]
mod logins;
#[path = "../fuzz/src/pasted.rs"]
mod pasted;
#[path = "../fuzz/src/recovery.rs"]
mod recovery;

use std::fs;

use anyhow::{Result, bail};

#[test]
fn every_seed_is_accepted() {
    let accepts = |check: fn(&[u8]) -> bool, seeds: Vec<Vec<u8>>| {
        assert!(!seeds.is_empty());
        for seed in seeds {
            assert!(check(&seed), "{} was refused", seed.escape_ascii());
        }
    };
    accepts(batches::check, batches::seeds());
    accepts(frames::check, frames::seeds());
    accepts(logins::check, logins::seeds());
    accepts(pasted::check, pasted::seeds());
    accepts(recovery::check, recovery::seeds());
}

#[test]
fn what_fuzzing_found_stays_fixed() -> Result<()> {
    for entry in fs::read_dir(evenkeel_e2e::repo_path("e2e/fuzz/found"))? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        let check = match name.split('-').next() {
            Some("batches") => batches::check,
            Some("frames") => frames::check,
            Some("logins") => logins::check,
            Some("pasted") => pasted::check,
            Some("recovery") => recovery::check,
            _ => bail!("{name} must start with the name of its target"),
        };
        println!("{name}");
        check(&fs::read(entry.path())?);
    }
    Ok(())
}
