//! Reports `DataLost` and `QuorumLost`, and goes on once a person has accepted that very loss.

use anyhow::Context as _;
use evenkeel_admin::{Admin, Error};
use evenkeel_crds::{ACCEPT_DATA_LOSS, DataLoss, KafkaCluster, LostQuorum};
use evenkeel_planner::{FailureKind, Observed, PartitionKey};
use kube::ResourceExt;

use super::{
    broker_pods::BrokerPods,
    names,
    pass::ClusterPass,
    quorum::{self, Recovery},
};
use crate::conditions::ReadyState;

/// What a pass knows of the cluster's data.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Evidence {
    /// No claim is left of the cluster with this id.
    NoClaims(String),
    /// The quorum is lost, and with it these partitions.
    NoQuorum(LostQuorum, Vec<String>),
    /// What the brokers say. Both may be empty.
    Brokers { partitions: Vec<PartitionKey>, records: Vec<String> },
    /// The brokers can't be asked.
    Unknown,
}

/// The loss that the status reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    None,
    Unaccepted(DataLoss),
    /// It stays in the status until all that it calls for is done, so the operator may die meanwhile.
    Accepted(DataLoss),
}

/// Reports what is lost or about to be, ahead of any other finding, and acts on an acceptance.
pub async fn reconcile(
    pass: &mut ClusterPass<'_>,
    pods: &mut BrokerPods,
    kafka: Option<(&Admin, &Observed)>,
) -> Loss {
    let cluster = pass.api.cluster;
    // Without a controller, Evenkeel's brokers tell only how things were.
    let kafka = kafka.filter(|(_, observed)| observed.quorum.is_some() || !pass.runs_pods());
    let recovery = Recovery::of(&pods.objects);
    let found = match (pods.lost_cluster(cluster).filter(|_| pass.runs_pods()), kafka) {
        (Some(id), _) => Evidence::NoClaims(id.to_owned()),
        _ if recovery.is_some() => Evidence::Unknown,
        (None, Some((admin, observed))) => Evidence::ask(admin, observed).await,
        (None, None) if pods.objects.cluster_id().is_none() => Evidence::Unknown,
        (None, None) => match quorum::investigate(pass, pods).await {
            Some((quorum, partitions)) => Evidence::NoQuorum(quorum, partitions),
            None => Evidence::Unknown,
        },
    };
    let loss = Loss::decide(cluster, &found, rand::random());
    let acted = match (&recovery, &loss, &found, kafka) {
        (Some(recovery), ..) => quorum::advance(pass.api, pods, recovery, kafka.unzip().1).await,
        (_, Loss::Accepted(_), Evidence::NoQuorum(lost, _), _) => {
            quorum::begin(pass.api, pods, lost).await
        }
        (_, Loss::Accepted(_), _, Some((admin, _))) => found.recover(admin).await,
        _ => Ok(()),
    };
    let obstacle = acted.err().map(|error| format!("{error:#}"));
    if loss.starts_afresh() {
        pods.invalidate();
    }
    let reported = cluster.status.as_ref().and_then(|status| status.data_loss.as_ref());
    if let Some(ended) = reported.filter(|_| loss.status().is_none())
        && cluster.annotations().get(ACCEPT_DATA_LOSS) == Some(&ended.id)
    {
        pass.api.warn("DataLossAccepted", &format!("Accepted: {}", describe(ended)));
    }
    let findings = loss.progress(cluster, obstacle).into_iter().chain(deleted_claims(pods));
    pass.findings.splice(..0, findings);
    loss
}

impl Evidence {
    /// Asks the brokers. An attached cluster may not offer, or allow, these requests.
    async fn ask(admin: &Admin, observed: &Observed) -> Self {
        // Partitions first, since an unclean election turns a leaderless partition into lost records.
        let partitions = admin.awaiting_unclean_election(&observed.snapshot).await;
        match (or_none(partitions), or_none(admin.lost_records().await)) {
            (Ok(mut partitions), Ok(records)) => {
                partitions.truncate(DataLoss::MOST_PARTITIONS);
                Self::Brokers { partitions, records }
            }
            (Err(error), _) | (_, Err(error)) => {
                tracing::debug!(%error, "the brokers did not say what is lost");
                Self::Unknown
            }
        }
    }

    /// Elects leaders for the partitions, or clears the records.
    async fn recover(&self, admin: &Admin) -> anyhow::Result<()> {
        let Self::Brokers { partitions, records } = self else { return Ok(()) };
        if !records.is_empty() {
            admin.clear_lost_records(records).await.context("clearing lost.records")?;
        }
        for (partition, outcome) in partitions.iter().zip(admin.elect(partitions, true).await) {
            if let Err(failure) = outcome {
                anyhow::bail!("electing a leader for {partition}: {}", failure.message);
            }
        }
        Ok(())
    }
}

