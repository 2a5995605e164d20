//! Marks the data directory when the cluster's format level rises.

use std::convert::Infallible;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::plane::Plane;

const RETRY: Duration = Duration::from_secs(5);

impl Plane {
    /// Without the mark, an older release would stop only at the first entry that it can't read.
    pub async fn follow_format_level(&self) -> Infallible {
        loop {
            let marked = self.dir.format_level();
            let level =
                self.until(|state| Some(state.format_level()).filter(|it| *it > marked)).await;
            let dir = self.dir.clone();
            let written = spawn_blocking(move || dir.raise_format_level(level)).await;
            if let Err(error) = written.unwrap_or_else(|panic| Err(panic.into())) {
                tracing::warn!(%error, "can't mark the data directory with format level {level}");
                sleep(RETRY).await;
            }
        }
    }
}
