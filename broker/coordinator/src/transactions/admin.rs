//! ListTransactions and DescribeTransactions.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_transactions_response::{
    TopicData, TransactionState as Described,
};
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;
use kafka_protocol::messages::{ListTransactionsRequest, TopicName, TransactionalId};
use kafka_protocol::protocol::StrBytes;
use regex::{Regex, RegexBuilder};

use super::Transactions;
use super::transaction::{STATES, State, Transaction};
use crate::Context;

/// Kafka knows these too, but shows no transaction in them.
const PASSING_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];
const MAX_PATTERN_BYTES: usize = 1 << 20;

/// Which transactions a ListTransactions asks for.
pub struct Filter {
    states: Vec<State>,
    producer_ids: BTreeSet<i64>,
    longer_than_ms: Option<i64>,
    pattern: Option<Regex>,
    /// The names in the request that are no state's.
    pub unknown_states: Vec<StrBytes>,
}

impl Filter {
    /// Fails if the request's pattern is not a regular expression.
    pub fn new(request: &ListTransactionsRequest) -> Result<Self, ResponseError> {
        let names = &request.state_filters;
        let is_wanted = |name: &str| names.is_empty() || names.iter().any(|it| it.as_str() == name);
        let is_known = |name: &str| {
            PASSING_STATES.contains(&name) || STATES.iter().any(|(_, known)| *known == name)
        };
        let pattern = request.transactional_id_pattern.as_deref().filter(|it| !it.is_empty());
        Ok(Self {
            states: STATES.iter().filter(|(_, name)| is_wanted(name)).map(|it| it.0).collect(),
            producer_ids: request.producer_id_filters.iter().map(|id| id.0).collect(),
            longer_than_ms: Some(request.duration_filter).filter(|&ms| ms >= 0),
            pattern: pattern.map(whole_match).transpose()?,
            unknown_states: names.iter().filter(|name| !is_known(name)).cloned().collect(),
        })
    }

    fn passes(&self, unix_ms: i64, id: &str, transaction: &Transaction) -> bool {
        let age_ms = unix_ms.saturating_sub(transaction.started_at_ms);
        self.states.contains(&transaction.state)
            && (self.producer_ids.is_empty()
                || self.producer_ids.contains(&transaction.producer.id))
            && self.longer_than_ms.is_none_or(|ms| age_ms > ms)
            && self.pattern.as_ref().is_none_or(|pattern| pattern.is_match(id))
    }
}

fn whole_match(pattern: &str) -> Result<Regex, ResponseError> {
    let build = |text: &str| RegexBuilder::new(text).size_limit(MAX_PATTERN_BYTES).build();
    // Alone first, or its own brackets could close ours.
    let built = build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    built.map_err(|_| ResponseError::InvalidRegularExpression)
}

impl Transactions {
    pub fn list(&self, cx: Context<'_>, filter: &Filter) -> Vec<Listed> {
        let passing = self.by_id.iter().filter(|(id, it)| filter.passes(cx.unix_ms, id, it));
        let listed = passing.map(|(id, transaction)| {
            Listed::default()
                .with_transactional_id(TransactionalId(id.clone().into()))
                .with_producer_id(transaction.producer.id.into())
                .with_transaction_state(transaction.state.name().into())
        });
        listed.collect()
    }

    /// A transactional id with its partitions.
    pub fn describe(&self, id: &str) -> Result<Described, ResponseError> {
        let transaction = self.by_id.get(id).ok_or(ResponseError::TransactionalIdNotFound)?;
        let topics = transaction.topics.iter().map(|(topic, indexes)| {
            TopicData::default()
                .with_topic(TopicName(topic.clone().into()))
                .with_partitions(indexes.iter().copied().collect())
        });
        Ok(Described::default()
            .with_transactional_id(TransactionalId(id.to_owned().into()))
            .with_transaction_state(transaction.state.name().into())
            .with_transaction_timeout_ms(transaction.timeout_ms)
            .with_transaction_start_time_ms(transaction.started_at_ms)
            .with_producer_id(transaction.producer.id.into())
            .with_producer_epoch(transaction.producer.epoch)
            .with_topics(topics.collect()))
    }
}