/// Takes a request that the brokers refuse or lack to mean that nothing is lost.
fn or_none<T>(result: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    result.or_else(|error| match error.kind() {
        FailureKind::Transient => Err(error),
        _ => Ok(Vec::new()),
    })
}

impl Loss {
    /// Compares what was found with what the status reports. Any other loss gets `new_id`.
    fn decide(cluster: &KafkaCluster, found: &Evidence, new_id: u64) -> Self {
        let reported = cluster.status.as_ref().and_then(|status| status.data_loss.as_ref());
        let mut now = DataLoss::default();
        match found {
            Evidence::NoClaims(id) => now.cluster_id = Some(id.clone()),
            Evidence::NoQuorum(quorum, partitions) => {
                (now.quorum, now.partitions) = (Some(quorum.clone()), partitions.clone());
            }
            Evidence::Brokers { partitions, records } => {
                now.partitions = partitions.iter().map(ToString::to_string).collect();
                now.records.clone_from(records);
            }
            Evidence::Unknown => {
                now = reported.filter(|it| it.cluster_id.is_none()).cloned().unwrap_or_default();
            }
        }
        if now == DataLoss::default() {
            return Self::None;
        }
        let accepted = cluster.annotations().get(ACCEPT_DATA_LOSS);
        match reported {
            Some(old) if accepted == Some(&old.id) && covers(old, &now) => {
                Self::Accepted(old.clone())
            }
            Some(old) if *old == (DataLoss { id: old.id.clone(), ..now.clone() }) => {
                Self::Unaccepted(old.clone())
            }
            _ => Self::Unaccepted(DataLoss { id: format!("{new_id:016x}"), ..now }),
        }
    }

    /// Whether the status is to forget the cluster's id, upon which the brokers start a new cluster.
    pub fn starts_afresh(&self) -> bool {
        matches!(self, Self::Accepted(loss) if loss.cluster_id.is_some())
    }

    /// What `status.dataLoss` says.
    pub fn status(&self) -> Option<DataLoss> {
        match self {
            Self::Unaccepted(loss) | Self::Accepted(loss) if !self.starts_afresh() => {
                Some(loss.clone())
            }
            _ => None,
        }
    }

    /// The finding. `obstacle` is why an accepted loss could not be recovered from.
    fn progress(&self, cluster: &KafkaCluster, obstacle: Option<String>) -> Option<ReadyState> {
        let loss = self.status()?;
        let next = match (self, obstacle) {
            (Self::Accepted(_), Some(why)) => format!("That is accepted, and waits for {why}"),
            (Self::Accepted(_), None) => "That is accepted, and being recovered from.".to_owned(),
            _ => format!(
                "`kubectl evenkeel recover --cluster {}` shows what survives, and accepts the loss.",
                cluster.name_any()
            ),
        };
        let reason = if loss.quorum.is_some() { "QuorumLost" } else { "DataLost" };
        Some(ReadyState::stalled(reason, format!("{} {next}", describe(&loss))))
    }
}

/// Whether `now` is only what is left of `accepted`, and what its elections have lost.
fn covers(accepted: &DataLoss, now: &DataLoss) -> bool {
    // `lost.records` lists `TOPIC-PARTITION:OFFSET`, and ends in `+N` if N more did not fit.
    let left_out = |item: &String| item.strip_prefix('+')?.parse::<usize>().ok();
    let unlisted = accepted.records.iter().find_map(left_out).unwrap_or(0);
    let is_accepted = |item: &String| match item.rsplit_once(':') {
        _ if accepted.records.contains(item) => true,
        Some((partition, _)) => accepted.partitions.iter().any(|it| it == partition),
        None => left_out(item).is_some_and(|count| count <= unlisted + accepted.partitions.len()),
    };
    accepted.cluster_id == now.cluster_id
        && (now.quorum.is_none() || now.quorum == accepted.quorum)
        && now.partitions.iter().all(|partition| accepted.partitions.contains(partition))
        && now.records.iter().all(is_accepted)
}

fn describe(loss: &DataLoss) -> String {
    let some = |items: &[String]| match items {
        [first, second, _, ..] => format!("{first}, {second} and others"),
        few => few.join(" and "),
    };
    let mut sentences =
        Vec::from_iter(loss.cluster_id.as_ref().map(|id| {
            format!("No claim of cluster {id} is left, so all of its records are lost.")
        }));
    sentences.extend(loss.quorum.as_ref().map(|quorum| {
        let lost = names::list_brokers(quorum.lost_brokers.iter().copied());
        format!("The disks of {lost} are gone, so the metadata quorum can't regain a majority.")
    }));
    if !loss.partitions.is_empty() {
        let partitions = some(&loss.partitions);
        sentences.push(format!("Every replica that was in sync is gone for {partitions}."));
    }
    if !loss.records.is_empty() {
        sentences.push(format!("Committed records may be lost from {}.", some(&loss.records)));
    }
    sentences.join(" ")
}

