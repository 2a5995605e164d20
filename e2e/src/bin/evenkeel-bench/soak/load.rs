//! The soak's stock clients, and the check of all that they were told.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use evenkeel_e2e::StockClient::{Confluent, FranzGo, Java};
use evenkeel_e2e::{
    Client, Entry, History, Outcome, PATIENCE, Process, StockClient, TransactionHistory,
    Transactor, Writer, eventually, read_topic,
};
use futures::future::try_join_all;

pub const PLAIN: &str = "soak";
pub const PLAIN_PARTITIONS: i32 = 6;
pub const TRANSACTIONAL: &str = "soak-transactions";
const PLAIN_GROUP: &str = "classic";
const TRANSACTIONS_PER_SECOND: u32 = 2;
const CLIENTS: [(StockClient, &str, &str); 3] =
    [(Confluent, "librdkafka", "lz4"), (Java, "java", "none"), (FranzGo, "franz", "zstd")];

/// Every client that runs throughout.
pub struct Load {
    bootstrap: String,
    writers: Vec<Writer>,
    transactors: Vec<Transactor>,
    /// Reads [`PLAIN`] in no group.
    follower: Process,
    /// Reads [`PLAIN`] in a classic group.
    classic_member: Process,
    /// Reads what is committed of [`TRANSACTIONAL`], in a group that the broker assigns.
    assigned_member: Process,
}

impl Load {
    /// Each writer sends `rate` records a second.
    pub fn start(bootstrap: String, rate: u32) -> Result<Self> {
        let (mut writers, mut transactors) = (Vec::new(), Vec::new());
        for (stock, name, codec) in CLIENTS {
            writers.push(Writer::start(stock.produce(&bootstrap, PLAIN, codec)?, name, rate, 20)?);
            let mut command = stock.transact(&bootstrap, TRANSACTIONAL, name)?;
            if stock == Confluent {
                // It can wait for ever to send them, once its group's coordinator has been missing
                // from the metadata: https://github.com/confluentinc/librdkafka/issues/5511
                command.arg("without-offsets");
            }
            transactors.push(Transactor::start(command, name, TRANSACTIONS_PER_SECOND)?);
        }
        let mut assigned = Confluent.consume(&bootstrap, TRANSACTIONAL, "assigned")?;
        assigned.args(["group.protocol=consumer", "isolation.level=read_committed"]);
        Ok(Self {
            follower: Process::start(read_topic(&bootstrap, PLAIN)?)?,
            classic_member: Process::start(FranzGo.consume(&bootstrap, PLAIN, PLAIN_GROUP)?)?,
            assigned_member: Process::start(assigned)?,
            bootstrap,
            writers,
            transactors,
        })
    }

    /// Waits until every partition takes a new write, and every transactor commits anew.
    pub async fn wait_for_progress(&mut self) -> Result<()> {
        let writing = (self.writers.iter_mut())
            .map(|writer| writer.wait_for_progress(PLAIN_PARTITIONS as usize));
        let committing = self.transactors.iter_mut().map(|it| it.wait_for(Outcome::Committed));
        tokio::try_join!(try_join_all(writing), try_join_all(committing)).map(drop)
    }

    /// Stops the writing, checks the histories, and sums them up.
    pub async fn finish(mut self, client: &Client) -> Result<String> {
        let mut history = History::default();
        for writer in self.writers.drain(..) {
            history.acknowledged.extend(writer.finish().await?);
        }
        history.log = self.read_to_the_end(PLAIN).await?;
        history.consumed = Entry::parse_all(&self.follower.stdout())?;
        ensure!(!history.consumed.is_empty(), "kcat read nothing: {}", self.follower.stderr());
        history.check()?;
        history.consumed = catch_up(&self.classic_member, &history.log).await?;
        history.check()?;
        eventually("the classic group commits the end of its topic", async || {
            let committed = client.committed_offsets(PLAIN_GROUP, PLAIN).await?;
            ensure!(committed == client.end_offsets(PLAIN).await?, "it is at {committed:?}");
            Ok(())
        })
        .await?;

        let transactions = self.finish_transactions(client).await?;
        let [committed, aborted, failed, unknown] =
            [Outcome::Committed, Outcome::Aborted, Outcome::Failed, Outcome::Unknown]
                .map(|outcome| transactions.count(outcome));
        Ok(format!(
            "{} records, {committed} commits, {aborted} aborts, {} failed transactions",
            history.acknowledged.len(),
            failed + unknown
        ))
    }

    async fn finish_transactions(&mut self, client: &Client) -> Result<TransactionHistory> {
        let mut history = TransactionHistory::default();
        for mut transactor in self.transactors.drain(..) {
            // So that none is left open by a failure.
            transactor.wait_for(Outcome::Committed).await?;
            transactor.finish(&mut history).await?;
        }
        client.wait_until_stable(TRANSACTIONAL).await?;
        history.log = self.read_to_the_end(TRANSACTIONAL).await?;
        history.check()?;
        history.consumed = catch_up(&self.assigned_member, &history.log).await?;
        history.check()?;
        for (_, name, _) in CLIENTS.into_iter().filter(|&(stock, ..)| stock == Java) {
            history.check_offset(client, TRANSACTIONAL, name).await?;
        }
        Ok(history)
    }

    async fn read_to_the_end(&self, topic: &str) -> Result<Vec<Entry>> {
        let mut reader = read_topic(&self.bootstrap, topic)?;
        reader.arg("-e");
        Entry::parse_all(&Process::start(reader)?.finish_within(3 * PATIENCE).await?.success()?)
    }
}

/// Waits until a group's member has read all of `log`. It may have read some twice.
async fn catch_up(member: &Process, log: &[Entry]) -> Result<Vec<Entry>> {
    eventually("a group has read every record", async || {
        let consumed = Entry::parse_all(&member.stdout())?;
        let read: BTreeSet<_> = consumed.iter().map(|it| (it.partition, it.offset)).collect();
        match log.iter().find(|it| !read.contains(&(it.partition, it.offset))) {
            Some(missed) => bail!("it lacks {missed}\n{}", member.stderr()),
            None => Ok(consumed),
        }
    })
    .await
}
