//! Decides the next step of a leaving broker. No step depends on a timer.

use evenkeel_planner::BrokerId;

use super::{
    facts::{Broker, ClaimState, Leaving, View},
    membership::Membership,
    pod_state::PodState,
};

/// With fewer brokers than this to take over, giving up a vote would shrink the quorum.
const SMALLEST_REDUNDANT_QUORUM: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Mark(Leaving),
    Cordon,
    DeletePod,
    /// Unregister it, and then delete its claim.
    Remove,
    /// Delete a claim that no broker ever ran on, in a cluster that has yet to form.
    Discard,
    /// It is waiting for this.
    Wait(String),
}

/// What is known besides the broker itself.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub membership: &'a Membership,
    pub view: Option<&'a View>,
    /// Whether the cluster has ever been seen to have an id.
    pub formed: bool,
    /// Whether this operator has cordoned the broker lately.
    pub cordoned: bool,
}

pub fn next(id: BrokerId, broker: &Broker, situation: Situation) -> Step {
    let wait = |what: &str| Step::Wait(what.to_owned());
    let has_claim = broker.claim == ClaimState::Present;
    if broker.claim == ClaimState::Terminating && broker.leaving == Some(Leaving::Stopping) {
        return wait("its claim to go");
    }
    let stop_then = |last: Step| match &broker.pod {
        _ if has_claim && broker.leaving != Some(Leaving::Stopping) => {
            Step::Mark(Leaving::Stopping)
        }
        PodState::Missing => last,
        PodState::Terminating { .. } => wait("its pod to go"),
        _ => Step::DeletePod,
    };
    if !situation.formed && broker.rack.is_none() {
        return stop_then(Step::Discard);
    }
    let Some(view) = situation.view.filter(|_| situation.formed) else {
        return wait("the cluster to answer");
    };

    let member = view.brokers.get(&id);
    let replicas = member.map_or(0, |member| member.replicas);
    let votes = view.voters.as_ref().map(|voters| voters.contains(&id));
    let is_needed = replicas > 0 || votes == Some(true);
    if has_claim
        && (broker.leaving.is_none() || (is_needed && broker.leaving == Some(Leaving::Stopping)))
    {
        return Step::Mark(Leaving::Draining);
    }
    if member.is_some() && !situation.cordoned {
        let staying = &situation.membership.staying;
        let joined = staying.iter().filter(|id| view.brokers.contains_key(id)).count();
        let enough = joined >= staying.len().min(SMALLEST_REDUNDANT_QUORUM);
        return if enough { Step::Cordon } else { wait("its replacement to join") };
    }
    match (replicas, votes) {
        (1.., _) => Step::Wait(format!("its replicas to move ({replicas} left)")),
        (0, Some(true) | None) => wait("another broker to take its vote"),
        (0, Some(false)) if !view.agreed => wait("the brokers to agree that it is empty"),
        (0, Some(false)) => stop_then(Step::Remove),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::facts::healthy;

    struct Scene {
        broker: Broker,
        view: View,
        membership: Membership,
        cordoned: bool,
    }

    impl Scene {
        /// Broker 3 of four leaves, with a replica and a vote.
        fn new() -> Self {
            let (_, mut view) = healthy(4);
            view.brokers.get_mut(&3).unwrap().replicas = 1;
            let membership = Membership { staying: [0, 1, 2].into(), leaving: [3].into() };
            Self { broker: Broker::ready(), view, membership, cordoned: false }
        }

        fn drained() -> Self {
            let mut scene = Self { cordoned: true, ..Self::new() };
            scene.broker.leaving = Some(Leaving::Draining);
            scene.view.brokers.get_mut(&3).unwrap().replicas = 0;
            scene.view.voters = Some([0, 1, 2].into());
            scene
        }

        /// Takes every step that can be taken, as the operator and Kubernetes would.
        fn run(&mut self) -> Vec<Step> {
            let mut steps = Vec::new();
            loop {
                let (membership, view) = (&self.membership, Some(&self.view));
                let step = next(
                    3,
                    &self.broker,
                    Situation { membership, view, formed: true, cordoned: self.cordoned },
                );
                match step {
                    Step::Mark(phase) => self.broker.leaving = Some(phase),
                    Step::Cordon => self.cordoned = true,
                    Step::DeletePod => self.broker.pod = PodState::Missing,
                    Step::Remove | Step::Discard => self.broker.claim = ClaimState::Terminating,
                    Step::Wait(_) => return steps,
                }
                steps.push(step);
            }
        }
    }

    #[test]
    fn a_broker_is_cordoned_then_drained_then_stopped_and_only_then_removed() {
        assert_eq!(Scene::new().run(), [Step::Mark(Leaving::Draining), Step::Cordon]);
        assert_eq!(
            Scene::drained().run(),
            [Step::Mark(Leaving::Stopping), Step::DeletePod, Step::Remove]
        );
    }

    #[test]
    fn a_broker_is_not_stopped_on_any_doubt() {
        let doubts: [fn(&mut View); 4] = [
            |view| view.brokers.get_mut(&3).unwrap().replicas = 1,
            |view| view.voters = Some([3].into()),
            |view| view.voters = None,
            |view| view.agreed = false,
        ];
        for doubt in doubts {
            let mut scene = Scene::drained();
            doubt(&mut scene.view);
            assert_eq!(scene.run(), []);
        }
    }

    #[test]
    fn a_stopped_broker_that_was_given_a_replica_comes_back() {
        let mut scene = Scene { cordoned: true, ..Scene::new() };
        scene.broker =
            Broker { pod: PodState::Missing, leaving: Some(Leaving::Stopping), ..Broker::ready() };
        assert_eq!(scene.run(), [Step::Mark(Leaving::Draining)]);
    }

    #[test]
    fn one_of_three_keeps_its_vote_until_its_replacement_has_joined() {
        let mut scene = Scene::new();
        scene.view.brokers.remove(&2);
        assert_eq!(scene.run(), [Step::Mark(Leaving::Draining)]);
    }

    #[test]
    fn an_unseen_cluster_loses_only_claims_that_nothing_ran_on() {
        let situation = Situation {
            membership: &Membership::default(),
            view: None,
            formed: false,
            cordoned: false,
        };
        let used =
            Broker { pod: PodState::Missing, leaving: Some(Leaving::Stopping), ..Broker::ready() };
        assert!(matches!(next(3, &used, situation), Step::Wait(_)));
        assert_eq!(next(3, &Broker { rack: None, ..used }, situation), Step::Discard);
    }
}
