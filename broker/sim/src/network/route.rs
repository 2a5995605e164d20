//! Picks out traffic, for a fault to strike.

use evenkeel_peer::Channel;

use super::HostId;

/// One direction of one connection.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub from: HostId,
    pub to: HostId,
    /// Whether `from` dialled.
    pub carries_requests: bool,
    /// The channel's number, once a broker's preamble has shown it.
    pub channel: Option<u8>,
}

/// The paths that agree with all that is set.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    from: Option<HostId>,
    to: Option<HostId>,
    carries_requests: Option<bool>,
    channel: Option<Channel>,
}

/// Every path.
pub fn traffic() -> Route {
    Route::default()
}

impl Route {
    pub fn from(self, host: HostId) -> Self {
        Self { from: Some(host), ..self }
    }

    pub fn to(self, host: HostId) -> Self {
        Self { to: Some(host), ..self }
    }

    pub fn on(self, channel: Channel) -> Self {
        Self { channel: Some(channel), ..self }
    }

    /// Only from the side that dialled.
    pub fn requests(self) -> Self {
        Self { carries_requests: Some(true), ..self }
    }

    /// Only to it.
    pub fn responses(self) -> Self {
        Self { carries_requests: Some(false), ..self }
    }

    pub fn covers(&self, path: Path) -> bool {
        self.from.is_none_or(|from| from == path.from)
            && self.to.is_none_or(|to| to == path.to)
            && self.carries_requests.is_none_or(|it| it == path.carries_requests)
            && self.channel.is_none_or(|channel| Some(channel as u8) == path.channel)
    }
}
