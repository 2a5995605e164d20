//! Seeded scenarios in which plans change, brokers die, calls are lost, metadata lags, and the
//! operator dies between any two calls.

use rand::{Rng, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use super::*;

const BROKERS: BrokerId = 5;
const PARTITIONS: i32 = 4;

struct Scenario {
    world: World,
    rng: ChaCha8Rng,
    /// The cluster as the last pass saw it, which lagging metadata still shows.
    seen: Kafka,
    /// Whether other tools reassign too.
    meddling: bool,
    /// Every replica set that each partition of `orders` has had or was asked to have.
    legitimate: Vec<Vec<Vec<BrokerId>>>,
}

fn sorted(replicas: &[BrokerId]) -> Vec<BrokerId> {
    let mut replicas = replicas.to_vec();
    replicas.sort_unstable();
    replicas
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut world = World::new(BROKERS);
        world.kafka.add("orders", striped(PARTITIONS, 2, BROKERS), 8 * MIB);
        world.kafka.add("stock", striped(6, 2, 3), 3 * MIB);
        world.kafka.rates.insert(1, Throttle { leader: Some("99000000".into()), follower: None });
        world
            .kafka
            .configs
            .insert("orders".into(), [(LEADER_THROTTLED_REPLICAS.into(), "1:2".into())].into());
        world.desired.max_per_broker = 2;
        let legitimate = (0..PARTITIONS).map(|index| vec![sorted(world.replicas(index))]).collect();
        let (rng, seen) = (ChaCha8Rng::seed_from_u64(seed), world.kafka.clone());
        Self { world, rng, seen, meddling: seed.is_multiple_of(4), legitimate }
    }

    fn some_replicas(&mut self, partition: i32) -> Vec<BrokerId> {
        let mut replicas = Vec::from_iter(0..BROKERS);
        replicas.shuffle(&mut self.rng);
        replicas.truncate(self.rng.random_range(1..=3));
        self.legitimate[partition as usize].push(sorted(&replicas));
        replicas
    }

    fn something_happens(&mut self) {
        let (partition, broker) =
            (self.rng.random_range(0..PARTITIONS), self.rng.random_range(0..BROKERS));
        let plan = ["p", "q"][self.rng.random_range(0..2)];
        match self.rng.random_range(0..40) {
            0..4 => {
                let replicas = self.some_replicas(partition);
                self.world.place_in(plan, "orders", partition, &replicas);
            }
            4 | 5 => {
                let modes =
                    [Mode::Keep, Mode::Keep, Mode::Once, Mode::DryRun, Mode::Pause, Mode::Cancel];
                self.world.edit(plan).mode = modes[self.rng.random_range(0..modes.len())];
            }
            6 => {
                let replication_factor = Some(self.rng.random_range(1..=3));
                self.world.edit("r").topics = vec![Topic { replication_factor, ..topic("stock") }];
            }
            7 => {
                self.world.edit("r").balance = balance_all(&[broker])
                    .map(|all| Balance { topics: vec!["stock".into()], ..all })
            }
            8 => {
                self.world.desired.plans.retain(|other| other.name != plan);
                self.world.edit(plan).id = format!("id-{}", self.rng.random::<u64>());
            }
            9 => self.world.kafka.kill(broker),
            10..14 => self.world.kafka.revive(broker),
            14 if self.meddling && !self.world.kafka.get("orders", partition).is_moving() => {
                let replicas = self.some_replicas(partition);
                self.world.kafka.reassign(&key(partition), &replicas).unwrap();
            }
            _ => return,
        }
        // The model lets metadata lag behind our own steps and the ends of moves, not behind these.
        if self.seen.snapshot.brokers != self.world.kafka.snapshot.brokers || self.meddling {
            self.seen = self.world.kafka.clone();
        }
    }

    fn troubled_pass(&mut self) {
        let (world, rng) = (&mut self.world, &mut self.rng);
        let truth = world.kafka.clone();
        let observed =
            if rng.random_bool(0.2) { truth.observe_lagging(&self.seen) } else { truth.observe() };
        let decision = world.decide(&observed);
        check_ready(world, &decision);
        let mut calls_left = if rng.random_bool(0.1) {
            rng.random_range(0..=decision.steps.len() + 1)
        } else {
            usize::MAX
        };
        let dies = calls_left != usize::MAX;
        if calls_left > 0 {
            world.stored = serde_json::to_string(&decision.record).unwrap();
        }
        let lost = Err(Failure { kind: FailureKind::Transient, message: "lost".into() });
        world.carry_out(&decision.steps, |kafka, step| {
            calls_left = calls_left.saturating_sub(1);
            if calls_left == 0 || rng.random_bool(0.03) {
                return lost.clone();
            }
            let result = kafka.apply(step);
            if rng.random_bool(0.03) { lost.clone() } else { result }
        });
        // A restart takes longer than metadata lags.
        if dies {
            world.restart_operator();
        } else {
            world.publish(decision);
        }
        world.sleep(Duration::from_millis(rng.random_range(10..600)));
        self.seen = if dies { world.kafka.clone() } else { truth };
    }

    fn check_replica_sets(&self) {
        for (index, legitimate) in (0..).zip(&self.legitimate) {
            let partition = self.world.kafka.get("orders", index);
            for replicas in [partition.original(), partition.target()] {
                assert!(legitimate.contains(&sorted(&replicas)), "nobody asked for {partition:?}");
            }
        }
    }
}

/// A plan is first called ready only when the controller's own state agrees.
fn check_ready(world: &World, decision: &Decision) {
    let record = world.record();
    for (plan, report) in world.desired.plans.iter().zip(&decision.plans) {
        let was_reached = record
            .plans
            .get(&plan.id)
            .is_some_and(|known| known.revision == plan.revision && known.reached);
        if report.state == State::Ready && !was_reached {
            for (key, replicas) in &plan.placements {
                let partition = world.kafka.get(&key.topic, key.partition);
                assert!(
                    !partition.is_moving() && partition.replicas == *replicas,
                    "{plan:?} is ready with {partition:?}"
                );
            }
        }
    }
}

fn run(seed: u64) {
    let mut scenario = Scenario::new(seed);
    let before = (scenario.world.kafka.configs.clone(), scenario.world.kafka.rates.clone());
    for _ in 0..150 {
        scenario.something_happens();
        scenario.troubled_pass();
        scenario.check_replica_sets();
    }
    let world = &mut scenario.world;
    (0..BROKERS).for_each(|id| world.kafka.revive(id));
    world.desired.plans.retain(|plan| plan.name != "q");
    world.edit("p").mode = Mode::Keep;
    world.run_until_ready();
    for (key, replicas) in world.edit("p").placements.clone() {
        assert_eq!(
            (world.replicas(key.partition), world.leader(key.partition)),
            (&*replicas, Some(replicas[0]))
        );
    }
    assert_eq!((&world.kafka.configs, &world.kafka.rates), (&before.0, &before.1));
    assert!(scenario.meddling || world.kafka.bytes_copied_unthrottled == 0, "a move ran flat out");
}

/// `SCENARIOS=100000` runs more, and `SCENARIO=7` only that one.
#[test]
fn whatever_happens_the_plans_are_met_and_the_throttles_restored() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds =
        number("SCENARIO").map_or(0..number("SCENARIOS").unwrap_or(40), |seed| seed..seed + 1);
    for seed in seeds {
        assert!(std::panic::catch_unwind(|| run(seed)).is_ok(), "SCENARIO={seed} failed");
    }
}
