use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Phase::*, *};
use crate::{
    Broker, Disk, Partition, Quorum, Voter,
    pods::{Instance, Instances, Leaving, Membership, PodState, membership},
};

/// Six brokers, each on its own node, two in each of three racks.
struct Scene {
    observed: Observed,
    healing: Healing,
    instances: Option<Instances>,
    has_room_again: BTreeSet<BrokerId>,
    after: Option<Duration>,
    suspended: bool,
    now: i64,
    events: Vec<&'static str>,
}

fn broker(id: BrokerId, rack: BrokerId, node: BrokerId) -> Broker {
    Broker {
        id,
        rack: Some(format!("r{rack}")),
        node: Some(format!("n{node}")),
        ..Broker::default()
    }
}

impl Scene {
    fn attached() -> Self {
        let mut observed = Observed { quorum: Some(Quorum::default()), ..Observed::default() };
        observed.snapshot.brokers = (0..6).map(|id| broker(id, id % 3, id)).collect();
        let partition = |partition| Partition {
            partition,
            replicas: (0..3).map(|n| (partition + n) % 6).collect(),
            leader: Some(partition),
            ..Partition::default()
        };
        observed.snapshot.partitions = (0..6).map(partition).collect();
        let (healing, instances, has_room_again, suspended, now, events) = Default::default();
        let after = Some(Duration::from_secs(600));
        Self { observed, healing, instances, has_room_again, after, suspended, now, events }
    }

    fn with_pods() -> Self {
        let mut scene = Self { instances: Some(Instances::new()), ..Self::attached() };
        std::mem::take(&mut scene.observed.snapshot.brokers)
            .into_iter()
            .for_each(|it| scene.add(it));
        scene
    }

    fn add(&mut self, broker: Broker) {
        let instance = Instance {
            rack: broker.rack.clone(),
            node: broker.node.clone(),
            pod: PodState::Ready,
            ..Instance::default()
        };
        self.instances.as_mut().unwrap().insert(broker.id, instance);
        self.observed.snapshot.brokers.push(broker);
        self.observed.snapshot.sort();
    }

    fn instance(&mut self, id: BrokerId) -> &mut Instance {
        self.instances.as_mut().unwrap().get_mut(&id).unwrap()
    }

    fn broker(&mut self, id: BrokerId) -> &mut Broker {
        self.observed.snapshot.brokers.iter_mut().find(|broker| broker.id == id).unwrap()
    }

    fn set_lagging(&mut self, id: BrokerId, lags: bool) {
        for partition in &mut self.observed.snapshot.partitions {
            partition.out_of_sync.retain(|&other| other != id);
            partition.out_of_sync.extend((lags && partition.replicas.contains(&id)).then_some(id));
        }
    }

    fn set_down(&mut self, id: BrokerId, down: bool) {
        self.broker(id).down = down;
        self.set_lagging(id, down);
    }

    fn empty(&mut self, id: BrokerId) {
        self.set_lagging(id, false);
        self.observed
            .snapshot
            .partitions
            .iter_mut()
            .for_each(|p| p.replicas.retain(|&it| it != id));
    }

    fn membership(&self) -> Membership {
        membership(
            self.instances.as_ref().unwrap_or(&Instances::new()),
            [(None, 6)].into(),
            &[],
            &self.healing,
        )
    }

    /// Looks `seconds` later.
    fn look(&mut self, seconds: i64, can_see: bool) {
        self.now += seconds;
        let (membership, has_room_again) = (&self.membership(), &self.has_room_again);
        let pods =
            self.instances.as_ref().map(|instances| Pods { instances, membership, has_room_again });
        let (after, suspended, now) = (self.after, self.suspended, self.now);
        let circumstances = Circumstances { after, suspended, retired: &[], pods, now };
        let events = self.healing.review(can_see.then_some(&self.observed), &circumstances);
        self.events.extend(events.iter().map(|event| event.reason));
    }

    /// The phase of broker 1.
    fn after(&mut self, seconds: i64) -> Option<Phase> {
        self.look(seconds, true);
        self.healing.outages.get(&1).map(|outage| outage.phase)
    }

    fn lose_broker_1(mut self) -> Self {
        self.set_down(1, true);
        assert_eq!([self.after(0), self.after(600)], [Some(Waiting), Some(Rebuilding)]);
        self
    }

    fn paused(&self) -> Vec<BrokerId> {
        self.healing.paused(Some(&self.observed), &[]).into_iter().collect()
    }
}

#[test]
fn the_grace_period_outlasts_the_operator_and_a_broker_that_returns_in_it_costs_nothing() {
    let mut scene = Scene::attached();
    scene.set_down(1, true);
    assert_eq!([scene.after(0), scene.after(599)], [Some(Waiting); 2]);
    scene.set_down(1, false);
    assert_eq!((scene.after(100), scene.events.len()), (None, 0));

    scene.set_down(1, true);
    scene.after(0);
    scene.healing = Healing::resume(scene.healing.outages.clone());
    assert_eq!([scene.after(599), scene.after(1)], [Some(Waiting), Some(Rebuilding)]);
}

