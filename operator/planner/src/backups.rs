//! Judges the condition `BackedUp`.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use crate::{BrokerId, RemoteStatus, Verdict};

/// A backup is overdue at twice the upload interval and this.
const SLACK: Duration = Duration::from_secs(60);

/// What each broker says of its store.
pub type Remote = BTreeMap<BrokerId, RemoteStatus>;

/// A sentence on the brokers that can't use the store, if there are any.
pub fn store_error(remote: &Remote) -> Option<String> {
    let first = remote.values().find_map(|it| it.error.as_ref())?;
    let failing = Vec::from_iter(remote.iter().filter(|(_, it)| it.error.is_some()).map(|it| it.0));
    let (plural, ids) = (if failing.len() == 1 { "" } else { "s" }, failing.iter().join(", "));
    Some(format!("The object store fails on broker{plural} {ids}: {first}."))
}

/// A sentence on what holds up the next backup or the restore, if anything does.
pub fn delay(remote: &Remote) -> Option<String> {
    remote.values().find_map(|it| it.backup_error.as_ref()).map(|why| format!("It waits: {why}."))
}

/// `age` is that of the newest backup.
pub fn judge(remote: &Remote, age: Option<Duration>) -> Verdict {
    let interval = remote.values().map(|it| it.upload_interval).max().unwrap_or_default();
    let waits = |text: String| [text].into_iter().chain(delay(remote)).join(" ");
    let (reason, message) = match (store_error(remote), age) {
        (Some(message), _) => ("StoreFailing", message),
        (_, None) => ("FirstBackup", waits("The first backup is not complete yet.".into())),
        (_, Some(age)) if age > 2 * interval + SLACK => (
            "BackupOverdue",
            waits(format!("The newest backup is {} min old.", age.as_secs() / 60)),
        ),
        _ => ("UpToDate", "Every broker can use the store, and the backup is recent.".into()),
    };
    Verdict { holds: Some(reason == "UpToDate"), reason, message }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(error: Option<&str>, age_seconds: Option<u64>) -> Verdict {
        let well = RemoteStatus { upload_interval: Duration::from_secs(300), ..Default::default() };
        let backup_error = Some("orders-0 has no leader".to_owned());
        let other = RemoteStatus { error: error.map(str::to_owned), backup_error, ..well.clone() };
        judge(&[(0, well), (1, other)].into(), age_seconds.map(Duration::from_secs))
    }

    #[test]
    fn a_backup_may_be_missed_once_and_then_the_cause_is_named() {
        assert_eq!(judged(None, Some(660)).holds, Some(true));
        for (age, reason) in [(Some(661), "BackupOverdue"), (None, "FirstBackup")] {
            let verdict = judged(None, age);
            assert_eq!((verdict.holds, verdict.reason), (Some(false), reason));
            assert!(verdict.message.ends_with("has no leader."));
        }
    }

    #[test]
    fn one_broker_whose_store_fails_is_named_however_recent_the_backup() {
        let verdict = judged(Some("403"), Some(0));
        assert_eq!(
            (verdict.holds, &*verdict.message),
            (Some(false), "The object store fails on broker 1: 403.")
        );
    }
}
