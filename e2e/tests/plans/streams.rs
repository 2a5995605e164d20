//! Kafka Streams counts words exactly once while plans move all that it uses, and its instances and
//! brokers are killed.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::StockClient::FranzGo;
use evenkeel_e2e::{
    Client, ClusterBuilder, Entry, Flavor, Process, Writer, eventually, read_topic, run, word_count,
};
use evenkeel_planner::Step;

use crate::rig::Rig;

const MOVED: [&str; 5] = [
    "lines",
    "count-words-repartition",
    "count-words-changelog",
    "__consumer_offsets",
    "__transaction_state",
];
/// Each line has this word, and one that no other line has.
const COMMON: &str = "x";

struct Application {
    rig: Rig,
    client: Client,
    instances: BTreeMap<&'static str, Process>,
    /// Reads what is committed of the counts.
    follower: Process,
}

impl Application {
    /// Starts an instance with no local state, after `kill -9` of the one that had its name.
    fn replace(&mut self, name: &'static str) -> Result<()> {
        self.instances.remove(name);
        let state = tempfile::tempdir_in(self.rig.cluster.dir())?.keep();
        let command = word_count(&self.rig.cluster.bootstrap(), "count", name, &state)?;
        self.instances.insert(name, Process::start(command)?);
        Ok(())
    }

    /// Waits until as many lines are counted as there are now, and `more`.
    async fn catch_up(&self, more: i64) -> Result<()> {
        let ends =
            eventually("the input has leaders", async || self.client.end_offsets("lines").await);
        let wanted = (ends.await?.iter().sum::<i64>() + more) as u64;
        let caught_up = eventually("the count catches up", async || {
            let counts = Entry::parse_all(&self.follower.stdout())?;
            let counted = counts.iter().rfind(|it| it.writer == COMMON).map_or(0, |it| it.number);
            ensure!(counted >= wanted, "{counted} of {wanted} lines are counted");
            for (name, instance) in &self.instances {
                ensure!(instance.stdout().ends_with("RUNNING\n"), "{name} is not running");
            }
            Ok(())
        });
        let logs =
            || self.instances.values().map(|it| it.stdout() + &it.stderr()).collect::<String>();
        caught_up.await.with_context(logs)
    }

    /// Has the plan replace the leader of every partition by the broker that has no copy.
    async fn replace_leaders(&mut self) -> Result<()> {
        for topic in MOVED {
            for (index, partition) in (0..).zip(self.client.wait_until_in_sync(topic).await?) {
                let mut target = self.rig.cluster.ids();
                target.retain(|&id| Some(id) != partition.leader);
                target.sort_by_key(|id| partition.replicas.contains(id));
                self.rig.place(topic, index, &target);
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn kafka_streams_counts_exactly_through_moves_and_kills() -> Result<()> {
    let builder = ClusterBuilder::new(Flavor::under_test(), 4)
        .set("auto.leader.rebalance.enable", false)
        .set("offsets.topic.num.partitions", 1)
        .set("transaction.state.log.num.partitions", 1)
        .set("transaction.abort.timed.out.transaction.cleanup.interval.ms", 500)
        .set("group.initial.rebalance.delay.ms", 0);
    let mut rig = Rig::new(builder.start().await?);
    let (client, bootstrap) = (rig.cluster.client(), rig.cluster.bootstrap());
    rig.topic("lines", &[&[0, 1, 2], &[1, 2, 3]], &[]).await?;
    rig.topic("counts", &[&[2, 3, 0], &[3, 0, 1]], &[]).await?;
    let follower = Process::start(read_topic(&bootstrap, "counts")?)?;
    let writer =
        Writer::start(FranzGo.produce(&bootstrap, "lines", "none")?, "w", 10, COMMON.len())?;
    let mut app = Application { rig, client: client.clone(), instances: BTreeMap::new(), follower };
    app.replace("a")?;
    app.replace("b")?;
    app.catch_up(1).await?;

    app.replace_leaders().await?;
    app.rig.run_until_ready().await.context("the first move")?;
    app.catch_up(1).await.context("after the first move")?;

    let coordinator = client.leader("__transaction_state", 0).await?;
    app.rig.cluster.kill(coordinator)?;
    app.replace("a")?;
    app.catch_up(1).await.context("without the coordinator of transactions")?;
    app.rig.cluster.start(coordinator).await?;

    app.replace_leaders().await?;
    let coordinator = client.coordinator("count").await?;
    app.rig.steps.clear();
    let is_move = |step: &Step| matches!(step, Step::Reassign { .. });
    app.rig.run_until("moves are under way", |rig| rig.steps.iter().any(is_move)).await?;
    app.rig.cluster.kill(coordinator)?;
    app.replace("b")?;
    app.rig.cluster.start(coordinator).await?;
    app.rig.run_until_ready().await.context("the second move")?;
    app.catch_up(1).await.context("after the second move")?;

    let lines = writer.finish().await?.len() as u64;
    app.catch_up(0).await?;
    // The other words' counts may come later than the common one's.
    eventually("every line is processed", async || {
        let read = Entry::parse_all(&app.follower.stdout())?.len() as u64;
        ensure!(read >= 2 * lines, "{read} counts of {lines} lines");
        Ok(())
    })
    .await?;
    client.wait_until_stable("counts").await?;
    let mut reader = read_topic(&bootstrap, "counts")?;
    reader.arg("-e");
    for output in [run(reader).await?, app.follower.stdout()] {
        check_counts(Entry::parse_all(&output)?, lines)?;
    }
    Ok(())
}

/// Each word's counts must rise one by one to the number of times that it was written.
fn check_counts(counts: Vec<Entry>, lines: u64) -> Result<()> {
    let mut found = BTreeMap::<String, u64>::new();
    for entry in counts {
        let count = found.entry(entry.writer.clone()).or_default();
        *count += 1;
        ensure!(entry.number == *count, "{entry} should be that word's count {count}");
    }
    let rare = (0..lines).map(|number| (format!("w-{number}"), 1));
    for (word, times) in rare.chain([(COMMON.into(), lines)]) {
        let count = found.remove(&word);
        ensure!(count == Some(times), "{word} was written {times} times, and counted {count:?}");
    }
    ensure!(found.is_empty(), "these were never written: {found:?}");
    Ok(())
}
