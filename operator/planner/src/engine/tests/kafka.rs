//! Kafka's rules for reassignments, elections and throttles, in memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::*;

/// What a broker copies in a second when no throttle holds it.
const FULL_SPEED: u64 = 1 << 30;

#[derive(Clone, Debug, Default)]
pub struct Kafka {
    /// Sorted, with `copied_bytes` for the replicas that moves add.
    pub snapshot: Snapshot,
    pub configs: BTreeMap<String, BTreeMap<String, String>>,
    pub rates: BTreeMap<BrokerId, Throttle>,
    /// The topics that the login may not describe.
    pub hidden: BTreeSet<String>,
    pub bytes_copied: u64,
    pub bytes_copied_unthrottled: u64,
    /// How many replicas reassignments have begun to add.
    pub replicas_added: usize,
}

fn refuse<T>(message: &str) -> Result<T, Failure> {
    Err(Failure { kind: FailureKind::Refused, message: message.to_owned() })
}

fn hiccup<T>(message: &str) -> Result<T, Failure> {
    Err(Failure { kind: FailureKind::Transient, message: message.to_owned() })
}

impl Kafka {
    pub fn new(brokers: BrokerId) -> Self {
        let mut kafka = Self::default();
        (0..brokers).for_each(|id| kafka.add_broker(id));
        kafka
    }

    pub fn add_broker(&mut self, id: BrokerId) {
        let disk = Some(1 << 50);
        self.snapshot.brokers.push(Broker {
            id,
            capacity_bytes: disk,
            free_bytes: disk,
            ..Broker::default()
        });
        self.rates.insert(id, Throttle::default());
    }

    /// Creates a topic, or adds partitions to it.
    pub fn add(
        &mut self,
        topic: &str,
        lists: impl IntoIterator<Item = Vec<BrokerId>>,
        size_bytes: u64,
    ) {
        self.configs.entry(topic.to_owned()).or_default();
        let range = self.snapshot.topic_range(topic);
        let new = (range.len() as i32..).zip(lists).map(|(partition, replicas)| {
            let leader = Some(replicas[0]);
            Partition {
                topic: topic.to_owned(),
                partition,
                replicas,
                size_bytes,
                leader,
                ..Partition::default()
            }
        });
        self.snapshot.partitions.splice(range.end..range.end, new);
    }

    pub fn delete(&mut self, topic: &str) {
        self.snapshot.partitions.retain(|partition| partition.topic != topic);
        self.configs.remove(topic);
    }

    pub fn get(&self, topic: &str, index: i32) -> &Partition {
        self.snapshot.partition(topic, index).unwrap()
    }

    pub fn get_mut(&mut self, topic: &str, index: i32) -> &mut Partition {
        let at = self.snapshot.position(topic, index).unwrap();
        &mut self.snapshot.partitions[at]
    }

    pub fn moving(&self) -> impl Iterator<Item = &Partition> {
        self.snapshot.partitions.iter().filter(|partition| partition.is_moving())
    }

    pub fn kill(&mut self, id: BrokerId) {
        self.snapshot.brokers[id as usize].down = true;
        for p in self.snapshot.partitions.iter_mut().filter(|p| p.is_in_sync(id)) {
            // The last member stays in the ISR, and leads again when it returns.
            let other = p.isr().find(|&other| other != id);
            p.out_of_sync.extend(other.map(|_| id));
            p.leader = if p.leader == Some(id) { other } else { p.leader };
        }
    }

    pub fn revive(&mut self, id: BrokerId) {
        self.snapshot.brokers[id as usize].down = false;
        for p in self.snapshot.partitions.iter_mut().filter(|p| p.is_in_sync(id)) {
            p.leader = p.leader.or(Some(id));
        }
    }

