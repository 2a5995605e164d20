//! Watches the resources and what they own, and wakes the worker of each cluster that they concern.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    pin::pin,
    sync::Arc,
};

use anyhow::anyhow;
use evenkeel_crds::{KafkaCluster, PartitionPlan};
use futures::{Stream, StreamExt};
use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, Pod, Service},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    core::{
        DeserializeGuard, PartialObjectMeta, PartialObjectMetaExt, error_boundary::InvalidObject,
    },
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde_json::json;
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    cache::{Key, Managed, Namespaced},
    conditions::{Conditions, ReadyState},
    context::Context,
    owned::{CLUSTER_LABEL, MANAGED_BY_LABEL, MANAGER},
    plan,
    worker::{self, Wakeup},
};

/// KafkaCluster and PartitionPlan.
const RESOURCES: usize = 2;

enum Signal {
    /// One watch of a resource, in this namespace or in all, has its first full list.
    Listed(Option<String>),
    /// A cluster or one of its plans changed.
    Edited(Key),
    /// One of a cluster's pods, claims or Services changed.
    ObjectChanged(Key),
}

type Signals = mpsc::UnboundedSender<Signal>;

/// Runs every watch and worker until it is dropped. It returns only if one of them panics.
pub async fn run(context: Arc<Context>, namespaces: &[String]) -> anyhow::Error {
    let scopes: BTreeSet<_> = match namespaces {
        [] => [None].into(),
        some => some.iter().cloned().map(Some).collect(),
    };
    let (signals, mut received) = mpsc::unbounded_channel();
    let (mut watches, mut searches) = (JoinSet::new(), JoinSet::new());
    for scope in &scopes {
        let watch = || Watch {
            context: context.clone(),
            namespace: scope.clone(),
            signals: signals.clone(),
        };
        watches.spawn(watch().resources::<KafkaCluster>());
        watches.spawn(watch().resources::<PartitionPlan>());
        watches.spawn(watch().objects::<Pod>());
        watches.spawn(watch().objects::<PersistentVolumeClaim>());
        watches.spawn(watch().objects::<Service>());
        searches.spawn(watch().unowned_records());
    }

    // No pass runs on a partial list: a plan that is missing from it would count as deleted.
    let mut lists = BTreeMap::<Option<String>, usize>::new();
    let mut waiting = BTreeSet::new();
    let mut workers = JoinSet::new();
    let mut wakeups: HashMap<Key, Arc<Wakeup>> = HashMap::new();
    loop {
        tokio::select! {
            Some(signal) = received.recv() => match signal {
                Signal::Listed(scope) => *lists.entry(scope).or_default() += 1,
                Signal::Edited(key) => drop(waiting.insert(key)),
                Signal::ObjectChanged(key) => wakeups.get(&key).into_iter().for_each(|w| w.objects_changed()),
            },
            Some(ended) = workers.join_next() => match ended {
                Ok(key) => {
                    wakeups.remove(&key);
                    // It may have been woken after its last look.
                    waiting.extend(worker::has_work(&context, &key).then_some(key));
                }
                Err(panic) => return anyhow!("a worker failed: {panic}"),
            },
            Some(ended) = watches.join_next() => return anyhow!("a watch ended: {ended:?}"),
        }
        let is_listed = |key: &Key| {
            [None, Some(key.namespace.clone())]
                .iter()
                .any(|scope| lists.get(scope) == Some(&RESOURCES))
        };
        for key in waiting.extract_if(.., is_listed) {
            wakeups.entry(key.clone()).and_modify(|wakeup| wakeup.edited()).or_insert_with(|| {
                let wakeup = Arc::<Wakeup>::default();
                workers.spawn(worker::run(context.clone(), key, wakeup.clone()));
                wakeup
            });
        }
    }
}

/// A watch of one namespace, or of all.
struct Watch {
    context: Arc<Context>,
    namespace: Option<String>,
    signals: Signals,
}

