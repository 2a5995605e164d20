//! The transactions' protocol between two brokers. Clients can't speak it, so none can pose as a
//! coordinator.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::BrokerId;
use evenkeel_protocol::admission::Admission;
use evenkeel_protocol::peer::Channel;
use kafka_protocol::error::{ParseResponseErrorCode, ResponseError};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::enrolment::{self, Enrolment};
use super::markers::{self, Markers};
use crate::broker::Broker;
use crate::raft::{Member, connection};

/// Every question is answered by then, so that silence means a lost connection.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// Variants are only ever added at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    /// From a leader to a coordinator.
    Enrol(Enrolment),
    /// From a coordinator to a leader.
    Mark(Markers),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// Kafka's error code, for the whole question.
    Refused(i16),
    /// Whether each partition is in the transaction.
    Enrolled { coordinator_epoch: i32, partitions: Vec<bool> },
    /// Kafka's error code, for each partition.
    Marked(Vec<i16>),
}

impl connection::Question for Question {
    type Answer = Answer;
    const CHANNEL: Channel = Channel::Transactions;
    const PATIENCE: Duration = Duration::from_secs(3);
}

/// Asks a broker, which may be this one. After an error, the question may still take effect.
pub(super) async fn ask(
    broker: &Broker,
    to: Option<BrokerId>,
    question: Question,
) -> Result<Answer, ResponseError> {
    let unreachable = ResponseError::NetworkException;
    let node = to.ok_or(unreachable)?;
    let answer = if node == broker.settings.node_id {
        answer(broker, question).await
    } else {
        let disk = broker.control.state().broker(node).ok_or(unreachable)?.registration.disk;
        let call = broker.transactions.links.call(Member { node, disk }, question);
        call.await.map_err(|_| unreachable)?
    };
    match answer {
        Answer::Refused(code) => Err(code.err().unwrap_or(unreachable)),
        answer => Ok(answer),
    }
}

/// Answers another broker until its connection ends.
pub async fn serve(broker: Arc<Broker>, socket: TcpStream, admission: Admission) -> io::Result<()> {
    let peers = broker.control.peers();
    let greeted = peers.accept(Channel::Transactions, socket, admission).await;
    let Some((stream, _)) = greeted.map_err(io::Error::other)? else { return Ok(()) };
    connection::serve(stream, move |question: Question| {
        let broker = broker.clone();
        async move { answer(&broker, question).await }
    })
    .await
}

async fn answer(broker: &Broker, question: Question) -> Answer {
    match question {
        Question::Enrol(enrolment) => {
            let outcome = timeout(ANSWER_LIMIT, enrolment::answer(broker, &enrolment)).await;
            match outcome.unwrap_or(Err(ResponseError::CoordinatorNotAvailable)) {
                Ok((partitions, coordinator_epoch)) => {
                    Answer::Enrolled { coordinator_epoch, partitions }
                }
                Err(error) => Answer::Refused(error.code()),
            }
        }
        Question::Mark(markers) => Answer::Marked(markers::answer(broker, &markers).await),
    }
}
