//! A cluster, and the plan loop over it with the record kept in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_admin::{Admin, ConfigSource, PlanLoop};
use evenkeel_e2e::{BrokerId, Client, Cluster, PATIENCE, eventually};
use evenkeel_planner::{
    DISK_MOVE_RATE, Desired, Observed, PartitionKey, Plan, PlanReport, Record, State, Step,
};
use evenkeel_protocol::client::ClientConfig;

/// So low that a move of a [`Rig::heavy_topic`] outlasts any scenario, Kafka's first burst included.
pub const CRAWL: Option<u64> = Some(1024);
pub const BRISK: Option<u64> = Some(100 << 20);
pub const HEAVY_BYTES: u64 = 12 << 20;

/// Runs each scenario that `SCENARIO` selects, and cleans up after it.
macro_rules! scenarios {
    ($rig:ident: $($scenario:path),* $(,)?) => {$(
        let name = stringify!($scenario);
        if std::env::var("SCENARIO").unwrap_or_default().split(',').any(|it| name.contains(it)) {
            let started = std::time::Instant::now();
            anyhow::Context::context(Box::pin($scenario(&mut $rig)).await, name)?;
            anyhow::Context::context($rig.clean_up().await, format!("after {name}"))?;
            println!("{:?}: {name} ({:.1?})", $rig.cluster.flavor(), started.elapsed());
        }
    )*};
}
pub(crate) use scenarios;

pub struct Rig {
    pub cluster: Cluster,
    pub client: Client,
    pub admin: Admin,
    pub desired: Desired,
    /// What the last pass saw.
    pub observed: Arc<Observed>,
    /// Every step so far in this scenario.
    pub steps: Vec<Step>,
    /// How many of those the last pass took.
    pub last_steps: usize,
    reports: Vec<PlanReport>,
    record: Record,
    plan_loop: PlanLoop,
}

pub fn admin_of(cluster: &Cluster) -> Admin {
    let bootstrap = cluster.bootstrap().split(',').map(String::from).collect();
    Admin::new(bootstrap, Arc::new(ClientConfig::default()))
}

impl Rig {
    pub fn new(cluster: Cluster) -> Self {
        Self {
            // No scenario stops broker 0, and one broker never shows an older state after a newer.
            client: Client::new(&cluster.broker(0).address()),
            admin: admin_of(&cluster),
            cluster,
            desired: Desired { throttle: BRISK, ..Desired::default() },
            observed: Arc::default(),
            steps: Vec::new(),
            last_steps: 0,
            reports: Vec::new(),
            record: Record::default(),
            plan_loop: PlanLoop::default(),
        }
    }

    /// Whether the brokers can do what this release of Apache Kafka can.
    pub fn is_at_least(&self, version: (u8, u8)) -> bool {
        self.cluster.kafka_release().is_none_or(|release| release.version >= version)
    }

    /// The one plan, in a new revision.
    pub fn edit(&mut self) -> &mut Plan {
        if self.desired.plans.is_empty() {
            self.desired.plans.push(Plan { id: "p".into(), name: "p".into(), ..Plan::default() });
        }
        let plan = &mut self.desired.plans[0];
        (plan.revision, plan.ready) = (plan.revision + 1, false);
        plan
    }

    pub fn place(&mut self, topic: &str, partition: i32, replicas: &[BrokerId]) {
        let (key, plan) = (PartitionKey::new(topic, partition), self.edit());
        plan.placements.retain(|(other, _)| *other != key);
        plan.placements.push((key, replicas.to_vec()));
    }

    /// Forgets all but the record.
    pub fn restart_operator(&mut self) {
        (self.admin, self.plan_loop) = (admin_of(&self.cluster), PlanLoop::default());
    }

    /// Returns how long to wait for the next.
    pub async fn pass(&mut self) -> Result<Duration> {
        let decision;
        (self.observed, decision) =
            self.plan_loop.pass(&self.admin, &self.desired, &mut self.record).await?;
        // The operator reads this from each plan's status.
        for (plan, report) in self.desired.plans.iter_mut().zip(&decision.plans) {
            plan.ready = report.state == State::Ready;
        }
        self.last_steps = decision.steps.len();
        self.steps.extend(decision.steps);
        self.reports = decision.plans;
        Ok(decision.again_in.unwrap_or(Duration::MAX).min(Duration::from_millis(250)))
    }

