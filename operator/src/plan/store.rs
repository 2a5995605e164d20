//! Keeps a cluster's record in a ConfigMap, by compare-and-set.

use std::collections::BTreeSet;

use anyhow::Context as _;
use evenkeel_crds::KafkaCluster;
use evenkeel_planner::{BrokerId, LeaderPolicy, Observed, Record, Upkeep};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
};
use serde::{Deserialize, Serialize};

use super::origin::Origin;
use crate::{
    context::Context,
    owned::{self, MANAGER, Ownership},
};

const KEY: &str = "record.json";

/// All that the ConfigMap holds. The record carries the format's version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StoredState {
    pub record: Record,
    /// The Kafka cluster that this is about.
    pub cluster_id: Option<String>,
    /// The brokers for which scaling's moves were last finished.
    pub scaled_for: Option<BrokerSet>,
    /// The leader policy as it last was.
    #[serde(default, skip_serializing_if = "LeaderPolicy::is_empty")]
    pub leader_policy: LeaderPolicy,
    /// What is left to put right after a change of that policy, or after healing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upkeep: Option<Upkeep>,
    /// Plan uids, oldest first. Creation times can't order two plans of the same second.
    pub seniority: Vec<String>,
    /// Set while an attached cluster has something to undo.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// The brokers of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct BrokerSet {
    pub staying: BTreeSet<BrokerId>,
    pub leaving: BTreeSet<BrokerId>,
}

/// The ConfigMap as last read or written.
#[derive(Default)]
pub(super) struct ConfigMapStore {
    known: Option<Known>,
    /// Whether a write has failed since, so that the ConfigMap must be read again.
    in_doubt: bool,
}

struct Known {
    stored: StoredState,
    /// `None` if the ConfigMap doesn't exist.
    version: Option<String>,
    /// It must be written even if its content is to stay.
    stale: bool,
    /// It goes when the KafkaCluster goes.
    is_owned: bool,
}

impl ConfigMapStore {
    /// The stored state. The inner error says what a person must put right first.
    pub async fn load(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
        observed: &Observed,
    ) -> anyhow::Result<Result<StoredState, String>> {
        if self.known.is_none() || self.in_doubt {
            let found = fetch(&context.client, cluster).await?;
            if let Err(message) = self.cache(cluster, found) {
                return Ok(Err(message));
            }
        }
        let stored = self.known.as_ref().map(|known| known.stored.clone()).unwrap_or_default();
        // What was done to another Kafka cluster can't be undone on this one.
        let cluster_id = observed.cluster_id.clone().or_else(|| stored.cluster_id.clone());
        if stored.cluster_id != cluster_id {
            if let Some(to_undo) = stored.record.undo_by_hand() {
                let old = stored.cluster_id.as_deref().unwrap_or("unknown");
                let message = format!(
                    "The brokers are no longer those of cluster {old}, where moves or throttles \
                     were left. If it still runs, use kafka-configs and kafka-reassign-partitions \
                     there to {to_undo}"
                );
                context.events.warning(cluster, "MovesAbandoned", &message);
            }
            return Ok(Ok(StoredState { cluster_id, ..StoredState::default() }));
        }
        Ok(Ok(stored))
    }

    /// Caches what was read. If the ConfigMap is gone, the cached record stays: its moves still run.
    fn cache(&mut self, cluster: &KafkaCluster, map: Option<ConfigMap>) -> Result<(), String> {
        let mut found = read(cluster, map)?;
        if let Some(known) = self.known.take().filter(|_| found.version.is_none()) {
            found.stored = known.stored;
        }
        (self.known, self.in_doubt) = (Some(found), false);
        Ok(())
    }

    /// Makes the next load use the cache even after a failed write, which no step followed.
    pub fn trust_memory(&mut self) {
        self.in_doubt = false;
    }

    /// Writes, unless nothing changed. Fails if someone else has written since we read.
    pub async fn save(
        &mut self,
        context: &Context,
        cluster: &KafkaCluster,
        stored: StoredState,
        has_leftovers: bool,
    ) -> anyhow::Result<()> {
        let is_owned = is_deleted_with(cluster, has_leftovers);
        let differs =
            |known: &&Known| known.stale || known.is_owned != is_owned || known.stored != stored;
        let Some(known) = self.known.as_ref().filter(differs) else { return Ok(()) };
        // Whatever goes wrong from here on, the next pass reads it again.
        self.in_doubt = true;
        let (api, name) = (api(&context.client, cluster), name(cluster));
        let mut map = ConfigMap {
            metadata: owned::metadata(cluster, name.clone()),
            data: Some([(KEY.to_owned(), serde_json::to_string(&stored)?)].into()),
            ..ConfigMap::default()
        };
        if !is_owned {
            map.metadata.owner_references = None;
        }
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() };
        map.metadata.resource_version = known.version.clone();
        let replaced = match map.metadata.resource_version {
            Some(_) => Some(api.replace(&name, &params, &map).await),
            None => None,
        };
        let is_gone = |result: &kube::Result<_>| matches!(result, Err(kube::Error::Api(s)) if s.is_not_found());
        let written = match replaced.filter(|result| !is_gone(result)) {
            Some(result) => result,
            None => {
                map.metadata.resource_version = None;
                api.create(&params, &map).await
            }
        };
        let version =
            written.with_context(|| format!("writing ConfigMap {name}"))?.resource_version();
        self.known = Some(Known { stored, version, stale: false, is_owned });
        self.in_doubt = false;
        Ok(())
    }

    /// Deletes the ConfigMap as last seen. One that stays does no harm: all that it lists is undone.
    pub async fn discard(&mut self, context: &Context, cluster: &KafkaCluster) {
        let Some(version) = self.known.as_mut().and_then(|known| known.version.take()) else {
            return;
        };
        let unchanged = Preconditions { resource_version: Some(version), uid: None };
        let params = DeleteParams::default().preconditions(unchanged);
        if let Err(error) = api(&context.client, cluster).delete(&name(cluster), &params).await {
            tracing::debug!(%error, "the record of a deleted cluster was not deleted");
        }
    }

    /// Makes later loads return this, without writing it.
    pub fn keep_in_memory(&mut self, stored: StoredState) {
        if let Some(known) = &mut self.known {
            (known.stored, known.stale) = (stored, true);
        }
    }
}

