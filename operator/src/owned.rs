//! Marks the objects that the operator makes, and tells them from everyone else's.

use std::collections::BTreeMap;

use evenkeel_crds::KafkaCluster;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::{Resource, ResourceExt};

/// The name under which the operator owns fields and reports Events.
pub const MANAGER: &str = "evenkeel-operator";

/// The label that names an object's KafkaCluster.
pub const CLUSTER_LABEL: &str = "evenkeel.dev/cluster";

/// The label that says the operator made an object.
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";

/// The labels on everything made for a cluster. None comes from the KafkaCluster's own, since a
/// GitOps tool would take whatever carries its tracking label for its own, and prune it.
pub fn labels(cluster: &str) -> BTreeMap<String, String> {
    [(CLUSTER_LABEL, cluster), (MANAGED_BY_LABEL, MANAGER)]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

/// Selects what [`labels`] marks.
pub fn selector(cluster: &str) -> String {
    format!("{CLUSTER_LABEL}={cluster},{MANAGED_BY_LABEL}={MANAGER}")
}

/// Makes the garbage collector delete an object with its cluster.
pub fn owner_references(cluster: &KafkaCluster) -> Vec<OwnerReference> {
    // Blocking the owner's deletion would take a right to update the owner's finalizers.
    let unblocking = |owner| OwnerReference { block_owner_deletion: None, ..owner };
    cluster.controller_owner_ref(&()).map(unblocking).into_iter().collect()
}

/// The metadata of an object that belongs to `cluster`, and goes when it goes.
pub fn metadata(cluster: &KafkaCluster, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        namespace: cluster.namespace(),
        labels: Some(labels(&cluster.name_any())),
        owner_references: Some(owner_references(cluster)),
        ..Default::default()
    }
}

/// Whose an object is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// This cluster's.
    Ours,
    /// Made for a cluster of this name, and left behind on purpose. It may be adopted.
    Orphan,
    /// An earlier cluster's of this name, which the garbage collector is about to delete.
    Predecessor,
    /// Someone else's, and never to be written.
    Foreign,
}

/// Judges an object that has a name which `cluster` needs.
pub fn ownership(cluster: &KafkaCluster, object: &ObjectMeta) -> Ownership {
    let name = cluster.name_any();
    let has = |(key, value): (&String, &String)| {
        object.labels.as_ref().is_some_and(|labels| labels.get(key) == Some(value))
    };
    let mut owners = object.owner_references.iter().flatten();
    match owners.find(|owner| owner.controller == Some(true)) {
        Some(owner) if Some(&owner.uid) == cluster.metadata.uid.as_ref() => Ownership::Ours,
        _ if !labels(&name).iter().all(has) => Ownership::Foreign,
        None => Ownership::Orphan,
        Some(owner) if owner.kind == KafkaCluster::kind(&()) && owner.name == name => {
            Ownership::Predecessor
        }
        Some(_) => Ownership::Foreign,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(name: &str, uid: &str) -> KafkaCluster {
        let mut cluster = KafkaCluster::new(name, Default::default());
        cluster.metadata.uid = Some(uid.to_owned());
        cluster
    }

    #[test]
    fn only_what_was_made_for_a_cluster_of_this_name_is_ever_ours() {
        let demo = cluster("demo", "1");
        let judge = |object| ownership(&demo, &object);
        let made_for = |cluster| metadata(&cluster, "x".into());
        assert_eq!(judge(made_for(demo.clone())), Ownership::Ours);
        assert_eq!(
            judge(ObjectMeta { owner_references: None, ..made_for(demo.clone()) }),
            Ownership::Orphan
        );
        assert_eq!(judge(made_for(cluster("demo", "0"))), Ownership::Predecessor);
        assert_eq!(judge(made_for(cluster("other", "2"))), Ownership::Foreign);
        assert_eq!(judge(ObjectMeta::default()), Ownership::Foreign);
    }
}