    /// Lets replicas copy, and moves end.
    pub fn run_for(&mut self, time: Duration) {
        let up: BTreeSet<_> =
            self.snapshot.brokers.iter().filter(|b| !b.down).map(|b| b.id).collect();
        let mut sharing = BTreeMap::<BrokerId, u64>::new();
        for p in self.moving() {
            p.adding
                .iter()
                .filter(|&&id| !p.is_in_sync(id))
                .for_each(|&id| *sharing.entry(id).or_default() += 1);
        }
        let over = |rate: u64| (rate as f64 * time.as_secs_f64()).ceil() as u64;
        for at in 0..self.snapshot.partitions.len() {
            let p = &self.snapshot.partitions[at];
            if p.leader.is_none() || (p.out_of_sync.is_empty() && !p.is_moving()) {
                continue;
            }
            let lagging = p.out_of_sync.iter().filter(|id| up.contains(id));
            let lagging: Vec<_> = lagging.map(|&id| (id, self.throttle_on(p, id))).collect();
            let p = &mut self.snapshot.partitions[at];
            p.size_bytes += over(p.bytes_in_per_second);
            for (id, throttle) in lagging {
                let missing = if p.adding.contains(&id) { p.bytes_missing_on(id) } else { 0 };
                let share = throttle.unwrap_or(FULL_SPEED) / sharing.get(&id).unwrap_or(&1);
                let copied = missing.min(over(share));
                self.bytes_copied += copied;
                self.bytes_copied_unthrottled += if throttle.is_none() { copied } else { 0 };
                p.copied_bytes.retain(|(broker, _)| *broker != id);
                if copied == missing {
                    p.out_of_sync.retain(|&broker| broker != id);
                } else {
                    p.copied_bytes.push((id, p.size_bytes - missing + copied));
                }
            }
            complete(p);
        }
    }

    /// A rate does nothing without a list entry, and either side alone holds a copy back.
    fn throttle_on(&self, p: &Partition, follower: BrokerId) -> Option<u64> {
        let side = |list: &str, id: BrokerId, rate: &Option<String>| {
            let entry = format!("{}:{id}", p.partition);
            self.configs[&p.topic].get(list)?.split(',').find(|e| *e == entry || *e == "*")?;
            rate.as_ref()?.parse::<u64>().ok()
        };
        let leader = p.leader?;
        let sending = side(LEADER_THROTTLED_REPLICAS, leader, &self.rates[&leader].leader);
        let fetching = side(FOLLOWER_THROTTLED_REPLICAS, follower, &self.rates[&follower].follower);
        sending.into_iter().chain(fetching).min()
    }

    pub fn apply(&mut self, step: &Step) -> Result<(), Failure> {
        match step {
            Step::Validate(step) => return self.clone().apply(step),
            Step::CreateTopic { topic, .. } if self.configs.contains_key(topic) => {}
            Step::CreateTopic { topic, layout, config } => {
                check_config(config)?;
                let lists = match layout {
                    TopicLayout::Exact(lists) => lists.clone(),
                    TopicLayout::Counted { partitions, replication_factor } => {
                        self.place(0..*partitions, replication_factor.unwrap_or(1))?
                    }
                };
                self.add(topic, lists, 0);
                self.configs.insert(topic.clone(), config.clone());
            }
            Step::DeleteTopic { topic } => self.delete(topic),
            Step::AddPartitions { topic, total, replicas } => {
                let (existing, factor) =
                    (self.snapshot.topic_range(topic).len(), self.get(topic, 0).replicas.len());
                if *total <= existing {
                    return refuse("the topic already has that many");
                }
                let lists =
                    replicas.clone().map_or_else(|| self.place(existing..*total, factor), Ok)?;
                self.add(topic, lists, 0);
            }
            Step::ConfigureTopic { topic, config } => {
                check_config(config)?;
                self.configs.get_mut(topic).unwrap().extend(config.clone());
            }
            Step::ThrottleTopic { topic, lists } => {
                let Some(config) = self.configs.get_mut(topic) else {
                    return hiccup("no such topic");
                };
                let sides = [
                    (LEADER_THROTTLED_REPLICAS, &lists.leader),
                    (FOLLOWER_THROTTLED_REPLICAS, &lists.follower),
                ];
                for (name, list) in sides {
                    config.remove(name);
                    config.extend(list.clone().map(|list| (name.to_owned(), list)));
                }
            }
            Step::ThrottleBroker { broker, rates } => {
                assert!(self.snapshot.is_up(*broker), "a call to dead broker {broker} would hang");
                self.rates.insert(*broker, rates.clone());
            }
            Step::ThrottleDisks { .. } | Step::PlaceReplica { .. } => {
                return refuse("each broker has one disk");
            }
            Step::Reassign { partition, replicas } => return self.reassign(partition, replicas),
            Step::Cancel { partition } => {
                cancel(self.get_mut(&partition.topic, partition.partition))
            }
            Step::Elect { partition } => {
                let first = self.get(&partition.topic, partition.partition).replicas[0];
                let up = self.snapshot.is_up(first);
                let p = self.get_mut(&partition.topic, partition.partition);
                if !(up && p.is_in_sync(first)) {
                    return hiccup("the preferred leader is not available");
                }
                p.leader = Some(first);
            }
        }
        Ok(())
    }

