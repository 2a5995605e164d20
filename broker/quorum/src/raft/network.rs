//! Raft's messages: sending them for openraft, and answering them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use evenkeel_peer::{Channel, Inbound, Links, PeerId, Rpc};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use serde::{Deserialize, Serialize};

use super::RaftNode;
use super::committed::{Committed, CommittedStore};
use super::machine::has_replaced;
use super::reversion::Reversions;
use super::types::{LogId, RaftEntry, Snapshot, Types, Vote};

/// Variants are only ever added at the end.
#[derive(Serialize, Deserialize)]
pub enum RaftRequest {
    Append {
        vote: Vote,
        after: Option<LogId>,
        entries: Vec<RaftEntry>,
        committed: Option<LogId>,
    },
    Install {
        vote: Vote,
        snapshot: Snapshot,
    },
    Vote {
        vote: Vote,
        last: Option<LogId>,
        is_transfer: bool,
    },
    PreVote {
        vote: Vote,
        last: Option<LogId>,
    },
    Transfer {
        vote: Vote,
        to: PeerId,
        last: Option<LogId>,
    },
    /// Asks whether the voter, too, has lost the leader that `vote` names, and would elect the sender.
    FastPreVote {
        vote: Vote,
        last: Option<LogId>,
    },
    /// The leader is alive. Unlike openraft's own heartbeat, this never waits for anyone's disk.
    Heartbeat(Vote),
}

