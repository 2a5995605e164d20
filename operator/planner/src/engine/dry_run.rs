//! What a plan would do, and every check that it would fail, without changing anything.

use std::collections::{BTreeMap, BTreeSet};

use super::{Engine, Evaluation, problem::Problem, tally::Tally};
use crate::{BrokerChange, BrokerId, Holding, Reason, Step, Throttle, words};

impl Engine<'_> {
    /// What `plan` would do if it ran beside the `active` plans.
    pub(super) fn dry_run(&mut self, active: &[usize], plan: usize) -> Tally {
        let mut active = active.to_vec();
        active.insert(active.partition_point(|&member| member < plan), plan);
        let mut evaluation = self.evaluate(&active, Some(plan));
        let mut space = self.disk_space();
        let admitted = self.admit(&mut evaluation, Some(plan), &mut space);
        let admitted = Vec::from_iter(admitted.into_iter().map(|(at, _)| at));
        self.start_disk_moves(&mut evaluation, plan, &mut space);
        self.check_moves(&mut evaluation, &admitted, plan);
        self.adjust_topics(&mut evaluation, plan);
        self.count(&mut evaluation, plan);
        let brokers = self.before_and_after(&evaluation, plan);
        Tally { brokers, ..evaluation.tallies.swap_remove(plan) }
    }

    /// Asks the cluster whether it would take the step. Returns the problem if it would not.
    pub(super) fn validate(
        &mut self,
        step: Step,
        plan: usize,
        (doing, refusal): (&str, Reason),
        tally: &mut Tally,
    ) -> Option<Problem> {
        let step = Step::Validate(Box::new(step));
        let retry = self.memory.retry_state(&step, self.tag(plan), self.now);
        tally.is_validating |= !retry.was_sent;
        if !retry.was_sent || (retry.due && retry.failure.is_some()) {
            self.steps.push(step);
        }
        retry.failure.map(|failure| Problem::failed(doing, &failure, refusal))
    }

    /// The checks that a move otherwise meets only once it is asked for, or runs.
    fn check_moves(&mut self, evaluation: &mut Evaluation, admitted: &[usize], plan: usize) {
        let (snapshot, tally) = (self.snapshot, &mut evaluation.tallies[plan]);
        let Some(&first) = admitted.first() else { return };
        let replicas = evaluation.wants[&first].replicas.clone();
        let step = Step::Reassign { partition: snapshot.partitions[first].key(), replicas };
        let problem = self.validate(step, plan, ("start the move", Reason::Refused), tally);
        problem.into_iter().for_each(|problem| tally.add_plan_problem(problem));

        let Some(rate) = self.desired.throttle else { return };
        let (mut topics, mut brokers) = (BTreeSet::new(), BTreeSet::new());
        for at in admitted {
            let (partition, wanted) = (&snapshot.partitions[*at], &evaluation.wants[at].replicas);
            if wanted.iter().all(|id| partition.replicas.contains(id)) {
                continue;
            }
            topics.insert(&partition.topic);
            brokers.extend(partition.leader);
            if rate <= partition.bytes_in_per_second {
                let text = format!(
                    "producers write more than the throttle of {rate} bytes a second; raise it"
                );
                let problem = Problem::persistent(Reason::ThrottleTooLow, text);
                tally.add_problem(words::name(partition), problem);
            }
        }
        let lists = |topic: &String| Step::ThrottleTopic {
            topic: topic.clone(),
            lists: Throttle::default(),
        };
        // The right to set rates is one for all brokers.
        let rates = brokers
            .first()
            .map(|&broker| Step::ThrottleBroker { broker, rates: Throttle::default() });
        for step in topics.into_iter().map(lists).chain(rates) {
            let problem = self.validate(step, plan, ("change a throttle", Reason::Refused), tally);
            problem.into_iter().for_each(|problem| tally.add_plan_problem(problem));
        }
    }

    /// A partition that fails a check stays where it is.
    fn before_and_after(&self, evaluation: &Evaluation, plan: usize) -> Vec<BrokerChange> {
        let unchanged = |id| (id, BrokerChange { id, ..BrokerChange::default() });
        let mut brokers: BTreeMap<_, _> =
            self.snapshot.brokers.iter().map(|broker| unchanged(broker.id)).collect();
        let mut add =
            |partition, replicas: &[BrokerId], side: fn(&mut BrokerChange) -> &mut Holding| {
                for (position, id) in replicas.iter().enumerate() {
                    if let Some(broker) = brokers.get_mut(id) {
                        side(broker).add(partition, position == 0);
                    }
                }
            };
        for (at, partition) in self.snapshot.partitions.iter().enumerate() {
            let before = partition.target();
            let planned_min_isr =
                evaluation.claims.min_isr(&partition.topic).map(|claim| claim.value);
            let want = (evaluation.wants.get(&at)).filter(|want| {
                want.plan == plan && self.obstacle(partition, want, planned_min_isr).is_none()
            });
            add(partition, &before, |it| &mut it.before);
            add(partition, want.map_or(&before, |want| &want.replicas), |it| &mut it.after);
        }
        brokers.into_values().collect()
    }
}
