//! The format level: the newest layout of metadata and messages that the cluster may use.
//!
//! It is Kafka's `metadata.version` (KIP-778). Until it is raised, nothing is stored or sent that
//! the release before can't read, so an upgrade can be rolled back.

use crate::error::refuse;
use crate::{ApiError, BrokerId, ClusterState};

/// 1 is the format of release 0.1, and 2 that of 0.2.
pub type FormatLevel = u16;

/// The level of metadata that names none.
pub const OLDEST_FORMAT_LEVEL: FormatLevel = 1;

/// The newest level that this release reads and writes.
pub const NEWEST_FORMAT_LEVEL: FormatLevel = 2;

/// The feature by which Kafka's protocol shows and raises the level.
pub const FORMAT_FEATURE: &str = "metadata.version";

impl ClusterState {
    /// Refuses `what` unless the cluster has reached `level`.
    pub fn require_format_level(&self, level: FormatLevel, what: &str) -> Result<(), ApiError> {
        if self.format_level() < level {
            // A new cluster reaches the newest level by itself.
            self.check_formed()?;
            refuse!(
                InvalidConfig,
                "{what} needs {FORMAT_FEATURE} {level}, and the cluster is at {}. Upgrade every \
                 broker, then finalize the upgrade.",
                self.format_level()
            );
        }
        Ok(())
    }

    /// Says why the cluster can't go to `level`, unless it can or is there already.
    pub fn check_finalization(&self, level: FormatLevel) -> Result<(), ApiError> {
        let present = self.format_level();
        if level < present {
            refuse!(
                InvalidUpdateVersion,
                "{FORMAT_FEATURE} is finalized at {present}, and can't be lowered to {level}."
            );
        }
        if level == present {
            return Ok(());
        }
        self.check_formed()?;
        // A fenced broker counts too: it could never come back.
        let behind = self.brokers().filter(|broker| broker.registration.format_level < level);
        let behind: Vec<BrokerId> = behind.map(|broker| broker.id()).collect();
        if !behind.is_empty() {
            refuse!(
                InvalidUpdateVersion,
                "Broker(s) {behind:?} do not support {FORMAT_FEATURE} {level}. Upgrade them, or \
                 unregister those that are gone for good."
            );
        }
        Ok(())
    }
}
