//! The run's log: what brokers write, and what the simulation does, with the simulated time.

use std::cell::{Cell, RefCell};
use std::{fmt, io};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tracing_subscriber::EnvFilter;

use crate::network::{CLIENTS, HostId};

const SPIN_CPU_SECONDS: i64 = 5;

/// The simulated time, and whose code runs.
static PLACE: Mutex<(u64, Option<HostId>)> = Mutex::new((0, None));

thread_local! {
    static LINES: RefCell<Vec<String>> = RefCell::default();
    static IS_PRINTED: Cell<bool> = Cell::default();
}

/// Collects the log from now on. Any panic, in a broker or in a check, ends the process.
pub fn start(prints: bool) {
    IS_PRINTED.set(prints);
    let wanted = std::env::var("RUST_LOG").ok().filter(|_| prints).unwrap_or("info".into());
    let filter = EnvFilter::new(format!("openraft=off,{wanted}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Tap);
    logs.without_time().with_target(false).with_ansi(false).init();
    std::panic::set_hook(Box::new(|panic| {
        let location = panic.location().map(ToString::to_string).unwrap_or_default();
        println!("{}{} ({location})", prefix(), panic.payload_as_str().unwrap_or("a panic"));
        std::process::exit(1);
    }));
}

/// Says when it is, and whose code runs next.
pub fn locate(now_ms: u64, host: Option<HostId>) {
    *PLACE.lock() = (now_ms, host);
}

pub fn note(event: impl fmt::Display) {
    let line = format!("{}{event}", prefix());
    if IS_PRINTED.get() {
        println!("{line}");
    }
    LINES.with_borrow_mut(|lines| lines.push(line));
}

/// How many lines have `text`.
pub fn count(text: &str) -> usize {
    LINES.with_borrow(|lines| lines.iter().filter(|line| line.contains(text)).count())
}

/// Watches the run from another thread, and ends it if its time stands still while it computes.
#[allow(clippy::disallowed_methods, reason = "this thread is outside the simulation")]
pub fn watch_for_spins() -> ! {
    let cpu_seconds = || clock_gettime(ClockId::ProcessCPUTime).tv_sec;
    let (mut place, mut since) = (*PLACE.lock(), cpu_seconds());
    loop {
        std::thread::sleep(std::time::Duration::from_millis(500));
        if std::mem::replace(&mut place, *PLACE.lock()) != place {
            since = cpu_seconds();
        }
        assert!(cpu_seconds() - since < SPIN_CPU_SECONDS, "a task runs without ever waiting");
    }
}

fn prefix() -> String {
    let (now_ms, host) = *PLACE.lock();
    let who = match host {
        Some(CLIENTS) => "clients".into(),
        Some(broker) => format!("broker {broker}"),
        None => "world".into(),
    };
    format!("{:.3} s, {who}: ", now_ms as f64 / 1000.0)
}

struct Tap;

impl io::Write for Tap {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
