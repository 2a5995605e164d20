//! The machine's own limits, with no broker in the way.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::figures::{Spread, p99, print_heading};
use crate::usage::settle_disk;

const MEBIBYTE: usize = 1 << 20;
const SYNC_INTERVAL: Duration = Duration::from_millis(20);
const ROUND_TRIPS: usize = 5000;

pub struct Machine {
    source: File,
    copies_mib_per_second: RefCell<Vec<f64>>,
    /// The best of one to six writers that sync, in MiB a second.
    ceiling: f64,
    round_trip_p99_ms: Spread,
}

impl Machine {
    pub async fn measure(mebibytes: u32, rounds: u16) -> Result<Self> {
        settle_disk().await?;
        let mut source = tempfile::tempfile()?;
        let chunk: Vec<u8> = rand::random_iter().take(MEBIBYTE).collect();
        (0..mebibytes).try_for_each(|_| source.write_all(&chunk))?;
        source.sync_all()?;
        let speeds = (1..=6).map(|writers| synced_mib_per_second(writers, &chunk));
        let ceiling = speeds.collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max);

        let round_trips = (0..rounds).map(|_| round_trip_p99_ms()).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            source,
            copies_mib_per_second: RefCell::default(),
            ceiling,
            round_trip_p99_ms: Spread::of(round_trips),
        })
    }

    pub fn ceiling(&self) -> f64 {
        self.ceiling
    }

    /// The speed of a raw copy just now.
    ///
    /// A virtual machine may give its free memory back to the host within seconds, and a copy into
    /// such memory is several times slower. So a copy that is not timed goes first, and what runs
    /// next starts with the memory as the timed one did.
    pub fn raw_copy_now(&self) -> Result<f64> {
        copy_mib_per_second(&self.source)?;
        let speed = copy_mib_per_second(&self.source)?;
        self.copies_mib_per_second.borrow_mut().push(speed);
        Ok(speed)
    }

    pub fn print(self) {
        print_heading(&["The machine alone", "Measured"]);
        let copies = self.copies_mib_per_second.into_inner();
        if !copies.is_empty() {
            let speed = Spread::of(copies).show("MiB/s");
            println!("| Raw copy of a file, over loopback, into a synced file | {speed} |");
        }
        for (name, spread, unit) in [
            ("The disk's ceiling", Spread::of([self.ceiling]), "MiB/s"),
            ("Bare round trip of 1 KiB: p99", self.round_trip_p99_ms, "ms"),
        ] {
            println!("| {name} | {} |", spread.show(unit));
        }
    }
}

/// Each writer appends to a file of its own for two seconds, and syncs after every 4 MiB.
fn synced_mib_per_second(writers: usize, mebibyte: &[u8]) -> Result<f64> {
    let began = Instant::now();
    let write = || {
        let mut file = tempfile::tempfile()?;
        while began.elapsed().as_secs() < 2 {
            (0..4).try_for_each(|_| file.write_all(mebibyte))?;
            file.sync_data()?;
        }
        io::Result::Ok(file)
    };
    let files = thread::scope(|scope| {
        let threads = Vec::from_iter((0..writers).map(|_| scope.spawn(write)));
        threads
            .into_iter()
            .map(|it| it.join().expect("a writer doesn't panic"))
            .collect::<io::Result<Vec<_>>>()
    })?;
    let seconds = began.elapsed().as_secs_f64();
    let bytes: u64 = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<io::Result<_>>()?;
    Ok(bytes as f64 / MEBIBYTE as f64 / seconds)
}

fn connected_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (far, _) = listener.accept()?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    Ok((near, far))
}

/// Sent by `sendfile`, and written and synced side by side, as a move is.
fn copy_mib_per_second(source: &File) -> Result<f64> {
    let (sender, mut receiver) = connected_pair()?;
    let (source, length) = (source.try_clone()?, source.metadata()?.len());
    let (copy, mut buffer) = (tempfile::tempfile()?, vec![0; MEBIBYTE]);
    let began = Instant::now();
    // A failure shows as a short copy.
    thread::spawn(move || {
        let mut sent = 0;
        while rustix::fs::sendfile(&sender, &source, Some(&mut sent), MEBIBYTE).unwrap_or(0) > 0 {}
    });
    thread::scope(|scope| {
        let receiving = scope.spawn(|| {
            while let received @ 1.. = receiver.read(&mut buffer)? {
                (&copy).write_all(&buffer[..received])?;
            }
            io::Result::Ok(())
        });
        while !receiving.is_finished() {
            thread::sleep(SYNC_INTERVAL);
            copy.sync_data()?;
        }
        receiving.join().expect("it doesn't panic").and_then(|()| copy.sync_data())
    })?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(copy.metadata()?.len() == length, "the raw copy is short");
    Ok(length as f64 / MEBIBYTE as f64 / seconds)
}

fn round_trip_p99_ms() -> Result<f64> {
    let (mut near, mut far) = connected_pair()?;
    let mut message = [0; 1024];
    thread::spawn(move || {
        while far.read_exact(&mut message).and_then(|()| far.write_all(&message)).is_ok() {}
    });
    let mut times = Vec::new();
    for _ in 0..ROUND_TRIPS {
        let began = Instant::now();
        near.write_all(&message)?;
        near.read_exact(&mut message)?;
        times.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    Ok(p99(times))
}
