//! Turning tiered storage on, and filling a new cluster from a backup.

use super::Controller;
use crate::config::{Layers, Overrides};
use crate::error::refuse;
use crate::{
    ApiError, ConfigOwner, MetadataRecord, NewTopic, REMOTE_SEGMENTS_TOPIC, Reply, Restore,
    RestoreStep, SavedSettings, SavedTopic, TopicId,
};

/// The source went on giving out producer ids after its backup, and their holders may come here.
const PRODUCER_IDS_SKIPPED: i64 = 1 << 40;

impl Controller {
    pub(super) fn start_tiering(&mut self, id: TopicId) -> Result<Reply, ApiError> {
        self.state().require_format_level(2, "Tiered storage")?;
        if !self.state().is_tiered() {
            self.create_topic(NewTopic::with_defaults(id, REMOTE_SEGMENTS_TOPIC), false)?;
        }
        Ok(Reply::Done)
    }

    /// Refuses a topic that counts on a store where there is none.
    pub(super) fn check_tiering(&self, configs: &Overrides) -> Result<(), ApiError> {
        let name = "remote.storage.enable";
        if configs.get(name).is_some_and(|value| value.trim().eq_ignore_ascii_case("true")) {
            if !self.fixed.has_store && !self.state().is_tiered() {
                refuse!(InvalidConfig, "{name} needs brokers that are started with --remote-url.");
            }
            self.state().require_format_level(2, name)?;
        }
        Ok(())
    }

    /// For a cluster that has just been formed.
    pub(super) fn begin_restore(&mut self) {
        if let Some(source) = self.fixed.restore_from.clone() {
            self.draft.write(MetadataRecord::Restore(Some(Restore { source, manifest: None })));
        }
    }

    pub(super) fn restore(&mut self, step: RestoreStep) -> Result<Reply, ApiError> {
        let Some(restore) = self.state().restore().cloned() else {
            refuse!(InvalidRequest, "The cluster is not being restored.");
        };
        match step {
            RestoreStep::Choose(name) => {
                let manifest = restore.manifest.or(Some(name));
                self.draft.write(MetadataRecord::Restore(Some(Restore { manifest, ..restore })));
            }
            RestoreStep::Settings(settings) => self.restore_settings(settings),
            RestoreStep::Topics(topics) => {
                topics.into_iter().try_for_each(|topic| self.restore_topic(topic))?;
            }
            RestoreStep::End => self.draft.write(MetadataRecord::Restore(None)),
        }
        Ok(Reply::Done)
    }

    fn restore_settings(&mut self, saved: SavedSettings) {
        self.write_configs(ConfigOwner::Cluster, saved.configs);
        self.config = Layers::new(self.state(), None, &self.fixed).broker_config();
        for (group, configs) in saved.group_configs {
            self.draft.write(MetadataRecord::GroupConfigs { group, configs: (*configs).clone() });
        }
        self.draft.write(MetadataRecord::RestoredAccess(saved.access));
        let next = saved.next_producer_id + PRODUCER_IDS_SKIPPED;
        if next > self.state().next_producer_id() {
            self.draft.write(MetadataRecord::NextProducerId(next));
        }
    }

    fn restore_topic(&mut self, saved: SavedTopic) -> Result<(), ApiError> {
        let SavedTopic { id, name, partitions, leader_epoch, replication_factor, configs } = saved;
        if self.state().topic(id).is_none() {
            let factor = replication_factor.min(self.uncordoned().count());
            let placement = self.place(partitions, factor)?;
            self.draft.write(MetadataRecord::Topic { id, name });
            self.write_configs(ConfigOwner::Topic(id), configs);
            self.add_partitions(id, 0, placement, leader_epoch + 1);
        }
        Ok(())
    }
}
