//! Converts a PartitionPlan's spec, for the operator and the plugin alike.

use evenkeel_crds::{PartitionPlanSpec, PlanBalance, PlanMode, TopicSpec};

use crate::{Balance, Mode, PartitionKey, Plan, Topic};

/// The caller adds the plan's id, name and revision.
impl From<&PartitionPlanSpec> for Plan {
    fn from(spec: &PartitionPlanSpec) -> Self {
        Self {
            mode: match spec.mode {
                PlanMode::Keep => Mode::Keep,
                PlanMode::Once => Mode::Once,
                PlanMode::DryRun => Mode::DryRun,
                PlanMode::Pause => Mode::Pause,
                PlanMode::Cancel => Mode::Cancel,
            },
            topics: spec.topics.iter().map(Topic::from).collect(),
            placements: (spec.partitions.iter())
                .map(|p| (PartitionKey::new(&p.topic, p.partition), p.replicas.clone()))
                .collect(),
            balance: spec.balance.as_ref().map(Balance::from),
            ..Self::default()
        }
    }
}

impl From<&TopicSpec> for Topic {
    fn from(spec: &TopicSpec) -> Self {
        // The schema keeps these at one or more.
        let count = |number: i32| number.max(1) as usize;
        let config = spec.config.iter().map(|(name, value)| (name.clone(), value.to_string()));
        Self {
            name: spec.name.clone(),
            partitions: spec.partitions.map(count),
            replication_factor: spec.replication_factor.map(count),
            only_brokers: spec.only_brokers.iter().copied().collect(),
            config: config.collect(),
        }
    }
}

impl From<&PlanBalance> for Balance {
    fn from(spec: &PlanBalance) -> Self {
        Self {
            topics: spec.topics.clone(),
            exclude_brokers: spec.exclude_brokers.iter().copied().collect(),
            tolerance_percent: Some(spec.tolerance_percent.unsigned_abs()),
            yields: false,
        }
    }
}
