//! Finds the replicas of topics that the login may not describe.
//!
//! Metadata leaves those topics out without a word, but DescribeLogDirs lists every replica.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use evenkeel_planner::{Broker, BrokerId, Snapshot};
use kafka_protocol::{
    ResponseError,
    messages::{MetadataRequest, metadata_request::MetadataRequestTopic},
};
use tokio::time::Instant;

use crate::{Admin, Error, configs::topic_name};

/// A login that may describe every topic is told that this one doesn't exist. Any other is denied.
const NO_SUCH_TOPIC: &str = "0-no-such-topic-evenkeel";

/// Kafka logs each denial, so one is cached for this long.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// When the login was last denied each topic.
pub(crate) type Denials = BTreeMap<String, Instant>;

impl Admin {
    /// Keeps, of the replicas that brokers list and Metadata lacks, those whose topic is denied. The
    /// others belong to topics that were created or deleted between the two requests.
    pub(crate) async fn confirm_hidden(
        &self,
        snapshot: &mut Snapshot,
        source_broker: BrokerId,
    ) -> Result<(), Error> {
        let is_unlisted = |b: &Broker| b.disks.is_empty() || b.disks.iter().any(|d| d.failed);
        let mut names: BTreeSet<_> =
            snapshot.brokers.iter().flat_map(|b| b.hidden_replicas.keys().cloned()).collect();
        if snapshot.brokers.iter().any(is_unlisted) {
            names.insert(NO_SUCH_TOPIC.to_owned());
        }
        let denied = self.denied(names, source_broker).await?;
        for broker in &mut snapshot.brokers {
            broker.hidden_replicas.retain(|topic, _| denied.contains(topic));
            broker.may_hide_replicas = is_unlisted(broker) && !denied.is_empty();
        }
        Ok(())
    }

    async fn denied(
        &self,
        names: BTreeSet<String>,
        source_broker: BrokerId,
    ) -> Result<BTreeSet<String>, Error> {
        let (mut denied, unsure): (BTreeSet<_>, BTreeSet<_>) = {
            let mut denials = self.denials.lock();
            denials.retain(|_, at| at.elapsed() < ASK_AGAIN_AFTER);
            names.into_iter().partition(|name| denials.contains_key(name))
        };
        if unsure.is_empty() {
            return Ok(denied);
        }
        let topic =
            |name: &String| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_allow_auto_topic_creation(false)
            .with_topics(Some(unsure.iter().map(topic).collect()));
        for topic in self.pool.ask(&self.pool.node(source_broker).await?, &request).await?.topics {
            if topic.error_code == ResponseError::TopicAuthorizationFailed.code()
                && let Some(name) = topic.name
            {
                self.denials.lock().insert(name.to_string(), Instant::now());
                denied.insert(name.to_string());
            }
        }
        Ok(denied)
    }
}
