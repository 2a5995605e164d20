//! The engine, driven as the operator drives it, against a model of Kafka.

mod absent;
mod balancing;
mod crashes;
mod disks;
mod dry_runs;
mod field_reports;
mod focus;
mod kafka;
mod leader_policy;
mod local;
mod placing;
mod rebuilding;
mod topics;
mod truth;
mod two_tools;
mod week;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use self::kafka::Kafka;
use crate::*;

const MIB: u64 = 1 << 20;

/// A cluster, its plans, and an operator.
struct World {
    kafka: Kafka,
    desired: Desired,
    /// The record as it is stored.
    stored: String,
    memory: Memory,
    now: Instant,
    /// By plan, from the last pass that got that far.
    reports: Vec<PlanReport>,
    /// Those that change something.
    steps: Vec<Step>,
    events: Vec<Event>,
}

impl World {
    /// With a throttle of 10 MiB a second.
    fn new(brokers: BrokerId) -> Self {
        Self {
            kafka: Kafka::new(brokers),
            desired: Desired { throttle: Some(10 * MIB), ..Desired::default() },
            stored: serde_json::to_string(&Record::default()).unwrap(),
            memory: Memory::default(),
            now: Instant::now(),
            reports: Vec::new(),
            steps: Vec::new(),
            events: Vec::new(),
        }
    }

    /// With the topic `orders`, whose partitions each take ten seconds to copy.
    fn with_orders<const N: usize>(brokers: BrokerId, lists: &[[BrokerId; N]]) -> Self {
        let mut world = Self::new(brokers);
        world.kafka.add("orders", lists.iter().map(|list| list.to_vec()), 100 * MIB);
        world
    }

    /// The plan of this name, new or not, in a new revision.
    fn edit(&mut self, name: &str) -> &mut Plan {
        if !self.desired.plans.iter().any(|plan| plan.name == name) {
            self.desired.plans.push(Plan {
                id: format!("id-{name}"),
                name: name.into(),
                ..Plan::default()
            });
        }
        let plan = self.desired.plans.iter_mut().find(|plan| plan.name == name).unwrap();
        (plan.revision, plan.ready) = (plan.revision + 1, false);
        plan
    }

    /// Has plan `p` place a partition of `orders`.
    fn place(&mut self, partition: i32, replicas: &[BrokerId]) {
        self.place_in("p", "orders", partition, replicas);
    }

    fn place_in(&mut self, plan: &str, topic: &str, partition: i32, replicas: &[BrokerId]) {
        let (key, placements) =
            (PartitionKey::new(topic, partition), &mut self.edit(plan).placements);
        placements.retain(|(other, _)| *other != key);
        placements.push((key, replicas.to_vec()));
    }

    fn record(&self) -> Record {
        serde_json::from_str(&self.stored).unwrap()
    }

    fn decide(&mut self, observed: &Observed) -> Decision {
        let record = self.record();
        decide(&self.desired, observed, &record, &mut self.memory, self.now)
    }

    /// Takes steps as the admin client does, through a network that `send` may make lossy.
    fn carry_out(
        &mut self,
        steps: &[Step],
        mut send: impl FnMut(&mut Kafka, &Step) -> Result<(), Failure>,
    ) {
        let is_throttle =
            |step: &Step| matches!(step, Step::ThrottleTopic { .. } | Step::ThrottleBroker { .. });
        let mut order = Vec::from_iter(0..steps.len());
        order.sort_by_key(|&at| !is_throttle(&steps[at]));
        let mut results: Vec<Result<(), Failure>> = vec![Ok(()); steps.len()];
        let mut unset: Vec<usize> = Vec::new();
        for at in order {
            results[at] = match unset.iter().find(|&&throttle| steps[throttle].covers(&steps[at])) {
                Some(&throttle) => results[throttle].clone(),
                None => send(&mut self.kafka, &steps[at]),
            };
            if is_throttle(&steps[at]) && results[at].is_err() {
                unset.push(at);
            }
        }
        self.memory.learn(steps, &results, self.now);
    }

