//! The value of `lost.records`: `orders-0:17,orders-3:5`, and then `+N` for losses that did not fit.

use std::collections::BTreeMap;
use std::fmt;

use crate::config::list_items;

pub(crate) const LOST_RECORDS: &str = "lost.records";

/// This many of the longest names fit in a Kafka string.
const MAX_NAMED: usize = 100;

/// The partitions that have lost committed records, or may have.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct LostRecords {
    /// The first offset that may be lost, by the partition's name.
    named: BTreeMap<String, i64>,
    more: u64,
}

impl LostRecords {
    pub fn parse(text: &str) -> Option<Self> {
        let mut lost = Self::default();
        for item in list_items(text) {
            if let Some(more) = item.strip_prefix('+') {
                lost.more = lost.more.saturating_add(more.parse().ok()?);
                continue;
            }
            let (partition, offset) = item.rsplit_once(':')?;
            let (topic, index) = partition.rsplit_once('-')?;
            crate::check_topic_name(topic).ok()?;
            let (index, offset) = (index.parse::<u32>().ok()?, offset.parse::<u64>().ok()?);
            lost.add(format!("{topic}-{index}"), offset.try_into().ok()?);
        }
        Some(lost)
    }

    pub fn add(&mut self, partition: String, offset: i64) {
        if self.named.len() < MAX_NAMED || self.named.contains_key(&partition) {
            let first = self.named.entry(partition).or_insert(i64::MAX);
            *first = offset.clamp(0, *first);
        } else {
            self.more = self.more.saturating_add(1);
        }
    }
}

impl fmt::Display for LostRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = self.named.iter().map(|(partition, offset)| format!("{partition}:{offset}"));
        let more = (self.more > 0).then(|| format!("+{}", self.more));
        f.write_str(&Vec::from_iter(named.chain(more)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_listed_once_with_its_lowest_offset() {
        let mut lost = LostRecords::parse("b-1-2:7, a-0:5").unwrap();
        lost.add("b-1-2".into(), 3);
        lost.add("a-0".into(), 9);
        assert_eq!(lost.to_string(), "a-0:5,b-1-2:3");
    }

    #[test]
    fn the_longest_list_fits_a_kafka_string_and_counts_the_rest() {
        let mut lost = LostRecords::default();
        for index in 0..250 {
            lost.add(format!("{}-{}", "t".repeat(249), i32::MAX - index), i64::MAX);
        }
        let text = lost.to_string();
        assert!(text.ends_with(",+150") && text.len() < i16::MAX as usize);
        assert_eq!(LostRecords::parse(&text), Some(lost));
    }

    #[test]
    fn anything_else_is_no_list() {
        for text in ["orders", "orders:1", "orders-0", "orders-0:-1", "a b-0:1", "-0:1", "+", "+x"]
        {
            assert_eq!(LostRecords::parse(text), None, "{text}");
        }
    }
}
