//! The operator's own plan loop, with a user who keeps editing the plan.

use std::collections::BTreeMap;
use std::time::Duration;

use evenkeel_admin::{Admin, PlanLoop};
use evenkeel_planner::{Desired, Mode, PartitionKey, Plan, Record, State};
use rand::seq::{IteratorRandom, SliceRandom};
use tokio::time::timeout;

use super::Shift;
use crate::client::{Client, TopicPartition, rest};
use crate::network::HostId;
use crate::trace;

pub struct Operator {
    client: Client,
    admin: Admin,
    plan_loop: PlanLoop,
    /// What Kubernetes would keep across a restart.
    record: Record,
    placements: BTreeMap<TopicPartition, Vec<HostId>>,
    revision: u64,
    pub mode: Mode,
    /// In bytes a second.
    pub throttle: Option<u64>,
}

impl Operator {
    pub fn new(client: Client) -> Self {
        let (plan_loop, record, placements, revision, mode, throttle) = Default::default();
        Self {
            admin: client.admin(),
            client,
            plan_loop,
            record,
            placements,
            revision,
            mode,
            throttle,
        }
    }

    /// Edits the plan.
    pub fn place(&mut self, partition: TopicPartition, replicas: Vec<HostId>) {
        trace::note(format_args!("the plan places {partition} on {replicas:?}"));
        self.placements.insert(partition, replicas);
        self.revision += 1;
    }

    /// Makes one pass, and says whether the plan is ready with nothing left to undo.
    pub async fn pass(&mut self) -> bool {
        let placements = self
            .placements
            .iter()
            .map(|(it, replicas)| (PartitionKey::new(it.0, it.1), replicas.clone()));
        let plan = Plan {
            id: "plan".into(),
            name: "plan".into(),
            revision: self.revision,
            mode: self.mode,
            placements: placements.collect(),
            ..Plan::default()
        };
        let desired = Desired { plans: vec![plan], throttle: self.throttle, ..Desired::default() };
        let Ok((observed, decision)) =
            self.plan_loop.pass(&self.admin, &desired, &mut self.record).await
        else {
            return false;
        };
        tracing::debug!(state = ?decision.plans[0].state, "{}", decision.plans[0].message);
        decision.plans[0].state == State::Ready && !self.record.has_work_to_undo(&observed.snapshot)
    }

    /// Makes passes until the plan is ready.
    pub async fn finish(&mut self) {
        (self.mode, self.revision) = (Mode::Keep, self.revision + 1);
        while !self.pass().await {
            rest(100..300).await;
        }
    }

    /// Moves partitions and their leaders about, cancels moves, and is killed in mid-pass.
    /// `replicas` has the number that each partition keeps.
    pub async fn shuffle(mut self, replicas: Vec<(TopicPartition, usize)>, shift: Shift) -> Self {
        while shift.goes_on() {
            let mut random = rand::rng();
            if let Some(&(partition, count)) =
                replicas.iter().choose(&mut random).filter(|_| rand::random_ratio(1, 2))
            {
                let mut brokers = self.client.brokers.clone().choose_multiple(&mut random, count);
                brokers.shuffle(&mut random);
                self.place(partition, brokers);
            }
            let mode = if rand::random_ratio(1, 12) { Mode::Cancel } else { Mode::Keep };
            self.revision += u64::from(std::mem::replace(&mut self.mode, mode) != mode);
            let lifetime_ms =
                if rand::random_ratio(1, 8) { rand::random_range(0..80) } else { 60_000 };
            if timeout(Duration::from_millis(lifetime_ms), self.pass()).await.is_err() {
                (self.admin, self.plan_loop) = (self.client.admin(), PlanLoop::default());
            }
            rest(50..500).await;
        }
        self
    }
}

/// Makes many small changes to the metadata, so that Raft takes snapshots and sends them.
pub async fn churn_metadata(mut client: Client, topic: &'static str, shift: Shift) {
    while shift.goes_on() {
        let value = rand::random_range(1 << 20..2 << 20).to_string();
        if !client.set_config(client.any_broker(), topic, "max.message.bytes", &value).await {
            rest(50..200).await;
        }
    }
}
