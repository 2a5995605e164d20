//! What brokers ask each other about tiering, backups and restores.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use evenkeel_coordinator::groups::SavedOffset;
use evenkeel_metadata::{BrokerId, ClusterState, PartitionId};
use evenkeel_peer::{Channel, Inbound, Rpc};
use evenkeel_tier::{Claim, Fenced, Segment, SegmentId};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Tiering;
use super::activation::FindMarker;
use super::backup::{
    Cut, CutLogs, CutOffsets, HoldCommits, ReleaseCommits, ResumeCompaction, Secure, Secured,
};
use super::catalog::{ChangeCatalog, ClaimPartition, FindMissing, FindUnused};
use super::restore::{LoadLogs, LoadOffsets};

/// Every request is answered by then, so that silence means a lost connection.
const ANSWER_LIMIT: Duration = Duration::from_millis(2500);

/// A request with the type of its answer.
pub(super) trait Call: Into<TieringRequest> {
    type Answer;
    fn answer(response: TieringResponse) -> Option<Self::Answer>;
}

/// Lists each request with its answer. Its `handle` makes that. New ones go at the end.
macro_rules! calls {
    ($($name:ident -> $answer:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        pub(super) enum TieringRequest { $($name($name),)* }

        #[derive(Serialize, Deserialize)]
        pub(super) enum TieringResponse { $($name($answer),)* }

        $(
            impl From<$name> for TieringRequest {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }

            impl Call for $name {
                type Answer = $answer;

                fn answer(response: TieringResponse) -> Option<$answer> {
                    let TieringResponse::$name(answer) = response else { return None };
                    Some(answer)
                }
            }
        )*

        impl TieringRequest {
            async fn handle(self, tiering: &Arc<Tiering>) -> anyhow::Result<TieringResponse> {
                match self {
                    $(Self::$name(request) => request.handle(tiering).await.map(TieringResponse::$name),)*
                }
            }
        }
    };
}

calls! {
    FindMarker -> (),
    ClaimPartition -> Result<Claim, Fenced>,
    ChangeCatalog -> Result<(), Fenced>,
    FindUnused -> Vec<SegmentId>,
    HoldCommits -> (),
    ReleaseCommits -> (),
    CutOffsets -> Vec<SavedOffset>,
    CutLogs -> Vec<(PartitionId, Cut)>,
    Secure -> Vec<(PartitionId, Secured)>,
    LoadLogs -> Vec<PartitionId>,
    LoadOffsets -> (),
    ResumeCompaction -> (),
    FindMissing -> Option<Arc<Segment>>,
}

impl Rpc for TieringRequest {
    type Response = Result<TieringResponse, String>;
    const CHANNEL: Channel = Channel::Tiering;
    const SILENCE_LIMIT: Duration = Duration::from_secs(4);
}

impl Tiering {
    /// Asks a broker, which may be this one. After an error, the request may still take effect.
    pub(super) async fn call<C: Call>(
        self: &Arc<Self>,
        to: BrokerId,
        request: C,
    ) -> anyhow::Result<C::Answer> {
        let response = match to == self.replicas.me {
            true => self.clone().handle(request.into()).await,
            false => (self.links.call_broker(to, request.into()).await)
                .with_context(|| format!("broker {to} doesn't answer"))?,
        };
        C::answer(response.map_err(|why| anyhow!(why))?).context("the answer is another request's")
    }

    /// Answers another broker until its connection ends.
    pub async fn serve(self: Arc<Self>, inbound: Inbound) -> io::Result<()> {
        inbound.serve(|request: TieringRequest| self.clone().handle(request)).await
    }

    /// Boxed, since handling one request may make another.
    fn handle(
        self: Arc<Self>,
        request: TieringRequest,
    ) -> BoxFuture<'static, Result<TieringResponse, String>> {
        async move {
            match timeout(ANSWER_LIMIT, request.handle(&self)).await {
                Ok(outcome) => outcome.map_err(|error| format!("{error:#}")),
                Err(_) => Err(format!("broker {} took too long", self.replicas.me)),
            }
        }
        .boxed()
    }
}

pub(super) fn leader_of(cluster: &ClusterState, id: PartitionId) -> anyhow::Result<BrokerId> {
    let leader = cluster.partition(id).and_then(|partition| partition.leader);
    leader.with_context(|| format!("{} has no leader", cluster.partition_name(id)))
}

/// Sorts what is to be asked of partitions by their leaders. Those without one are left out.
pub(super) fn by_leader<T>(
    cluster: &ClusterState,
    items: impl IntoIterator<Item = (PartitionId, T)>,
) -> BTreeMap<BrokerId, Vec<(PartitionId, T)>> {
    let mut sorted = BTreeMap::<_, Vec<_>>::new();
    for (id, item) in items {
        if let Some(leader) = cluster.partition(id).and_then(|partition| partition.leader) {
            sorted.entry(leader).or_default().push((id, item));
        }
    }
    sorted
}
