//! Stands between brokers and MinIO, and makes the store far away, or bad.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;

use super::Minio;

const SLOW_DOWN: &str = "HTTP/1.1 503 Slow Down\r\nContent-Length: 36\r\nConnection: close\r\n\r\n\
                         <Error><Code>SlowDown</Code></Error>";

/// What a [`StoreProxy`] does with requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// Each is passed on after this long.
    Delay(Duration),
    /// Each is answered as S3 answers too many.
    Throttling,
    /// Connections are closed.
    Down,
}

impl Weather {
    /// As if there were no proxy.
    pub const FAIR: Self = Self::Delay(Duration::ZERO);
}

/// A proxy on loopback.
#[derive(Debug)]
pub struct StoreProxy {
    endpoint: String,
    weather: watch::Sender<Weather>,
    task: JoinHandle<()>,
}

impl StoreProxy {
    /// In front of a MinIO that has no TLS.
    pub async fn start(minio: &Minio) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let (weather, seen) = watch::channel(Weather::FAIR);
        let store = minio.endpoint().replace("http://", "");
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(serve(client, store.clone(), seen.clone()));
            }
        });
        Ok(Self { endpoint, weather, task })
    }

    /// Its `AWS_ENDPOINT`.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// From the next request on.
    pub fn set(&self, weather: Weather) {
        self.weather.send_replace(weather);
    }
}

impl Drop for StoreProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(
    mut client: TcpStream,
    store: String,
    weather: watch::Receiver<Weather>,
) -> Result<()> {
    let mut store = TcpStream::connect(store).await?;
    client.set_nodelay(true).and(store.set_nodelay(true))?;
    let (mut request, mut answer) = (vec![0; 64 << 10], vec![0; 1 << 20]);
    // HTTP/1.1 takes turns, so what follows an answer is a new request.
    let mut is_answered = true;
    loop {
        tokio::select! {
            count = client.read(&mut request) => {
                let (count, weather) = (count?, *weather.borrow());
                match weather {
                    _ if count == 0 => return Ok(()),
                    Weather::Down => return Ok(()),
                    Weather::Throttling if is_answered => {
                        client.write_all(SLOW_DOWN.as_bytes()).await?;
                        // Or unread bytes would reset the connection before the answer is read.
                        while client.read(&mut request).await? > 0 {}
                        return Ok(());
                    }
                    Weather::Delay(delay) if is_answered && !delay.is_zero() => sleep(delay).await,
                    _ => {}
                }
                is_answered = false;
                store.write_all(&request[..count]).await?;
            }
            count = store.read(&mut answer) => match count? {
                0 => return Ok(()),
                count => {
                    is_answered = true;
                    client.write_all(&answer[..count]).await?;
                }
            },
        }
    }
}
