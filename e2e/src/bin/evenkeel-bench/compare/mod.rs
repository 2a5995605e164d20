//! Evenkeel and Apache Kafka in turns, on one machine. `docs/performance.md` gives the method.

mod chart;
mod drain;
mod machine;
mod moves;
mod outages;
mod side;
mod table;
mod traffic;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use evenkeel_e2e::Flavor;

use self::machine::Machine;
use self::side::{Setup, Side};
use self::table::{Table, Turn};
use crate::figures::print_failure;
use crate::load;
use crate::usage::{describe_machine, settle_disk};

#[derive(clap::Args)]
pub struct Compare {
    /// Run only these.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Work>,
    /// How many turns each side gets at each work.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long a turn writes.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Stop warming Apache Kafka up after this long, even if it still compiles. 0 skips it.
    #[arg(long, default_value_t = 600)]
    warm_up_seconds: u32,
    /// Records a second, where the rate is fixed.
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    rate: u32,
    /// The size of the partition that is moved.
    #[arg(long, default_value_t = 2048, value_parser = value_parser!(u32).range(1..))]
    move_mib: u32,
    /// Measure Evenkeel alone, as for a profile.
    #[arg(long, conflicts_with = "chart")]
    without_kafka: bool,
    /// Draw the ratios into this SVG file.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

/// In the order of running. Works with one setup share their clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Work {
    /// Memory of brokers that have just started.
    Idle,
    /// Records of 1 KiB as fast as possible, read back from the start.
    Small,
    /// The same with 16 KiB.
    Large,
    /// Reading with a client that only counts bytes.
    Drain,
    /// One record in each request, one request at a time.
    Single,
    /// A fixed rate.
    Steady,
    /// A fixed rate, with consumers at the tail.
    Tail,
    /// Compressed batches.
    Zstd,
    /// write.caching=true, so that neither side syncs before it answers.
    Caching,
    /// Kafka with flush.messages=1, so that both do.
    Flush,
    /// Records spread over 1,000 partitions, as fast as possible and at a fixed rate.
    Keyed,
    /// The same, beside Kafka with flush.messages=1.
    KeyedFlush,
    /// The same, beside Evenkeel's own write.caching.
    KeyedCaching,
    /// Records spread over 10,000 partitions.
    KeyedWide,
    /// A move with no throttle.
    Move,
    /// A fixed rate, without and with a throttled move. Evenkeel is compared with itself.
    Throttled,
    /// kill -9 of a leader. It comes after the others, as it leaves JVMs cold.
    Failover,
    /// TLS to clients and between brokers.
    Tls,
    /// The start of a lone broker.
    Start,
}

impl Work {
    fn setup(self) -> Setup {
        match self {
            Self::Tls => Setup::Tls,
            Self::Start => Setup::Lone,
            _ => Setup::Plain,
        }
    }

    fn needs_warm_up(self) -> bool {
        !matches!(self, Self::Idle | Self::Failover | Self::Start)
    }

    fn runs_other_code_than_the_warm_up(self) -> bool {
        matches!(self, Self::Drain | Self::Flush | Self::KeyedFlush | Self::Move)
    }
}

impl Compare {
    pub async fn run(self) -> Result<()> {
        load::program()?;
        println!("{} Medians of {} turns, with the extremes.", describe_machine()?, self.rounds);
        let machine = Machine::measure(self.move_mib, self.rounds).await?;

        let (mut table, mut sides, mut failed) = (Table::start(), Vec::new(), Vec::new());
        let wanted = |work: &&Work| self.only.is_empty() || self.only.contains(work);
        for &work in Work::value_variants().iter().filter(wanted) {
            let began = Instant::now();
            match self.take_turns(work, &mut sides, &machine).await {
                Ok(turns) => table.add(&turns),
                Err(error) => {
                    print_failure(&format!("{work:?}"), &error);
                    failed.push(work);
                    // They may be in any state, so the next work gets new ones.
                    sides.clear();
                }
            }
            eprintln!("({work:?} took {:.0?})", began.elapsed());
        }
        machine.print();
        table.print_shares()?;
        if let Some(path) = &self.chart {
            fs::write(path, chart::draw(&table.advantages))
                .with_context(|| format!("writing {}", path.display()))?;
            eprintln!("The chart is in {}", path.display());
        }
        ensure!(failed.is_empty(), "these failed: {failed:?}");
        Ok(())
    }

    /// Each side's turns, Evenkeel's first.
    async fn take_turns(
        &self,
        work: Work,
        sides: &mut Vec<Side>,
        machine: &Machine,
    ) -> Result<Vec<Vec<Turn>>> {
        sides.retain(|side| side.setup == work.setup());
        let flavors = [Flavor::Evenkeel, Flavor::ApacheKafka];
        let count = if self.without_kafka || matches!(work, Work::Throttled | Work::KeyedCaching) {
            1
        } else {
            2
        };
        for &flavor in flavors[..count].iter().skip(sides.len()) {
            sides.push(Side::start(flavor, work.setup()).await?);
        }
        let sides = &mut sides[..count];
        if work.needs_warm_up() && self.warm_up_seconds > 0 {
            for side in sides.iter_mut() {
                side.warm_up(Duration::from_secs(self.warm_up_seconds.into()))
                    .await
                    .context("warming up")?;
            }
        }

        if work.runs_other_code_than_the_warm_up() && self.warm_up_seconds > 0 {
            for side in sides.iter_mut() {
                self.take_turn(work, side, 0, machine).await.context("a turn to warm up")?;
            }
        }

        let mut turns: Vec<_> = sides.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds {
            let mut order: Vec<_> = sides.iter_mut().zip(&mut turns).collect();
            if round % 2 == 1 {
                order.reverse();
            }
            for (side, turns) in order {
                settle_disk().await?;
                let turn = self.take_turn(work, side, round, machine).await;
                turns.push(turn.with_context(|| format!("on {:?}", side.cluster.flavor()))?);
            }
        }
        Ok(turns)
    }

    async fn take_turn(
        &self,
        work: Work,
        side: &mut Side,
        round: u16,
        machine: &Machine,
    ) -> Result<Turn> {
        let seconds = f64::from(self.seconds);
        match work {
            Work::Idle => traffic::idle(side),
            Work::Small => traffic::bulk(side, seconds, 1, machine).await,
            Work::Large => traffic::bulk(side, seconds, 16, machine).await,
            Work::Drain => drain::read(side, seconds).await,
            Work::Single => traffic::single(side, seconds).await,
            Work::Steady => traffic::steady(side, seconds, self.rate).await,
            Work::Tail => traffic::tail(side, seconds, self.rate).await,
            Work::Zstd => traffic::zstd(side, seconds).await,
            Work::Caching => traffic::caching(side, seconds).await,
            Work::Flush => traffic::flush(side, seconds, 6, 2.0).await,
            Work::Keyed => traffic::keyed(side, seconds, 1000, self.rate).await,
            Work::KeyedFlush => traffic::flush(side, seconds, 1000, 5.0).await,
            Work::KeyedCaching => traffic::keyed_caching(side, seconds, 1000).await,
            Work::KeyedWide => traffic::keyed(side, seconds, 10_000, self.rate).await,
            Work::Tls => traffic::tls(side, seconds).await,
            Work::Move => moves::unthrottled(side, self.move_mib, machine).await,
            Work::Throttled => moves::throttled(side, self.move_mib, seconds, self.rate).await,
            Work::Failover => outages::failover(side, round).await,
            Work::Start => outages::start(side).await,
        }
    }
}
