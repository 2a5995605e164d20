//! Sorts steps into the order in which they are taken, and cuts them to the size of a request.

use evenkeel_planner::{Step, TopicLayout};

/// Kafka's controller refuses a request that makes more than 10,000 records.
pub(super) const RECORDS_AT_ONCE: usize = 2_000;

/// The kinds of step, in the order in which they are taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StepKind {
    Create,
    Delete,
    Grow,
    Configure,
    ThrottleTopic,
    ThrottleBroker,
    Cancel,
    PlaceReplica,
    Reassign,
    Elect,
}

/// The step that is meant, and whether it is only to be validated.
pub(super) fn unwrapped(step: &Step) -> (&Step, bool) {
    match step {
        Step::Validate(step) => (step, true),
        _ => (step, false),
    }
}

/// The indexes of the steps, by kind and by whether they are only validated, cut to the size of a request.
pub(super) fn batches(steps: &[Step]) -> Vec<((StepKind, bool), Vec<usize>)> {
    let classify = |step| {
        let (kind, records) = kind_and_records(step);
        ((kind, unwrapped(step).1), records)
    };
    let mut sorted: Vec<_> = steps.iter().map(classify).zip(0..).collect();
    sorted.sort_by_key(|((kind, _), _)| *kind);
    let (mut batches, mut load) = (Vec::<(_, Vec<usize>)>::new(), 0);
    for ((kind, records), at) in sorted {
        load += records;
        match batches.last_mut() {
            Some((last, indexes)) if *last == kind && load <= RECORDS_AT_ONCE => indexes.push(at),
            _ => {
                batches.push((kind, vec![at]));
                load = records;
            }
        }
    }
    batches
}

fn kind_and_records(step: &Step) -> (StepKind, usize) {
    match step {
        Step::Validate(step) => kind_and_records(step),
        Step::CreateTopic { layout, config, .. } => {
            let partitions = match layout {
                TopicLayout::Counted { partitions, .. } => *partitions,
                TopicLayout::Exact(lists) => lists.len(),
            };
            (StepKind::Create, 1 + partitions + config.len())
        }
        Step::DeleteTopic { .. } => (StepKind::Delete, 1),
        Step::AddPartitions { total, .. } => (StepKind::Grow, *total),
        Step::ConfigureTopic { config, .. } => (StepKind::Configure, config.len()),
        Step::ThrottleTopic { .. } => (StepKind::ThrottleTopic, 2),
        Step::ThrottleBroker { .. } | Step::ThrottleDisks { .. } => (StepKind::ThrottleBroker, 0),
        Step::PlaceReplica { .. } => (StepKind::PlaceReplica, 100),
        Step::Cancel { .. } => (StepKind::Cancel, 1),
        Step::Reassign { .. } => (StepKind::Reassign, 1),
        Step::Elect { .. } => (StepKind::Elect, 1),
    }
}
