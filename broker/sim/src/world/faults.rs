//! What can be done to hosts and links.

use std::mem;

use evenkeel_metadata::{BrokerEpoch, BrokerId, DiskId};
use rand::Rng;

use super::{Event, World};
use crate::disk::DataDir;
use crate::message::{Envelope, Message};
use crate::process::Process;

impl World {
    /// Starts a broker, unless it has a process.
    pub fn start(&mut self, id: BrokerId) {
        if self.process(id).is_none() {
            self.trace(format_args!("START {id}"));
            let host = &mut self.hosts[id as usize];
            host.powered = true;
            host.process = Some(Process::start(id, self.rng.random(), &mut host.dir));
            self.checker.note_start(id);
        }
    }

    /// SIGTERM. The process ends once it has handed over.
    pub fn stop(&mut self, id: BrokerId) {
        self.trace(format_args!("STOP {id}"));
        if let Some(process) = &mut self.hosts[id as usize].process {
            process.begin_to_stop(self.now_ms);
        }
    }

    /// `kill -9`. What it wrote stays in the page cache.
    pub fn kill(&mut self, id: BrokerId) {
        self.trace(format_args!("KILL {id}"));
        let host = &mut self.hosts[id as usize];
        (host.process, host.paused) = (None, None);
        self.quorum.depose(id, u64::MAX);
        if let (Some(controller), Some(broker)) = (self.quorum.leader(), self.metadata().broker(id))
        {
            self.refuse_if_gone(id, broker.epoch, controller);
        }
    }

    /// The host falls silent, and loses or tears what it had not synced.
    pub fn cut_power(&mut self, id: BrokerId) {
        self.hosts[id as usize].powered = false;
        self.kill(id);
        self.trace(format_args!("POWER CUT {id}"));
        let dir = &self.hosts[id as usize].dir;
        dir.disk.power_cut(self.rng.random());
        if !self.has_cached_writes() || dir.clean_since.is_some() {
            self.checker.note_start(id);
        } else {
            self.checker.note_loss(id, self.quorum.committed());
        }
    }

    /// Whether a power cut may lose committed records. Those of transactions are never cached.
    pub(crate) fn has_cached_writes(&self) -> bool {
        let is = |name: &str, value: &str| self.setup.config.contains(&(name.into(), value.into()));
        is("write.caching", "true")
            && !is("log.flush.interval.messages", "1")
            && self.clients.have_written()
    }

    /// Kills a broker and gives it an empty disk.
    pub fn wipe(&mut self, id: BrokerId) {
        self.kill(id);
        self.trace(format_args!("WIPE {id}"));
        self.hosts[id as usize].dir = DataDir::new(DiskId::from_u128(self.rng.random()));
        self.checker.note_wipe(id, self.quorum.committed());
    }

    /// SIGSTOP.
    pub fn pause(&mut self, id: BrokerId) {
        if self.is_running(id) {
            self.trace(format_args!("PAUSE {id}"));
            self.hosts[id as usize].paused = Some(Vec::new());
        }
    }

    /// Lets a broker sync no records until [`Self::resume`].
    pub fn stall_disk(&mut self, id: BrokerId) {
        self.trace(format_args!("STALL DISK {id}"));
        self.hosts[id as usize].dir.stalled = true;
    }

    /// SIGCONT, and the end of a stall.
    pub fn resume(&mut self, id: BrokerId) {
        self.hosts[id as usize].dir.stalled = false;
        let Some(backlog) = self.hosts[id as usize].paused.take() else { return };
        self.trace(format_args!("RESUME {id}"));
        backlog.into_iter().for_each(|envelope| self.schedule(0, Event::Arrival(envelope)));
    }

    /// Drops all that `from` sends to `to`.
    pub fn cut_link(&mut self, from: BrokerId, to: BrokerId) {
        self.trace(format_args!("CUT {from} -> {to}"));
        self.network.cut.insert((from, to));
    }

    /// Cuts a broker off from all others. Clients still reach it.
    pub fn isolate(&mut self, id: BrokerId) {
        for other in self.brokers().filter(|&other| other != id) {
            self.cut_link(id, other);
            self.cut_link(other, id);
        }
    }

    /// Makes every link carry messages again.
    pub fn mend_links(&mut self) {
        self.trace(format_args!("MEND LINKS"));
        self.network.cut.clear();
    }

    /// Keeps back the messages that `picks` picks, from now until [`Self::release`].
    pub fn hold(&mut self, picks: impl Fn(&Envelope) -> bool + 'static) {
        self.network.holds.push(Box::new(picks));
    }

    /// How many messages are being held.
    pub fn held(&self) -> usize {
        self.network.held.len()
    }

    /// Holds no more messages, but doesn't yet deliver those that it has.
    pub fn stop_holding(&mut self) {
        self.network.holds.clear();
    }

    /// Delivers all that was held.
    pub fn release(&mut self) {
        self.trace(format_args!("RELEASE"));
        self.stop_holding();
        mem::take(&mut self.network.held)
            .into_iter()
            .for_each(|envelope| self.schedule(0, Event::Arrival(envelope)));
    }

    /// Delivers those of the held messages that `picks` picks, and goes on holding.
    pub fn release_only(&mut self, picks: impl Fn(&Envelope) -> bool) {
        for envelope in Vec::from_iter(self.network.held.extract_if(.., |held| picks(held))) {
            self.schedule(0, Event::Arrival(envelope));
        }
    }

    /// A controller dials a broker.
    pub(crate) fn refuse_if_gone(
        &mut self,
        id: BrokerId,
        epoch: BrokerEpoch,
        controller: BrokerId,
    ) {
        let host = &self.hosts[id as usize];
        if host.powered && host.process.is_none() && self.network.connects(id, controller) {
            self.send(Envelope { from: id, to: controller, message: Message::Refused(epoch) });
        }
    }
}
