//! Looks that read only the topics in motion.

use super::*;

/// Carries a cluster's last picture from pass to pass, as the admin client does.
struct Watcher {
    seen: Observed,
    focus: Option<BTreeSet<String>>,
    partitions_read: usize,
}

impl Watcher {
    fn new(world: &World) -> Self {
        Self { seen: world.kafka.observe(), focus: None, partitions_read: 0 }
    }

    fn pass(&mut self, world: &mut World) {
        let mut now = Observed { focus: self.focus.take(), ..world.kafka.observe() };
        for (at, old) in self.seen.snapshot.partitions.iter().enumerate() {
            match now.is_fresh(&old.topic) {
                true => self.partitions_read += 1,
                false => now.snapshot.partitions[at] = old.clone(),
            }
        }
        for (topic, old) in &self.seen.topics {
            if !now.is_fresh(topic) {
                now.topics.insert(topic.clone(), old.clone());
            }
        }
        self.focus = world.pass_seeing(&now);
        self.seen = now;
    }

    fn run_until_ready(&mut self, world: &mut World) {
        for _ in 0..1000 {
            self.pass(world);
            if world.reports[0].state == State::Ready {
                return assert_eq!(self.seen.focus, None, "it was ready on a partial look");
            }
        }
        panic!("it never got there: {:#?}", world.reports);
    }
}

/// Topics of one partition on broker 0, which plan `p` wants on broker 1, one at a time.
fn moving(topics: &[&str]) -> World {
    let mut world = World::new(3);
    world.desired.max_per_broker = 1;
    for topic in topics {
        world.kafka.add(topic, [vec![0]], 20 * MIB);
        world.place_in("p", topic, 0, &[1]);
    }
    world
}

#[test]
fn idle_topics_are_read_only_before_and_after_the_moves() {
    let mut world = moving(&["a", "b", "c", "d"]);
    world.kafka.add("idle", vec![vec![2]; 1000], MIB);
    let mut watcher = Watcher::new(&world);
    watcher.run_until_ready(&mut world);
    assert_eq!(watcher.partitions_read / 1000, 2);
    world.assert_no_throttles();
}

#[test]
fn a_move_starts_from_what_its_topic_is_now_and_not_from_an_earlier_look() {
    let mut world = moving(&["a", "b", "c", "orders"]);
    let mut watcher = Watcher::new(&world);
    watcher.pass(&mut world);
    assert_eq!(watcher.focus, Some(["a".into(), "b".into()].into()));
    let theirs = (LEADER_THROTTLED_REPLICAS.to_owned(), "7:7".to_owned());
    world.kafka.configs.insert("orders".into(), [theirs.clone()].into());
    watcher.run_until_ready(&mut world);
    assert_eq!(world.kafka.configs["orders"], [theirs].into());
}

#[test]
fn a_placement_that_was_undone_out_of_sight_is_made_again_before_the_plan_is_ready() {
    let mut world = moving(&["orders", "x", "y", "z"]);
    let mut watcher = Watcher::new(&world);
    while world.kafka.get("y", 0).replicas != [1] {
        watcher.pass(&mut world);
    }
    let undone = world.kafka.get_mut("orders", 0);
    (undone.replicas, undone.leader) = (vec![2], Some(2));
    watcher.run_until_ready(&mut world);
    assert_eq!(world.replicas(0), [1]);
}

#[test]
fn twenty_empty_partitions_take_one_place_of_a_broker() {
    let mut world = World::new(2);
    world.kafka.add("orders", vec![vec![0]; 250], 0);
    (0..250).for_each(|partition| world.place(partition, &[1]));
    world.pass();
    assert_eq!(world.record().moves.len(), 100);
    world.run_until_ready();
}
