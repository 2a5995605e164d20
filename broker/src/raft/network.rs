//! Raft's messages: sending them for openraft, and answering them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use evenkeel_protocol::Stream;
use evenkeel_protocol::peer::Channel;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use serde::{Deserialize, Serialize};

use super::Node;
use super::committed::{Committed, CommittedStore};
use super::connection::{self, Question};
use super::machine::has_replaced;
use super::peers::{Hello, Links};
use super::reversion::Reversions;
use super::types::{Entry, Member, Position, Snapshot, Types, Vote};

/// Variants are only ever added at the end.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Append {
        vote: Vote,
        after: Option<Position>,
        entries: Vec<Entry>,
        committed: Option<Position>,
    },
    Install {
        vote: Vote,
        snapshot: Snapshot,
    },
    Vote {
        vote: Vote,
        last: Option<Position>,
        invited: bool,
    },
    PreVote {
        vote: Vote,
        last: Option<Position>,
    },
    Transfer {
        vote: Vote,
        to: Member,
        last: Option<Position>,
    },
    /// Have you, too, lost the leader that `vote` names, and would you elect me?
    Canvass {
        vote: Vote,
        last: Option<Position>,
    },
    /// The leader is alive. Unlike a heartbeat, this never waits for anyone's disk.
    Pulse(Vote),
}

