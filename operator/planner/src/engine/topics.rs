//! Creates topics, adds partitions and sets topic settings.

use std::{collections::BTreeMap, ops::Range};

use evenkeel_placement::{Candidate, place};

use super::{Engine, Evaluation, GRACE, claims::TopicClaims, problem::Problem, tally::Tally};
use crate::{
    BrokerId, Capability, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, Mode, Reason,
    Snapshot, Step, Topic, TopicLayout, words,
};

/// The replicas of a new topic under `onlyBrokers` with no factor, as brokers' own default has it.
const USUAL_FACTOR: usize = 3;

impl Engine<'_> {
    pub(super) fn adjust_topics(&mut self, evaluation: &mut Evaluation, plan: usize) {
        let tally = &mut evaluation.tallies[plan];
        self.notice_deletions(plan, tally);
        for topic in &self.desired.plans[plan].topics {
            let Some(claims) = evaluation.claims.get(&topic.name) else { continue };
            if topic.is_absent {
                self.delete_topic(&topic.name, claims, plan, tally);
                continue;
            }
            if claims.local == Some(plan) {
                self.elect_local(&topic.name, plan, tally);
            }
            let existing = self.snapshot.topic_range(&topic.name).len();
            let config = self.owned_config(topic, claims, plan, tally);
            let local = claims.partitions.filter(|_| topic.has_local_partitions).map(|it| it.value);
            let wanted = local.or(topic.partitions).unwrap_or(0);
            tally.counts.waiting += wanted.saturating_sub(existing);
            match self.resize(topic, claims, existing, &config) {
                Ok(None) => {}
                Ok(Some(step)) => {
                    tally.updating.add(&topic.name);
                    if claims.partitions.is_some_and(|claim| claim.plan == plan) {
                        self.change_topic(step, &topic.name, plan, tally);
                    }
                }
                Err(problem) => tally.add_problem(&topic.name, problem),
            }
            if existing > 0 && !topic.config.is_empty() {
                self.configure(topic, config, plan, tally);
            }
        }
    }

    fn owned_config(
        &self,
        topic: &Topic,
        claims: &TopicClaims,
        plan: usize,
        tally: &mut Tally,
    ) -> BTreeMap<String, String> {
        let mut config = topic.config.clone();
        config.retain(|name, _| {
            if [LEADER_THROTTLED_REPLICAS, FOLLOWER_THROTTLED_REPLICAS].contains(&name.as_str()) {
                let text = format!("{name} is set for each move as it runs; remove it from config");
                tally.add_problem(&topic.name, Problem::persistent(Reason::InvalidConfig, text));
                return false;
            }
            let claim = claims.config.get(name.as_str()).copied().flatten();
            claim.is_some_and(|claim| claim.plan == plan)
        });
        config
    }

    /// The step that gives a topic its partitions, if it lacks any.
    fn resize(
        &mut self,
        topic: &Topic,
        claims: &TopicClaims,
        existing: usize,
        config: &BTreeMap<String, String>,
    ) -> Result<Option<Step>, Problem> {
        let name = topic.name.clone();
        if existing == 0 && (claims.partitions.is_none() || self.snapshot.is_hidden(&name)) {
            return Err(Problem::missing_topic(&name, self.snapshot));
        }
        let Some(total) = claims.partitions.map(|claim| claim.value) else { return Ok(None) };
        if total < existing && topic.partitions.is_some() {
            let text = format!(
                "it has {existing} partitions, and Kafka can't remove any; set partitions to \
                 {existing} or more"
            );
            return Err(Problem::persistent(Reason::InvalidConfig, text));
        }
        if total <= existing {
            return Ok(None);
        }
        // Placed while the cluster is still forming, it would crowd the first brokers to arrive.
        if let Some(&id) =
            self.desired.expected.iter().find(|&&id| self.snapshot.broker(id).is_none())
            && (self.desired.is_provisioning || self.memory.age(("forming", id), self.now) < GRACE)
        {
            return Err(Problem::not_joined(id));
        }
        if existing > 0 {
            // Kafka wants new partitions to have as many replicas as the first.
            let first = self.snapshot.partition(&name, 0).map(|first| first.replicas.len());
            let replicas = self.lay_out(claims, existing..total, first)?;
            return Ok(Some(Step::AddPartitions { topic: name, total, replicas }));
        }
        let replication_factor = claims.factor.map(|claim| claim.value);
        let layout = match self.lay_out(claims, 0..total, None)? {
            Some(replicas) => TopicLayout::Exact(replicas),
            None => TopicLayout::Counted { partitions: total, replication_factor },
        };
        Ok(Some(Step::CreateTopic { topic: name, layout, config: config.clone() }))
    }

    /// Where new partitions go, unless the controller may choose. Those that land in the wrong
    /// place are then moved like any other, which costs nothing while they are empty.
    fn lay_out(
        &mut self,
        claims: &TopicClaims,
        new: Range<usize>,
        required_factor: Option<usize>,
    ) -> Result<Option<Vec<Vec<BrokerId>>>, Problem> {
        let exact: Option<Vec<_>> = (new.clone())
            .map(|index| Some(claims.exact.get(&i32::try_from(index).ok()?)?.value.to_vec()))
            .collect();
        let usable = |id: &BrokerId| self.snapshot.is_up(*id) && !self.desired.leaving.contains(id);
        if let Some(lists) = exact
            && lists.iter().all(|list| list.len() == required_factor.unwrap_or(lists[0].len()))
            && lists.iter().flatten().all(usable)
        {
            return Ok(Some(lists));
        }
        let only: Vec<_> = claims.only.into_iter().flat_map(|only| only.value).copied().collect();
        let factor = required_factor.or(claims.factor.map(|claim| claim.value));
        let factor = factor.unwrap_or(only.len().clamp(1, USUAL_FACTOR));
        let barred = self.barred(claims);
        let shortage = self.shortage(factor, &only, &barred, &[]);
        if let Some(problem) = shortage.filter(|_| required_factor.is_none()) {
            return Err(problem);
        }
        if only.is_empty() {
            return Ok(None);
        }
        let all = self.candidates.get_or_insert_with(|| candidates(self.snapshot));
        let (mut allowed, others): (Vec<_>, Vec<_>) = std::mem::take(all)
            .into_iter()
            .partition(|broker| only.contains(&broker.id) && !barred.contains(&broker.id));
        let lists = place(&mut allowed, new.len(), factor).ok();
        all.extend(allowed.into_iter().chain(others));
        Ok(lists)
    }

    fn configure(
        &mut self,
        topic: &Topic,
        mut config: BTreeMap<String, String>,
        plan: usize,
        tally: &mut Tally,
    ) {
        let Some(settings) = self.observed.topics.get(&topic.name) else {
            tally.updating.add(&topic.name);
            return tally.add_problem(&topic.name, Problem::unread_settings());
        };
        let differs = |name: &String, value: &String| {
            !settings.overrides.get(name).is_some_and(|actual| means_the_same(actual, value))
        };
        if topic.config.iter().any(|(name, value)| differs(name, value)) {
            tally.updating.add(&topic.name);
        }
        config.retain(|name, value| differs(name, value));
        if !config.is_empty() {
            let step = Step::ConfigureTopic { topic: topic.name.clone(), config };
            self.change_topic(step, &topic.name, plan, tally);
        }
    }

    pub(super) fn change_topic(&mut self, step: Step, topic: &str, plan: usize, tally: &mut Tally) {
        let (doing, reason, message) = match &step {
            Step::AddPartitions { total, .. } => (
                "add partitions",
                "AddingPartitions",
                format!("Growing {topic} to {total} partitions"),
            ),
            Step::ConfigureTopic { config, .. } => {
                let names: words::Few = config.keys().collect();
                ("apply its config", "ConfiguringTopic", format!("Setting {names} on {topic}"))
            }
            Step::DeleteTopic { .. } => {
                ("delete it", "DeletingTopic", format!("Deleting {topic}, with its records"))
            }
            _ => ("create it", "CreatingTopic", format!("Creating {topic}")),
        };
        match self.desired.plans[plan].mode {
            Mode::Keep | Mode::Once => {}
            Mode::Pause | Mode::Cancel => return,
            Mode::DryRun => {
                let problem = self.validate(step, plan, (doing, Reason::InvalidConfig), tally);
                return problem.into_iter().for_each(|problem| tally.add_problem(topic, problem));
            }
        }
        let retry = self.memory.retry_state(&step, self.tag(plan), self.now);
        if retry.keeps_being_undone {
            let problem = match self.observed.capabilities.has(Capability::TopicConfigs) {
                true => Problem::undone("what the plan sets on this topic"),
                false => {
                    Problem::persistent(Reason::Conflict, Capability::TopicConfigs.consequence())
                }
            };
            return tally.add_problem(topic, problem);
        }
        match &retry.failure {
            Some(failure) => {
                tally.add_problem(topic, Problem::failed(doing, failure, Reason::InvalidConfig))
            }
            None if retry.due => self.emit(Some(plan), false, reason, message),
            None => {}
        }
        if retry.due {
            self.steps.push(step);
        }
    }
}

