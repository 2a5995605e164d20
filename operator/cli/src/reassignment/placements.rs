//! Checks and gathers placements, whichever form they were read from.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use evenkeel_crds::{PartitionPlanSpec, Placement, PlanMode};

use super::text::{Decoded, NO_POINT, READ_WHOLE, position, quoted, whole};
use super::{Position, Reassignment, Refusal};

/// Far more than any partition has. It bounds the work that one entry can cause.
pub(super) const MAX_REPLICAS: usize = 1000;
const MAX_NOTES: usize = 20;
pub(super) const NO_OBSERVERS: &str =
    "observers are not supported: they would become full replicas";

/// A piece of the input, and where it is.
#[derive(Clone, Copy)]
pub(super) struct Word<'a> {
    pub at: usize,
    pub text: &'a str,
}

pub(super) struct Collector<'t> {
    /// All but the placements.
    pub spec: PartitionPlanSpec,
    placements: BTreeMap<(String, i32), (usize, Placement)>,
    pub notes: Vec<String>,
    pub input: &'t Decoded,
}

impl<'t> Collector<'t> {
    pub fn new(input: &'t Decoded) -> Self {
        let spec = PartitionPlanSpec { mode: PlanMode::Once, ..PartitionPlanSpec::default() };
        Self { spec, placements: BTreeMap::new(), notes: Vec::new(), input }
    }

    pub fn refuse(&self, at: usize, cause: impl Into<String>) -> Refusal {
        position(&self.input.text, at).refuse(cause)
    }

    /// Adds a note, unless it is there already.
    pub fn note(&mut self, note: &str) {
        if self.notes.len() <= MAX_NOTES && !self.notes.iter().any(|earlier| earlier == note) {
            let is_last = self.notes.len() == MAX_NOTES;
            self.notes.push(if is_last { "and more of the kind" } else { note }.to_owned());
        }
    }

    /// Reads plain decimal digits. A leading zero may mean octal, so it is refused.
    pub fn number(&self, word: Word, what: &str) -> Result<i32, Refusal> {
        let digits = whole(word.text);
        let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit())
            && (digits == "0" || !digits.starts_with('0'));
        digits.parse().ok().filter(|_| is_plain).ok_or_else(|| {
            let found = quoted(word.text);
            self.refuse(
                word.at,
                format!("{what} must be a whole number from 0 to {}, not {found}", i32::MAX),
            )
        })
    }

    pub fn add(
        &mut self,
        at: usize,
        topic: Word,
        partition: Word,
        replicas: &[Word],
        log_dirs: Vec<String>,
    ) -> Result<(), Refusal> {
        self.input.check(topic.at, topic.text)?;
        check_topic_name(topic.text).map_err(|cause| self.refuse(topic.at, cause))?;
        if partition.text.contains('.') {
            self.note(READ_WHOLE);
        }
        let partition = self.number(partition, "a partition")?;
        let name = || format!("{}-{partition}", topic.text);
        if replicas.is_empty() || replicas.len() > MAX_REPLICAS {
            let count = if replicas.is_empty() { "no" } else { "too many" };
            return Err(self.refuse(at, format!("{} has {count} replicas", name())));
        }
        let mut ids = Vec::with_capacity(replicas.len());
        for &replica in replicas {
            let id = self.number(replica, "a broker id")?;
            if replica.text.contains('.') {
                return Err(self.refuse(replica.at, NO_POINT));
            }
            if ids.contains(&id) {
                let cause = format!(
                    "{} lists broker {id} twice; name another broker, or remove one",
                    name()
                );
                return Err(self.refuse(replica.at, cause));
            }
            ids.push(id);
        }

        let placement =
            Placement { topic: topic.text.to_owned(), partition, replicas: ids, log_dirs };
        let (first_at, first) = match self.placements.entry((topic.text.to_owned(), partition)) {
            Entry::Occupied(first) => first.get().clone(),
            Entry::Vacant(vacant) => {
                vacant.insert((at, placement));
                return Ok(());
            }
        };
        if first != placement {
            let (name, there) = (name(), position(&self.input.text, first_at));
            let cause = match first.replicas == placement.replicas {
                true => format!("{name} has other log directories here than at {there}"),
                false => format!(
                    "{name} is {:?} here, but {:?} at {there}",
                    placement.replicas, first.replicas
                ),
            };
            return Err(self.refuse(at, format!("{cause}; keep only one")));
        }
        self.note(&format!("{} is listed twice with the same replicas; merged them", name()));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Reassignment, Refusal> {
        if self.placements.is_empty() && self.spec.topics.is_empty() && self.spec.balance.is_none()
        {
            return Err(Position::START.refuse("it lists no partitions, so there is nothing to do"));
        }
        self.spec.partitions = self.placements.into_values().map(|(_, it)| it).collect();
        Ok(Reassignment { spec: self.spec, notes: self.notes })
    }
}

/// Accepts the names that Kafka's `Topic.validate` does.
pub(crate) fn check_topic_name(name: &str) -> Result<(), String> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.bytes().all(is_legal) && name.len() <= 249 && !["", ".", ".."].contains(&name) {
        return Ok(());
    }
    Err(format!(
        "{} is no topic name: those have 1 to 249 of the characters a-z A-Z 0-9 . _ -",
        quoted(name)
    ))
}
