//! What scenarios do on a stage that has an object store.

use super::stage::*;
use crate::client::rest;
use crate::network::HostId;
use crate::store::StoreFault;
use crate::world::World;

pub const START: i64 = -2;
pub const LOCAL_START: i64 = -4;
pub const LAST_UPLOADED: i64 = -5;

impl World {
    /// The names of the objects that consumers read.
    pub fn segments(&self) -> Vec<String> {
        self.bucket.keys().into_iter().filter(|key| key.contains("/segments/")).collect()
    }
}

impl Stage {
    /// ListOffsets for [`ORDERS`], asked once.
    pub fn try_offset(&mut self, broker: HostId, query: i64) -> Option<i64> {
        self.ask("an offset is listed", async move |mut client| {
            client.list_offset(broker, ORDERS, query, -1).await
        })
    }

    pub fn offset(&mut self, broker: HostId, query: i64) -> i64 {
        self.until_offset(broker, query, |_| true)
    }

    pub fn until_offset(
        &mut self,
        broker: HostId,
        query: i64,
        test: impl Fn(i64) -> bool + 'static,
    ) -> i64 {
        self.ask(
            &format!("broker {broker} answers {query} as expected"),
            async move |mut client| {
                loop {
                    match client.list_offset(broker, ORDERS, query, -1).await.filter(|&it| test(it))
                    {
                        Some(offset) => return offset,
                        None => rest(20..21).await,
                    }
                }
            },
        )
    }

    /// Runs until these brokers have nothing below `end` on their disks.
    pub fn until_offloaded(&mut self, brokers: &[HostId], end: i64) {
        for &broker in brokers {
            self.until_offset(broker, LOCAL_START, move |start| start >= end);
        }
    }

    /// The values that a consumer of [`ORDERS`] gets from `broker`.
    pub fn values(&mut self, broker: HostId) -> Vec<Option<String>> {
        self.ask("the whole partition is read", async move |mut client| {
            loop {
                match client.read_all(broker, ORDERS, true).await {
                    Some(log) => return log.records.into_iter().map(|(_, it)| it.value).collect(),
                    None => rest(50..51).await,
                }
            }
        })
    }

    pub fn set_config(&mut self, name: &'static str, value: &'static str) {
        let is_set = self.ask("a config is set", async move |mut client| {
            client.set_config(CONTROLLER, ORDERS.0, name, value).await
        });
        assert!(is_set, "{name}={value} is refused");
        self.run_for(MOMENT_MS);
    }

    pub fn break_store(&mut self, fault: StoreFault) {
        self.brokers().for_each(|broker| self.bucket.set_fault(broker, fault));
    }

    pub fn repair_store(&mut self) {
        self.brokers().for_each(|broker| self.bucket.repair(broker));
    }

    /// Like [`Self::end_with`], and the store must have nothing left over.
    pub fn end_without_leaks(self, records: i64) -> World {
        let mut world = self.end_with(records);
        world.check_for_leaks();
        world
    }
}