    fn publish(&mut self, decision: Decision) {
        for (plan, report) in self.desired.plans.iter_mut().zip(&decision.plans) {
            plan.ready = report.state == State::Ready;
        }
        self.reports = decision.plans;
        self.steps.extend(decision.steps.into_iter().filter(|it| !matches!(it, Step::Validate(_))));
        self.events.extend(decision.events);
    }

    /// One whole pass, and the wait for the next.
    fn pass(&mut self) {
        self.pass_seeing(&self.kafka.observe());
    }

    /// Returns the topics that the next look must read.
    fn pass_seeing(&mut self, observed: &Observed) -> Option<BTreeSet<String>> {
        let mut decision = self.decide(observed);
        let focus = decision.focus.take();
        self.stored = serde_json::to_string(&decision.record).unwrap();
        self.carry_out(&decision.steps, Kafka::apply);
        let pause = decision.again_in.unwrap_or(Duration::MAX).min(Duration::from_secs(3));
        self.publish(decision);
        self.sleep(pause);
        focus
    }

    fn sleep(&mut self, time: Duration) {
        self.kafka.run_for(time);
        self.now += time;
    }

    fn restart_operator(&mut self) {
        self.memory = Memory::default();
    }

    fn run_for(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.pass();
        }
    }

    #[track_caller]
    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        for _ in 0..3000 {
            self.pass();
            if done(self) {
                return;
            }
        }
        panic!("it never got there: {:#?}\n{}", self.reports, self.stored);
    }

    /// Runs until every plan is ready and nothing of ours is left on the brokers.
    #[track_caller]
    fn run_until_ready(&mut self) {
        self.run_until(|world| {
            world.reports.iter().all(|report| report.state == State::Ready)
                && !world.record().has_work_to_undo(&world.kafka.snapshot)
        });
    }

    fn report(&self, plan: &str) -> &PlanReport {
        &self.reports[self.desired.plans.iter().position(|other| other.name == plan).unwrap()]
    }

    #[track_caller]
    fn assert_state(&self, plan: &str, state: State, mentions: &[&str]) {
        let report = self.report(plan);
        assert_eq!(report.state, state, "{}", report.message);
        for text in mentions {
            assert!(report.message.contains(text), "{text:?} is not in {:?}", report.message);
        }
    }

    fn replicas(&self, partition: i32) -> &[BrokerId] {
        &self.kafka.get("orders", partition).replicas
    }

    fn leader(&self, partition: i32) -> Option<BrokerId> {
        self.kafka.get("orders", partition).leader
    }

    #[track_caller]
    fn assert_no_throttles(&self) {
        let names = self.kafka.configs.values().flat_map(|config| config.keys());
        assert_eq!(
            names.filter(|name| name.contains("throttled")).count(),
            0,
            "{:?}",
            self.kafka.configs
        );
        assert!(
            self.kafka.rates.values().all(|rates| *rates == Throttle::default()),
            "{:?}",
            self.kafka.rates
        );
    }
}

fn key(partition: i32) -> PartitionKey {
    PartitionKey::new("orders", partition)
}

fn topic(name: &str) -> Topic {
    Topic { name: name.into(), ..Topic::default() }
}

fn balance_all(exclude: &[BrokerId]) -> Option<Balance> {
    Some(Balance {
        topics: vec!["*".into()],
        exclude_brokers: exclude.iter().copied().collect(),
        exclude_log_dirs: BTreeSet::new(),
        tolerance_percent: Some(10),
        upkeep: Upkeep::None,
        yields: false,
    })
}

/// Replica lists that go round the brokers.
fn striped(partitions: i32, factor: i32, brokers: i32) -> impl Iterator<Item = Vec<BrokerId>> {
    (0..partitions).map(move |index| (0..factor).map(|n| (index + n) % brokers).collect())
}
