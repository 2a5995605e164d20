//! What one group has committed for one partition.

use std::collections::BTreeSet;

/// Each commit has an offset of its own.
#[derive(Default)]
pub struct Commits {
    sent: i64,
    /// Each with the time of its answer.
    acknowledged: Vec<(i64, i64)>,
    /// Sent, with no success reported. One of these may take effect at any later time.
    in_doubt: BTreeSet<i64>,
}

impl Commits {
    /// The offset to commit next.
    pub fn send(&mut self) -> i64 {
        self.sent += 1;
        self.in_doubt.insert(self.sent);
        self.sent
    }

    pub fn acknowledge(&mut self, offset: i64) {
        self.in_doubt.remove(&offset);
        self.acknowledged.push((offset, evenkeel_host::unix_ms()));
    }

    pub fn acknowledged(&self) -> usize {
        self.acknowledged.len()
    }

    /// A restored group has the last offset from before `due_ms` or a later one, but none past `end`.
    pub fn check_restored(&self, group: &str, found: Option<i64>, due_ms: i64, end: i64) {
        let due = self.acknowledged.iter().rfind(|(_, ms)| *ms < due_ms).map(|it| it.0.min(end));
        let was_in_doubt = found.is_some_and(|offset| self.in_doubt.contains(&offset));
        assert!(
            found <= Some(end) && (found >= due || was_in_doubt),
            "group {group} is restored with the offset {found:?} of {end}, and had committed {due:?}"
        );
    }

    /// Checks what the group's coordinator says, once no commit is under way.
    pub fn check(&self, group: &str, found: Option<i64>) {
        let due = self.acknowledged.last().map(|it| it.0);
        assert!(
            found == due || found.is_some_and(|offset| self.in_doubt.contains(&offset)),
            "group {group} has the offset {found:?}, and last committed {due:?}"
        );
    }
}
