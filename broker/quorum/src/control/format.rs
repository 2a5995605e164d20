//! Marks the data directory when the cluster's format level rises.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use super::plane::ControlPlane;

const RETRY: Duration = Duration::from_secs(5);

impl ControlPlane {
    /// Without the mark, an older release would stop only at the first entry that it can't read.
    pub async fn follow_format_level(&self) -> Infallible {
        loop {
            let marked = self.dir.format_level();
            let level =
                self.until(|state| Some(state.format_level()).filter(|it| *it > marked)).await;
            let dir = self.dir.clone();
            let written = self.dir.volume().sync_elsewhere(move || dir.raise_format_level(level));
            if let Err(error) = written.await {
                tracing::warn!(%error, "can't mark the data directory with format level {level}");
                sleep(RETRY).await;
            }
        }
    }
}
