//! Pieces of messages.

use std::fmt::{self, Display};

use crate::{BrokerId, Partition};

/// The reason in the report of a move that is not ours.
pub(crate) const FOREIGN: &str =
    "foreign: another tool started this move, and it is left to finish";

/// Names the first few of any number of things: `a, b, c and 7 more`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Few {
    first: Vec<String>,
    count: usize,
}

impl Few {
    const NAMED: usize = 5;

    pub fn add(&mut self, item: impl Display) {
        if self.first.len() < Self::NAMED {
            self.first.push(item.to_string());
        }
        self.count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// `self`, unless it names nothing.
    pub fn if_any(&self) -> Option<&Self> {
        (!self.is_empty()).then_some(self)
    }
}

impl<T: Display> FromIterator<T> for Few {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut few = Self::default();
        items.into_iter().for_each(|item| few.add(item));
        few
    }
}

impl Display for Few {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.first.join(", "))?;
        match self.count - self.first.len() {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// Displays a partition's name without copying it first.
pub(crate) fn name(partition: &Partition) -> impl Display {
    fmt::from_fn(|f| write!(f, "{}-{}", partition.topic, partition.partition))
}

/// `1 replica`, `2 replicas`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `broker 1`, `brokers 1, 2`.
pub(crate) fn brokers(ids: impl IntoIterator<Item = BrokerId>) -> String {
    let few: Few = ids.into_iter().collect();
    match few.count {
        0 => "no broker".to_owned(),
        1 => format!("broker {few}"),
        _ => format!("brokers {few}"),
    }
}
