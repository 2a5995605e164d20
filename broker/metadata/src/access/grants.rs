//! Deciding by ACLs. The cost does not grow with the ACLs of other users or resources.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::acl::WILDCARD;
use super::{Access, Acl, Operation, Pattern, Permission, Resource, ResourceKind, Rule};

const EVERYONE: &str = "User:*";

/// Who asks, and from where.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    /// `User:NAME`.
    pub principal: &'a str,
    pub address: IpAddr,
}

type ByName = BTreeMap<String, BTreeSet<Rule>>;

/// One principal's ACLs. No collection in it is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Grants(BTreeMap<(ResourceKind, Pattern), ByName>);

impl Access {
    /// Whether some ACL allows this, and none denies it.
    pub fn allows(&self, subject: Subject<'_>, wanted: Operation, resource: Resource<'_>) -> bool {
        let (kind, name) = resource.kind_and_name();
        let rules = self.grants_to(subject).flat_map(|grants| grants.rules_on(kind, name));
        let mut covering = rules.filter(|rule| rule.covers(wanted, subject.address)).peekable();
        covering.peek().is_some() && covering.all(|rule| rule.permission == Permission::Allow)
    }

    /// Whether there could be a topic on which this is allowed.
    pub fn allows_on_some_topic(&self, subject: Subject<'_>, wanted: Operation) -> bool {
        let names = |pattern| {
            let sets = self.grants_to(subject);
            sets.filter_map(move |it| it.0.get(&(ResourceKind::Topic, pattern)))
                .flat_map(|names| names.keys())
        };
        let allowed = |name: &str| self.allows(subject, wanted, Resource::Topic(name));
        // No real name goes on with a NUL, so only what denies the whole prefix denies that.
        names(Pattern::Literal).any(|name| allowed(name))
            || names(Pattern::Prefixed).any(|prefix| allowed(&format!("{prefix}\0")))
    }

    fn grants_to<'a>(&'a self, subject: Subject<'a>) -> impl Iterator<Item = &'a Grants> {
        [subject.principal, EVERYONE]
            .into_iter()
            .filter_map(|it| self.grants.get(it).map(Arc::as_ref))
    }

    pub(crate) fn acl_count(&self) -> usize {
        self.acl_count
    }

    pub(crate) fn has_acl(&self, acl: &Acl) -> bool {
        let names =
            self.grants.get(&acl.principal).and_then(|it| it.0.get(&(acl.kind, acl.pattern)));
        names.and_then(|names| names.get(&acl.name)).is_some_and(|rules| rules.contains(&acl.rule))
    }

    pub(super) fn add_acl(&mut self, acl: Acl) {
        let grants = Arc::make_mut(self.grants.entry(acl.principal).or_default());
        let names = grants.0.entry((acl.kind, acl.pattern)).or_default();
        self.acl_count += usize::from(names.entry(acl.name).or_default().insert(acl.rule));
    }

    pub(super) fn remove_acl(&mut self, acl: &Acl) {
        let Some(grants) = self.grants.get_mut(&acl.principal).map(Arc::make_mut) else { return };
        let Some(names) = grants.0.get_mut(&(acl.kind, acl.pattern)) else { return };
        let Some(rules) = names.get_mut(&acl.name) else { return };
        self.acl_count -= usize::from(rules.remove(&acl.rule));
        if rules.is_empty() {
            names.remove(&acl.name);
        }
        grants.0.retain(|_, names| !names.is_empty());
        if grants.0.is_empty() {
            self.grants.remove(&acl.principal);
        }
    }
}

impl Grants {
    pub fn count(&self) -> usize {
        self.0.values().flat_map(ByName::values).map(BTreeSet::len).sum()
    }

    pub fn acls<'a>(&'a self, principal: &'a str) -> impl Iterator<Item = Acl> {
        self.0.iter().flat_map(move |(&(kind, pattern), names)| {
            let rules = names.iter().flat_map(|(name, rules)| iter::repeat(name).zip(rules));
            rules.map(move |(name, rule)| Acl {
                kind,
                pattern,
                name: name.clone(),
                principal: principal.to_owned(),
                rule: rule.clone(),
            })
        })
    }

    fn rules_on<'a>(&'a self, kind: ResourceKind, name: &'a str) -> impl Iterator<Item = &'a Rule> {
        let names = |pattern| self.0.get(&(kind, pattern)).into_iter();
        let literal = names(Pattern::Literal).flat_map(move |it| [it.get(name), it.get(WILDCARD)]);
        let prefixed = names(Pattern::Prefixed).flat_map(move |it| under_prefixes(it, name));
        literal.flatten().chain(prefixed).flatten()
    }
}

/// The rules of each key that `name` starts with, longest first.
fn under_prefixes<'a>(
    prefixes: &'a ByName,
    name: &'a str,
) -> impl Iterator<Item = &'a BTreeSet<Rule>> {
    let mut end = Bound::Included(name);
    iter::from_fn(move || {
        loop {
            let (key, rules) = prefixes.range::<str, _>((Bound::Unbounded, end)).next_back()?;
            if name.starts_with(key.as_str()) {
                end = Bound::Excluded(key.as_str());
                return Some(rules);
            }
            // Any prefix that is left is also one of what these two share.
            let shared = iter::zip(key.bytes(), name.bytes()).take_while(|(a, b)| a == b).count();
            end = Bound::Included(&name[..name.floor_char_boundary(shared)]);
        }
    })
}