    /// Passes until `done`. A pass that fails is repeated, as the operator's is.
    pub async fn run_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let outcome = self.pass().await;
            if outcome.is_ok() && done(self) {
                return Ok(());
            }
            if Instant::now() > deadline {
                let last = &self.steps[self.steps.len().saturating_sub(5)..];
                bail!(
                    "waited in vain until {what}: {outcome:?}\n{:?}\n{:?}\n{:?}\n{last:?}",
                    self.reports,
                    self.record,
                    self.observed
                );
            }
            tokio::time::sleep(outcome.unwrap_or(Duration::from_millis(250))).await;
        }
    }

    pub async fn run_until_state(&mut self, state: State, mentions: &str) -> Result<()> {
        let what = format!("the plan is {state:?} and mentions {mentions:?}");
        self.run_until(&what, |rig| {
            rig.report().state == state && rig.report().message.contains(mentions)
        })
        .await
    }

    /// Then checks, with no wait, that every running broker shows the plan's placements.
    pub async fn run_until_ready(&mut self) -> Result<()> {
        self.run_until_state(State::Ready, "").await?;
        for id in self.cluster.running() {
            let client = Client::new(&self.cluster.broker(id).address());
            for (key, replicas) in &self.desired.plans[0].placements {
                let seen = client.partition(&key.topic, key.partition).await?;
                ensure!(
                    seen.replicas == *replicas
                        && seen.leader == Some(replicas[0])
                        && seen.isr.len() == replicas.len(),
                    "the plan is ready, but broker {id} sees {key} as {seen:?}"
                );
            }
        }
        Ok(())
    }

    /// Passes until a partition is on its way to `target`, and has copied something.
    pub async fn run_until_copying(&mut self, topic: &str, target: &[BrokerId]) -> Result<()> {
        self.run_until(&format!("{topic} is being copied to {target:?}"), |rig| {
            rig.observed.snapshot.partition(topic, 0).is_some_and(|p| {
                p.is_moving() && p.target() == target && !p.copied_bytes.is_empty()
            })
        })
        .await
    }

    /// Passes until there is nothing of ours left to undo.
    pub async fn run_until_idle(&mut self) -> Result<()> {
        self.run_until("nothing is left to undo", |rig| {
            !rig.record.has_work_to_undo(&rig.observed.snapshot) && rig.observed.is_agreed()
        })
        .await
    }

    pub fn report(&self) -> &PlanReport {
        &self.reports[0]
    }

    /// As the last pass saw them.
    pub fn replicas(&self, topic: &str, partition: i32) -> &[BrokerId] {
        self.observed.snapshot.partition(topic, partition).map_or(&[], |p| &p.replicas)
    }

    /// Creates a topic, and waits until every broker knows it.
    pub async fn topic(
        &mut self,
        name: &str,
        lists: &[&[BrokerId]],
        configs: &[(&str, &str)],
    ) -> Result<()> {
        self.client.create_topic_on(name, lists, configs).await?;
        eventually("every broker knows the new topic", async || {
            let observed = self.admin.observe(&BTreeSet::new()).await?;
            ensure!(observed.is_agreed() && observed.topics.contains_key(name), "{observed:?}");
            Ok(())
        })
        .await
    }

    /// A topic whose partition 0 holds [`HEAVY_BYTES`], and whose others are empty.
    pub async fn heavy_topic(&mut self, name: &str, lists: &[&[BrokerId]]) -> Result<()> {
        self.topic(name, lists, &[]).await?;
        self.fill(name, 0, HEAVY_BYTES).await
    }

    pub async fn fill(&self, topic: &str, partition: i32, bytes: u64) -> Result<()> {
        let value = vec![b'x'; 256 << 10];
        for _ in 0..bytes / value.len() as u64 {
            self.write(topic, partition, &value).await?;
        }
        Ok(())
    }

    /// A broker may list a partition a moment before it takes writes to it.
    pub async fn write(&self, topic: &str, partition: i32, value: &[u8]) -> Result<i64> {
        eventually("a write is taken", async || {
            self.client.produce(topic, partition, &[value]).await
        })
        .await
    }

    /// Every throttle setting on a topic or on a running broker itself, as `owner name`.
    pub async fn throttles(&self) -> Result<BTreeMap<String, String>> {
        let (mut found, admin) = (BTreeMap::new(), admin_of(&self.cluster));
        for (topic, settings) in admin.observe(&BTreeSet::new()).await?.topics {
            let lists =
                settings.overrides.into_iter().filter(|(name, _)| name.contains("throttled"));
            found.extend(lists.map(|(name, list)| (format!("{topic} {name}"), list)));
        }
        for id in self.cluster.running() {
            for (name, entry) in admin.broker_configs(Some(id)).await? {
                if (name.contains("throttled") || name == DISK_MOVE_RATE)
                    && entry.source == ConfigSource::Broker
                {
                    found.insert(format!("{id} {name}"), entry.value.context("a rate is hidden")?);
                }
            }
        }
        Ok(found)
    }

    /// Ends a scenario, and fails if it left a throttle or a move behind.
    pub async fn clean_up(&mut self) -> Result<()> {
        self.desired = Desired { throttle: BRISK, ..Desired::default() };
        self.admin = admin_of(&self.cluster);
        self.run_until_idle().await?;
        let throttles = self.throttles().await?;
        ensure!(throttles.is_empty(), "throttles are left: {throttles:?}");
        ensure!(self.client.reassignments().await?.is_empty(), "a move is left");
        let is_ours = |topic: &str| !topic.starts_with("__");
        for topic in self.observed.topics.keys().filter(|topic| is_ours(topic)) {
            self.client.delete_topic(topic).await?;
        }
        self.run_until("the topics are gone", |rig| {
            !rig.observed.snapshot.partitions.iter().any(|p| is_ours(&p.topic))
        })
        .await?;
        self.steps.clear();
        self.restart_operator();
        Ok(())
    }
}