fn candidates(snapshot: &Snapshot) -> Vec<Candidate> {
    let mut candidates = BTreeMap::new();
    for broker in snapshot.brokers.iter().filter(|it| snapshot.takes_writes(it.id) && !it.cordoned)
    {
        let (id, rack, node) = (broker.id, broker.rack.clone(), broker.node.clone());
        candidates.insert(id, Candidate { id, rack, node, ..Candidate::default() });
    }
    for partition in &snapshot.partitions {
        for (position, id) in partition.replicas.iter().enumerate() {
            if let Some(candidate) = candidates.get_mut(id) {
                candidate.replicas += 1;
                candidate.preferred += usize::from(position == 0);
            }
        }
    }
    candidates.into_values().collect()
}

/// Kafka gives a setting back as it parsed it: `0.50` as `0.5`, `a, b` as `a,b`, `TRUE` as `true`.
fn means_the_same(a: &str, b: &str) -> bool {
    let same_item = |(a, b): (&str, &str)| {
        let (a, b) = (a.trim(), b.trim());
        match (a.parse::<i128>(), b.parse::<i128>()) {
            (Ok(a), Ok(b)) => a == b,
            _ => a.eq_ignore_ascii_case(b) || a.parse::<f64>().is_ok_and(|a| b.parse() == Ok(a)),
        }
    };
    a.split(',').count() == b.split(',').count() && a.split(',').zip(b.split(',')).all(same_item)
}