impl Watch {
    /// Keeps the cache of one resource current.
    async fn resources<K: Managed>(self) {
        let cache = K::cache(&self.context.caches);
        let mut events = pin!(self.events::<DeserializeGuard<K>>(watcher::Config::default()));
        let (mut listed, mut first_list) = (BTreeSet::new(), true);
        while let Some(event) = events.next().await {
            let affected: Vec<Key> = match event {
                Event::Init => {
                    listed.clear();
                    continue;
                }
                Event::InitApply(object) => {
                    listed.insert(Key::of(&object));
                    self.take_in(object).await
                }
                Event::InitDone => {
                    let in_scope = |key: &Key| {
                        self.namespace.as_ref().is_none_or(|only| *only == key.namespace)
                    };
                    let keys = cache.select(|_| true).into_iter().map(|object| Key::of(&*object));
                    let gone = keys.filter(|key| in_scope(key) && !listed.contains(key));
                    let affected = gone.filter_map(|key| cache.forget(&key)).collect();
                    if std::mem::take(&mut first_list) {
                        self.send(Signal::Listed(self.namespace.clone()));
                    }
                    affected
                }
                Event::Apply(object) => self.take_in(object).await,
                Event::Delete(object) => cache.forget(&Key::of(&object)).into_iter().collect(),
            };
            affected.into_iter().for_each(|key| self.send(Signal::Edited(key)));
        }
    }

    async fn take_in<K: Managed>(&self, object: DeserializeGuard<K>) -> Vec<Key> {
        let (cache, key) = (K::cache(&self.context.caches), Key::of(&object));
        match object.0 {
            Ok(object) => cache.observe(object),
            Err(invalid) => {
                if let Err(error) = self.report_unreadable::<K>(&key, invalid).await {
                    tracing::warn!(%key, %error, "can't report on an unreadable resource");
                }
                cache.forget(&key).into_iter().collect()
            }
        }
    }

    /// Only CRDs of another version let in a resource that can't be read.
    async fn report_unreadable<K: Managed>(
        &self,
        key: &Key,
        invalid: InvalidObject,
    ) -> kube::Result<()> {
        let message = format!(
            "The operator can't read this resource: {}. Correct it, or install the CRDs of the operator's version.",
            invalid.error
        );
        let object = invalid.metadata.into_response_partial::<K>();
        self.context.events.warning(&object, "InvalidConfig", &message);
        let api =
            Api::<DeserializeGuard<K>>::namespaced(self.context.client.clone(), &key.namespace);
        let meta = &object.metadata;
        // A fixed time makes a repeat of this write change nothing, so it raises no further event.
        let time = meta.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0);
        let stalled = ReadyState::stalled("InvalidConfig", message);
        let conditions = Conditions::new(&[], meta.generation, time).progress(&stalled).build();
        let status =
            json!({"status": {"observedGeneration": meta.generation, "conditions": conditions}});
        let params = PatchParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() };
        api.patch_status(&key.name, &params, &Patch::Merge(status)).await.map(drop)
    }

    /// Wakes the worker of each cluster that may have been deleted during a move.
    async fn unowned_records(self) {
        let found =
            plan::with_unowned_record(&self.context.client, self.namespace.as_deref()).await;
        found.into_iter().for_each(|key| self.send(Signal::Edited(key)));
    }

    /// Tells workers when to read their objects again. Nothing is kept here, so no decision about a
    /// pod or a claim is ever made from a lagging copy.
    async fn objects<K: Namespaced + Send + 'static>(self) {
        let config = watcher::Config::default()
            .labels(&format!("{CLUSTER_LABEL},{MANAGED_BY_LABEL}={MANAGER}"));
        let mut events = pin!(self.events::<PartialObjectMeta<K>>(config));
        while let Some(event) = events.next().await {
            if let Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) = event
                && let Some(cluster) = object.labels().get(CLUSTER_LABEL)
            {
                self.send(Signal::ObjectChanged(Key { name: cluster.clone(), ..Key::of(&object) }));
            }
        }
    }

    fn events<K>(&self, config: watcher::Config) -> impl Stream<Item = Event<K>> + use<K>
    where
        K: Namespaced + Send + 'static,
    {
        let client = self.context.client.clone();
        let api = match &self.namespace {
            Some(namespace) => Api::<K>::namespaced(client, namespace),
            None => Api::all(client),
        };
        // Small pages bound the memory that a list of large plans takes.
        watcher::watcher(api, config.page_size(50)).default_backoff().filter_map(async |event| {
            event.inspect_err(|error| tracing::warn!(kind = &*K::kind(&()), %error, "a watch failed; retrying")).ok()
        })
    }

    fn send(&self, signal: Signal) {
        // The receiver goes only together with this task.
        let _ = self.signals.send(signal);
    }
}
