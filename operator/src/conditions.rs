//! Builds the conditions of a status.

use std::time::Duration;

use evenkeel_crds::condition::{
    self, AVAILABLE, Condition, FAULT_TOLERANT, PROGRESSING, READY, REPLICATED, STALLED,
};
use evenkeel_planner::{GRACE, Safety, Verdict};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

/// The API server refuses longer notes in Events, and nobody reads longer conditions.
const MAX_MESSAGE_BYTES: usize = 1024;

/// A CamelCase reason, and a sentence that says what, where, and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    pub reason: String,
    pub message: String,
}

impl Cause {
    pub fn new(reason: impl ToString, message: impl Into<String>) -> Self {
        Self { reason: reason.to_string(), message: message.into() }
    }
}

/// Which one of `Ready`, `Progressing` and `Stalled` is true.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadyState {
    /// The spec is met.
    Ready(Cause),
    /// The operator is working toward the spec.
    Progressing(Cause),
    /// A person must act, or a fault must clear.
    Stalled(Cause),
    /// None of them: the spec itself says to do nothing.
    Held(Cause),
}

impl ReadyState {
    pub fn progressing(reason: impl ToString, message: impl Into<String>) -> Self {
        Self::Progressing(Cause::new(reason, message))
    }

    pub fn stalled(reason: impl ToString, message: impl Into<String>) -> Self {
        Self::Stalled(Cause::new(reason, message))
    }

    /// A fault that tends to pass: `Progressing` as `doing` for a minute, then `Stalled` as `fault`.
    pub fn transient(age: Duration, doing: &str, fault: &str, message: String) -> Self {
        Self::transient_for(GRACE, age, doing, fault, message)
    }

    /// The same, for `patience` instead of a minute.
    pub fn transient_for(
        patience: Duration,
        age: Duration,
        doing: &str,
        fault: &str,
        message: String,
    ) -> Self {
        if age < patience {
            Self::progressing(doing, message)
        } else {
            Self::stalled(fault, message)
        }
    }

    pub fn cause(&self) -> &Cause {
        let (Self::Ready(cause)
        | Self::Progressing(cause)
        | Self::Stalled(cause)
        | Self::Held(cause)) = self;
        cause
    }
}

/// The conditions of one generation. Those whose status is unchanged keep their transition time.
pub struct Conditions<'a> {
    previous: &'a [Condition],
    generation: Option<i64>,
    now: Time,
    next: Vec<Condition>,
}

impl<'a> Conditions<'a> {
    pub fn new(previous: &'a [Condition], generation: Option<i64>, now: Timestamp) -> Self {
        Self { previous, generation, now: whole_seconds(now), next: Vec::new() }
    }

    /// Adds `Ready`, `Progressing` and `Stalled`.
    pub fn progress(self, progress: &ReadyState) -> Self {
        let cause = progress.cause();
        let brief = Cause::new(&cause.reason, "");
        let only_if = |holds: bool| if holds { cause } else { &brief };
        let progressing = matches!(progress, ReadyState::Progressing(_));
        let stalled = matches!(progress, ReadyState::Stalled(_));
        self.set(READY, Some(matches!(progress, ReadyState::Ready(_))), cause)
            .set(PROGRESSING, Some(progressing), only_if(progressing))
            .set(STALLED, Some(stalled), only_if(stalled))
    }

    /// Adds `Available`, `Replicated` and `FaultTolerant`. Without `safety` they are `unknown`.
    pub fn safety(self, safety: Option<&Safety>, unknown: &Cause) -> Self {
        self.verdict(AVAILABLE, safety.map(|it| &it.available), unknown)
            .verdict(REPLICATED, safety.map(|it| &it.replicated), unknown)
            .verdict(FAULT_TOLERANT, safety.map(|it| &it.fault_tolerant), unknown)
    }

    /// Adds a condition that the planner judges. Without a verdict it is `unknown`.
    pub fn verdict(self, kind: &str, verdict: Option<&Verdict>, unknown: &Cause) -> Self {
        match verdict {
            Some(it) => self.set(kind, it.holds, &Cause::new(it.reason, &it.message)),
            None => self.set(kind, None, unknown),
        }
    }

    /// Adds one condition; `None` is `Unknown`.
    pub fn set(mut self, kind: &str, holds: Option<bool>, cause: &Cause) -> Self {
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let unchanged = condition::find(self.previous, kind).filter(|old| old.status == status);
        self.next.push(Condition {
            type_: kind.to_owned(),
            status: status.to_owned(),
            reason: cause.reason.clone(),
            message: shorten(&cause.message),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or(&self.now, |old| &old.last_transition_time)
                .clone(),
        });
        self
    }

    pub fn build(self) -> Vec<Condition> {
        self.next
    }
}

/// The time as the API server stores it, so that a status compares equal to its stored copy.
pub fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// What was being done and what went wrong, without the dump that `kube` adds to an API error.
pub fn describe_failure(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => format!("{error}: {}", status.message),
        _ => format!("{error:#}"),
    }
}

/// Cuts a message that is too long for a condition or an Event.
pub fn shorten(message: &str) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message.to_owned();
    }
    format!("{}...", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES - 3)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64, previous: &[Condition], progress: &ReadyState) -> Vec<Condition> {
        Conditions::new(previous, Some(1), Timestamp::new(second, 5).unwrap())
            .progress(progress)
            .build()
    }

    #[test]
    fn only_a_changed_status_gets_a_new_transition_time() {
        let moving = at(10, &[], &ReadyState::Progressing(Cause::new("Moving", "")));
        let stalled = at(20, &moving, &ReadyState::Stalled(Cause::new("BrokerDown", "")));
        let seen: Vec<_> = stalled
            .iter()
            .map(|c| (&*c.type_, &*c.status, c.last_transition_time.0.as_millisecond()))
            .collect();
        assert_eq!(
            seen,
            [(READY, "False", 10_000), (PROGRESSING, "False", 20_000), (STALLED, "True", 20_000)]
        );
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let short = shorten(&"é".repeat(2000));
        assert!(short.len() <= MAX_MESSAGE_BYTES && short.ends_with("é..."));
    }
}