/// What is stored for a cluster, with no intent to write it. What can't be read counts as nothing.
pub(super) async fn peek(client: &Client, cluster: &KafkaCluster) -> anyhow::Result<StoredState> {
    let found = fetch(client, cluster).await?;
    Ok(read(cluster, found).map(|known| known.stored).unwrap_or_default())
}

async fn fetch(client: &Client, cluster: &KafkaCluster) -> anyhow::Result<Option<ConfigMap>> {
    let found = api(client, cluster).get_opt(&name(cluster)).await;
    found.with_context(|| format!("reading ConfigMap {}", name(cluster)))
}

fn read(cluster: &KafkaCluster, map: Option<ConfigMap>) -> Result<Known, String> {
    let Some(map) = map else {
        return Ok(Known {
            stored: StoredState::default(),
            version: None,
            stale: true,
            is_owned: false,
        });
    };
    let name = name(cluster);
    let ownership = owned::ownership(cluster, &map.metadata);
    if ownership == Ownership::Foreign {
        return Err(format!(
            "ConfigMap {name} is not this cluster's, which needs that name for its record of moves; \
             rename or delete it"
        ));
    }
    let text = map.data.as_ref().and_then(|data| data.get(KEY)).map_or("", String::as_str);
    let stored = serde_json::from_str(text).map_err(|error| {
        format!(
            "ConfigMap {name} can't be read ({error}); run the operator that wrote it, or delete it \
             and lift by hand any throttles that it lists"
        )
    })?;
    let (stale, is_owned) = (ownership == Ownership::Predecessor, ownership == Ownership::Ours);
    Ok(Known { stored, version: map.resource_version(), stale, is_owned })
}

/// Whether the ConfigMap is deleted with its cluster. It must stay for a successor if moves or
/// throttles can outlive the cluster: on kept claims, or on attached brokers.
fn is_deleted_with(cluster: &KafkaCluster, has_leftovers: bool) -> bool {
    match cluster.spec.attach {
        Some(_) => !has_leftovers,
        None => cluster.spec.storage.as_ref().is_some_and(|storage| storage.delete_claims),
    }
}

fn name(cluster: &KafkaCluster) -> String {
    name_for(&cluster.name_any())
}

pub(super) fn name_for(cluster: &str) -> String {
    format!("{cluster}-moves")
}

fn api(client: &Client, cluster: &KafkaCluster) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), &cluster.namespace().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(labelled: bool, text: &str) -> Option<String> {
        let cluster = KafkaCluster::new("demo", Default::default());
        let mut map =
            ConfigMap { data: Some([(KEY.into(), text.into())].into()), ..Default::default() };
        map.metadata.labels = labelled.then(|| owned::labels("demo"));
        read(&cluster, Some(map)).err()
    }

    #[test]
    fn someone_elses_config_map_or_a_newer_record_is_never_overwritten() {
        let ours = serde_json::to_string(&StoredState::default()).unwrap();
        assert_eq!(problem(true, &ours), None);
        assert!(problem(false, &ours).unwrap().contains("is not this cluster's"));
        let newer = ours.replace(r#""format":1"#, r#""format":2"#);
        assert!(problem(true, &newer).unwrap().contains("needs a newer Evenkeel"));
    }

    #[test]
    fn the_record_outlives_its_config_map_and_is_written_again() {
        let cluster = KafkaCluster::new("demo", Default::default());
        let stored = StoredState { seniority: vec!["a-plan".into()], ..StoredState::default() };
        let version = Some("7".into());
        let known = Known { stored: stored.clone(), version, stale: false, is_owned: false };
        let mut store = ConfigMapStore { known: Some(known), in_doubt: true };
        store.cache(&cluster, None).unwrap();
        let known = store.known.unwrap();
        assert_eq!((known.stored, known.version, known.stale), (stored, None, true));
    }
}
