//! Gets each claim the volume that `storage`, its pool's or the cluster's, asks for, and says when it doesn't.

use anyhow::Context as _;
use evenkeel_crds::{Storage, bytes};
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim as Claim,
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::json;

use super::{api::ClusterApi, names, objects::Objects, provisioner::Provisioner};
use crate::conditions::ReadyState;

/// How long a cloud may take to grow a volume.
const GROWING: SignedDuration = SignedDuration::from_mins(10);
/// Kubernetes lowers a claim's request only to more than its capacity.
const LEAST_GROWTH_BYTES: u64 = 1 << 20;

/// A size as written, and in bytes.
type Size<'a> = (&'a str, u64);

fn requested(claim: &Claim) -> Option<Size<'_>> {
    let size = &claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.0;
    Some((size, bytes::parse(size).ok()?))
}

/// `None` until the claim is bound.
fn capacity(claim: &Claim) -> Option<Size<'_>> {
    let size = &claim.status.as_ref()?.capacity.as_ref()?.get("storage")?.0;
    Some((size, bytes::parse(size).ok()?))
}

fn pool_of(claim: &Claim) -> Option<&str> {
    claim.labels().get(names::POOL_LABEL).map(String::as_str)
}

/// What a claim has asked for and got.
fn granted(claim: &Claim) -> Size<'_> {
    let both = requested(claim).zip(capacity(claim));
    both.map_or(("0", 0), |(asked, has)| std::cmp::min_by_key(asked, has, |it| it.1))
}

/// The largest of those outside the pools. `storage.size` can't go below it.
pub fn granted_size(objects: &Objects) -> Option<&str> {
    let size = |claim| if pool_of(claim).is_none() { granted(claim) } else { ("0", 0) };
    objects.claims.values().map(size).max_by_key(|it| it.1).map(|it| it.0)
}

/// Whether the operator made it, and no broker has been let start on it.
pub fn is_unused(claim: &Claim) -> bool {
    claim.annotations().contains_key(names::MADE_EMPTY)
        && !claim.annotations().contains_key(names::RACK)
}

/// Whether it is unused, and was made for another class or size. A claim that has no volume can't
/// be edited.
fn is_mistaken(claim: &Claim, storage: &Storage) -> bool {
    let is_unbound = capacity(claim).is_none() && claim.metadata.deletion_timestamp.is_none();
    let (asked, wanted) =
        (claim.annotations().get(names::STORAGE_CLASS), &storage.storage_class_name);
    let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_ref());
    let has_class = class == Some(wanted) || asked.map_or(wanted.is_empty(), |it| it == wanted);
    let has_size = requested(claim).map(|it| it.1) == bytes::parse(&storage.size).ok();
    is_unused(claim) && is_unbound && !(has_class && has_size)
}

/// Deletes such claims with their pods, so that the next pass makes them as the spec now says.
pub async fn discard_unbound(api: ClusterApi<'_>, objects: &mut Objects) -> anyhow::Result<()> {
    let is_to_go = |claim: &Claim| is_mistaken(claim, &api.cluster.storage(pool_of(claim)));
    for (id, claim) in objects.claims.iter_mut().filter(|(_, claim)| is_to_go(claim)) {
        if let Some(pod) = objects.pods.get_mut(id) {
            api.delete(pod).await?;
            pod.metadata.deletion_timestamp = Some(Time(Timestamp::MAX));
        }
        api.delete(claim).await?;
        claim.metadata.deletion_timestamp = Some(Time(Timestamp::MAX));
        let message = format!("Claim {} had no volume yet, and is made anew.", claim.name_any());
        api.event("ClaimReplaced", &message);
    }
    Ok(())
}

/// Has a bound claim ask for `storage.size`, and reports on a growth that is not done.
pub async fn follow_size(
    provisioner: &mut Provisioner<'_>,
    claim: &mut Claim,
) -> anyhow::Result<()> {
    let (api, name, now) = (provisioner.api, claim.name_any(), Timestamp::now());
    let size = api.cluster.storage(pool_of(claim)).size;
    let (Ok(wanted), Some((_, asked)), Some((_, has))) =
        (bytes::parse(&size), requested(claim), capacity(claim))
    else {
        return Ok(());
    };
    // The schema refuses this only outside the pools.
    if let Some(pool) = pool_of(claim).filter(|_| wanted < granted(claim).1) {
        let message = format!(
            "Claim {name} has {}, and can't shrink to {size}. Set the size of pool {pool} back, \
             and move to a pool of another name instead.",
            granted(claim).0
        );
        provisioner.stall("InvalidConfig", message);
    }
    if let Some(next) = next_request(wanted, asked, has) {
        let next = if next == wanted { size.clone() } else { next.to_string() };
        let patch = json!({
            "metadata": {"annotations": {names::RESIZED_AT: now.to_string()}},
            "spec": {"resources": {"requests": {"storage": next}}},
        });
        match api.patch(claim, patch).await {
            Ok(()) => api.event("VolumeGrowing", &format!("Claim {name} now asks for {next}.")),
            // Before 1.32, Kubernetes lowers no request.
            Err(kube::Error::Api(status)) if status.is_invalid() && wanted < asked => {}
            Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_invalid() => {
                let message = format!(
                    "Claim {name} can't grow to {size}; allow expansion in its StorageClass, or set storage.size back. {}",
                    status.message
                );
                provisioner.stall("VolumeNotGrowing", message);
                return Ok(());
            }
            Err(error) => return Err(error).with_context(|| format!("resizing claim {name}")),
        }
    }
    provisioner.obstacles.extend((has < wanted).then(|| growth(claim, now)));
    Ok(())
}

