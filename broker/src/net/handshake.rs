//! Turns an accepted socket into a stream, with TLS or without.

use std::io;
use std::time::Duration;

use evenkeel_host::Socket;
use evenkeel_peer::TlsStage;
use evenkeel_protocol::Stream;
use evenkeel_protocol::tls::{begins_handshake, cause_of};
use tokio::time::timeout;

use crate::broker::Broker;
use crate::settings::{Listener, LoginMode};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn open(
    broker: &Broker,
    mut socket: Socket,
    listener: Listener,
) -> io::Result<Stream> {
    let Some(tls) = &broker.settings.tls else { return Stream::plain(socket) };
    let is_required = tls.stage == TlsStage::Require;
    // A plaintext client may stay silent for as long as it could before there was TLS.
    let max_idle = broker.config().connections_max_idle.unwrap_or(Duration::MAX);
    let limit = max_idle.min(HANDSHAKE_TIMEOUT);
    let must_log_in =
        broker.settings.logins.as_ref().is_some_and(|logins| logins.mode == LoginMode::Require);
    let silence = if is_required || must_log_in { limit } else { max_idle };
    let is_tls = timeout(silence, begins_handshake(&mut socket)).await??;
    if !is_tls && !is_required {
        return Stream::plain(socket);
    }
    // Plaintext goes to rustls too, whose alert tells the client what is spoken here.
    timeout(limit, tls.server(listener).accept(socket)).await?.map_err(|error| {
        let cause = if is_tls {
            format!(
                "TLS failed: {}",
                cause_of(&error).map_or(error.to_string(), |it| it.to_string())
            )
        } else {
            "the client spoke plaintext, and TLS is required".into()
        };
        io::Error::new(error.kind(), cause)
    })
}