impl RaftRequest {
    /// Where the log of a member that asks for votes ends.
    fn candidates_last(&self) -> Option<Option<LogId>> {
        match self {
            Self::Vote { last, .. }
            | Self::PreVote { last, .. }
            | Self::FastPreVote { last, .. } => Some(*last),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum RaftResponse {
    Yes,
    No,
    /// The entry that the new ones follow is not in the log.
    Conflict,
    /// The answering member's vote: after a snapshot, or because it is higher than the sender's.
    Holds(Vote),
    Ballot {
        vote: Vote,
        granted: bool,
        last: Option<LogId>,
    },
}

impl Rpc for RaftRequest {
    type Response = RaftResponse;
    const CHANNEL: Channel = Channel::Raft;
    const SILENCE_LIMIT: Duration = Duration::from_secs(3);
}

/// Two connections to each member, so that heartbeats and votes never queue behind entries.
#[derive(Clone)]
pub struct Network {
    pub urgent: Arc<Links<RaftRequest>>,
    pub bulk: Arc<Links<RaftRequest>>,
    pub committed: Arc<CommittedStore>,
    pub reversions: Arc<Reversions>,
    /// See [`RaftNode::set_disk`].
    pub muted: Arc<AtomicBool>,
    pub stalled: Arc<AtomicBool>,
}

impl Network {
    /// Whether this asks for votes for a member that lacks a committed entry.
    fn is_unfit_candidacy(&self, message: &RaftRequest) -> bool {
        message.candidates_last().is_some_and(|last| !self.committed.get().is_reached_by(last))
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = MemberClient;

    async fn new_client(&mut self, target: PeerId, _: &EmptyNode) -> MemberClient {
        MemberClient { network: self.clone(), target }
    }
}

/// Sends to one member.
pub struct MemberClient {
    network: Network,
    target: PeerId,
}

impl MemberClient {
    async fn send(&self, message: RaftRequest) -> Result<RaftResponse, Unreachable<Types>> {
        if self.network.muted.load(Ordering::Relaxed) {
            return Err(Unreachable::from_string("this member's disk has failed"));
        }
        let links = match &message {
            RaftRequest::Append { entries, .. } if !entries.is_empty() => &self.network.bulk,
            RaftRequest::Install { .. } => &self.network.bulk,
            _ => &self.network.urgent,
        };
        links.call(self.target, message).await.map_err(|error| Unreachable::new(&error))
    }

    async fn request_vote(
        &self,
        message: RaftRequest,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if self.network.is_unfit_candidacy(&message) {
            return Err(Unreachable::from_string("this member must catch up first").into());
        }
        let RaftResponse::Ballot { vote, granted, last } = self.send(message).await? else {
            return Err(declined().into());
        };
        Ok(VoteResponse {
            vote: vote.into(),
            vote_granted: granted,
            last_log_id: last.map(Into::into),
        })
    }
}

fn declined() -> Unreachable<Types> {
    Unreachable::from_string("the member declined the message")
}

impl RaftNetworkV2<Types> for MemberClient {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let (vote, after) = (request.vote.into(), request.prev_log_id.map(Into::into));
        let entries: Vec<RaftEntry> = request.entries.into_iter().map(Into::into).collect();
        let last = entries.last().map(|entry| entry.position).or(after);
        let committed = request.leader_commit.map(Into::into);
        let reversions = &self.network.reversions;
        match self.send(RaftRequest::Append { vote, after, entries, committed }).await? {
            RaftResponse::Yes => {
                reversions.note_match(self.target, vote, last);
                Ok(Ok(last.map(Into::into)))
            }
            RaftResponse::Conflict if reversions.admit_conflict(self.target, vote, after).await => {
                let log_id = after.ok_or_else(declined)?.into();
                Ok(Err(AppendError::Conflict { log_id, hint: None }))
            }
            RaftResponse::Holds(vote) => Ok(Err(AppendError::HigherVote(vote.into()))),
            _ => Err(declined().into()),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        let is_transfer = request.leadership_transfer_from.is_some();
        self.request_vote(RaftRequest::Vote { vote, last, is_transfer }).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        self.request_vote(RaftRequest::PreVote { vote, last }).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Bytes>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let snapshot = Snapshot { meta: (&snapshot.meta).into(), state: snapshot.snapshot };
        let (vote, last) = (Vote::from(vote), snapshot.meta.last);
        tokio::select! {
            closed = cancel => Err(closed.into()),
            answer = self.send(RaftRequest::Install { vote, snapshot }) => match answer? {
                RaftResponse::Holds(held) => {
                    self.network.reversions.note_match(self.target, vote, last);
                    Ok(SnapshotResponse::new(held.into()))
                }
                _ => Err(declined().into()),
            },
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let message = RaftRequest::Transfer {
            vote: (*request.from_leader()).into(),
            to: *request.to_node_id(),
            last: request.last_log_id().copied().map(Into::into),
        };
        match self.send(message).await? {
            RaftResponse::Yes => Ok(Ok(())),
            _ => Err(declined().into()),
        }
    }
}

impl RaftNode {
    /// Answers one member's connection until it ends.
    pub async fn serve(self: Arc<Self>, inbound: Inbound) -> io::Result<()> {
        let caller = inbound.caller.clone();
        let handle = |request| {
            let node = self.clone();
            // Raft fails only once it has stopped, and that is reported elsewhere.
            async move { node.answer(request).await.unwrap_or(RaftResponse::No) }
        };
        let ended = inbound.serve(handle).await;
        if let Some(caller) = caller {
            self.handle_disconnect(&caller).await;
        }
        ended
    }

    /// Notes what a leader's message says is committed, unless it contradicts what is known.
    fn check_history(&self, message: &RaftRequest) {
        let (vote, committed, mut offered) = match message {
            RaftRequest::Append { vote, after, entries, committed } => {
                let entries = entries.iter().map(|entry| entry.position);
                (*vote, *committed, after.iter().copied().chain(entries).collect())
            }
            RaftRequest::Install { vote, snapshot } => (*vote, snapshot.meta.last, Vec::new()),
            _ => return,
        };
        // A leader that has been replaced may well hold entries that were never committed.
        if self.log.vote().is_some_and(|own| own.rank() > vote.rank()) {
            offered.clear();
        }
        match committed.into_iter().chain(offered).find(|it| self.log.is_contradicted_by(*it)) {
            Some(entry) => {
                self.contradiction.send_replace(Some((vote.candidate, entry)));
            }
            None => self.log.committed.note(Committed { own: None, heard: committed }),
        }
    }

    async fn answer(&self, message: RaftRequest) -> anyhow::Result<RaftResponse> {
        self.check_history(&message);
        if self.contradiction.borrow().is_some() || self.network.is_unfit_candidacy(&message) {
            return Ok(RaftResponse::No);
        }
        let request = |vote: Vote, last: Option<LogId>, waived: Option<Vote>| VoteRequest {
            vote: vote.into(),
            last_log_id: last.map(Into::into),
            leadership_transfer_from: waived.map(Into::into),
        };
        let ballot = |response: VoteResponse<Types>| RaftResponse::Ballot {
            vote: response.vote.into(),
            granted: response.vote_granted,
            last: response.last_log_id.map(Into::into),
        };
        let yes_if = |condition| if condition { RaftResponse::Yes } else { RaftResponse::No };
        Ok(match message {
            RaftRequest::Append { vote, after, entries, committed } => {
                self.detector.lock().handle_heartbeat(vote);
                let request = AppendEntriesRequest {
                    vote: vote.into(),
                    prev_log_id: after.map(Into::into),
                    entries: entries.into_iter().map(Into::into).collect(),
                    leader_commit: committed.map(Into::into),
                };
                match self.raft.append_entries(request).await? {
                    Ok(_) => RaftResponse::Yes,
                    Err(AppendError::Conflict { .. }) => RaftResponse::Conflict,
                    Err(AppendError::HigherVote(vote)) => RaftResponse::Holds(vote.into()),
                }
            }
            RaftRequest::Install { vote, snapshot } => {
                if let Some(own) = self.log.committed.get().own
                    && has_replaced(&snapshot, own).await?
                {
                    self.contradiction.send_replace(Some((vote.candidate, own)));
                    return Ok(RaftResponse::No);
                }
                let installing = self.raft.install_full_snapshot(vote.into(), snapshot.into());
                RaftResponse::Holds(installing.await?.vote.into())
            }
            RaftRequest::Vote { vote, last, is_transfer } => {
                // openraft grants no vote during its leader's lease, unless that leader has asked
                // for the election. A suspected leader's lease is waived too. That would break
                // lease reads, so none is made: every read is confirmed by a majority.
                let waived = if is_transfer { self.log.vote() } else { self.suspected_leader() };
                ballot(self.raft.vote(request(vote, last, waived)).await?)
            }
            RaftRequest::PreVote { vote, last } => {
                ballot(self.raft.pre_vote(request(vote, last, None)).await?)
            }
            RaftRequest::Transfer { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                yes_if(self.raft.handle_transfer_leader(request).await?.is_ok())
            }
            RaftRequest::FastPreVote { vote, last } => yes_if(self.grants_pre_vote(vote, last)),
            RaftRequest::Heartbeat(vote) => {
                self.detector.lock().handle_heartbeat(vote);
                RaftResponse::Yes
            }
        })
    }
}
