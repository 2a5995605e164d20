//! Working on many logs at once, where each mostly waits for the disk.

use std::panic::resume_unwind;
use std::thread;

use parking_lot::Mutex;

use crate::simulation::simulated;

/// A disk does this many small reads or syncs in about the time of one.
const MOST_THREADS: usize = 16;

/// The results of `work` on every item, in no order. It blocks.
pub fn overlap<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let helpers = simulated(|_| 0).unwrap_or(items.len().min(MOST_THREADS).saturating_sub(1));
    let items = Mutex::new(items.into_iter());
    let take_part = || std::iter::from_fn(|| items.lock().next()).map(&work).collect::<Vec<_>>();
    thread::scope(|scope| {
        // Short of threads, it only takes longer.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_part).ok();
        let helpers: Vec<_> = (0..helpers).filter_map(spawn).collect();
        let mut results = take_part();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_item_is_worked_on_once() {
        for count in [0, 1, 5, 1000] {
            let mut results = overlap((0..count).collect(), |item| 2 * item);
            results.sort_unstable();
            assert_eq!(results, (0..count).map(|item| 2 * item).collect::<Vec<_>>());
        }
    }

    #[test]
    fn items_wait_at_the_same_time() {
        let barrier = Barrier::new(MOST_THREADS);
        let firsts = overlap(vec![(); MOST_THREADS], |()| barrier.wait().is_leader());
        assert_eq!(firsts.into_iter().filter(|&first| first).count(), 1);
    }
}
