//! Picking ACLs to list or delete.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::acl::WILDCARD;
use super::{Access, Acl, Operation, Pattern, Permission, ResourceKind};

/// Each part that is given must be the ACL's own: `User:*` and `*` pick only ACLs that say so.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AclFilter {
    pub kind: Option<ResourceKind>,
    pub name: Option<String>,
    pub name_filter: NameFilter,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

/// Which ACLs a filter's name picks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum NameFilter {
    /// Those with this very name, literal or prefixed.
    #[default]
    Any,
    /// Those with this very name and pattern.
    Only(Pattern),
    /// All that bear on a resource of this name, through a prefix or the wildcard too.
    Match,
}

impl AclFilter {
    fn picks(&self, acl: &Acl) -> bool {
        fn agrees<T: PartialEq>(wanted: &Option<T>, found: &T) -> bool {
            wanted.as_ref().is_none_or(|wanted| wanted == found)
        }
        let by_name = match (self.name_filter, &self.name) {
            (NameFilter::Only(pattern), _) if pattern != acl.pattern => false,
            (NameFilter::Match, Some(name)) => match acl.pattern {
                Pattern::Literal => acl.name == *name || acl.name == WILDCARD,
                Pattern::Prefixed => name.starts_with(&acl.name),
            },
            _ => agrees(&self.name, &acl.name),
        };
        by_name
            && agrees(&self.kind, &acl.kind)
            && agrees(&self.host, &acl.rule.host)
            && agrees(&self.operation, &acl.rule.operation)
            && agrees(&self.permission, &acl.rule.permission)
    }
}

impl Access {
    /// The ACLs that a filter picks, by resource.
    pub fn acls(&self, filter: &AclFilter) -> Vec<Acl> {
        let principals: Vec<_> = match &filter.principal {
            Some(principal) => self.grants.get_key_value(principal).into_iter().collect(),
            None => self.grants.iter().collect(),
        };
        let all = principals.into_iter().flat_map(|(principal, grants)| grants.acls(principal));
        all.filter(|acl| filter.picks(acl)).sorted_unstable().collect()
    }

    /// How many ACLs [`Access::acls`] looks at.
    pub(crate) fn acls_to_visit(&self, filter: &AclFilter) -> usize {
        match &filter.principal {
            Some(principal) => self.grants.get(principal).map_or(0, |grants| grants.count()),
            None => self.acl_count,
        }
    }
}
