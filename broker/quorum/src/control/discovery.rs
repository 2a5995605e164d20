//! Finding the cluster, or bootstrapping it; and finding the controller again when touch is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use evenkeel_host::Backoff;
use evenkeel_peer::{HELLO_TIMEOUT, Hello, PeerId};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use uuid::Uuid;

use super::plane::ControlPlane;
use super::protocol::{ControlRequest, ControlResponse};
use crate::raft::Leader;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const ROUND_TIMEOUT: Duration = Duration::from_secs(3);
/// Once the controller has answered, the others are waited for no longer than this.
const STRAGGLERS: Duration = Duration::from_millis(100);
/// Brokers that have lost their voters keep dialling them. A broker listens this long for one
/// before it bootstraps.
const WAIT_FOR_SURVIVORS: Duration = Duration::from_millis(400);
const FIRST_WARNING: Duration = Duration::from_secs(3);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

/// What any broker tells one that is looking for the controller.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// Set by the leader alone.
    leader: Option<Leader>,
    /// Where it last knew the voters to be.
    voters: Vec<String>,
}

/// Who answered at each address, or why nobody did.
type Round = BTreeMap<String, Result<(Hello, Survey), String>>;

/// What a starting broker makes of the answers of its `--peers`.
#[derive(Debug, PartialEq, Eq)]
enum Bootstrap {
    Join,
    /// Begin a new cluster, with these voters.
    Initialize(BTreeSet<PeerId>),
    Wait(String),
    Refuse(String),
}

fn decide(me: &Hello, peers: &[String], round: &Round) -> Bootstrap {
    let hello = |address: &String| Some(&round.get(address)?.as_ref().ok()?.0);
    let is_me = |hello: &Hello| hello.incarnation == me.incarnation;
    let others: Vec<_> = peers.iter().filter(|peer| !hello(peer).is_some_and(is_me)).collect();
    let clusters: Vec<_> =
        others.iter().filter_map(|peer| Some((*peer, hello(peer)?.cluster_id.as_ref()?))).collect();

    if let Some(ours) = &me.cluster_id {
        return match clusters.first() {
            Some((peer, theirs)) if clusters.iter().all(|(_, id)| *id != ours) => {
                let clash = format!(
                    "this broker belongs to cluster {ours}, but {peer} in --peers belongs to \
                     cluster {theirs}; check --data-dir, --cluster-id and --peers"
                );
                // One stray peer must not be able to stop the others.
                let outnumbered = clusters.len() * 2 > others.len();
                if outnumbered { Bootstrap::Refuse(clash) } else { Bootstrap::Wait(clash) }
            }
            _ => Bootstrap::Join,
        };
    }
    if let Some((peer, id)) = clusters.first() {
        return match clusters.iter().find(|(_, other)| other != id) {
            Some((other, _)) => Bootstrap::Wait(format!(
                "{peer} and {other} belong to different clusters; choose with --cluster-id"
            )),
            None => Bootstrap::Join,
        };
    }
    if peers.iter().any(|peer| hello(peer).is_none()) {
        return Bootstrap::Wait("a new cluster needs an answer from all of --peers".into());
    }
    let mut voters = BTreeMap::from([(me.id.node, me.id)]);
    for voter in peers.iter().filter_map(hello).map(|hello| hello.id) {
        if voters.insert(voter.node, voter).is_some_and(|other| other != voter) {
            let clash = format!("two brokers have the id {}; give each its own", voter.node);
            let involved = voter.node == me.id.node;
            return if involved { Bootstrap::Refuse(clash) } else { Bootstrap::Wait(clash) };
        }
    }
    match peers.first() {
        Some(first) if !hello(first).is_some_and(is_me) => Bootstrap::Wait(format!(
            "{first}, the first of --peers, has not bootstrapped the cluster yet"
        )),
        _ => Bootstrap::Initialize(voters.into_values().collect()),
    }
}

/// A cluster id as Kafka makes them: a UUID in base64 that no tool will take for a flag.
fn new_cluster_id() -> String {
    std::iter::repeat_with(|| URL_SAFE_NO_PAD.encode(Uuid::new_v4()))
        .find(|id| !id.starts_with('-'))
        .expect("the supply is endless")
}

/// Spaces out the rounds of one search, and its warnings.
struct Pace {
    backoff: Backoff,
    warn_at: Instant,
}

impl Pace {
    fn new() -> Self {
        Self {
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            warn_at: Instant::now() + FIRST_WARNING,
        }
    }

