//! What the sender of a request may do.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use evenkeel_metadata::access::{Access, Operation, Resource, Subject};
use kafka_protocol::ResponseError;

/// By default, everything: so it is with logins off, and for the built-in users.
#[derive(Clone, Default)]
pub struct Rights(Option<Arc<Grantee>>);

struct Grantee {
    access: Arc<Access>,
    principal: String,
    address: IpAddr,
    /// A client that retries for ever must not fill the log.
    has_been_reported: AtomicBool,
}

impl Grantee {
    fn subject(&self) -> Subject<'_> {
        Subject { principal: &self.principal, address: self.address }
    }
}

impl Rights {
    /// What the ACLs grant to a user at an address.
    pub(super) fn granted(access: Arc<Access>, user: &str, address: IpAddr) -> Self {
        let (principal, has_been_reported) = (format!("User:{user}"), AtomicBool::new(false));
        Self(Some(Arc::new(Grantee { access, principal, address, has_been_reported })))
    }

    /// The principal whose ACLs decide, unless everything is allowed.
    pub fn principal(&self) -> Option<&str> {
        self.0.as_ref().map(|grantee| grantee.principal.as_str())
    }

    #[inline]
    pub fn allow(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.0.as_ref().is_none_or(|it| it.access.allows(it.subject(), operation, resource))
    }

    pub fn allow_on_some_topic(&self, operation: Operation) -> bool {
        self.0.as_ref().is_none_or(|it| it.access.allows_on_some_topic(it.subject(), operation))
    }

    /// Kafka's field of authorized operations: a bit for each.
    pub fn operations_on(&self, resource: Resource<'_>) -> i32 {
        let allowed = resource.operations().iter().filter(|&&it| self.allow(it, resource));
        allowed.map(|&operation| 1 << operation as i32).sum()
    }

    /// Reports a denial, and gives its error.
    #[cold]
    pub fn deny(&self, operation: Operation, resource: Resource<'_>) -> ResponseError {
        if let Some(grantee) = &self.0 {
            let Grantee { principal, address, has_been_reported, .. } = &**grantee;
            let (kind, name) = resource.kind_and_name();
            let name = &name[..name.floor_char_boundary(255)];
            if has_been_reported.swap(true, Ordering::Relaxed) {
                tracing::debug!(?principal, %address, ?operation, ?kind, ?name, "denied");
            } else {
                tracing::info!(?principal, %address, ?operation, ?kind, ?name, "denied");
            }
        }
        resource.denial()
    }
}
