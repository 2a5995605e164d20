//! Random histories of one partition. A model tracks which replicas hold every committed record,
//! assuming the worst: the high watermark moves whenever it may, and an unclean stop loses data.

use proptest::prelude::*;
use proptest::sample::subsequence;

use super::*;

const BROKERS: i32 = 5;

#[derive(Clone, Debug)]
enum Step {
    Kill(BrokerId),
    Stop(BrokerId),
    StartClean(BrokerId),
    StartUnclean(BrokerId),
    StartWiped(BrokerId),
    Lag(BrokerId),
    CatchUp(BrokerId),
    Move(Vec<BrokerId>),
    Cancel,
    ElectPreferred,
    Handover(PartitionChange),
    MinIsr(usize),
    Wait,
    FailOver,
}

fn step() -> impl Strategy<Value = Step> {
    let broker = || 0..BROKERS;
    prop_oneof![
        3 => broker().prop_map(Step::Kill),
        1 => broker().prop_map(Step::Stop),
        3 => broker().prop_map(Step::StartClean),
        2 => broker().prop_map(Step::StartUnclean),
        1 => broker().prop_map(Step::StartWiped),
        2 => broker().prop_map(Step::Lag),
        8 => broker().prop_map(Step::CatchUp),
        3 => subsequence(Vec::from_iter(broker()), 1..=4).prop_shuffle().prop_map(Step::Move),
        1 => Just(Step::Cancel),
        1 => Just(Step::ElectPreferred),
        3 => Just(Step::Handover(PartitionChange::HandOver)),
        1 => Just(Step::Handover(PartitionChange::Abandon)),
        1 => (1_usize..4).prop_map(Step::MinIsr),
        1 => Just(Step::Wait),
        1 => Just(Step::FailOver),
    ]
}

struct History {
    cluster: Cluster,
    complete: BTreeSet<BrokerId>,
}

impl History {
    fn play(&mut self, step: Step) {
        let Self { cluster, complete } = self;
        let Partition { leader, mut isr, replicas, .. } = cluster.p().clone();
        match step {
            Step::Kill(id) => cluster.kill(id),
            Step::Stop(id) => cluster.stop(id),
            Step::StartClean(id) => cluster.start_clean(id),
            Step::StartUnclean(id) => {
                complete.remove(&id);
                cluster.start(id);
            }
            Step::StartWiped(id) => {
                complete.remove(&id);
                cluster.kill(id);
                cluster.start_wiped(id);
            }
            Step::Lag(id) if leader.is_some_and(|leader| leader != id) => {
                isr.retain(|&member| member != id);
                cluster.set_isr(&isr).unwrap();
            }
            Step::CatchUp(id)
                if leader.is_some() && replicas.contains(&id) && !isr.contains(&id) =>
            {
                isr.push(id);
                complete.insert(id);
                cluster.set_isr(&isr).ok();
            }
            Step::Move(target) => cluster.reassign(Some(&target)).unwrap(),
            Step::Cancel => drop(cluster.reassign(None)),
            Step::ElectPreferred => drop(cluster.elect(Election::Preferred)),
            Step::Handover(change) if leader.is_some() => {
                cluster.ask(cluster.leaders_request(P, change));
            }
            Step::MinIsr(size) => {
                cluster.set(topic_t(), "min.insync.replicas", &size.to_string()).unwrap();
            }
            Step::Wait => cluster.pass(1000),
            Step::FailOver => cluster.fail_over(),
            Step::Lag(_) | Step::CatchUp(_) | Step::Handover(_) => {}
        }
    }

    fn check(&mut self, before: &Partition) {
        let (state, now) = (&self.cluster.state, self.cluster.p());
        if let Some(leader) = now.leader {
            if before.last_known_eligible.contains(&leader) || self.only_suspects_were_left(before)
            {
                // Every complete replica stopped uncleanly. The best of them is the new truth.
                self.complete.insert(leader);
            }
            assert!(now.isr.contains(&leader));
        }
        self.complete.retain(|id| now.replicas.contains(id));
        for id in now.isr.iter().chain(&now.eligible) {
            assert!(self.complete.contains(id), "broker {id} could be elected: {now:?}");
        }
        if now.leader.is_some() && !now.is_under_min_isr() {
            self.complete = now.isr.iter().copied().collect();
        }

        let sets = [&now.isr[..], &now.eligible, &now.last_known_eligible].concat();
        assert_eq!(BTreeSet::from_iter(&sets).len(), sets.len(), "{now:?}");
        assert!(
            sets.iter().chain(&now.adding).chain(&now.removing).all(|id| now.replicas.contains(id))
        );
        assert!(now.isr.iter().all(|&id| !state.broker(id).unwrap().fenced));
        assert!(now.successor.is_none_or(|id| now.isr.contains(&id) && now.leader != Some(id)));
        assert!(now.leader == before.leader || now.leader_epoch > before.leader_epoch);
        assert!(now == before || now.partition_epoch > before.partition_epoch);
        assert!(!matches!(state.wait(P), Some(Wait::Election(_))), "every candidate answered");
    }

    fn only_suspects_were_left(&self, before: &Partition) -> bool {
        !before.isr.iter().chain(&before.eligible).any(|id| self.complete.contains(id))
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, ..<_>::default() })]

    #[test]
    fn only_a_replica_with_every_committed_record_can_be_elected_and_the_partition_heals(
        steps in prop::collection::vec(step(), 1..60),
    ) {
        let cluster = Cluster::with_partition(BROKERS, &[0, 1, 2]);
        let mut history = History { cluster, complete: BTreeSet::from([0, 1, 2]) };
        for step in steps {
            let before = history.cluster.p().clone();
            history.play(step);
            history.check(&before);
        }
        let mut cluster = history.cluster;
        prop_assert_eq!(&ClusterState::decode(&cluster.state.encode()).unwrap(), &cluster.state);
        (0..BROKERS).for_each(|id| cluster.start_clean(id));
        if cluster.state.wait(P) == Some(Wait::UncleanElection) {
            cluster.elect(Election::Unclean).unwrap();
        }
        cluster.pass(1000);
        cluster.heal();
        let healed = cluster.p();
        prop_assert!(!healed.is_moving() && healed.isr.len() == healed.replicas.len(), "{healed:?}");
    }
}
