//! Stock consumers that report what they own.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use evenkeel_e2e::{
    Client, Cluster, ClusterBuilder, Flavor, Process, Signal, StockClient, eventually,
};

pub const TOPIC: &str = "orders";
pub const GROUP: &str = "shop";

type Owned = BTreeSet<String>;

/// The members of one group, on a topic of ten partitions.
pub struct Group {
    pub cluster: Cluster,
    pub client: Client,
    pub members: Vec<Process>,
    /// Those that have left by themselves.
    gone: Vec<Process>,
}

impl Group {
    pub async fn start(brokers: i32) -> Result<Self> {
        let builder = ClusterBuilder::new(Flavor::under_test(), brokers)
            .set("offsets.topic.num.partitions", 1)
            .set("group.consumer.min.heartbeat.interval.ms", 200)
            .set("group.consumer.heartbeat.interval.ms", 200)
            .set("group.consumer.min.session.timeout.ms", 10_000)
            .set("group.consumer.session.timeout.ms", 10_000)
            .set("group.initial.rebalance.delay.ms", 0);
        let cluster = builder.start().await?;
        let client = cluster.client();
        client.create_topic(TOPIC, 10, brokers.min(3) as _, &[]).await?;
        Ok(Self { cluster, client, members: Vec::new(), gone: Vec::new() })
    }

    pub fn add(&mut self, stock: StockClient, topic: &str, settings: &[&str]) -> Result<()> {
        let command = stock.member(&self.cluster.bootstrap(), topic, GROUP, settings)?;
        self.members.push(Process::start(command)?);
        Ok(())
    }

    pub async fn stop(&mut self, index: usize) -> Result<()> {
        let mut member = self.members.remove(index);
        member.signal(Signal::TERM)?;
        member.wait().await?;
        self.gone.push(member);
        Ok(())
    }

    pub async fn kill(&mut self, index: usize) -> Result<()> {
        let mut member = self.members.remove(index);
        member.signal(Signal::KILL)?;
        member.wait().await.map(drop)
    }

    /// Waits until the members own this many partitions each, in any order, and none twice.
    pub async fn settle(&self, counts: &[usize]) -> Result<Vec<Owned>> {
        eventually("the partitions are shared out", async || {
            let last = |member| reports(member).pop().unwrap_or_default().1;
            let owned: Vec<_> = self.members.iter().map(last).collect();
            let mut sizes: Vec<_> = owned.iter().map(Owned::len).collect();
            sizes.sort_unstable();
            let distinct = owned.iter().flatten().collect::<BTreeSet<_>>().len();
            let logs: String = self.members.iter().map(Process::stderr).collect();
            ensure!(
                sizes == counts && distinct == counts.iter().sum::<usize>(),
                "{owned:?}\n{logs}"
            );
            Ok(owned)
        })
        .await
    }

    /// Fails if two members, other than killed ones, ever owned a partition at the same time.
    pub fn check_single_owners(&self) -> Result<()> {
        let all = self.members.iter().chain(&self.gone).enumerate();
        let timed = |(who, member)| reports(member).into_iter().map(move |(at, it)| (at, who, it));
        let mut events: Vec<_> = all.flat_map(timed).collect();
        events.sort_by_key(|event| event.0);
        let mut owned = vec![Owned::new(); self.members.len() + self.gone.len()];
        for (_, who, now) in events {
            owned[who].clear();
            ensure!(owned.iter().all(|it| it.is_disjoint(&now)), "{now:?} beside {owned:?}");
            owned[who] = now;
        }
        Ok(())
    }
}

/// What a member has owned, each with the time from which it did.
pub fn reports(member: &Process) -> Vec<(u64, Owned)> {
    let parse = |line: &str| {
        let mut words = line.strip_suffix('\n')?.split_whitespace();
        Some((words.next()?.parse().ok()?, words.map(str::to_owned).collect()))
    };
    member.stdout().split_inclusive('\n').filter_map(parse).collect()
}
