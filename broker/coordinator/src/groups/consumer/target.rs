//! What the group reads, and who should read it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use evenkeel_metadata::ClusterState;
use regex::bytes::{Regex, RegexBuilder};

use super::ConsumerGroup;
use super::assignors::{Assignor, Subscriber};
use super::member::ConsumerMember;
use crate::Viewer;
use crate::groups::Scope;

const MAX_COMPILED_BYTES: usize = 128 << 10;

/// A pattern must match a topic's whole name, which is ASCII.
pub(super) fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    let build = |pattern: &str| {
        RegexBuilder::new(pattern)
            .unicode(false)
            .size_limit(MAX_COMPILED_BYTES)
            .dfa_size_limit(MAX_COMPILED_BYTES)
            .build()
    };
    let pattern = unquote(pattern);
    // Alone first, or an unbalanced one could close the group around it.
    build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
}

/// Escapes what stands between RE2's `\Q` and `\E`, which Java's `Pattern.quote` writes and the
/// regex crate doesn't know.
fn unquote(mut pattern: &str) -> String {
    let mut plain = String::new();
    while let Some((before, escaped)) = pattern.split_once('\\') {
        plain += before;
        if let Some(quoted) = escaped.strip_prefix('Q') {
            let (literal, rest) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            plain += &regex::escape(literal);
            pattern = rest;
        } else {
            let mut rest = escaped.chars();
            plain.push('\\');
            plain.extend(rest.next());
            pattern = rest.as_str();
        }
    }
    plain + pattern
}

impl ConsumerGroup {
    /// Looks the subscribed topics up, and starts a new epoch if they or the members have changed.
    pub(super) fn refresh_topics(&mut self, scope: &Scope<'_>, members_changed: bool) {
        let cluster = scope.cx.topics;
        if !members_changed && self.topics_version == Some(cluster.version()) {
            return;
        }
        let profiles = || self.members.values().map(|member| &member.profile);
        let used: BTreeSet<_> = profiles().filter_map(|profile| profile.regex.as_ref()).collect();
        let compiled = used.into_iter().filter_map(|pattern| {
            let regex = self.patterns.remove(pattern).or_else(|| compile(pattern).ok())?;
            Some((pattern.clone(), regex))
        });
        self.patterns = compiled.collect();

        let names: BTreeSet<_> = profiles().flat_map(|profile| &profile.topics).collect();
        let mut topics: Vec<_> =
            names.into_iter().filter_map(|name| cluster.topic_named(name)).collect();
        let mut hidden = Vec::new();
        for (pattern, regex) in &self.patterns {
            let subscribers = profiles().filter(|it| it.regex.as_ref() == Some(pattern));
            let viewers: BTreeSet<_> = subscribers.map(|it| it.viewer()).collect();
            for topic in cluster.topics().filter(|topic| regex.is_match(topic.name.as_bytes())) {
                let before = hidden.len();
                let blind = viewers.iter().flatten().filter(|it| !it.sees(&topic.name, cluster));
                hidden.extend(blind.map(|viewer| (&*topic.name, *viewer)));
                topics.extend((hidden.len() - before < viewers.len()).then_some(topic));
            }
        }
        self.topics = topics
            .iter()
            .map(|it| (it.name.to_string(), (it.id, it.partition_count() as i32)))
            .collect();
        self.topics_version = Some(cluster.version());

        let hash = self.hash_topics(&hidden);
        if members_changed || hash != self.topics_hash {
            (self.epoch, self.topics_hash) = (self.epoch.saturating_add(1), hash);
            self.store_epoch(scope);
        }
    }

    /// FNV-1a, from zero so that no topics give zero. It is stored, so it must never change.
    ///
    /// It also covers which of the topics are hidden from whom, since that changes assignments.
    fn hash_topics(&self, hidden: &[(&str, Viewer<'_>)]) -> i64 {
        let hidden = hidden.iter().filter(|(name, _)| self.topics.contains_key(*name));
        let hidden =
            hidden.flat_map(|(name, it)| [*name, it.principal, it.host]).flat_map(str::bytes);
        let bytes = (self.topics.values())
            .flat_map(|(id, count)| id.into_bytes().into_iter().chain(count.to_be_bytes()));
        bytes
            .chain(hidden)
            .fold(0, |hash: i64, byte| (hash ^ i64::from(byte)).wrapping_mul(0x100_0000_01b3))
    }

    /// The assignor that most members ask for.
    pub(super) fn assignor(&self) -> Assignor {
        let votes = |assignor: &Assignor| {
            let asked = self.members.values().filter_map(|it| it.profile.assignor.as_deref());
            Reverse(asked.filter(|name| *name == assignor.name()).count())
        };
        Assignor::ALL.into_iter().min_by_key(votes).expect("there are assignors")
    }

    /// Gives every member a target for the group's epoch, unless they have one.
    pub(super) fn retarget(&mut self, scope: &Scope<'_>) {
        if self.target_epoch == self.epoch {
            return;
        }
        let counts: BTreeMap<_, _> = self.topics.values().copied().collect();
        let subscribers: Vec<_> =
            self.members.values().map(|it| self.subscriber(it, scope.cx.topics)).collect();
        let targets = self.assignor().assign(&counts, &subscribers);
        let all = || targets.iter().flatten();
        debug_assert_eq!(all().count(), BTreeSet::from_iter(all()).len(), "targets overlap");
        for ((id, member), target) in self.members.iter_mut().zip(targets) {
            if member.target != target {
                member.target = target;
                self.records.push(member.target_record(scope.group_id, id));
            }
        }
        (self.target_epoch, self.targeted_at_ms) = (self.epoch, scope.cx.unix_ms);
        self.store_target_epoch(scope);
    }

    fn subscriber<'a>(&self, member: &'a ConsumerMember, cluster: &ClusterState) -> Subscriber<'a> {
        let profile = &member.profile;
        let named = profile.topics.iter().filter_map(|name| self.topics.get(name));
        let regex = profile.regex.as_ref().and_then(|pattern| self.patterns.get(pattern));
        let matched = regex.into_iter().flat_map(|regex| {
            self.topics
                .iter()
                .filter(|(name, _)| regex.is_match(name.as_bytes()))
                .filter(|(name, _)| profile.viewer().is_none_or(|it| it.sees(name, cluster)))
                .map(|(_, topic)| topic)
        });
        Subscriber {
            instance_id: profile.instance_id.as_deref(),
            topics: named.chain(matched).map(|(id, _)| *id).collect(),
            previous: &member.target,
        }
    }
}