    async fn wait(&mut self, reason: &str, round: &Round) {
        if Instant::now() >= self.warn_at {
            self.warn_at = Instant::now() + BETWEEN_WARNINGS;
            let failures: String = round
                .iter()
                .filter_map(|(address, it)| Some(format!("; {address}: {}", it.as_ref().err()?)))
                .collect();
            tracing::warn!("waiting: {reason}{failures}");
        }
        sleep(self.backoff.next_pause()).await;
    }
}

impl ControlPlane {
    /// Returns once it is settled which cluster this broker is to register with.
    pub async fn find_cluster(&self) -> anyhow::Result<()> {
        let peers = &self.config.first_peers;
        ensure!(
            !peers.is_empty() || !self.node.is_blank() || self.peers.hello().cluster_id.is_none(),
            "this broker holds no metadata and may not bootstrap a cluster, so it needs --peers"
        );
        let (mut pace, bootstrap_at) = (Pace::new(), Instant::now() + self.wait_for_survivors());
        loop {
            // A joiner records the id before its first entry, so this broker bootstrapped, and
            // perhaps crashed between the two.
            if !self.node.is_blank() && self.dir.cluster_id().is_none() {
                self.dir.join_cluster(&new_cluster_id())?;
            }
            let round = self.ask_around(peers.iter().cloned().collect()).await;
            let decision = decide(&self.peers.hello(), peers, &round);
            let is_no_peer = |met: &Hello| {
                met.address.as_ref().is_some_and(|address| !peers.contains(address))
                    && round.values().flatten().all(|(peer, _)| peer.id != met.id)
            };
            if decision != Bootstrap::Join
                && self.peers.hello().cluster_id.is_none()
                && let Some(hello) = self.peers.met_in_a_cluster().into_iter().find(is_no_peer)
            {
                tracing::warn!(
                    "broker {} belongs to cluster {}, so this one joins that and bootstraps no other. \
                     If most voters have lost their disks, see `evenkeel-broker recover-quorum --help`",
                    hello.id.node,
                    hello.cluster_id.unwrap_or_default()
                );
                return Ok(());
            }
            match decision {
                Bootstrap::Join => {
                    self.note_leaders(&round);
                    return Ok(());
                }
                Bootstrap::Initialize(_) if Instant::now() < bootstrap_at => {
                    sleep_until(bootstrap_at).await
                }
                Bootstrap::Initialize(voters) => return self.bootstrap(voters).await,
                Bootstrap::Wait(reason) => pace.wait(&reason, &round).await,
                Bootstrap::Refuse(reason) => bail!(reason),
            }
        }
    }

    fn wait_for_survivors(&self) -> Duration {
        let Some(address) = &self.config.registration.internal_address else {
            return Duration::ZERO;
        };
        // Across a network, a dial to a machine that is gone holds up their round.
        let is_local = address.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        WAIT_FOR_SURVIVORS + if is_local { Duration::ZERO } else { HELLO_TIMEOUT }
    }

    async fn bootstrap(&self, voters: BTreeSet<PeerId>) -> anyhow::Result<()> {
        let ids: Vec<_> = voters.iter().map(|voter| voter.node).collect();
        self.node.bootstrap(voters).await?;
        let cluster_id = new_cluster_id();
        self.dir.join_cluster(&cluster_id)?;
        self.node.campaign().await?;
        tracing::info!("bootstrapped cluster {cluster_id} with brokers {ids:?}");
        Ok(())
    }

    /// Looks for the controller whenever it doesn't answer. Every handshake also tells another
    /// broker this one's address, which is how voters find each other after all have moved.
    pub async fn search_while_lost(&self) -> Infallible {
        let mut in_touch = self.in_touch.subscribe();
        loop {
            in_touch.wait_for(|in_touch| !in_touch).await.ok();
            let (mut pace, mut discovered) = (Pace::new(), Vec::new());
            while !*in_touch.borrow() {
                let known = self.config.first_peers.iter().cloned().chain(self.survey().voters);
                let round = self
                    .ask_around(known.chain(discovered).chain(self.survivors()).collect())
                    .await;
                self.note_leaders(&round);
                discovered = self.surveys(&round).flat_map(|it| it.voters.clone()).collect();
                if *in_touch.borrow() {
                    break;
                }
                let reason = match *self.leader.borrow() {
                    Some(leader) => format!("no session yet with broker {}", leader.member.node),
                    None => "there is no controller until most voters are up".into(),
                };
                pace.wait(&reason, &round).await;
            }
        }
    }

    pub fn survey(&self) -> Survey {
        let others = self.node.membership().voters().into_iter().filter(|voter| *voter != self.me);
        let voters = others.filter_map(|voter| self.peers.address(voter)).collect();
        Survey { leader: self.node.leadership(), voters }
    }

