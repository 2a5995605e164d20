//! Keeps the placements from before each plan's last edit, in a ConfigMap that goes with the plan.

use std::{
    collections::{HashMap, btree_map::Entry},
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::{PartitionPlan, PlanMode, UndoRecord};
use evenkeel_planner::PlanReport;
use k8s_openapi::{
    api::core::v1::ConfigMap,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{Api, Resource, ResourceExt, api::PostParams};

use super::{own, pass::PlanInput, spec};
use crate::{
    conditions::describe_failure,
    owned::{MANAGED_BY_LABEL, MANAGER},
};

/// Under the 1 MiB that a ConfigMap holds.
const MAX_BYTES: usize = 1_000_000;
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// By plan uid.
#[derive(Default)]
pub(super) struct UndoRecords(HashMap<String, Known>);

#[derive(Default)]
struct Known {
    record: UndoRecord,
    generation: Option<i64>,
    /// Whether the ConfigMap has been read.
    is_read: bool,
    is_unsaved: bool,
    failed_at: Option<Instant>,
}

impl UndoRecords {
    /// Call it before the moves start. A failure holds none of them up, since a quota could last.
    pub async fn save(&mut self, input: &PlanInput<'_>, reports: &[PlanReport]) {
        let mut before = std::mem::take(&mut self.0);
        let (client, namespace) = (&input.context.client, input.cluster.namespace());
        let api = Api::namespaced(client.clone(), &namespace.unwrap_or_default());
        for (plan, report) in input.plans.iter().zip(reports) {
            if own::is_own(input.cluster, plan) {
                continue;
            }
            let mut known = before.remove(&spec::id(plan)).unwrap_or_default();
            known.add(plan, report);
            if known.failed_at.is_none_or(|at| at.elapsed() >= RETRY_AFTER)
                && let Err(error) = known.store(&api, plan).await
            {
                known.failed_at = Some(Instant::now());
                let message =
                    format!("The way back is not saved yet: {}", describe_failure(&error));
                input.context.events.warning(&**plan, "UndoNotSaved", &message);
            }
            self.0.insert(spec::id(plan), known);
        }
    }
}

impl Known {
    /// A partition keeps the first placement that was seen under one edit.
    fn add(&mut self, plan: &PartitionPlan, report: &PlanReport) {
        let generation = std::mem::replace(&mut self.generation, plan.metadata.generation);
        if generation != self.generation {
            let edit = digest(plan);
            if edit != self.record.edit {
                self.is_unsaved |= !self.record.placements.is_empty();
                self.record = UndoRecord { edit, ..UndoRecord::default() };
            }
        }
        if self.record.is_incomplete || !matches!(plan.spec.mode, PlanMode::Keep | PlanMode::Once) {
            return;
        }
        for (key, replicas) in &report.origins {
            let topic = self.record.placements.entry(key.topic.clone()).or_default();
            if let Entry::Vacant(entry) = topic.entry(key.partition) {
                entry.insert(replicas.clone());
                self.is_unsaved = true;
            }
        }
    }

    async fn store(&mut self, api: &Api<ConfigMap>, plan: &PartitionPlan) -> anyhow::Result<()> {
        let name = UndoRecord::config_map(&spec::id(plan));
        if !self.is_read {
            let found = api.get_opt(&name).await?.and_then(|map| map.data?.remove(UndoRecord::KEY));
            match found.map(|text| serde_json::from_str::<UndoRecord>(&text)) {
                Some(Ok(stored)) if stored.edit == self.record.edit => self.merge(stored),
                Some(_) => self.is_unsaved = true,
                None => {}
            }
            self.is_read = true;
        }
        if !self.is_unsaved {
            return Ok(());
        }
        let mut text = serde_json::to_string(&self.record)?;
        if text.len() > MAX_BYTES {
            (self.record.placements, self.record.is_incomplete) = (Default::default(), true);
            text = serde_json::to_string(&self.record)?;
        }
        // Blocking the owner's deletion would take a right to update the owner's finalizers.
        let unblocking = |owner| OwnerReference { block_owner_deletion: None, ..owner };
        let map = ConfigMap {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                labels: Some([(MANAGED_BY_LABEL.to_owned(), MANAGER.to_owned())].into()),
                owner_references: Some(Vec::from_iter(
                    plan.controller_owner_ref(&()).map(unblocking),
                )),
                ..ObjectMeta::default()
            },
            data: Some([(UndoRecord::KEY.to_owned(), text)].into()),
            ..ConfigMap::default()
        };
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() };
        match api.replace(&name, &params, &map).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => {
                api.create(&params, &map).await
            }
            outcome => outcome,
        }?;
        self.is_unsaved = false;
        Ok(())
    }

    /// What an earlier operator stored is older than what this one has seen.
    fn merge(&mut self, stored: UndoRecord) {
        self.record.is_incomplete |= stored.is_incomplete;
        for (topic, partitions) in stored.placements {
            self.record.placements.entry(topic).or_default().extend(partitions);
        }
    }
}

/// Leaves the mode out, so that pausing a plan, or releasing it by `Once`, is no edit.
fn digest(plan: &PartitionPlan) -> String {
    let asked = serde_json::json!([plan.spec.topics, plan.spec.partitions, plan.spec.balance]);
    let digest = ring::digest::digest(&ring::digest::SHA256, asked.to_string().as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(&digest.as_ref()[..12])
}
