//! Carries out steps, each kind in as few requests as it can.

mod batches;
mod moves;
mod topics;

use std::collections::HashMap;

use evenkeel_planner::{BrokerId, Failure, PartitionKey, Step};
use futures::future::join_all;
use kafka_protocol::messages;

use self::batches::{RECORDS_AT_ONCE, StepKind, batches, unwrapped};
use crate::{Admin, Error};

type StepResult = Result<(), Failure>;

/// The results of one request, by topic and partition. A whole topic has partition 0.
type ResultsByKey = HashMap<PartitionKey, Result<(), Error>>;

impl Admin {
    /// Carries out steps, and says for each how it went. No move starts unless the throttles of the
    /// same call that cover it are in place.
    pub async fn apply(&self, steps: &[Step]) -> Vec<Result<(), Failure>> {
        let mut outcomes: Vec<StepResult> = vec![Ok(()); steps.len()];
        let mut unset: Vec<(&Step, Failure)> = Vec::new();
        for ((kind, validate_only), mut indexes) in batches(steps) {
            indexes.retain(|&at| {
                let missing = unset.iter().find(|(throttle, _)| throttle.covers(&steps[at]));
                if let Some((_, failure)) = missing {
                    outcomes[at] = Err(failure.clone());
                }
                missing.is_none()
            });
            if indexes.is_empty() {
                continue;
            }
            let batch: Vec<_> = indexes.iter().map(|&at| unwrapped(&steps[at]).0).collect();
            if matches!(kind, StepKind::Configure | StepKind::ThrottleTopic) {
                batch.iter().for_each(|step| self.rota.lock().note_change(result_key(step).topic));
            }
            let results = self.apply_batch(kind, &batch, validate_only).await;
            for (at, result) in indexes.into_iter().zip(results) {
                let needed = match kind {
                    StepKind::ThrottleTopic | StepKind::ThrottleBroker => {
                        Some("setting its throttle")
                    }
                    StepKind::PlaceReplica => Some("choosing its disk"),
                    _ => None,
                };
                if let (Some(doing), Err(failure)) = (needed, &result) {
                    let message = format!("{doing} failed: {}", failure.message);
                    unset.push((&steps[at], Failure { message, ..*failure }));
                }
                outcomes[at] = result;
            }
        }
        outcomes
    }

    /// Elects first replicas; or, if `unclean`, any live replica of a leaderless partition, which
    /// may lose records (KIP-460). A partition that needs no election is no failure.
    pub async fn elect(
        &self,
        partitions: &[PartitionKey],
        unclean: bool,
    ) -> Vec<Result<(), Failure>> {
        let mut outcomes = Vec::with_capacity(partitions.len());
        for batch in partitions.chunks(RECORDS_AT_ONCE) {
            outcomes.extend(result_of_each(
                batch.iter().cloned(),
                self.elect_batch(batch, unclean).await,
            ));
        }
        outcomes
    }

    async fn apply_batch(
        &self,
        kind: StepKind,
        batch: &[&Step],
        validate_only: bool,
    ) -> Vec<StepResult> {
        let keys: Vec<_> = batch.iter().map(|step| result_key(step)).collect();
        let by_key = match kind {
            StepKind::Create => self.create_topics(batch, validate_only).await,
            StepKind::Delete if validate_only => self.may_delete(&keys).await,
            StepKind::Delete => self.delete_topics(&keys).await,
            StepKind::Grow => self.add_partitions(batch, validate_only).await,
            StepKind::Configure | StepKind::ThrottleTopic => {
                self.configure_topics(batch, validate_only).await
            }
            // These requests have no such flag, but even an empty one needs the permission.
            StepKind::Cancel | StepKind::Reassign | StepKind::Elect if validate_only => {
                let allowed = self.reassign(&[]).await.map(drop).map_err(|error| error.failure());
                return vec![allowed; batch.len()];
            }
            StepKind::Cancel | StepKind::Reassign => self.reassign(batch).await,
            StepKind::Elect => self.elect_batch(&keys, false).await,
            StepKind::ThrottleBroker | StepKind::PlaceReplica => {
                let calls =
                    Vec::from_iter(batch.iter().map(|step| self.ask_broker(step, validate_only)));
                let results = join_all(calls).await.into_iter();
                return results.map(|result| result.map_err(|error| error.failure())).collect();
            }
        };
        result_of_each(keys, by_key)
    }
}

/// The key of a step's result in a response.
fn result_key(step: &Step) -> PartitionKey {
    match step {
        Step::Validate(step) => result_key(step),
        Step::CreateTopic { topic, .. }
        | Step::DeleteTopic { topic }
        | Step::AddPartitions { topic, .. }
        | Step::ConfigureTopic { topic, .. }
        | Step::ThrottleTopic { topic, .. } => whole(topic),
        Step::ThrottleBroker { broker, .. } | Step::ThrottleDisks { broker, .. } => {
            PartitionKey::new("", *broker)
        }
        Step::Reassign { partition, .. }
        | Step::PlaceReplica { partition, .. }
        | Step::Cancel { partition }
        | Step::Elect { partition } => partition.clone(),
    }
}

fn whole(topic: &str) -> PartitionKey {
    PartitionKey::new(topic, 0)
}

/// Gives each key its own result, or the failure of the whole request.
fn result_of_each(
    keys: impl IntoIterator<Item = PartitionKey>,
    by_key: Result<ResultsByKey, Error>,
) -> Vec<StepResult> {
    let outcome = |key| match by_key.as_ref().map(|by_key| by_key.get(&key)) {
        Ok(Some(Ok(()))) => Ok(()),
        Ok(Some(Err(error))) | Err(error) => Err(error.failure()),
        Ok(None) => Err(Error::Incomplete.failure()),
    };
    keys.into_iter().map(outcome).collect()
}

fn ids(ids: &[BrokerId]) -> Vec<messages::BrokerId> {
    ids.iter().copied().map(messages::BrokerId).collect()
}
