//! Starts the broker's parts, and stops them in order.

use std::sync::Arc;

use evenkeel_metadata::{LogReport, PartitionId};
use evenkeel_wire::peer::{self, Channel, Protocol};
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

use crate::control::{Control, LogReports};
use crate::data_dir::DataDir;
use crate::settings::Settings;

struct NoLogs;

impl LogReports for NoLogs {
    fn report(
        &self,
        _: u64,
        _: Vec<PartitionId>,
    ) -> BoxFuture<'static, Vec<(PartitionId, LogReport)>> {
        ready(Vec::new()).boxed()
    }
}

/// Runs a broker until it is told to stop, or fails.
#[tokio::main]
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let dir = Arc::new(DataDir::open(&settings)?);
    let mut terminate = signal(SignalKind::terminate())?;
    let internal = settings.internal_listen.clone();
    let (control, _) = Control::start(Arc::new(settings), dir, Arc::new(NoLogs))?;
    if let Some(address) = internal {
        let (listener, control) = (TcpListener::bind(address.to_string()).await?, control.clone());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(route(control.clone(), socket));
            }
        });
    }
    tokio::select! {
        error = control.failed() => return Err(error),
        _ = terminate.recv() => {}
    }
    control.hand_over().await;
    control.stop().await;
    Ok(())
}

async fn route(control: Control, mut socket: TcpStream) -> std::io::Result<()> {
    if let Protocol::Peer(channel @ (Channel::Raft | Channel::Control)) =
        peer::classify(&mut socket).await?
    {
        control.accept(channel, socket.into_std()?);
    }
    Ok(())
}
