//! TCP ports that no other test, in this process or another, will take.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Result, bail};

/// Below Linux's ephemeral range, so that no outgoing connection takes the port of a stopped broker.
const RANGE: Range<u16> = 12_000..32_000;

/// A free TCP port, reserved until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock: it leaves the TCP port free, and ends with the process.
    _lock: UdpSocket,
}

impl Port {
    /// Reserves a port on loopback.
    pub fn reserve() -> Result<Self> {
        for _ in 0..1000 {
            let number = rand::random_range(RANGE);
            if let Ok(lock) = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))
                && TcpListener::bind((Ipv4Addr::LOCALHOST, number)).is_ok()
            {
                return Ok(Self { number, _lock: lock });
            }
        }
        bail!("found no free port in {RANGE:?} on loopback")
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }
}
