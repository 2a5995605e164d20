//! Converts between the resources' types and ours, for the operator and the plugin alike.

use evenkeel_crds::{
    BrokerLoad, CapabilityStatus, HealingPhase, KafkaCluster, Moves, PartitionPlanSpec,
    PlanBalance, PlanMode, Throttle, TopicSpec, TopicState,
};

use crate::{
    Balance, Capabilities, Capability, Desired, Holding, LeaderPolicy, Mode, PartitionKey, Plan,
    Topic, Upkeep,
};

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
            log_dirs: (spec.partitions.iter().filter(|p| !p.log_dirs.is_empty()))
                .map(|p| (PartitionKey::new(&p.topic, p.partition), p.paths().collect()))
                .collect(),
            balance: spec.balance.as_ref().map(Balance::from),
            ..Self::default()
        }
    }
}

impl From<&TopicSpec> for Topic {
    fn from(spec: &TopicSpec) -> Self {
        if spec.state == Some(TopicState::Absent) {
            return Self { name: spec.name.clone(), is_absent: true, ..Self::default() };
        }
        // The schema keeps these at one or more.
        let count = |number: i32| number.max(1) as usize;
        let config = spec.config.iter().map(|(name, value)| (name.clone(), value.to_string()));
        Self {
            name: spec.name.clone(),
            is_absent: false,
            has_local_partitions: spec.local_partitions,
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
            exclude_log_dirs: (spec.exclude_log_dirs.iter())
                .map(|it| (it.broker, evenkeel_crds::plain_path(&it.path).to_owned()))
                .collect(),
            tolerance_percent: Some(spec.tolerance_percent.unsigned_abs()),
            upkeep: Upkeep::None,
            yields: false,
        }
    }
}

/// A broker that healing has found slow is demoted too.
impl From<&KafkaCluster> for LeaderPolicy {
    fn from(cluster: &KafkaCluster) -> Self {
        let spec = &cluster.spec.leader_rebalance;
        let outages = cluster.status.iter().flat_map(|status| &status.healing);
        let slow = outages.filter(|it| it.phase == HealingPhase::Slow);
        Self {
            demoted: spec.demote.iter().copied().chain(slow.map(|it| it.broker)).collect(),
            preferred_racks: spec.prefer_racks.iter().cloned().collect(),
        }
    }
}

impl From<Holding> for BrokerLoad {
    fn from(holding: Holding) -> Self {
        let figure = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
        Self {
            replicas: figure(holding.replicas),
            leaders: figure(holding.leaders),
            bytes: figure(holding.bytes),
            bytes_in_per_second: figure(holding.bytes_in_per_second),
            leader_bytes_in_per_second: figure(holding.leader_bytes_in_per_second),
            leader_bytes_out_per_second: figure(holding.leader_bytes_out_per_second),
        }
    }
}

impl Capabilities {
    /// A row for each.
    pub fn status(&self) -> Vec<CapabilityStatus> {
        let row = |(name, lack): (Capability, Option<&str>)| CapabilityStatus {
            name: name.to_string(),
            available: lack.is_none(),
            message: lack.map(str::to_owned),
        };
        self.all().map(row).collect()
    }
}

/// Nothing but these limits.
impl From<Moves> for Desired {
    fn from(moves: Moves) -> Self {
        let throttle = match (moves.throttle, moves.max_throttle) {
            (Throttle::BytesPerSecond(rate), _)
            | (Throttle::Auto, Some(Throttle::BytesPerSecond(rate))) => Some(rate),
            (Throttle::Unlimited, _) => None,
            (Throttle::Auto, Some(Throttle::Unlimited)) => Some(i64::MAX.unsigned_abs() / 2),
            (Throttle::Auto, None | Some(Throttle::Auto)) => Some(Moves::MAX_THROTTLE),
        };
        Self {
            throttle,
            paces: moves.throttle == Throttle::Auto,
            max_per_broker: moves.max_per_broker.max(1) as usize,
            ..Self::default()
        }
    }
}
