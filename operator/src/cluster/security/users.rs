//! Makes the brokers' users, ACLs and quotas match `spec.users`.
//!
//! Each such user holds one harmless ACL as a mark. It lives with the data, so a user who left the
//! spec is found even if the KafkaCluster was deleted meanwhile, and other users are left alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use evenkeel_admin::{Admin, Error, Grant, Operation, Resource, UserQuotas};
use evenkeel_crds::{KafkaCluster, User, bytes::Rate};

/// Someone may have changed a user with `kafka-acls` or `kafka-configs`.
const CHECK_AGAIN_AFTER: Duration = Duration::from_secs(30);

const MARK: &str = "evenkeel.dev/managed-user";
/// A second one, while the spec has the user's quotas. Those of other users are left alone.
const QUOTAS_MARK: &str = "evenkeel.dev/managed-quotas";

/// A password, with a seed for its SCRAM salts that stays the same for as long as its Secret lasts.
#[derive(Clone, PartialEq, Eq)]
pub struct Password {
    pub text: String,
    pub salt: String,
}

pub type Passwords = BTreeMap<String, Password>;

/// What the brokers were last told.
#[derive(Default)]
pub struct Users {
    checked: Option<(Instant, Option<i64>)>,
    passwords: Passwords,
}

impl Users {
    /// Returns the users that it removed.
    pub async fn apply(
        &mut self,
        admin: &Admin,
        cluster: &KafkaCluster,
        passwords: &Passwords,
    ) -> Result<BTreeSet<String>, Error> {
        let generation = cluster.metadata.generation;
        let is_fresh =
            |(at, then): (Instant, _)| then == generation && at.elapsed() < CHECK_AGAIN_AFTER;
        if self.checked.is_some_and(is_fresh) && self.passwords == *passwords {
            return Ok(BTreeSet::new());
        }
        let changes = changes(&cluster.spec.users, &admin.grants().await?);
        let stored = admin.passwords().await?;
        for grant in changes.revoke.iter().filter(|it| **it == quotas_mark(&it.user)) {
            admin.set_user_quotas(&grant.user, UserQuotas::default()).await?;
        }
        admin.revoke(&changes.revoke).await?;
        // The mark goes last, so that a removal which is cut short is taken up again.
        for user in &changes.removed {
            if let Some(algorithms) = stored.get(user) {
                admin.delete_password(user, algorithms).await?;
            }
            admin.revoke(&[mark(user)]).await?;
        }
        // A user may have been given its own name as its principal.
        let has_password =
            |name| cluster.spec.users.iter().any(|it| it.principal.is_none() && it.name == name);
        for user in cluster.spec.users.iter().filter(|it| !has_password(it.login_name())) {
            if let Some(algorithms) = stored.get(user.login_name()) {
                admin.delete_password(user.login_name(), algorithms).await?;
            }
        }
        // After the removals, which a refused grant must not hold up.
        admin.grant(&changes.grant).await?;
        // Before the passwords, so that a new user is never without its limits.
        apply_quotas(admin, &cluster.spec.users).await?;
        self.passwords.retain(|user, _| passwords.contains_key(user));
        for (user, password) in passwords {
            let has_both = stored.get(user).is_some_and(|algorithms| algorithms.len() == 2);
            if !has_both || self.passwords.get(user) != Some(password) {
                admin.set_password(user, &password.text, password.salt.as_bytes()).await?;
                self.passwords.insert(user.clone(), password.clone());
            }
        }
        self.checked = Some((Instant::now(), generation));
        Ok(changes.removed)
    }
}

async fn apply_quotas(admin: &Admin, users: &[User]) -> Result<(), Error> {
    let limited = Vec::from_iter(users.iter().filter_map(|it| Some((it.login_name(), it.quotas?))));
    let current = if limited.is_empty() { BTreeMap::new() } else { admin.user_quotas().await? };
    for (user, quotas) in limited {
        let [produce, consume] =
            [quotas.produce, quotas.consume].map(|it| it.map(|Rate(rate)| rate as f64));
        let wanted = UserQuotas { produce, consume };
        if current.get(user).copied().unwrap_or_default() != wanted {
            admin.set_user_quotas(user, wanted).await?;
        }
    }
    Ok(())
}

