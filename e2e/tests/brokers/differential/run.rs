//! One cluster's run through the script, and the transcript of its answers.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{BrokerId, Client, Cluster, eventually};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::{self, ApiKey};
use kafka_protocol::protocol::{Request, VersionRange};
use regex::Regex;

/// What two clusters cannot be expected to agree on, and what stands for it in a transcript.
static INCIDENTAL: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let patterns = [
        (r#"error_message: (None|Some\("([^"\\]|\\.)*"\)), "#, ""),
        (r"(, )?unknown_tagged_fields: \{\}", ""),
        (r"throttle_time_ms: 0, ", ""),
        (r"00000000-0000-0000-0000-000000000000", "nil"),
        (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID"),
        (r#"cluster_id: (Some\()?"[\w-]{22}"\)?"#, "cluster_id: ID"),
        (r"controller_id: [012]", "controller_id: LISTED"),
        (r"port: [1-9]\d+", "port: PORT"),
        (r"[A-Z]\w+ \{", "{"),
    ];
    patterns.map(|(pattern, stand_in)| (Regex::new(pattern).expect("it is valid"), stand_in)).into()
});

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Asked {
    pub api: String,
    pub case: String,
    pub version: i16,
}

pub struct Run {
    pub cluster: Cluster,
    pub client: Client,
    /// To broker 0, which takes every request unless a case needs another.
    pub connection: Connection,
    versions: BTreeMap<i16, VersionRange>,
    transcript: BTreeMap<Asked, String>,
    marks: usize,
}

impl Run {
    pub async fn new(cluster: Cluster, versions: BTreeMap<i16, VersionRange>) -> Result<Self> {
        let client = Client::new(&cluster.broker(0).address());
        let connection = client.connect().await?;
        client.create_topic_on("marks", &[&[0]], &[]).await?;
        Ok(Self { cluster, client, connection, versions, transcript: BTreeMap::new(), marks: 0 })
    }

    /// The versions of a request that Evenkeel advertises.
    pub fn versions<R: Request>(&self) -> RangeInclusive<i16> {
        let range = self.versions[&R::KEY];
        range.min.max(R::VERSIONS.min)..=range.max
    }

    /// Sends a request and notes its answer, once `tidy` has put in order what has no fixed order.
    pub async fn ask<R: Request>(
        &mut self,
        case: &str,
        version: i16,
        request: &R,
        tidy: impl FnOnce(&mut R::Response),
    ) -> Result<()>
    where
        R::Response: Debug,
    {
        let sent = self.connection.send_at(version, request).await;
        let mut answer = sent.with_context(|| format!("{case}, at version {version}"))?;
        tidy(&mut answer);
        self.note::<R>(case, version, answer);
        Ok(())
    }

    /// Notes an answer, or something that a request of this kind brought about.
    pub fn note<R: Request>(&mut self, case: &str, version: i16, answer: impl Debug) {
        let mut text = format!("{answer:?}");
        for (pattern, stand_in) in INCIDENTAL.iter() {
            text = pattern.replace_all(&text, *stand_in).into_owned();
        }
        let api = format!("{:?}", ApiKey::try_from(R::KEY).expect("a request has a known key"));
        let earlier = self.transcript.insert(Asked { api, case: case.into(), version }, text);
        assert!(earlier.is_none(), "two cases are named {case:?}");
    }

    /// Waits until every running broker knows of every change made so far. Changes reach a broker
    /// in order, so it is enough to make one more and wait for that.
    pub async fn settle(&mut self) -> Result<()> {
        self.marks += 1;
        let mark = self.marks.to_string();
        self.client.set_topic_configs("marks", &[("delete.retention.ms", &mark)]).await?;
        for id in self.cluster.running() {
            let mut connection = Client::new(&self.cluster.broker(id).address()).connect().await?;
            eventually("the broker has the latest metadata", async || {
                let set = super::configs::set_on_topic(&mut connection, "marks").await?;
                ensure!(set.get("delete.retention.ms") == Some(&mark), "broker {id} has {set:?}");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    pub fn into_transcript(self) -> BTreeMap<Asked, String> {
        self.transcript
    }
}

/// For an answer that needs no tidying.
pub fn as_is<T>(_: &mut T) {}

pub fn ids(brokers: &[BrokerId]) -> Vec<messages::BrokerId> {
    brokers.iter().map(|&id| id.into()).collect()
}