/// What a claim should ask for instead. A growth that is not done yet can be taken back.
fn next_request(wanted: u64, asked: u64, has: u64) -> Option<u64> {
    let least = wanted.max(has + LEAST_GROWTH_BYTES);
    if wanted > asked.max(has) { Some(wanted) } else { Some(least).filter(|least| *least < asked) }
}

fn growth(claim: &Claim, now: Timestamp) -> ReadyState {
    let [has, asked] = [capacity(claim), requested(claim)].map(|size| size.unwrap_or_default().0);
    let state = format!("Claim {} has {has} of {asked}.", claim.name_any());
    let conditions = claim.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let find = |kind: &str| conditions.clone().find(|it| it.type_.ends_with(kind));
    let since = claim.annotations().get(names::RESIZED_AT).and_then(|time| time.parse().ok());
    let advice = match find("ResizeError") {
        Some(error) => {
            format!("Correct storage.size. {}", error.message.as_deref().unwrap_or_default())
        }
        None if since.is_some_and(|since| now.duration_since(since) < GROWING) => {
            return ReadyState::progressing("GrowingVolume", state);
        }
        None if find("FileSystemResizePending").is_some() => {
            "Its driver grows it only when it is mounted again; restart the brokers.".to_owned()
        }
        None => "See `kubectl describe pvc`.".to_owned(),
    };
    ReadyState::stalled("VolumeNotGrowing", format!("{state} {advice}"))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::cluster::api::typed;

    fn claim(annotations: Value, class: &str, status: Value) -> Claim {
        let spec =
            json!({"storageClassName": class, "resources": {"requests": {"storage": "10Gi"}}});
        typed(
            json!({"metadata": {"name": "demo-0", "annotations": annotations}, "spec": spec, "status": status}),
        )
    }

    #[test]
    fn only_a_claim_that_can_hold_nothing_is_replaced() {
        let storage = Storage { storage_class_name: "fast".into(), ..Storage::default() };
        let (empty, bound) =
            (json!({names::MADE_EMPTY: "true"}), json!({"capacity": {"storage": "10Gi"}}));
        let started = json!({names::MADE_EMPTY: "true", names::RACK: ""});
        assert!(is_mistaken(&claim(empty.clone(), "fsat", json!({})), &storage));
        assert!(!is_mistaken(&claim(empty.clone(), "fast", json!({})), &storage));
        assert!(!is_mistaken(&claim(empty.clone(), "default", json!({})), &Storage::default()));
        assert!(!is_mistaken(&claim(empty, "fsat", bound), &storage));
        assert!(!is_mistaken(&claim(started, "fsat", json!({})), &storage));
        assert!(!is_mistaken(&claim(json!({}), "restored", json!({})), &storage));
    }

    #[test]
    fn a_request_settles_after_one_change() {
        let sizes = [1 << 30, 2 << 30, (2 << 30) + 1, 3 << 30];
        for (wanted, asked, has) in itertools::iproduct!(sizes, sizes, sizes) {
            let next = next_request(wanted, asked, has).inspect(|next| assert!(*next > has));
            let next = next.unwrap_or(asked);
            assert!(next.max(has) >= wanted);
            assert_eq!(next_request(wanted, next, has), None, "{wanted} {asked} {has}");
        }
    }

    #[test]
    fn a_growth_that_waits_for_a_mount_stalls_in_the_end() {
        let pending = json!({"type": "FileSystemResizePending", "status": "True"});
        let status = json!({"capacity": {"storage": "5Gi"}, "conditions": [pending]});
        let claim =
            claim(json!({names::RESIZED_AT: Timestamp::UNIX_EPOCH.to_string()}), "", status);
        let [early, late] =
            [599, 600].map(|it| growth(&claim, Timestamp::from_second(it).unwrap()));
        assert_eq!(
            early,
            ReadyState::progressing("GrowingVolume", "Claim demo-0 has 5Gi of 10Gi.")
        );
        assert!(matches!(late, ReadyState::Stalled(cause) if cause.message.contains("restart")));
    }
}
