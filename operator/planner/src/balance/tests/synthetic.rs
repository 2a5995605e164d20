//! Seeded, heavy-tailed clusters, for the tests and the benchmark.

use std::collections::BTreeSet;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Broker, BrokerId, Partition, Snapshot};

/// A cluster as Kafka would have filled it, at the moment that brokers join or leave.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// How many brokers each rack had. A single rack is unnamed.
    pub racks: &'static [usize],
    /// How many empty brokers join each rack.
    pub joining: &'static [usize],
    /// How many of each rack's brokers are drained.
    pub leaving: &'static [usize],
    pub partitions: usize,
    /// Each topic takes one of these.
    pub replication_factors: &'static [usize],
    /// The standard deviation of the logarithm of topics' sizes. At 1.5, the largest tenth of the
    /// partitions holds about two thirds of the bytes.
    pub tail: f64,
    /// Whether topics are read, some far more than others, and some crowd on a few brokers.
    pub skewed: bool,
}

impl Scenario {
    pub const fn of(racks: &'static [usize], partitions: usize) -> Self {
        Self {
            racks,
            joining: &[],
            leaving: &[],
            partitions,
            replication_factors: &[3],
            tail: 1.5,
            skewed: false,
        }
    }

    pub const fn skewed(self) -> Self {
        Self { skewed: true, ..self }
    }

    pub const fn joined_by(self, joining: &'static [usize]) -> Self {
        Self { joining, ..self }
    }

    pub const fn left_by(self, leaving: &'static [usize]) -> Self {
        Self { leaving, ..self }
    }

    /// The snapshot, and the brokers to drain.
    pub fn build(&self, seed: u64) -> (Snapshot, BTreeSet<BrokerId>) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut brokers = Vec::new();
        let old = self.add_brokers(&mut brokers, self.racks);
        self.add_brokers(&mut brokers, self.joining);
        let leaving = old.iter().zip(self.leaving).flat_map(|(rack, &count)| &rack[..count]);

        let mut partitions = Vec::new();
        while partitions.len() < self.partitions {
            self.add_topic(&mut partitions, &old, &mut random);
        }
        partitions.truncate(self.partitions);
        if self.skewed {
            let topics = partitions.chunk_by_mut(|a, b| a.topic == b.topic);
            topics.for_each(|topic| skew(topic, &old, &mut random));
        }
        (Snapshot { brokers, partitions }, leaving.copied().collect())
    }

    fn add_brokers(&self, brokers: &mut Vec<Broker>, counts: &[usize]) -> Vec<Vec<BrokerId>> {
        let mut add = |rack: usize| {
            let id = brokers.len() as BrokerId;
            let rack = (self.racks.len() > 1).then(|| char::from(b'a' + rack as u8).to_string());
            brokers.push(Broker { id, rack, ..Broker::default() });
            id
        };
        counts.iter().enumerate().map(|(rack, &n)| (0..n).map(|_| add(rack)).collect()).collect()
    }

    /// Topics differ in size and, apart from that, in retention; partitions differ by their keys.
    fn add_topic(
        &self,
        all: &mut Vec<Partition>,
        racks: &[Vec<BrokerId>],
        random: &mut ChaCha8Rng,
    ) {
        let topic = format!("topic-{:06}", all.len());
        let count = *[1, 1, 3, 3, 6, 6, 12, 12, 24, 50].choose(random).expect("not empty");
        let factor = *self.replication_factors.choose(random).expect("not empty");
        let size = 5e8 * log_normal(random, self.tail);
        let retention_seconds = 86_400.0 * log_normal(random, 1.0);
        for partition in 0..count {
            let size = size * log_normal(random, 0.6);
            all.push(Partition {
                topic: topic.clone(),
                partition,
                replicas: place(racks, factor, random),
                size_bytes: size as u64,
                bytes_in_per_second: (size / retention_seconds * log_normal(random, 0.3)) as u64,
                ..Partition::default()
            });
        }
    }
}

/// A fifth of the topics are not read, and the others by a log-normal number of groups. A tenth are
/// on half of the brokers, and led by as few as can be.
fn skew(topic: &mut [Partition], racks: &[Vec<BrokerId>], random: &mut ChaCha8Rng) {
    let groups = if random.random_ratio(1, 5) { 0.0 } else { 2.0 * log_normal(random, 1.0) };
    for partition in topic.iter_mut() {
        partition.bytes_out_per_second = (partition.bytes_in_per_second as f64 * groups) as u64;
    }
    if random.random_ratio(1, 10) {
        let factor = topic[0].replicas.len();
        let half = |rack: &Vec<BrokerId>| {
            let count = rack.len().div_ceil(2).max(factor.div_ceil(racks.len()));
            rack.choose_multiple(random, count).copied().collect()
        };
        let few: Vec<Vec<BrokerId>> = racks.iter().map(half).collect();
        for partition in topic {
            partition.replicas = place(&few, factor, random);
            partition.replicas.sort_unstable();
        }
    }
}

/// Takes a random broker from each rack in turn.
fn place(racks: &[Vec<BrokerId>], factor: usize, random: &mut ChaCha8Rng) -> Vec<BrokerId> {
    let mut racks: Vec<&Vec<BrokerId>> = racks.iter().filter(|rack| !rack.is_empty()).collect();
    racks.shuffle(random);
    let mut replicas = Vec::new();
    for rack in racks.iter().cycle() {
        if replicas.len() == factor {
            break;
        }
        let free: Vec<BrokerId> =
            rack.iter().copied().filter(|id| !replicas.contains(id)).collect();
        replicas.extend(free.choose(random));
    }
    replicas
}

fn log_normal(random: &mut ChaCha8Rng, sigma: f64) -> f64 {
    let radius = (-2.0 * (1.0 - random.random::<f64>()).ln()).sqrt();
    (sigma * radius * (std::f64::consts::TAU * random.random::<f64>()).cos()).exp()
}
