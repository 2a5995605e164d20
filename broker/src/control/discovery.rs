//! Finding the cluster, or founding it; and finding the controller again when touch is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use uuid::Uuid;

use super::plane::Plane;
use super::protocol::{Answer, Question};
use crate::raft::peers::{GREETING_TIMEOUT, Hello};
use crate::raft::{Member, Reign};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const ROUND_TIMEOUT: Duration = Duration::from_secs(3);
/// Once the controller has answered, the others are waited for no longer than this.
const STRAGGLERS: Duration = Duration::from_millis(100);
/// Brokers that have lost their voters keep dialling them. A founder listens this long for one.
const WAIT_FOR_SURVIVORS: Duration = Duration::from_millis(400);
const FIRST_COMPLAINT: Duration = Duration::from_secs(3);
const BETWEEN_COMPLAINTS: Duration = Duration::from_secs(10);

/// What any broker tells one that is looking for the controller.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// Set by the leader alone.
    reign: Option<Reign>,
    /// Where it last knew the voters to be.
    voters: Vec<String>,
}

/// Who answered at each address, or why nobody did.
type Round = BTreeMap<String, Result<(Hello, Survey), String>>;

/// What a starting broker makes of the answers of its `--peers`.
#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Join,
    Found(BTreeSet<Member>),
    Wait(String),
    Refuse(String),
}

fn judge(me: &Hello, peers: &[String], round: &Round) -> Verdict {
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
                if outnumbered { Verdict::Refuse(clash) } else { Verdict::Wait(clash) }
            }
            _ => Verdict::Join,
        };
    }
    if let Some((peer, id)) = clusters.first() {
        return match clusters.iter().find(|(_, other)| other != id) {
            Some((other, _)) => Verdict::Wait(format!(
                "{peer} and {other} belong to different clusters; choose with --cluster-id"
            )),
            None => Verdict::Join,
        };
    }
    if peers.iter().any(|peer| hello(peer).is_none()) {
        return Verdict::Wait("a new cluster needs an answer from all of --peers".into());
    }
    let mut founders = BTreeMap::from([(me.member.node, me.member)]);
    for founder in peers.iter().filter_map(hello).map(|hello| hello.member) {
        if founders.insert(founder.node, founder).is_some_and(|other| other != founder) {
            let clash = format!("two brokers have the id {}; give each its own", founder.node);
            let involved = founder.node == me.member.node;
            return if involved { Verdict::Refuse(clash) } else { Verdict::Wait(clash) };
        }
    }
    match peers.first() {
        Some(first) if !hello(first).is_some_and(is_me) => {
            Verdict::Wait(format!("{first}, the first of --peers, has not founded the cluster yet"))
        }
        _ => Verdict::Found(founders.into_values().collect()),
    }
}

/// A cluster id as Kafka makes them: a UUID in base64 that no tool will take for a flag.
fn new_cluster_id() -> String {
    std::iter::repeat_with(|| URL_SAFE_NO_PAD.encode(Uuid::new_v4()))
        .find(|id| !id.starts_with('-'))
        .expect("the supply is endless")
}

/// Spaces out the rounds of one search, and its complaints.
struct Pace {
    pause: Duration,
    complain_at: Instant,
}

impl Pace {
    fn new() -> Self {
        Self { pause: FIRST_PAUSE, complain_at: Instant::now() + FIRST_COMPLAINT }
    }

    async fn wait(&mut self, reason: &str, round: &Round) {
        if Instant::now() >= self.complain_at {
            self.complain_at = Instant::now() + BETWEEN_COMPLAINTS;
            let failures: String = round
                .iter()
                .filter_map(|(address, it)| Some(format!("; {address}: {}", it.as_ref().err()?)))
                .collect();
            tracing::warn!("waiting: {reason}{failures}");
        }
        sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }
}

