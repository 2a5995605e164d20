//! What became of each transaction, and what `read_committed` consumers saw of it.

use std::collections::{BTreeMap, BTreeSet};

/// What a transaction's producer knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It has not asked to commit.
    Uncommitted,
    /// It asked, and has no answer.
    InDoubt,
    Committed,
}

/// Transactions are known by their numbers, in the order in which they began.
#[derive(Default)]
pub struct Transactions {
    all: Vec<Transaction>,
    by_value: BTreeMap<String, usize>,
}

struct Transaction {
    fate: Fate,
    /// When it last changed.
    fate_ms: i64,
    values: Vec<String>,
    /// The group for which it commits its own number as an offset.
    group: Option<String>,
}

impl Transactions {
    pub fn begin(&mut self) -> usize {
        self.all.push(Transaction {
            fate: Fate::Uncommitted,
            fate_ms: 0,
            values: Vec::new(),
            group: None,
        });
        self.all.len() - 1
    }

    pub fn add_value(&mut self, number: usize, value: &str) {
        self.all[number].values.push(value.to_owned());
        self.by_value.insert(value.to_owned(), number);
    }

    pub fn add_offset(&mut self, number: usize, group: &str) {
        self.all[number].group = Some(group.to_owned());
    }

    pub fn set_fate(&mut self, number: usize, fate: Fate) {
        (self.all[number].fate, self.all[number].fate_ms) = (fate, evenkeel_host::unix_ms());
    }

    pub fn committed(&self) -> usize {
        self.all.iter().filter(|it| it.fate == Fate::Committed).count()
    }

    pub fn groups(&self) -> BTreeSet<String> {
        self.all.iter().filter_map(|it| it.group.clone()).collect()
    }

    /// A `read_committed` consumer was shown this value.
    pub fn check_read(&self, value: &str) {
        if let Some(&number) = self.by_value.get(value) {
            assert!(
                self.all[number].fate != Fate::Uncommitted,
                "transaction {number} was read, though nobody committed it"
            );
        }
    }

    /// Checks all that a `read_committed` consumer can read, and the groups' offsets, once every
    /// transaction has ended. Those that committed before `due_ms` must be there, and offsets stop at
    /// `end`. Returns how many records of each were read.
    pub fn check_until(
        &self,
        read: &BTreeSet<String>,
        offsets: &BTreeMap<String, Option<i64>>,
        due_ms: i64,
        end: i64,
    ) -> Vec<usize> {
        read.iter().for_each(|value| self.check_read(value));
        let mut due_offsets = BTreeMap::new();
        let mut counts = Vec::new();
        for (number, Transaction { fate, fate_ms, values, group }) in self.all.iter().enumerate() {
            let (count, all) =
                (values.iter().filter(|value| read.contains(*value)).count(), values.len());
            assert!(
                count == all || count == 0 && (*fate != Fate::Committed || *fate_ms >= due_ms),
                "{count} of the {all} records of transaction {number} can be read, and it is {fate:?}"
            );
            due_offsets.extend(
                group.as_ref().filter(|_| count > 0).map(|group| (group, end.min(number as i64))),
            );
            counts.push(count);
        }
        for (group, found) in offsets {
            let due = due_offsets.get(group).copied();
            assert!(
                *found == due,
                "group {group} has the offset {found:?}, and transaction {due:?} committed last"
            );
        }
        counts
    }
}
