//! The output of `kafka-topics --describe`.

use std::collections::BTreeMap;

use super::Refusal;
use super::placements::{Collector, NO_OBSERVERS, Word};
use super::text::quoted;

/// The first words of the labels that have two.
const LABEL_HEADS: [&str; 3] = ["Adding ", "Removing ", "Offline "];

pub(super) fn recognises(text: &str) -> bool {
    let is_row = |line: &str| line.contains("Partition:") || line.contains("PartitionCount:");
    text.lines().any(|line| line.trim_start().starts_with("Topic:") && is_row(line))
}

pub(super) fn read(text: &str, found: &mut Collector) -> Result<(), Refusal> {
    // For each topic: the partitions that its header announces, and the rows seen.
    let mut counts: BTreeMap<&str, (i32, i32)> = BTreeMap::new();
    let mut factors = BTreeMap::new();
    let mut at = 0;
    for line in text.split_inclusive('\n') {
        let row = Row { at, line };
        at += line.len();
        if !line.trim_start().starts_with("Topic:") {
            if line.contains("Replicas:") || line.contains("Partition:") {
                return Err(found.refuse(
                    row.at,
                    "this row doesn't begin with `Topic:`; were the lines wrapped?",
                ));
            } else if !line.trim().is_empty() {
                found.note("ignored lines that describe no partition");
            }
            continue;
        }
        let topic = row.required("Topic:", found)?;
        let (announced, seen) = counts.entry(topic.text).or_default();
        if let Some(count) = row.column("PartitionCount:") {
            *announced = found.number(count, "PartitionCount")?;
            factors.insert(topic.text, row.column("ReplicationFactor:").map(|word| word.text));
        } else {
            read_partition(&row, topic, factors.get(topic.text).copied().flatten(), found)?;
            *seen += 1;
        }
    }
    for (topic, (announced, seen)) in
        counts.into_iter().filter(|(_, (announced, seen))| seen < announced)
    {
        found.note(&format!(
            "topic {} has {announced} partitions, but only {seen} are listed",
            quoted(topic)
        ));
    }
    Ok(())
}

fn read_partition(
    row: &Row,
    topic: Word,
    factor: Option<&str>,
    found: &mut Collector,
) -> Result<(), Refusal> {
    // Bad bytes anywhere in the row could hide a label, such as `Removing Replicas:`.
    found.input.check(row.at, row.line)?;
    let partition = row.required("Partition:", found)?;
    let listed = row.required("Replicas:", found)?;
    let mut replicas = brokers(listed);
    // Kafka always prints Isr after Replicas, so without it the list may have lost its end.
    let is_short =
        factor.and_then(|factor| factor.parse().ok()).is_some_and(|n: usize| replicas.len() < n);
    if row.column("Isr:").is_none() && (is_short || !row.line.ends_with('\n')) {
        return Err(
            found.refuse(listed.at, "the row ends before `Isr:`, so its replicas may be cut off")
        );
    }
    if let Some(observers) = row.column("Observers:").filter(|it| !it.text.is_empty()) {
        return Err(found.refuse(observers.at, NO_OBSERVERS));
    }
    let removing = row.column("Removing Replicas:").map(brokers).unwrap_or_default();
    let adding = row.column("Adding Replicas:").map(brokers).unwrap_or_default();
    for broker in removing.iter().chain(&adding) {
        if !replicas.iter().any(|replica| replica.text == broker.text) {
            return Err(found.refuse(
                broker.at,
                format!("{} is not among the row's replicas", quoted(broker.text)),
            ));
        }
    }
    replicas.retain(|replica| !removing.iter().any(|broker| broker.text == replica.text));
    found.add(
        row.at + row.line.len() - row.line.trim_start().len(),
        topic,
        partition,
        &replicas,
        Vec::new(),
    )?;
    if !adding.is_empty() || !removing.is_empty() {
        found.note(&format!("{}-{} was moving; used its target", topic.text, partition.text));
    }
    Ok(())
}

/// One more than a partition can have is enough to refuse the row.
fn brokers(list: Word) -> Vec<Word> {
    let mut at = list.at;
    let words = list.text.split(',').filter(|_| !list.text.is_empty()).map(|piece| {
        let word = Word { at: at + piece.len() - piece.trim_start().len(), text: piece.trim() };
        at += piece.len() + 1;
        word
    });
    words.take(super::placements::MAX_REPLICAS + 1).collect()
}

struct Row<'a> {
    at: usize,
    line: &'a str,
}

impl<'a> Row<'a> {
    /// The text from a label to the next one, which may be nothing.
    fn column(&self, label: &str) -> Option<Word<'a>> {
        let is_label = |&start: &usize| {
            let before = &self.line[..start];
            let is_tail = LABEL_HEADS.iter().any(|head| before.ends_with(head));
            !is_tail && before.chars().next_back().is_none_or(char::is_whitespace)
        };
        let start = self.line.match_indices(label).map(|(start, _)| start).find(is_label)?;
        let rest = self.line[start + label.len()..].trim_start();
        let value = rest.split_once(':').map_or(rest, |(with_next_label, _)| {
            let value = with_next_label.trim_end_matches(|c: char| !c.is_whitespace());
            LABEL_HEADS.iter().find_map(|head| value.strip_suffix(head)).unwrap_or(value)
        });
        Some(Word { at: self.at + self.line.len() - rest.len(), text: value.trim_end() })
    }

    fn required(&self, label: &str, found: &Collector) -> Result<Word<'a>, Refusal> {
        self.column(label)
            .ok_or_else(|| found.refuse(self.at, format!("this row has no `{label}`")))
    }
}
