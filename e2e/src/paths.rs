//! Where the checkout, its binaries and the installed tools are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};

use crate::skip::skip;

/// A path inside the checkout, such as `repo_path("examples/plan.yaml")`.
pub fn repo_path(relative: &str) -> PathBuf {
    let e2e = Path::new(env!("CARGO_MANIFEST_DIR"));
    e2e.parent().expect("e2e/ is inside the checkout").join(relative)
}

/// One of this workspace's programs, built with the same profile as the caller.
pub fn binary(name: &str) -> Result<PathBuf> {
    let (profile, flag) =
        if cfg!(debug_assertions) { ("debug", "") } else { ("release", " --release") };
    // A relative CARGO_TARGET_DIR is relative to where cargo ran, which is the top of the checkout.
    let target = repo_path("").join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    let path = target.join(profile).join(name);
    ensure!(
        path.is_file(),
        "{} is not built: run `cargo build{flag} --bin {name}`",
        path.display()
    );
    Ok(path)
}

/// The directory of the last release, as `e2e/scripts/tool` describes it. In a checkout that lacks
/// its commit, the calling test is skipped and gets `None`.
pub fn last_release() -> Result<Option<PathBuf>> {
    const NO_HISTORY: i32 = 3;
    if install("release")?.status.code() == Some(NO_HISTORY) {
        return skip("the last release is not in this checkout's history").map(|()| None);
    }
    tool("release").map(Some)
}

/// The directory of a tool that `e2e/scripts/tool` knows, which is installed first if it is missing.
pub fn tool(name: &str) -> Result<PathBuf> {
    let output = install(name)?;
    ensure!(
        output.status.success(),
        "could not install {name}: `e2e/scripts/tool {name}` says why"
    );
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

fn install(name: &str) -> Result<Output> {
    let script = repo_path("e2e/scripts/tool");
    let output = Command::new(&script).arg(name).stderr(Stdio::inherit()).output();
    output.with_context(|| format!("running {}", script.display()))
}
