//! Stops a build for another system with one line, instead of a page of unknown system calls.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        println!("cargo::error=Evenkeel's broker runs only on Linux; elsewhere, run its image");
    }
}