impl Plane {
    /// Returns once it is settled which cluster this broker is to register with.
    pub async fn find_cluster(&self) -> anyhow::Result<()> {
        let peers = self.first_peers();
        ensure!(
            !peers.is_empty() || !self.node.is_blank() || self.peers.hello().cluster_id.is_none(),
            "this broker holds no metadata and may not found a cluster, so it needs --peers"
        );
        let (mut pace, found_at) = (Pace::new(), Instant::now() + self.wait_for_survivors());
        loop {
            // A joiner records the id before its first entry, so this is a founder, perhaps one
            // that crashed between the two.
            if !self.node.is_blank() && self.dir.cluster_id().is_none() {
                self.dir.join_cluster(&new_cluster_id())?;
            }
            let round = self.ask_around(peers.iter().cloned().collect()).await;
            let verdict = judge(&self.peers.hello(), &peers, &round);
            let is_no_peer = |met: &Hello| {
                met.address.as_ref().is_some_and(|address| !peers.contains(address))
                    && round.values().flatten().all(|(peer, _)| peer.member != met.member)
            };
            if verdict != Verdict::Join
                && self.peers.hello().cluster_id.is_none()
                && let Some(hello) = self.peers.met_in_a_cluster().into_iter().find(is_no_peer)
            {
                tracing::warn!(
                    "broker {} belongs to cluster {}, so this one joins that and founds no other. \
                     If most voters have lost their disks, see `evenkeel-broker recover-quorum --help`",
                    hello.member.node,
                    hello.cluster_id.unwrap_or_default()
                );
                return Ok(());
            }
            match verdict {
                Verdict::Join => {
                    self.note_leaders(&round);
                    return Ok(());
                }
                Verdict::Found(_) if Instant::now() < found_at => sleep_until(found_at).await,
                Verdict::Found(voters) => return self.found(voters).await,
                Verdict::Wait(reason) => pace.wait(&reason, &round).await,
                Verdict::Refuse(reason) => bail!(reason),
            }
        }
    }

    fn wait_for_survivors(&self) -> Duration {
        let Some(address) = &self.settings.internal_advertise else { return Duration::ZERO };
        // Across a network, a dial to a machine that is gone holds up their round.
        let is_local = address.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        WAIT_FOR_SURVIVORS + if is_local { Duration::ZERO } else { GREETING_TIMEOUT }
    }

    async fn found(&self, voters: BTreeSet<Member>) -> anyhow::Result<()> {
        let founders: Vec<_> = voters.iter().map(|voter| voter.node).collect();
        self.node.found(voters).await?;
        let cluster_id = new_cluster_id();
        self.dir.join_cluster(&cluster_id)?;
        self.node.stand().await?;
        tracing::info!("founded cluster {cluster_id} with brokers {founders:?}");
        Ok(())
    }

    /// Looks for the controller whenever it doesn't answer. Every greeting also tells another
    /// broker this one's address, which is how voters find each other after all have moved.
    pub async fn search_while_lost(&self) -> Infallible {
        let mut in_touch = self.in_touch.subscribe();
        loop {
            in_touch.wait_for(|in_touch| !in_touch).await.ok();
            let (mut pace, mut hearsay) = (Pace::new(), Vec::new());
            while !*in_touch.borrow() {
                let known = self.first_peers().into_iter().chain(self.survey().voters);
                let round =
                    self.ask_around(known.chain(hearsay).chain(self.survivors()).collect()).await;
                self.note_leaders(&round);
                hearsay = self.surveys(&round).flat_map(|it| it.voters.clone()).collect();
                if *in_touch.borrow() {
                    break;
                }
                let reason = match *self.reign.borrow() {
                    Some(reign) => format!("no session yet with broker {}", reign.member.node),
                    None => "there is no controller until most voters are up".into(),
                };
                pace.wait(&reason, &round).await;
            }
        }
    }

    pub fn survey(&self) -> Survey {
        let others = self.node.seats().voters().into_iter().filter(|voter| *voter != self.me);
        let voters = others.filter_map(|voter| self.peers.address(voter)).collect();
        Survey { reign: self.node.reign(), voters }
    }

    /// Where a broker with no metadata, whose `--peers` may have none either, has met a cluster.
    fn survivors(&self) -> impl Iterator<Item = String> {
        let met = if self.node.is_blank() { self.peers.met_in_a_cluster() } else { Vec::new() };
        met.into_iter().filter_map(|hello| hello.address)
    }

