//! `HOST:PORT`, as users write it. A host is resolved only when it is used: it may not exist yet.

use std::net::{IpAddr, Ipv6Addr};

use evenkeel_metadata::Address;

/// Reads `HOST:PORT`. As in Kafka, an empty host means every interface.
pub fn parse(text: &str) -> Result<Address, String> {
    let (host, port) = text.trim().rsplit_once(':').ok_or("expected HOST:PORT")?;
    let port = port.parse().ok().filter(|port| *port > 0);
    let port = port.ok_or("the port must be a number from 1 to 65535")?;
    let is_name = |name: &str| {
        name.len() <= 253
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(ip) if ip.parse::<Ipv6Addr>().is_ok() => ip,
        None if host.is_empty() => "0.0.0.0",
        None if is_name(host) => host,
        _ => return Err(format!("`{host}` is no host name, IPv4 address or [IPv6] address")),
    };
    Ok(Address { host: host.into(), port })
}

/// Whether only this machine can reach it.
pub fn is_loopback(address: &Address) -> bool {
    address.host.eq_ignore_ascii_case("localhost")
        || address.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Whether it means every interface, and so can be listened on but not dialled.
pub fn is_wildcard(address: &Address) -> bool {
    address.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}
