//! One partition's call to the disk doesn't return, in a broker that has a single worker.

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{encode_batch, fetch_from, produce_to, record};
use evenkeel_e2e::{Cluster, eventually, tool, values};
use futures::future::try_join_all;
use rustix::process::{Pid, Signal, kill_process};

use crate::disk_faults::start_under;

const OTHERS: i32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Stall {
    Creation,
    Append,
    ColdRead,
}

/// The strace that the test has started. It would hold even a killed broker until its delay is over.
struct Tracer(Pid);

impl Tracer {
    fn of(cluster: &Cluster) -> Result<Self> {
        let pid = cluster.broker(0).pid().context("the broker runs")?;
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:"));
        let tracer = tracer.and_then(|pid| Pid::from_raw(pid.trim().parse().ok()?));
        tracer.map(Self).context("the broker is traced")
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}

async fn holds_up_nothing_else(stall: Stall) -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).start().await?;
    let client = cluster.client();
    client.create_topic("stuck", 1, 1, &[]).await?;
    client.create_topic("others", OTHERS, 1, &[]).await?;
    if stall != Stall::Creation {
        client.produce("stuck", 0, &["old"]).await?;
    }
    cluster.stop(0).await?;

    let calls = match stall {
        Stall::Creation => "openat",
        Stall::Append => "pwritev,pwritev2",
        Stall::ColdRead => "pread64",
    };
    let (trace, segment) = (cluster.dir().join("trace"), cluster.broker(0).first_segment("stuck"));
    let [strace, output, segment] =
        [&tool("strace")?.join("bin/strace"), &trace, &segment].map(|it| it.display().to_string());
    // The cache has the records, so the read that must not wait is told that it would.
    let (traced, delay) =
        (format!("--trace={calls},preadv2"), format!("--inject={calls}:delay_enter=600s"));
    let wrapper = [
        [&strace, "-D", "-f", "--seccomp-bpf", "-o", &output, "-P", &segment],
        [
            &traced,
            &delay,
            "--inject=preadv2:error=EAGAIN",
            "-e",
            "signal=none",
            "--",
            "env",
            "TOKIO_WORKER_THREADS=1",
        ],
    ];
    if !start_under(&mut cluster, wrapper.as_flattened()).await? {
        return Ok(());
    }
    let _tracer = Tracer::of(&cluster)?;
    let mut connection =
        eventually("it leads", async || client.leader_connection("stuck", 0).await).await?;
    let stuck = async {
        match stall {
            Stall::ColdRead => fetch_from(&mut connection, "stuck", 0, 0).await.map(drop),
            _ => produce_to(&mut connection, "stuck", 0, 1, encode_batch([record("new")]))
                .await
                .map(drop),
        }
    };
    let others = async {
        eventually("the call has begun", async || {
            let seen = std::fs::read_to_string(&trace)?;
            ensure!(calls.split(',').any(|call| seen.contains(call)), "{seen}");
            Ok(())
        })
        .await?;
        for round in ["one", "two"] {
            let write = async |partition| client.produce("others", partition, &[round]).await;
            try_join_all((0..OTHERS).map(write)).await?;
        }
        assert_eq!(values(&client.read_all("others", 3).await?), ["one", "two"]);
        assert_eq!(cluster.broker(0).http_get("/livez").await?.0, 200);
        Ok(())
    };
    tokio::select! {
        ended = stuck => panic!("the call did not hang: {ended:?}"),
        outcome = others => outcome,
    }
}

#[tokio::test]
async fn a_file_that_is_slow_to_create_holds_up_no_other_partition() -> Result<()> {
    holds_up_nothing_else(Stall::Creation).await
}

#[tokio::test]
async fn an_append_that_waits_holds_up_no_other_partition() -> Result<()> {
    holds_up_nothing_else(Stall::Append).await
}

#[tokio::test]
async fn a_cold_read_holds_up_no_other_partition() -> Result<()> {
    holds_up_nothing_else(Stall::ColdRead).await
}
