//! What the tests of both coordinators share.

use crate::{Context, Machine};

/// Lets `ms` go by from the time in `cx`, with a stop at each timeout on the way.
pub(crate) fn pass(machine: &mut impl Machine, mut cx: Context<'_>, ms: u64) {
    let until_ms = cx.monotonic_ms + ms;
    while let Some(due_ms) = machine.next_timeout_ms().filter(|&due_ms| due_ms <= until_ms) {
        let step_ms = due_ms.saturating_sub(cx.monotonic_ms);
        cx.monotonic_ms += step_ms;
        cx.unix_ms += step_ms as i64;
        machine.handle_timeouts(cx);
        assert!(machine.next_timeout_ms().is_none_or(|ms| ms > cx.monotonic_ms), "it would spin");
    }
}