#[derive(Debug, Default, PartialEq, Eq)]
struct AclChanges {
    /// Marks come first, so that no user has a grant without one.
    grant: Vec<Grant>,
    /// All but the marks.
    revoke: Vec<Grant>,
    removed: BTreeSet<String>,
}

fn changes(users: &[User], current: &BTreeSet<Grant>) -> AclChanges {
    let is_mark = |grant: &Grant| *grant == mark(&grant.user);
    let wanted: BTreeSet<_> = users.iter().flat_map(grants_of).collect();
    let ours: BTreeSet<_> =
        current.union(&wanted).filter(|grant| is_mark(grant)).map(|grant| &grant.user).collect();
    let unwanted = current.difference(&wanted).filter(|grant| ours.contains(&grant.user));
    let (marks, revoke): (Vec<_>, Vec<_>) = unwanted.cloned().partition(is_mark);
    let mut grant: Vec<_> = wanted.difference(current).cloned().collect();
    grant.sort_by_cached_key(|grant| !is_mark(grant));
    AclChanges { grant, revoke, removed: marks.into_iter().map(|grant| grant.user).collect() }
}

fn mark(user: &str) -> Grant {
    Grant::new(user, Operation::Describe, Resource::Group, MARK)
}

fn quotas_mark(user: &str) -> Grant {
    Grant::new(user, Operation::Describe, Resource::Group, QUOTAS_MARK)
}

/// As `kafka-acls --producer` and `--consumer` grant. Reading or writing implies describing.
fn grants_of(user: &User) -> Vec<Grant> {
    let rights = [
        (Operation::Write, Resource::Topic, &user.write),
        (Operation::Create, Resource::Topic, &user.write),
        (Operation::Read, Resource::Topic, &user.read),
        (Operation::Read, Resource::Group, &user.groups),
        (Operation::Write, Resource::TransactionalId, &user.transactional_ids),
    ];
    let grants = rights.into_iter().flat_map(|(operation, resource, names)| {
        names.iter().map(move |name| Grant::new(user.login_name(), operation, resource, name))
    });
    grants
        .chain([mark(user.login_name())])
        .chain(user.quotas.map(|_| quotas_mark(user.login_name())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader(name: &str, topic: &str) -> User {
        User { name: name.into(), read: vec![topic.into()], ..Default::default() }
    }

    fn read(user: &str, topic: &str) -> Grant {
        Grant::new(user, Operation::Read, Resource::Topic, topic)
    }

    #[test]
    fn a_new_user_is_marked_before_it_is_granted_anything() {
        let users = [reader("shop", "orders")];
        let first = changes(&users, &BTreeSet::new());
        assert_eq!(first.grant, [mark("shop"), read("shop", "orders")]);
        assert_eq!(changes(&users, &first.grant.into_iter().collect()), AclChanges::default());
    }

    #[test]
    fn a_user_may_do_only_what_the_spec_grants() {
        let current = [mark("shop"), read("shop", "orders"), read("shop", "*")].into();
        let found = changes(&[reader("shop", "orders")], &current);
        assert_eq!(found, AclChanges { revoke: vec![read("shop", "*")], ..Default::default() });
    }

    #[test]
    fn a_user_who_left_the_spec_is_removed_and_one_who_was_never_in_it_stays() {
        let current = [mark("shop"), read("shop", "orders"), read("by-hand", "orders")].into();
        let (revoke, removed) = (vec![read("shop", "orders")], ["shop".to_owned()].into());
        assert_eq!(changes(&[], &current), AclChanges { grant: Vec::new(), revoke, removed });
    }
}