    fn first_peers(&self) -> Vec<String> {
        self.settings.peers.iter().map(ToString::to_string).collect()
    }

    fn surveys<'a>(&self, round: &'a Round) -> impl Iterator<Item = &'a Survey> {
        round.values().flatten().map(|(_, survey)| survey)
    }

    fn note_leaders(&self, round: &Round) {
        let reigns = self.surveys(round).filter_map(|survey| survey.reign);
        // About this broker itself Raft knows better.
        if let Some(reign) = reigns.filter(|reign| reign.member != self.me).max() {
            self.note_reign(reign);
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
            let leader = answer.as_ref().ok().and_then(|(_, survey)| survey.reign);
            if leader.is_some_and(|reign| reign.member != self.me) {
                deadline = deadline.min(Instant::now() + STRAGGLERS);
            }
            round.insert(address, answer);
        }
        round
    }

    /// A broker of another cluster says only who it is.
    async fn ask_at(&self, address: &str) -> anyhow::Result<(Hello, Survey)> {
        let (connection, hello) = self.peers.dial(address, None).await?;
        if self.peers.is_foreign(&hello) {
            return Ok((hello, Survey::default()));
        }
        match connection.call(Question::Survey).await? {
            Answer::Survey(survey) => Ok((hello, survey)),
            _ => bail!("it does not say where the voters are"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Judges as the peer at `me`. Each peer is `ID`, `ID@CLUSTER`, or `-` if it is silent.
    fn verdict(me: usize, peers: &str) -> Verdict {
        let hello = |at: usize, peer: &str| {
            let (id, cluster) = peer.split_once('@').unzip();
            let unique = Uuid::from_u128(at as u128);
            let member = Member { node: id.unwrap_or(peer).parse().ok()?, disk: unique };
            let cluster_id = cluster.map(Into::into);
            Some(Hello { member, incarnation: unique, cluster_id, address: None })
        };
        let answer = |(at, peer)| {
            let answer = hello(at, peer).map(|hello| (hello, Survey::default()));
            (at.to_string(), answer.ok_or_else(String::new))
        };
        let round: Round = peers.split(' ').enumerate().map(answer).collect();
        let me = round[&me.to_string()].clone().unwrap().0;
        judge(&me, &round.keys().cloned().collect::<Vec<_>>(), &round)
    }

    #[test]
    fn only_the_first_peer_founds_and_only_once_all_are_blank() {
        assert!(matches!(verdict(0, "7 8 9"), Verdict::Found(voters) if voters.len() == 3));
        assert!(matches!(verdict(1, "7 8 9"), Verdict::Wait(_)));
        assert!(matches!(verdict(0, "7 8 -"), Verdict::Wait(_)));
    }

    #[test]
    fn a_wiped_first_peer_joins_as_soon_as_one_other_has_a_cluster() {
        assert_eq!(verdict(0, "0 - 2@x"), Verdict::Join);
        assert_eq!(verdict(0, "0 1 2@x"), Verdict::Join);
    }

    #[test]
    fn a_broker_that_was_told_its_cluster_never_founds() {
        assert_eq!(verdict(0, "0@x 1 2"), Verdict::Join);
    }

    #[test]
    fn a_foreign_disk_is_refused_but_stops_nobody_else() {
        assert!(matches!(verdict(0, "0@y 1@x 2@x"), Verdict::Refuse(_)));
        assert_eq!(verdict(1, "0@y 1@x 2@x"), Verdict::Join);
        assert!(matches!(verdict(1, "0@y 1@x -"), Verdict::Wait(_)));
        assert!(matches!(verdict(2, "0@y 1@x 2"), Verdict::Wait(_)));
    }

    #[test]
    fn no_cluster_is_founded_on_two_brokers_with_one_id() {
        assert!(matches!(verdict(0, "0 1 1"), Verdict::Wait(_)));
        assert!(matches!(verdict(2, "0 1 1"), Verdict::Refuse(_)));
    }
}