#[test]
fn a_broker_that_is_restarted_gets_time_to_start_however_short_the_grace_period() {
    let seconds = Duration::from_secs;
    let unready = |age| PodState::Unready { age: seconds(age), broker_running: false };
    let unscheduled = |age| PodState::Unscheduled { age: seconds(age), why: String::new() };
    let failing = PodState::Failing { reason: "", message: String::new(), broker_running: false };
    for (pod, down_for, phase) in [
        (PodState::Terminating(seconds(0)), 30, Waiting),
        (PodState::Missing, 30, Waiting),
        (unscheduled(2), 30, Waiting),
        (unready(20), 30, Waiting),
        (PodState::Terminating(seconds(20)), 30, Rebuilding),
        (unscheduled(20), 30, Rebuilding),
        (failing, 30, Rebuilding),
        // The pod in which it went down, and one that is made again and again.
        (unready(40), 30, Rebuilding),
        (unready(20), 601, Rebuilding),
    ] {
        let mut scene = Scene { after: Some(seconds(1)), ..Scene::with_pods() };
        scene.set_down(1, true);
        scene.after(0);
        scene.instance(1).pod = pod.clone();
        assert_eq!(scene.after(down_for), Some(phase), "{pod:?} after {down_for} s");
    }
}

#[test]
fn a_broker_whose_node_died_before_it_first_started_is_replaced() {
    let mut scene = Scene::with_pods();
    scene.empty(1);
    scene.observed.snapshot.brokers.retain(|broker| broker.id != 1);
    scene.instance(1).pod = PodState::Unscheduled { age: Duration::MAX, why: String::new() };
    assert_eq!(scene.after(0), None, "another would find no node either");
    scene.instance(1).pod = PodState::Terminating(Duration::from_secs(60));
    assert_eq!(
        [0, 600, 1].map(|seconds| scene.after(seconds)),
        [Waiting, Rebuilding, Rebuilt].map(Some)
    );
    assert_eq!(Vec::from_iter(scene.membership().staying), [0, 2, 3, 4, 5, 6]);
}

#[test]
fn a_failed_disk_is_healed_and_a_full_one_is_not() {
    let mut scene = Scene::attached();
    scene.broker(1).free_bytes = Some(0);
    assert_eq!(scene.after(0), None);
    scene.broker(1).disks = vec![Disk { failed: true, ..Disk::default() }];
    assert_eq!([scene.after(0), scene.after(600)], [Some(Waiting), Some(Rebuilding)]);
}

#[test]
fn a_broker_that_keeps_crashing_before_it_has_caught_up_is_given_up() {
    let mut scene = Scene::attached();
    scene.set_down(1, true);
    scene.after(0);
    scene.broker(1).down = false;
    assert_eq!(scene.after(700), Some(Waiting));
    scene.broker(1).down = true;
    assert_eq!(scene.after(1), Some(Rebuilding));
    scene.broker(1).down = false;
    assert_eq!(scene.after(1), Some(Rebuilding));
}

#[test]
fn a_whole_rack_is_healed_but_nothing_while_more_is_in_doubt() {
    let outcome = |fault: fn(&mut Scene)| {
        let mut scene = Scene::attached();
        scene.set_down(1, true);
        fault(&mut scene);
        scene.after(0);
        scene.after(600).unwrap()
    };
    assert_eq!(outcome(|scene| scene.set_down(4, true)), Rebuilding);
    let faults: [fn(&mut Scene); 7] = [
        |scene| scene.set_down(2, true),
        |scene| drop(scene.observed.silent.insert(2, "timed out".into())),
        |scene| scene.observed.quorum = None,
        |scene| scene.suspended = true,
        |scene| {
            let voters = (0..3).map(|id| Voter { id, caught_up: id == 0 }).collect();
            scene.observed.quorum = Some(Quorum { leader: Some(0), voters });
        },
        |scene| {
            // With two racks, each node counts by itself.
            (0..6).for_each(|id| scene.broker(id).rack = Some(format!("r{}", id % 2)));
            scene.set_down(3, true);
        },
        |scene| {
            for id in [1, 3, 5] {
                *scene.broker(id) = Broker { down: true, ..broker(id, 1, 1) };
            }
        },
    ];
    assert_eq!(faults.map(outcome), [Withheld; 7]);
}

#[test]
fn after_an_outage_of_everything_a_late_broker_gets_a_new_grace_period() {
    let mut scene = Scene::attached();
    scene.set_down(1, true);
    scene.after(0);
    scene.look(7200, false);
    assert_eq!([1, 599, 1].map(|s| scene.after(s).unwrap()), [Waiting, Waiting, Rebuilding]);
}

