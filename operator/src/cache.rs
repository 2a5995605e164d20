//! The operator's copy of the resources, which includes its own latest writes.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use derive_more::Display;
use evenkeel_crds::{KafkaCluster, KafkaClusterStatus, PartitionPlan, PartitionPlanStatus};
use k8s_openapi::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

/// Names an object of a known kind.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{namespace}/{name}")]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn of(object: &impl Resource) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

/// A kind of object that lives in a namespace.
pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned
{
}

impl<K> Namespaced for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
{
}

/// One of Evenkeel's two resources.
pub trait Managed: Namespaced + Send + Sync + 'static {
    /// What the operator reports on it.
    type Status: Serialize + PartialEq + Sync;

    /// What was last reported.
    fn status(&self) -> Option<&Self::Status>;

    /// The cluster whose passes cover it.
    fn cluster(&self) -> Key;

    /// Where objects of this kind are kept.
    fn cache(caches: &Caches) -> &Cache<Self>;
}

impl Managed for KafkaCluster {
    type Status = KafkaClusterStatus;

    fn status(&self) -> Option<&Self::Status> {
        self.status.as_ref()
    }

    fn cluster(&self) -> Key {
        Key::of(self)
    }

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.clusters
    }
}

impl Managed for PartitionPlan {
    type Status = PartitionPlanStatus;

    fn status(&self) -> Option<&Self::Status> {
        self.status.as_ref()
    }

    fn cluster(&self) -> Key {
        Key { name: self.spec.cluster.clone(), ..Key::of(self) }
    }

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.plans
    }
}

/// Every watched resource.
#[derive(Default)]
pub struct Caches {
    pub clusters: Cache<KafkaCluster>,
    pub plans: Cache<PartitionPlan>,
}

/// The newest known version of each object of one kind.
pub struct Cache<K>(Mutex<BTreeMap<Key, Arc<K>>>);

impl<K> Default for Cache<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Managed> Cache<K> {
    pub fn get(&self, key: &Key) -> Option<Arc<K>> {
        self.0.lock().get(key).cloned()
    }

    /// The objects that `wanted` picks, by namespace and name.
    pub fn select(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        self.0.lock().values().filter(|object| wanted(object)).cloned().collect()
    }

    /// Takes in what a watch saw, and returns the clusters that need a pass because of it.
    pub fn observe(&self, object: K) -> Vec<Key> {
        let object = slim(object);
        let mut objects = self.0.lock();
        let known = objects.get(&Key::of(&*object)).cloned();
        let affected = match &known {
            Some(known) if same_request(&**known, &*object) => Vec::new(),
            _ => known.iter().chain([&object]).map(|object| object.cluster()).collect(),
        };
        if !known.is_some_and(|known| affected.is_empty() && version(&*known) > version(&*object)) {
            objects.insert(Key::of(&*object), object);
        }
        affected
    }

    /// Takes in the answer to a write, so that the next pass doesn't repeat the write.
    ///
    /// New objects, deletions and changed specs are left to the watch, which wakes the worker.
    pub fn remember(&self, object: K) {
        let object = slim(object);
        if let Some(known) = self.0.lock().get_mut(&Key::of(&*object))
            && same_request(&**known, &*object)
            && version(&**known) < version(&*object)
        {
            *known = object;
        }
    }

    /// Drops an object, and returns the cluster that it belonged to.
    pub fn forget(&self, key: &Key) -> Option<Key> {
        self.0.lock().remove(key).map(|object| object.cluster())
    }
}

/// Whether two versions ask the same of the operator.
fn same_request<K: Resource>(a: &K, b: &K) -> bool {
    let (a, b) = (a.meta(), b.meta());
    (&a.uid, a.generation, &a.deletion_timestamp) == (&b.uid, b.generation, &b.deletion_timestamp)
}

fn version(object: &impl Resource) -> Option<u128> {
    object.meta().resource_version.as_ref()?.parse().ok()
}

/// Drops the two records of who applied what, each as large as the object.
fn slim<K: Resource>(mut object: K) -> Arc<K> {
    let meta = object.meta_mut();
    meta.managed_fields = None;
    if let Some(annotations) = &mut meta.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    Arc::new(object)
}

#[cfg(test)]
mod tests {
    use super::*;
    use evenkeel_crds::PartitionPlanSpec;

    fn plan(generation: i64, version: u32) -> PartitionPlan {
        let spec = PartitionPlanSpec { cluster: "demo".into(), ..Default::default() };
        let mut plan = PartitionPlan::new("orders", spec);
        plan.metadata.generation = Some(generation);
        plan.metadata.resource_version = Some(version.to_string());
        plan
    }

    fn cached_version(cache: &Cache<PartitionPlan>) -> Option<u128> {
        version(&*cache.get(&Key::of(&plan(0, 0)))?)
    }

    #[test]
    fn an_edit_wakes_the_cluster_and_a_status_write_does_not() {
        let cache = Cache::default();
        assert_eq!(cache.observe(plan(1, 1))[0].name, "demo");
        assert_eq!(cache.observe(plan(1, 2)), []);
        assert!(!cache.observe(plan(2, 3)).is_empty());
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        let cache = Cache::default();
        cache.observe(plan(1, 8));
        cache.remember(plan(1, 10));
        cache.observe(plan(1, 9));
        assert_eq!(cached_version(&cache), Some(10));
    }

    #[test]
    fn an_edit_seen_first_in_the_answer_to_a_write_still_wakes_the_cluster() {
        let cache = Cache::default();
        cache.observe(plan(1, 1));
        cache.remember(plan(2, 3));
        assert!(!cache.observe(plan(2, 2)).is_empty());
    }

    #[test]
    fn a_late_answer_does_not_bring_back_a_deleted_object() {
        let cache = Cache::default();
        cache.observe(plan(1, 1));
        cache.forget(&Key::of(&plan(1, 1)));
        cache.remember(plan(1, 2));
        assert_eq!(cached_version(&cache), None);
    }
}
