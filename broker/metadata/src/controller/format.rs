//! Raising the format level.

use super::{Controller, Notice};
use crate::{ApiError, FormatLevel, MetadataRecord, NEWEST_FORMAT_LEVEL, Reply};

impl Controller {
    pub(super) fn finalize(
        &mut self,
        level: FormatLevel,
        validate_only: bool,
    ) -> Result<Reply, ApiError> {
        self.state().check_finalization(level)?;
        if !validate_only && level > self.state().format_level() {
            self.draft.write(MetadataRecord::FormatLevel(level));
            self.draft.notice(Notice::Finalized(level));
        }
        Ok(Reply::Done)
    }

    /// Writes a record that may complete the forming of the cluster. A new cluster starts at the
    /// newest level, unless one of its brokers runs the release before.
    pub(super) fn write_and_form(&mut self, record: MetadataRecord) {
        let was_formed = self.state().is_formed();
        self.draft.write(record);
        if !was_formed && self.state().check_finalization(NEWEST_FORMAT_LEVEL).is_ok() {
            self.draft.write(MetadataRecord::FormatLevel(NEWEST_FORMAT_LEVEL));
            self.begin_restore();
        }
    }
}