#[test]
fn healing_pauses_for_a_second_fault_and_keeps_the_claim_until_all_is_in_sync() {
    let mut scene = Scene::with_pods().lose_broker_1();
    assert!(scene.paused().is_empty());
    assert_eq!(scene.healing.paused(None, &[]), [1].into());
    scene.set_down(2, true);
    assert_eq!(scene.paused(), [1]);
    assert_eq!(scene.healing.paused(Some(&scene.observed), &[1]), [].into());
    scene.broker(2).down = false;
    scene.empty(1);
    assert_eq!(scene.paused(), [1]);
    scene.set_lagging(2, false);
    assert!(scene.paused().is_empty());
}

#[test]
fn a_broker_that_returns_midway_stays_and_its_replacement_leaves() {
    let mut scene = Scene::with_pods().lose_broker_1();
    assert_eq!(scene.membership().staying, [0, 2, 3, 4, 5, 6].into());
    scene.add(broker(6, 0, 0));
    scene.instance(1).leaving = Some(Leaving::Draining);
    scene.set_down(1, false);
    assert_eq!([scene.after(1), scene.after(1)], [Some(Returned); 2]);
    assert_eq!(scene.membership().leaving, [6].into());
    scene.instance(1).leaving = None;
    assert_eq!((scene.after(1), scene.events), (None, vec!["BrokerLost", "HealingCancelled"]));
}

#[test]
fn when_the_zone_returns_a_broker_starts_there_and_the_crowded_one_leaves() {
    let mut scene = Scene::with_pods().lose_broker_1();
    scene.add(broker(6, 0, 0));
    scene.empty(1);
    assert_eq!(scene.after(1), Some(Rebuilt));
    scene.set_down(1, false);
    assert_eq!((scene.after(1), scene.membership().leaving), (Some(Rebuilt), [1].into()));

    scene.instances.as_mut().unwrap().remove(&1);
    scene.observed.snapshot.brokers.remove(1);
    assert_eq!([scene.after(1), scene.after(3600)], [Some(Replaced); 2]);
    scene.has_room_again.insert(1);
    assert_eq!([scene.after(1), scene.after(1)], [Some(Spreading); 2]);
    assert_eq!(scene.membership().staying, (0..7).collect());
    scene.add(broker(1, 1, 1));
    assert_eq!((scene.after(1), scene.membership().leaving), (None, [6].into()));
}

#[test]
fn a_replacement_with_a_node_of_its_own_in_the_same_zone_ends_the_outage() {
    let mut scene = Scene::with_pods().lose_broker_1();
    scene.add(broker(6, 1, 6));
    scene.empty(1);
    scene.after(1);
    scene.instances.as_mut().unwrap().remove(&1);
    scene.observed.snapshot.brokers.remove(1);
    assert_eq!([scene.after(1), scene.after(1)], [Some(Replaced), None]);
}

#[test]
fn turning_healing_off_ends_it() {
    let mut scene = Scene::attached().lose_broker_1();
    scene.after = None;
    assert_eq!([scene.after(1), scene.after(9999)], [None; 2]);
}

#[test]
fn one_broker_that_stays_far_slower_than_the_others_is_demoted_until_it_stays_well() {
    let mut scene = Scene::attached();
    let mut after = |seconds, milliseconds: [u64; 6]| {
        scene.observed.answer_times = (0..).zip(milliseconds.map(Duration::from_millis)).collect();
        scene.after(0);
        scene.after(seconds)
    };
    let slow = [2, 400, 2, 2, 2, 2];
    for harmless in
        [[2, 200, 2, 2, 2, 2], [90, 400, 90, 90, 90, 90], [2, 400, 400, 2, 2, 2], [2; 6]]
    {
        assert_eq!(after(100, harmless), None, "{harmless:?}");
    }
    assert_eq!([after(59, slow), after(1, slow)], [None, Some(Slow)]);
    assert_eq!([after(299, [2; 6]), after(1, [2; 6])], [Some(Slow), None]);
}

#[test]
fn no_broker_is_given_up_early_or_while_two_racks_are_down() {
    let mut given_up = 0;
    for seed in 0..200 {
        let (mut random, mut scene) = (ChaCha8Rng::seed_from_u64(seed), Scene::attached());
        let mut last_whole = [0; 6];
        for _ in 0..60 {
            scene.set_down(random.random_range(0..6), random.random_ratio(1, 3));
            let (before, can_see) = (scene.healing.given_up(), random.random_ratio(9, 10));
            scene.look(random.random_range(0..400), can_see);
            let down = scene.observed.snapshot.brokers.iter().filter(|it| it.down).map(|it| it.id);
            let down = BTreeSet::from_iter(down);
            for &id in scene.healing.given_up().difference(&before) {
                given_up += 1;
                assert!(can_see && down.contains(&id), "seed {seed}");
                assert!(down.iter().all(|other| other % 3 == id % 3), "seed {seed}");
                assert!(scene.now - last_whole[id as usize] >= 600, "seed {seed}");
            }
            for id in (0..6).filter(|id| can_see && !down.contains(id)) {
                last_whole[id as usize] = scene.now;
                assert!(!scene.healing.given_up().contains(&id), "seed {seed}");
            }
        }
    }
    assert!(given_up > 100, "{given_up}");
}