impl Message {
    /// Where the log of a member that asks for votes ends.
    fn candidates_last(&self) -> Option<Option<Position>> {
        match self {
            Self::Vote { last, .. } | Self::PreVote { last, .. } | Self::Canvass { last, .. } => {
                Some(*last)
            }
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Yes,
    No,
    /// The entry that the new ones follow is not in the log.
    Conflict,
    /// The answering member's vote: after a snapshot, or because it is higher than the sender's.
    Holds(Vote),
    Ballot {
        vote: Vote,
        granted: bool,
        last: Option<Position>,
    },
}

impl Question for Message {
    type Answer = Answer;
    const CHANNEL: Channel = Channel::Raft;
    const PATIENCE: Duration = Duration::from_secs(3);
}

/// Two connections to each member, so that heartbeats and votes never queue behind entries.
#[derive(Clone)]
pub struct Network {
    pub urgent: Arc<Links<Message>>,
    pub bulk: Arc<Links<Message>>,
    pub committed: Arc<CommittedStore>,
    pub reversions: Arc<Reversions>,
    /// See [`Node::set_disk`].
    pub muted: Arc<AtomicBool>,
    pub stalled: Arc<AtomicBool>,
}

impl Network {
    /// Whether this asks for votes for a member that lacks a committed entry.
    fn is_unfit_candidacy(&self, message: &Message) -> bool {
        message.candidates_last().is_some_and(|last| !self.committed.get().is_reached_by(last))
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, target: Member, _: &EmptyNode) -> Client {
        Client { network: self.clone(), target }
    }
}

/// Sends to one member.
pub struct Client {
    network: Network,
    target: Member,
}

impl Client {
    async fn send(&self, message: Message) -> Result<Answer, Unreachable<Types>> {
        if self.network.muted.load(Ordering::Relaxed) {
            return Err(Unreachable::from_string("this member's disk has failed"));
        }
        let links = match &message {
            Message::Append { entries, .. } if !entries.is_empty() => &self.network.bulk,
            Message::Install { .. } => &self.network.bulk,
            _ => &self.network.urgent,
        };
        links.call(self.target, message).await.map_err(|error| Unreachable::new(&error))
    }

    async fn poll(&self, message: Message) -> Result<VoteResponse<Types>, RPCError<Types>> {
        if self.network.is_unfit_candidacy(&message) {
            return Err(Unreachable::from_string("this member must catch up first").into());
        }
        let Answer::Ballot { vote, granted, last } = self.send(message).await? else {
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

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let (vote, after) = (request.vote.into(), request.prev_log_id.map(Into::into));
        let entries: Vec<Entry> = request.entries.into_iter().map(Into::into).collect();
        let last = entries.last().map(|entry| entry.position).or(after);
        let committed = request.leader_commit.map(Into::into);
        let reversions = &self.network.reversions;
        match self.send(Message::Append { vote, after, entries, committed }).await? {
            Answer::Yes => {
                reversions.note_match(self.target, vote, last);
                Ok(AppendEntriesResponse::Success)
            }
            Answer::Conflict if reversions.admit_conflict(self.target, vote, after).await => {
                Ok(AppendEntriesResponse::Conflict)
            }
            Answer::Holds(vote) => Ok(AppendEntriesResponse::HigherVote(vote.into())),
            _ => Err(declined().into()),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        self.poll(Message::Vote { vote, last, invited: request.leadership_transfer }).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        self.poll(Message::PreVote { vote, last }).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Bytes>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let snapshot = Snapshot { progress: (&snapshot.meta).into(), state: snapshot.snapshot };
        let (vote, last) = (Vote::from(vote), snapshot.progress.last);
        tokio::select! {
            closed = cancel => Err(closed.into()),
            answer = self.send(Message::Install { vote, snapshot }) => match answer? {
                Answer::Holds(held) => {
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
        let message = Message::Transfer {
            vote: (*request.from_leader()).into(),
            to: *request.to_node_id(),
            last: request.last_log_id().copied().map(Into::into),
        };
        match self.send(message).await? {
            Answer::Yes => Ok(Ok(())),
            _ => Err(declined().into()),
        }
    }
}

impl Node {
    /// Answers one member's connection until it ends.
    pub async fn serve(self: Arc<Self>, stream: Stream, caller: Hello) {
        let answer = |message| {
            let node = self.clone();
            // Raft fails only once it has stopped, and that is reported elsewhere.
            async move { node.answer(message).await.unwrap_or(Answer::No) }
        };
        if let Err(error) = connection::serve(stream, answer).await {
            tracing::debug!(%error, member = %caller.member, "a Raft connection ended");
        }
        self.lost_connection(&caller).await;
    }

    /// Notes what a leader's message says is committed, unless it contradicts what is known.
    fn check_history(&self, message: &Message) {
        let (vote, committed, mut offered) = match message {
            Message::Append { vote, after, entries, committed } => {
                let entries = entries.iter().map(|entry| entry.position);
                (*vote, *committed, after.iter().copied().chain(entries).collect())
            }
            Message::Install { vote, snapshot } => (*vote, snapshot.progress.last, Vec::new()),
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

    async fn answer(&self, message: Message) -> anyhow::Result<Answer> {
        self.check_history(&message);
        if self.contradiction.borrow().is_some() || self.network.is_unfit_candidacy(&message) {
            return Ok(Answer::No);
        }
        let request = |vote: Vote, last: Option<Position>, leadership_transfer| VoteRequest {
            vote: vote.into(),
            last_log_id: last.map(Into::into),
            leadership_transfer,
        };
        let ballot = |response: VoteResponse<Types>| Answer::Ballot {
            vote: response.vote.into(),
            granted: response.vote_granted,
            last: response.last_log_id.map(Into::into),
        };
        let yes_if = |condition| if condition { Answer::Yes } else { Answer::No };
        Ok(match message {
            Message::Append { vote, after, entries, committed } => {
                self.suspicion.lock().hear(vote);
                let request = AppendEntriesRequest {
                    vote: vote.into(),
                    prev_log_id: after.map(Into::into),
                    entries: entries.into_iter().map(Into::into).collect(),
                    leader_commit: committed.map(Into::into),
                };
                match self.raft.append_entries(request).await? {
                    AppendEntriesResponse::Success => Answer::Yes,
                    AppendEntriesResponse::PartialSuccess(_) => Answer::No,
                    AppendEntriesResponse::Conflict => Answer::Conflict,
                    AppendEntriesResponse::HigherVote(vote) => Answer::Holds(vote.into()),
                }
            }
            Message::Install { vote, snapshot } => {
                if let Some(own) = self.log.committed.get().own
                    && has_replaced(&snapshot, own).await?
                {
                    self.contradiction.send_replace(Some((vote.candidate, own)));
                    return Ok(Answer::No);
                }
                let installing = self.raft.install_full_snapshot(vote.into(), snapshot.into());
                Answer::Holds(installing.await?.vote.into())
            }
            Message::Vote { vote, last, invited } => {
                // The flag only waives the old leader's lease, on which no read here relies.
                let waive_lease = invited || self.lost_leader().is_some();
                ballot(self.raft.vote(request(vote, last, waive_lease)).await?)
            }
            Message::PreVote { vote, last } => {
                ballot(self.raft.pre_vote(request(vote, last, false)).await?)
            }
            Message::Transfer { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                yes_if(self.raft.handle_transfer_leader(request).await?.is_ok())
            }
            Message::Canvass { vote, last } => yes_if(self.would_elect(vote, last)),
            Message::Pulse(vote) => {
                self.suspicion.lock().hear(vote);
                Answer::Yes
            }
        })
    }
}
