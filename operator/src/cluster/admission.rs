//! Gets a pod past a platform that assigns user ids itself, as OpenShift does.

use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;

use super::{api::ClusterApi, pod::USER};

/// Asks in a dry run whether Kubernetes would take the pod. If only our ids are in the way, they are
/// taken out of it.
pub async fn admit(api: ClusterApi<'_>, pod: &mut Pod) -> kube::Result<()> {
    let refusal = match dry_run(api, pod.clone()).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => status,
        other => return other.map(drop),
    };
    let mut without_ids = pod.clone();
    let context = without_ids.spec.get_or_insert_default().security_context.get_or_insert_default();
    for id in [&mut context.run_as_user, &mut context.run_as_group, &mut context.fs_group] {
        id.take_if(|id| *id == USER);
    }
    // Unless the platform gives it a group, a broker could not write to its volume.
    let group = |pod: Pod| pod.spec?.security_context?.fs_group;
    if dry_run(api, without_ids.clone()).await.ok().and_then(group).is_none() {
        return Err(kube::Error::Api(refusal));
    }
    *pod = without_ids;
    Ok(())
}

/// Under another name, since the pod that it replaces may still be there.
async fn dry_run(api: ClusterApi<'_>, mut pod: Pod) -> kube::Result<Pod> {
    pod.metadata.generate_name = pod.metadata.name.take().map(|name| name + "-");
    api.of().create(&PostParams { dry_run: true, field_manager: None }, &pod).await
}