    fn place(
        &self,
        new: std::ops::Range<usize>,
        factor: usize,
    ) -> Result<Vec<Vec<BrokerId>>, Failure> {
        let up: Vec<_> = self.snapshot.brokers.iter().filter(|b| !b.down).map(|b| b.id).collect();
        if factor > up.len() {
            return refuse("too few brokers");
        }
        Ok(new.map(|index| (0..factor).map(|n| up[(index + n) % up.len()]).collect()).collect())
    }

    /// A new target is compared with the whole list of the moment, as in KRaft.
    pub fn reassign(&mut self, key: &PartitionKey, target: &[BrokerId]) -> Result<(), Failure> {
        if target.iter().any(|&id| self.snapshot.broker(id).is_none_or(|broker| broker.cordoned)) {
            return refuse("a broker is unknown or cordoned");
        }
        let p = self.get_mut(&key.topic, key.partition);
        let adding: Vec<_> = target.iter().copied().filter(|id| !p.replicas.contains(id)).collect();
        let mut removing: Vec<_> =
            p.replicas.iter().copied().filter(|id| !target.contains(id)).collect();
        removing.sort_unstable();
        p.replicas = [target, &removing].concat();
        p.out_of_sync.extend(&adding);
        let added = adding.len();
        for (list, new) in [(&mut p.adding, adding), (&mut p.removing, removing)] {
            if !new.is_empty() {
                *list = new;
            }
        }
        complete(p);
        self.replicas_added += added;
        Ok(())
    }

    pub fn observe(&self) -> Observed {
        let mut observed = Observed { snapshot: self.snapshot.clone(), ..Observed::default() };
        for (topic, config) in &self.configs {
            let chosen_min_isr =
                config.get(MIN_INSYNC_REPLICAS).map(|value| value.parse().unwrap());
            observed.topics.insert(
                topic.clone(),
                TopicSettings { overrides: config.clone(), chosen_min_isr, ..Default::default() },
            );
            let range = self.snapshot.topic_range(topic);
            observed.snapshot.partitions[range].iter_mut().for_each(|p| p.min_isr = chosen_min_isr);
        }
        observed.rates = self.rates.clone();
        observed.rates.retain(|&id, _| self.snapshot.is_up(id));
        observed.topics.retain(|topic, _| !self.hidden.contains(topic));
        let Snapshot { brokers, partitions } = &mut observed.snapshot;
        for p in partitions.extract_if(.., |p| self.hidden.contains(&p.topic)) {
            for broker in brokers.iter_mut() {
                broker.may_hide_replicas = broker.down;
                if !broker.down && p.replicas.contains(&broker.id) {
                    *broker.hidden_replicas.entry(p.topic.clone()).or_default() += 1;
                }
            }
        }
        observed
    }

    /// What is seen when every broker's metadata is still `earlier`, and only the list of
    /// reassignments is the controller's.
    pub fn observe_lagging(&self, earlier: &Self) -> Observed {
        let mut observed = self.observe();
        for p in &mut observed.snapshot.partitions {
            let Some(old) = earlier.snapshot.partition(&p.topic, p.partition) else { continue };
            if !p.is_moving() {
                (p.replicas, p.out_of_sync, p.leader) =
                    (old.replicas.clone(), old.out_of_sync.clone(), old.leader);
            } else if p.replicas != old.replicas {
                observed.disputed.insert(p.key());
            }
        }
        observed
    }
}

fn check_config(config: &BTreeMap<String, String>) -> Result<(), Failure> {
    match config.keys().find(|name| !name.contains('.')) {
        Some(name) => refuse(&format!("Unknown topic config name: {name}")),
        None => Ok(()),
    }
}

fn complete(p: &mut Partition) {
    let target = p.target();
    let awaited = if p.adding.len() < p.removing.len() { &target } else { &p.adding };
    if awaited.iter().all(|&id| p.is_in_sync(id)) && target.iter().any(|&id| p.is_in_sync(id)) {
        keep_only(p, target);
    }
}

/// The order of the move stays. With unclean election on, Kafka would go ahead and lose records.
fn cancel(p: &mut Partition) {
    let original = p.original();
    assert!(original.iter().any(|&id| p.is_in_sync(id)), "cancelling {} loses records", p.key());
    keep_only(p, original);
}

fn keep_only(p: &mut Partition, replicas: Vec<BrokerId>) {
    p.out_of_sync.retain(|id| replicas.contains(id));
    p.copied_bytes.retain(|(id, _)| replicas.contains(id));
    (p.replicas, p.adding, p.removing) = (replicas, Vec::new(), Vec::new());
    if p.leader.is_some_and(|leader| !p.replicas.contains(&leader)) {
        let successor = p.isr().next();
        p.leader = successor;
    }
}