    /// Where a broker with no metadata, whose `--peers` may have none either, has met a cluster.
    fn survivors(&self) -> impl Iterator<Item = String> {
        let met = if self.node.is_blank() { self.peers.met_in_a_cluster() } else { Vec::new() };
        met.into_iter().filter_map(|hello| hello.address)
    }

    fn surveys<'a>(&self, round: &'a Round) -> impl Iterator<Item = &'a Survey> {
        round.values().flatten().map(|(_, survey)| survey)
    }

    fn note_leaders(&self, round: &Round) {
        let leaders = self.surveys(round).filter_map(|survey| survey.leader);
        // About this broker itself Raft knows better.
        if let Some(leader) = leaders.filter(|leader| leader.member != self.me).max() {
            self.note_leader(leader);
        }
    }

    async fn ask_around(&self, addresses: BTreeSet<String>) -> Round {
        let ask = async |address: String| {
            let answer = self.ask_at(&address).await.map_err(|error| error.to_string());
            (address, answer)
        };
        let mut asking: FuturesUnordered<_> = addresses.into_iter().map(ask).collect();
        let (mut round, mut deadline) = (Round::new(), Instant::now() + ROUND_TIMEOUT);
        while let Ok(Some((address, answer))) = timeout_at(deadline, asking.next()).await {
            let leader = answer.as_ref().ok().and_then(|(_, survey)| survey.leader);
            if leader.is_some_and(|leader| leader.member != self.me) {
                deadline = deadline.min(Instant::now() + STRAGGLERS);
            }
            round.insert(address, answer);
        }
        round
    }

    /// A broker of another cluster says only who it is.
    async fn ask_at(&self, address: &str) -> anyhow::Result<(Hello, Survey)> {
        let (connection, hello) = self.peers.meet(address).await?;
        if self.peers.is_foreign(&hello) {
            return Ok((hello, Survey::default()));
        }
        match connection.call(ControlRequest::Survey).await? {
            ControlResponse::Survey(survey) => Ok((hello, survey)),
            _ => bail!("it does not say where the voters are"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decides as the peer at `me`. Each peer is `ID`, `ID@CLUSTER`, or `-` if it is silent.
    fn decision(me: usize, peers: &str) -> Bootstrap {
        let hello = |at: usize, peer: &str| {
            let (id, cluster) = peer.split_once('@').unzip();
            let unique = Uuid::from_u128(at as u128);
            let member = PeerId { node: id.unwrap_or(peer).parse().ok()?, disk: unique };
            let cluster_id = cluster.map(Into::into);
            Some(Hello { id: member, incarnation: unique, cluster_id, address: None })
        };
        let answer = |(at, peer)| {
            let answer = hello(at, peer).map(|hello| (hello, Survey::default()));
            (at.to_string(), answer.ok_or_else(String::new))
        };
        let round: Round = peers.split(' ').enumerate().map(answer).collect();
        let me = round[&me.to_string()].clone().unwrap().0;
        decide(&me, &round.keys().cloned().collect::<Vec<_>>(), &round)
    }

    #[test]
    fn only_the_first_peer_bootstraps_and_only_once_all_are_blank() {
        assert!(matches!(decision(0, "7 8 9"), Bootstrap::Initialize(voters) if voters.len() == 3));
        assert!(matches!(decision(1, "7 8 9"), Bootstrap::Wait(_)));
        assert!(matches!(decision(0, "7 8 -"), Bootstrap::Wait(_)));
    }

    #[test]
    fn a_wiped_first_peer_joins_as_soon_as_one_other_has_a_cluster() {
        assert_eq!(decision(0, "0 - 2@x"), Bootstrap::Join);
        assert_eq!(decision(0, "0 1 2@x"), Bootstrap::Join);
    }

    #[test]
    fn a_broker_that_was_told_its_cluster_never_bootstraps() {
        assert_eq!(decision(0, "0@x 1 2"), Bootstrap::Join);
    }

    #[test]
    fn a_foreign_disk_is_refused_but_stops_nobody_else() {
        assert!(matches!(decision(0, "0@y 1@x 2@x"), Bootstrap::Refuse(_)));
        assert_eq!(decision(1, "0@y 1@x 2@x"), Bootstrap::Join);
        assert!(matches!(decision(1, "0@y 1@x -"), Bootstrap::Wait(_)));
        assert!(matches!(decision(2, "0@y 1@x 2"), Bootstrap::Wait(_)));
    }

    #[test]
    fn no_cluster_is_bootstrapped_on_two_brokers_with_one_id() {
        assert!(matches!(decision(0, "0 1 1"), Bootstrap::Wait(_)));
        assert!(matches!(decision(2, "0 1 1"), Bootstrap::Refuse(_)));
    }
}