/// The warning while deleted claims are held only by the pods of brokers that stay.
pub fn deleted_claims(pods: &BrokerPods) -> Option<ReadyState> {
    let mut brokers = pods.membership.staying.clone();
    brokers.retain(|id| pods.brokers[id].pod_holds_deleted_claim());
    let message = format!(
        "Deleted claims hold the data of {}, and each goes when its pod next stops. To move the \
         data to new brokers first, list those ids in spec.retire. If other brokers hold all of it, \
         delete one pod at a time instead, and wait for Replicated after each.",
        names::list_brokers(brokers.iter().copied())
    );
    (!brokers.is_empty()).then(|| ReadyState::stalled("ClaimDeleted", message))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A KafkaCluster as passes and a person leave it.
    struct Scene(KafkaCluster, u64);

    impl Scene {
        fn new() -> Self {
            Self(KafkaCluster::new("demo", Default::default()), 0)
        }

        fn pass(&mut self, found: &Evidence) -> Loss {
            self.1 += 1;
            let loss = Loss::decide(&self.0, found, self.1);
            self.0.status.get_or_insert_default().data_loss = loss.status();
            loss
        }

        fn accept(&mut self, found: &Evidence) {
            let id = self.pass(found).status().unwrap().id;
            self.0.annotations_mut().insert(ACCEPT_DATA_LOSS.into(), id);
        }

        fn is_accepted(&mut self, found: &Evidence) -> bool {
            matches!(self.pass(found), Loss::Accepted(_))
        }
    }

    fn brokers(partitions: &[i32], records: &[&str]) -> Evidence {
        Evidence::Brokers {
            partitions: partitions.iter().map(|index| PartitionKey::new("a", *index)).collect(),
            records: records.iter().map(|item| (*item).to_owned()).collect(),
        }
    }

    #[test]
    fn a_loss_is_reported_until_it_is_accepted_even_while_the_brokers_are_silent() {
        let (mut scene, found) = (Scene::new(), brokers(&[], &["a-0:7"]));
        assert_eq!(scene.pass(&Evidence::Unknown), Loss::None);
        let first = scene.pass(&found);
        assert!(matches!(first, Loss::Unaccepted(_)));
        assert_eq!([scene.pass(&Evidence::Unknown), scene.pass(&found)], [first.clone(), first]);
    }

    #[test]
    fn an_acceptance_does_not_hold_for_the_same_loss_a_second_time() {
        for found in [Evidence::NoClaims("x".into()), brokers(&[0], &[]), brokers(&[], &["a-0:7"])]
        {
            let mut scene = Scene::new();
            scene.accept(&found);
            assert!(scene.is_accepted(&found));
            assert_eq!(scene.pass(&brokers(&[], &[])), Loss::None);
            assert!(!scene.is_accepted(&found) && !scene.is_accepted(&found));
        }
    }

    #[test]
    fn an_acceptance_does_not_hold_for_more_than_was_shown() {
        for more in [
            brokers(&[0, 1], &["a-5:7"]),
            brokers(&[0], &["a-5:6"]),
            brokers(&[0], &["a-5:7", "a-10:0"]),
            brokers(&[], &["+2"]),
            Evidence::NoClaims("x".into()),
            Evidence::NoQuorum(LostQuorum::default(), Vec::new()),
        ] {
            let mut scene = Scene::new();
            scene.accept(&brokers(&[0], &["a-5:7"]));
            assert!(!scene.is_accepted(&more), "{more:?}");
        }
    }

    #[test]
    fn an_acceptance_covers_what_its_own_elections_lose() {
        let mut scene = Scene::new();
        scene.accept(&brokers(&[0, 1], &[]));
        assert!(scene.is_accepted(&brokers(&[1], &["a-0:0"])));
        assert!(scene.is_accepted(&brokers(&[], &["a-0:0", "+1"])));
    }

    #[test]
    fn an_accepted_quorum_covers_its_partitions_but_no_other_survivor() {
        let lost = |survivor| {
            Evidence::NoQuorum(LostQuorum { survivor, ..LostQuorum::default() }, vec!["a-0".into()])
        };
        let mut scene = Scene::new();
        scene.accept(&lost(2));
        assert!(scene.is_accepted(&Evidence::Unknown) && scene.is_accepted(&brokers(&[0], &[])));
        assert!(!scene.is_accepted(&lost(3)));
    }

    #[test]
    fn a_new_cluster_starts_only_on_acceptance_and_restored_claims_end_the_loss() {
        let (mut scene, gone) = (Scene::new(), Evidence::NoClaims("x".into()));
        assert!(!scene.pass(&gone).starts_afresh());
        scene.accept(&gone);
        assert_eq!(scene.pass(&Evidence::Unknown), Loss::None);
        assert!(!scene.pass(&gone).starts_afresh());
        scene.accept(&gone);
        assert!(scene.pass(&gone).starts_afresh());
    }
}
