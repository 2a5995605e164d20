//! Kubernetes Events, sent in the background so that no pass waits for them.
//!
//! `kube`'s recorder folds Events of one reason into the first, which would hide every restart but
//! the first of a roll.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::events::v1::Event,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{cache::Namespaced, conditions::shorten, owned::MANAGER};

/// A warning that still holds is said again after this long.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
const QUEUE_LENGTH: usize = 1024;

/// Logs what happened to a resource, and records it for `kubectl describe`.
pub struct Events {
    queue: mpsc::Sender<Event>,
    instance: String,
    warned: Mutex<HashMap<(Option<String>, String), Instant>>,
}

impl Events {
    /// Starts the task that sends them, which ends once this is dropped.
    pub fn start(client: Client, instance: String) -> Self {
        let (queue, mut queued) = mpsc::channel::<Event>(QUEUE_LENGTH);
        tokio::spawn(async move {
            while let Some(event) = queued.recv().await {
                let api = Api::namespaced(client.clone(), &event.namespace().unwrap_or_default());
                if let Err(error) = api.create(&PostParams::default(), &event).await {
                    // Expected while a namespace is being deleted; the text is in the log anyway.
                    tracing::debug!(%error, "an Event was not recorded");
                }
            }
        });
        Self { queue, instance, warned: Mutex::default() }
    }

    /// Records a step that was taken. Call it once for each.
    pub fn normal<K: Namespaced>(&self, object: &K, reason: &str, message: &str) {
        let (namespace, name) = (object.namespace(), object.name_any());
        tracing::info!(kind = &*K::kind(&()), namespace, name, reason, "{message}");
        self.send(object, "Normal", reason, message);
    }

    /// Records a problem. It may be called on every pass: repeats are dropped for ten minutes.
    pub fn warning<K: Namespaced>(&self, object: &K, reason: &str, message: &str) {
        let mut warned = self.warned.lock();
        warned.retain(|_, at| at.elapsed() < REPEAT_AFTER);
        let key = (object.uid(), shorten(&format!("{reason} {message}")));
        if warned.contains_key(&key) {
            return;
        }
        warned.insert(key, Instant::now());
        let (namespace, name) = (object.namespace(), object.name_any());
        tracing::warn!(kind = &*K::kind(&()), namespace, name, reason, "{message}");
        self.send(object, "Warning", reason, message);
    }

    fn send<K: Namespaced>(&self, object: &K, kind: &str, reason: &str, message: &str) {
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", object.name_any())),
                namespace: object.namespace(),
                ..Default::default()
            },
            regarding: Some(object.object_ref(&())),
            type_: Some(kind.to_owned()),
            action: Some("Reconcile".to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(shorten(message)),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(MANAGER.to_owned()),
            reporting_instance: Some(self.instance.clone()),
            ..Default::default()
        };
        if self.queue.try_send(event).is_err() {
            tracing::debug!(reason, "an Event was dropped: the API server is not keeping up");
        }
    }
}
