//! Waiting for a condition, with a deadline.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// How long tests wait for anything. It is generous: only a failing test ever spends it.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `attempt` until it succeeds, or fails with its last error after [`PATIENCE`].
///
/// ```text
/// eventually("broker 2 leaves the ISR", async || {
///     let isr = client.partition("orders", 0).await?.isr;
///     ensure!(!isr.contains(&2), "the ISR is {isr:?}");
///     Ok(())
/// }).await?;
/// ```
pub async fn eventually<T>(what: &str, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, what, attempt).await
}

/// Like [`eventually`], with a limit of the caller's.
pub async fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(10);
    let mut last_error = anyhow!("the first attempt never returned");
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last_error = error,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(250));
    }
    Err(last_error.context(format!("waited {limit:?} until {what}")))
}
